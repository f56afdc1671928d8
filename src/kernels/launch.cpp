#include "kernels/launch.h"

#include "lang/trace.h"

namespace anygpu::kernels {
namespace {

// Leaves room for the threads of the last group to count past the end.
constexpr int64_t kMaxItems = (int64_t{1} << 32) - (1 << 20);

void check_count(int64_t items) {
  if (items > kMaxItems) throw Unsupported("a kernel cannot count over 2^32 elements");
}

}  // namespace

Quotient settle(Value estimate, Value n, Value size) {
  const Value rest = n - estimate * size, is_short = rest >= size;
  return {select(is_short, estimate + 1, estimate), select(is_short, rest - size, rest)};
}

Launch::Launch(Launcher& launcher, const char* name) : launcher_(launcher), name_(name), key_(name) {
  param(0);
}

Param Launch::count(int64_t items) {
  check_count(items);
  return param(items);
}

Divisor Launch::divisor(int64_t size) {
  return {count(size), param(UINT32_MAX / static_cast<uint32_t>(std::max<int64_t>(size, 1)))};
}

Bound Launch::bind(const View& view, bool writes) {
  expect_owner(launcher_.owner(), *view.storage);
  const uint64_t size = size_of(specialize(view.dtype));
  if (view.end > view.begin) uses_.push_back({view.storage, view.begin * size, view.end * size, writes});
  const uint32_t binding = long_param(view.storage->address).slot;
  buffers_.push_back({binding, view.storage});
  return {{binding, view.dtype}, param(view.offset)};
}

void Launch::submit(int64_t groups, uint32_t group_size, int64_t work, std::function<void(Value)> body) {
  if (groups == 0) return;
  check_count(groups);
  groups_ = groups;
  group_size_ = specialize(group_size);
  work_ = work;
  body_ = std::move(body);
  launcher_.launch(*this);
}

Program Launch::trace() const {
  return lang::trace(target(), group_size_, parameters_.size(), [&] { body_(group_id() + parameter(0)); });
}

Scratch::Scratch(Launcher& launcher, DType dtype, int64_t count, const Dims& strides)
    : storage(launcher.scratch(count * size_of(dtype))), view{storage.get(), dtype, 0, strides, 0, count} {}

}  // namespace anygpu::kernels
