#include "queue/shared_pool.h"

namespace anygpu::queue {
namespace {

constexpr uint64_t kSharedSegment = 4 << 20;

}  // namespace

std::unique_ptr<Extent> SharedPool::allocate(uint64_t bytes) {
  const uint64_t size = Pool::extent_size(bytes);
  if (size > kSharedSegment / 2) return extent_in(adopt(source_(size)), 0, bytes);
  std::shared_ptr<Memory> segment = unfilled_.lock();
  if (!segment || filled_bytes_ + size > kSharedSegment) {
    unfilled_ = segment = adopt(source_(kSharedSegment));
    filled_bytes_ = 0;
  }
  return extent_in(segment, std::exchange(filled_bytes_, filled_bytes_ + size), bytes);
}

std::unique_ptr<Extent> SharedPool::open(const SharedRange& range) {
  const auto known = segments_.find(range.segment.name);
  const std::shared_ptr<Memory> segment =
      known != segments_.end() ? known->second.lock() : adopt(device_.open(range.segment));
  if (range.offset + Pool::extent_size(range.bytes) > segment->handle.bytes)
    throw std::invalid_argument("a shared tensor lies outside its memory");
  return extent_in(segment, range.offset, range.bytes);
}

std::shared_ptr<Memory> SharedPool::adopt(std::unique_ptr<Memory> segment) {
  const auto count = [this](const Memory& memory, int64_t change) {
    figures_.segments.add(change);
    figures_.reserved_bytes.add(change * static_cast<int64_t>(memory.handle.bytes));
  };
  count(*segment, 1);
  const std::shared_ptr<Memory> kept(segment.release(), [this, count](const Memory* memory) {
    count(*memory, -1);
    segments_.erase(memory->handle.name);
    delete memory;
  });
  segments_[kept->handle.name] = kept;
  return kept;
}

std::unique_ptr<Extent> SharedPool::extent_in(const std::shared_ptr<Memory>& segment, uint64_t offset,
                                              uint64_t bytes) {
  const uint64_t size = Pool::extent_size(bytes);
  figures_.allocations.add(1);
  figures_.allocated_bytes.add(static_cast<int64_t>(size));
  return std::make_unique<Extent>(
      Extent{.memory = segment, .address = segment->address + offset, .offset = offset, .size = size});
}

}  // namespace anygpu::queue
