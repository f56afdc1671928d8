#include <iomanip>
#include <sstream>

#include "queue/queue.h"

namespace anygpu::queue {
namespace {

// Staging memory in flight; beyond it, the host waits for the GPU.
constexpr uint64_t kMostRetiredBytes = 256 << 20;

std::string mebibytes(uint64_t bytes) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(1) << static_cast<double>(bytes) / (1 << 20) << " MiB";
  return text.str();
}

}  // namespace

Pool::Source Queue::source(vulkan::Placement placement) {
  return [this, placement](uint64_t bytes) {
    // Software drivers promise any amount, and the process is killed when it uses too much.
    const uint64_t reserved =
        placement == vulkan::Placement::Device ? device_pool_.figures().reserved_bytes.current : 0;
    if (reserved + bytes > adapter().memory.memoryHeaps[adapter().heap].size)
      throw vulkan::OutOfMemory("the heap is full");
    auto memory = std::make_shared<vulkan::Memory>(device_, bytes, placement);
    return std::pair(memory, memory->address());
  };
}

Block* Queue::allocate_from(Pool& pool, uint64_t bytes) {
  MemoryFigures& figures = pool.figures();
  const auto failure = [&](const std::string& reason) {
    ++figures.failures;
    return vulkan::OutOfMemory("anygpu is out of memory. Tried to allocate " + mebibytes(bytes) + " on " +
                               adapter().name + ", " + reason + ".");
  };
  const uint64_t limit = adapter().max_allocation;
  if (bytes > limit) throw failure("where one tensor can have at most " + mebibytes(limit));
  try {
    return pool.allocate(bytes);
  } catch (const vulkan::OutOfMemory&) {
    ++figures.retries;
    trim();
  }
  try {
    return pool.allocate(bytes);
  } catch (const vulkan::OutOfMemory&) {
    throw failure("where tensors hold " + mebibytes(figures.allocated_bytes.current) + " of " +
                  mebibytes(adapter().memory_budget(0).second));
  }
}

Block* Queue::allocate(uint64_t bytes) {
  const Lock lock(mutex_);
  Block* block = allocate_from(device_pool_, bytes);
  if (recorder_) recorder_->allocated(*block);
  return block;
}

void Queue::free(Block* block) {
  const Lock lock(mutex_);
  if (recorder_) recorder_->freed(*block);
  device_pool_.write_off(*block);
  fusion_.free(block);
}

std::shared_ptr<kernels::Storage> Queue::scratch(uint64_t bytes) {
  return {allocate(bytes), [this](Block* block) { free(block); }};
}

void Queue::reclaim_host() {
  while (!retired_.empty()) {
    const auto [serial, block] = *retired_.begin();
    if (retired_bytes_ > kMostRetiredBytes) {
      if (serial > commands_.submitted()) submit();
      commands_.wait(serial);
    }
    if (!commands_.is_done(serial)) return;
    retired_bytes_ -= block->size;
    retired_.erase(retired_.begin());
    host_pool_.free(block);
  }
}

Block* Queue::allocate_host(uint64_t bytes) {
  reclaim_host();
  return allocate_from(host_pool_, bytes);
}

void Queue::retire_host(Block* block) {
  retired_.emplace(block->last_use, block);
  retired_bytes_ += block->size;
}

std::byte* Queue::allocate_pinned(uint64_t bytes) {
  const Lock lock(mutex_);
  Block* block = allocate_host(bytes);
  return pinned_.emplace(block->mapped(), block).first->second->mapped();
}

void Queue::free_pinned(const std::byte* data) {
  const Lock lock(mutex_);
  retire_host(pinned_.extract(data).mapped());
}

Block* Queue::find_pinned(const void* data, uint64_t bytes) {
  const auto* first = static_cast<const std::byte*>(data);
  const auto after = pinned_.upper_bound(first);
  if (after == pinned_.begin()) return nullptr;
  Block* block = std::prev(after)->second;
  return first + bytes <= block->mapped() + block->size ? block : nullptr;
}

bool Queue::is_pinned(const void* data) {
  const Lock lock(mutex_);
  return find_pinned(data, 1) != nullptr;
}

void Queue::trim() {
  fusion_.flush();
  submit();
  commands_.wait(commands_.submitted());
  reclaim_host();
  device_pool_.trim();
  host_pool_.trim();
}

void Queue::empty_cache() {
  const Lock lock(mutex_);
  trim();
}

void Queue::with_figures(const std::function<void(MemoryFigures&)>& visit) {
  const Lock lock(mutex_);
  visit(device_pool_.figures());
}

}  // namespace anygpu::queue
