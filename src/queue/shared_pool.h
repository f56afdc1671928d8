#pragma once

#include "queue/pool.h"

namespace anygpu::queue {

// A block's place in memory that several processes have.
struct SharedRange {
  MemoryHandle segment;
  uint64_t offset = 0, bytes = 0;
};

// Memory that other processes can open. Nobody knows when those are done with an extent, so none is ever used
// twice, and the driver frees a segment when the last process lets go of it. Small extents lie together,
// since each segment takes a file descriptor.
class SharedPool {
 public:
  // It keeps the figures of `tensors`, and `source` gives it segments.
  SharedPool(Device& device, Pool::Source source, Pool& tensors)
      : device_(device), source_(std::move(source)), figures_(tensors.figures()) {}

  // Delete these to free them, once the GPU is done with them.
  std::unique_ptr<Extent> allocate(uint64_t bytes);
  std::unique_ptr<Extent> open(const SharedRange& range);

 private:
  std::shared_ptr<Memory> adopt(std::unique_ptr<Memory> segment);
  std::unique_ptr<Extent> extent_in(const std::shared_ptr<Memory>& segment, uint64_t offset, uint64_t bytes);

  Device& device_;
  Pool::Source source_;
  MemoryFigures& figures_;
  std::map<uint64_t, std::weak_ptr<Memory>> segments_;  // by name
  std::weak_ptr<Memory> unfilled_;
  uint64_t filled_bytes_ = 0;
};

}  // namespace anygpu::queue
