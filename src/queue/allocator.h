#pragma once

#include <chrono>

#include "queue/shared_pool.h"
#include "queue/stream.h"

namespace anygpu::queue {

// A device's memory, in a pool for each placement.
class Allocator {
 public:
  // `finish` waits for all work, held back or not.
  Allocator(Device& device, Stream& stream, kernels::Launcher& owner, std::function<void()> finish);

  // Throws OutOfMemory, but only after giving all that it caches back to the driver.
  Block* allocate(uint64_t bytes, Placement placement, const std::shared_ptr<Pool>& graph_pool = nullptr);
  // The two halves of `free`: the figures, and the memory.
  void write_off(const Block& block, Placement placement) { pool(placement).write_off(*block.extent); }
  void recycle(Block* block, Placement placement);
  void free(Block* block, Placement placement) { write_off(*block, placement), recycle(block, placement); }
  // Frees a Host block once the batch of its last use is done.
  void retire(Block* block);

  // A replay writes to what its capture freed, so captures have pools of their own. One lasts for as long as
  // a graph has it.
  std::shared_ptr<Pool> graph_pool(uint64_t number);
  // A graph is done with a block, which may have been freed meanwhile.
  void release(Block* block);

  // Before an allocation fails, each `give_way` is asked to free its owner's memory, and says if it has.
  void add_expendable(const void* owner, std::function<bool()> give_way) {
    expendables_[owner] = std::move(give_way);
  }
  void remove_expendable(const void* owner) { expendables_.erase(owner); }

  // Moves a block, with its contents, to where other processes can open it. Nothing may be held back for it.
  void share(Block& block);
  Block* open_shared(const SharedRange& range);

  std::byte* allocate_pinned(uint64_t bytes);
  void free_pinned(const std::byte* data) { retire(pinned_.extract(data).mapped()); }
  // The block that holds all those bytes, if any does.
  Block* find_pinned(const void* data, uint64_t bytes) const;

  void empty_cache();
  // The most that tensors and their cache may take from the driver.
  void set_limit(uint64_t bytes) { limit_ = bytes; }
  uint64_t limit() const { return limit_; }
  MemoryFigures& figures() { return pool(Placement::Device).figures(); }

 private:
  Pool& pool(Placement placement) { return pools_[static_cast<size_t>(placement)]; }
  Pool::Source source(Placement placement);
  // Tries `attempt(is_scarce)` again after emptying the cache, and explains a second failure.
  template <class Attempt>
  auto insist(uint64_t bytes, MemoryFigures& figures, const Attempt& attempt);
  Extent* take(uint64_t bytes, Pool& pool, bool may_trim);
  bool drop_expendables();
  Block* shared_block(uint64_t bytes, const std::function<std::unique_ptr<Extent>()>& attempt);
  bool budget_has_shrunk();
  void reclaim();

  Device& device_;
  Device::Properties properties_;
  Stream& stream_;
  kernels::Launcher& owner_;
  std::function<void()> finish_;
  std::array<Pool, 3> pools_;
  SharedPool shared_;
  std::map<uint64_t, std::weak_ptr<Pool>> graph_pools_;
  std::map<const void*, std::function<bool()>> expendables_;
  std::map<const std::byte*, Block*> pinned_;
  std::multimap<Serial, Block*> retired_;
  uint64_t retired_bytes_ = 0, limit_ = UINT64_MAX;
  std::chrono::steady_clock::time_point next_budget_check_;
};

}  // namespace anygpu::queue
