#pragma once

#include <array>
#include <functional>
#include <set>

#include "kernels/view.h"
#include "vulkan/commands.h"

namespace anygpu::queue {

struct Pending;

// A piece of one of the driver's allocations.
struct Block : kernels::Storage {
  vulkan::Location at(uint64_t byte) const { return {memory.get(), offset + byte}; }
  std::byte* mapped() const { return memory->mapped() + offset; }

  std::shared_ptr<vulkan::Memory> memory;
  uint64_t offset = 0, size = 0;
  uint64_t bytes = 0;  // as asked for
  Block *before = nullptr, *after = nullptr;
  bool small = false, in_use = false;
  vulkan::Serial last_use = 0;    // kept for host blocks only
  std::vector<Pending*> pending;  // what Fusion holds back that uses it
  bool abandoned = false;         // freed by its owner, but still pending
};

struct Gauge {
  void add(int64_t amount);

  int64_t current = 0, peak = 0, added = 0, removed = 0;
};

struct MemoryFigures {
  Gauge allocations, allocated_bytes, segments, reserved_bytes;
  int64_t retries = 0, failures = 0;
};

// A caching allocator: best fit within segments, which go back to the driver only on request. A freed block
// can be reused at once, since the queue orders all commands that touch the same addresses.
class Pool {
 public:
  // Gives a new segment's memory and address, or throws vulkan::OutOfMemory.
  using Source = std::function<std::pair<std::shared_ptr<vulkan::Memory>, uint64_t>(uint64_t bytes)>;

  Pool(kernels::Launcher* owner, Source source) : owner_(owner), source_(std::move(source)) {}

  Block* allocate(uint64_t bytes);
  void free(Block* block) { write_off(*block), recycle(block); }
  // The two halves of `free`: the figures, and the memory.
  void write_off(const Block& block);
  void recycle(Block* block);
  // Gives back the segments that are wholly free. The GPU must be done with them.
  void trim();
  MemoryFigures& figures() { return figures_; }

 private:
  struct BySize {
    bool operator()(const Block* a, const Block* b) const {
      return std::pair(a->size, a->address) < std::pair(b->size, b->address);
    }
  };
  using FreeBlocks = std::set<Block*, BySize>;

  FreeBlocks& free_blocks(bool small) { return free_[small ? 0 : 1]; }
  Block* new_segment(uint64_t size, bool small);
  static void absorb_next(Block* block);

  kernels::Launcher* owner_;
  Source source_;
  std::array<FreeBlocks, 2> free_;
  MemoryFigures figures_;
};

}  // namespace anygpu::queue
