#include "web/queue.h"

#include "kernels/operand.h"
#include "lang/printers.h"
#include "web/host.h"

namespace anygpu::web {
namespace {

constexpr int64_t kStatusWords = 4;

}  // namespace

Queue::Queue(const lang::Target& target, uint64_t max_allocation)
    : target_(target),
      max_allocation_(max_allocation),
      fusion_(*this, failures_,
              [](Block* block) {
                host_recycle(block);
                delete block;
              }),
      status_(allocate(4 * kStatusWords)) {}

Block* Queue::allocate(uint64_t bytes) {
  if (bytes > max_allocation_) {
    throw queue::OutOfMemory("anygpu is out of memory: a tensor of " + std::to_string(bytes) +
                             " bytes is over this device's limit of " + std::to_string(max_allocation_) +
                             ".");
  }
  auto* block = new Block{{this}, nullptr, bytes};
  host_reserve(block, static_cast<double>(bytes));
  return block;
}

std::shared_ptr<kernels::Storage> Queue::scratch(uint64_t bytes) {
  return {allocate(bytes), [this](Block* block) { fusion_.free(block); }};
}

void Queue::launch(const kernels::Launch& launch) {
  fusion_.make_way(launch.uses(), true);
  if (const std::exception_ptr failure = queue::Failures::among_inputs(launch.uses()))
    std::rethrow_exception(failure);
  // A buffer may be bound only once, so which operands share one is part of the kernel.
  SmallVector<const void*, 8> blocks;
  kernels::Signature key = launch.key();
  lang::Bindings bindings;
  for (const auto& [slot, storage] : launch.buffers()) {
    key.add(bindings[slot] = std::ranges::find(blocks, storage) - blocks.begin());
    if (bindings[slot] == blocks.size()) blocks.push_back(storage);
  }
  key.add(target_.features);
  if (blocks.size() > target_.max_buffers)
    throw lang::Unsupported("the operation needs more buffers than the device binds");
  auto known = kernels_.find(std::string(key.bytes()));
  if (known == kernels_.end()) {
    host_compile(lang::print_wgsl(launch.trace(), bindings).c_str());
    known = kernels_.emplace(key.bytes(), kernels_.size()).first;
  }
  const auto& parameters = launch.parameters();
  host_dispatch(known->second, launch.groups(), parameters.data(), parameters.size(), blocks.data(),
                blocks.size(), static_cast<double>(launch.work()));
}

kernels::Operand Queue::fault(const std::string& message, bool) {
  auto known = std::ranges::find(messages_, message);
  if (known == messages_.end()) known = messages_.insert(known, message);
  return kernels::Operand::fault({.storage = status_, .end = kStatusWords}, known - messages_.begin() + 1);
}

void Queue::flush(const Block* read) {
  fusion_.flush();
  const std::exception_ptr unheard = failures_.take();
  if (const std::exception_ptr failure = read != nullptr ? read->failure : unheard)
    std::rethrow_exception(failure);
}

}  // namespace anygpu::web
