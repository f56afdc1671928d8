#include "queue/graph.h"

namespace anygpu::queue {

Graph::~Graph() {
  try {
    stream_.wait(last_replay_);      // the host may write to its pinned memory next
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a lost device runs nothing
  }
  for (Block* block : blocks_) allocator_.release(block);
}

void Graph::add(LaunchRecord record) {
  for (const auto& [slot, storage] : record.buffers) {
    Block* block = &block_of(storage);
    if (!blocks_.insert(block).second) continue;
    ++block->graphs.count;
    const std::shared_ptr<Pool> pool = block->graphs.pool.lock();
    if (pool != pool_) given_.push_back(block), other_pools_.insert(pool);
    if (block->extent != nullptr && block->is_on_host()) on_host_.push_back(block);
  }
  records_.push_back(std::move(record));
}

void Graph::replay(const std::function<void(LaunchRecord&)>& issue) {
  for (LaunchRecord& record : records_) issue(record);
  last_replay_ = stream_.latest();
  for (Block* block : on_host_) block->last_use = last_replay_;
  stream_.submit();
}

bool Graph::writes(const Block& block) const {
  return std::ranges::any_of(records_, [&](const LaunchRecord& record) {
    return std::ranges::any_of(record.uses,
                               [&](const Use& use) { return use.writes && use.storage == &block; });
  });
}

bool Graph::has_lost_inputs() const {
  return std::ranges::any_of(given_, [](const Block* block) { return block->graphs.freed_from.has_value(); });
}

}  // namespace anygpu::queue
