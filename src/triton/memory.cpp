#include "triton/memory.h"

namespace anygpu::triton {
namespace {

// Far enough apart that no offset of 32 bits leads from one window into another.
Value tag_of(size_t window) { return u32((window + 1) << 16); }

}  // namespace

Value pointer_into(size_t window, Value bytes) { return join(Type::I64, bytes, tag_of(window)); }

void Reports::fail_if(const Operation& op, Value condition) const {
  when(condition, [&] { status.store(u32(0), codes.at(&op)); });
}

std::vector<Memory::Element> Memory::locate(Value pointer, const Origins& origins, DType dtype,
                                            Value wanted) const {
  const uint32_t bytes = size_of(dtype);
  std::vector<Element> elements;
  for (size_t i = 0; i < windows_.size(); ++i) {
    if (!origins[i]) continue;
    const Window& window = windows_[i];
    const Value inside =
        wanted && high(pointer) == tag_of(i) && low(pointer) < (Value(window.size) & ~(bytes - 1));
    const Value index = (select(inside, low(pointer), 0) + window.begin) >> std::countr_zero(bytes);
    elements.push_back({{window.binding, dtype}, index, inside});
  }
  return elements;
}

bool Memory::has_vectors(const Origins& origins) const {
  for (size_t i = 0; i < windows_.size(); ++i) {
    if (origins[i] && !windows_[i].has_vectors) return false;
  }
  return true;
}

Origins Memory::aliases_of(const Origins& origins) const {
  Origins aliases;
  for (size_t i = 0; i < windows_.size(); ++i) {
    if (origins[i]) aliases |= windows_[i].aliases;
  }
  return aliases;
}

void Memory::order(const Origins& origins, bool writes) {
  const Origins reached = aliases_of(origins);
  if ((reached & (writes ? unordered.written | unordered.read : unordered.written)).any()) wait(Among::Group);
  (writes ? unordered.written : unordered.read) |= origins;
}

void Memory::wait(Among threads) {
  buffer_barrier(threads);
  unordered = {};
}

}  // namespace anygpu::triton
