#pragma once

#include "queue/device.h"

namespace anygpu::queue {

// A piece of one of the driver's allocations.
struct Extent {
  std::shared_ptr<Memory> memory;
  uint64_t address = 0, offset = 0, size = 0;
  Extent *before = nullptr, *after = nullptr;
  bool small = false, in_use = false;
};

struct Gauge {
  void add(int64_t amount);

  int64_t current = 0, peak = 0, added = 0, removed = 0;
};

struct MemoryFigures {
  Gauge allocations, allocated_bytes, segments, reserved_bytes;
  int64_t retries = 0, failures = 0;
};

// A caching allocator: best fit within segments, which go back to the driver only on `trim`. A freed extent
// can be reused at once, since the queue orders all commands that touch the same addresses.
class Pool {
 public:
  // Gives a new segment, or throws OutOfMemory.
  using Source = std::function<std::unique_ptr<Memory>(uint64_t bytes)>;

  // Several pools may keep the same figures.
  explicit Pool(Source source, std::shared_ptr<MemoryFigures> figures = std::make_shared<MemoryFigures>())
      : source_(std::move(source)), figures_(std::move(figures)) {}

  // An empty pool with the same source and figures, which takes this one's idle segments before new ones.
  Pool branch();
  // Takes over all that a branch has. What is still in use is recycled here.
  void merge(Pool& branch);

  // The least that an extent of so many bytes takes.
  static uint64_t extent_size(uint64_t bytes);
  // If memory `is_scarce`, a new segment has no room to spare.
  Extent* allocate(uint64_t bytes, bool is_scarce = false);
  // The two halves of freeing: the figures, and the memory.
  void write_off(const Extent& extent);
  void recycle(Extent* extent);
  // A small extent first rests for a while, so that its next user need not wait for its last.
  void recycle_later(Extent* extent);
  // Gives back the segments that are wholly free. The GPU must be done with them.
  void trim();
  // Whether `bytes` would need a new segment, though the pool holds far more than was ever in use. That
  // happens when tensors keep outgrowing their segments.
  bool would_hoard(uint64_t bytes) const;
  MemoryFigures& figures() { return *figures_; }

 private:
  struct BySize {
    bool operator()(Extent* a, Extent* b) const {
      return std::tie(a->size, a->address) < std::tie(b->size, b->address);
    }
  };
  using FreeExtents = std::set<Extent*, BySize>;

  FreeExtents& free_extents(bool small) { return free_[small ? 0 : 1]; }
  Extent* new_segment(uint64_t size, bool small);
  Extent* give_idle_segment(uint64_t size, bool small);
  static void absorb_next(Extent* extent);

  Source source_;
  Pool* trunk_ = nullptr;
  std::array<FreeExtents, 2> free_;
  std::deque<Extent*> resting_;
  std::shared_ptr<MemoryFigures> figures_;
  Gauge in_use_;  // the figures leave out what is pending, and users reset them
};

}  // namespace anygpu::queue
