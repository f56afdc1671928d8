#include "queue/graph.h"

namespace anygpu::queue {
namespace {

// Otherwise all that depends on nothing would come first, and the GPU would wait while the host issues it.
constexpr uint32_t kFarthestMove = 8;

// For each launch, the length of the longest chain of earlier ones that it must wait for. Freed memory is
// used again under other storages, so it goes by addresses.
std::vector<uint32_t> levels_of(const std::vector<LaunchRecord>& records) {
  // From its address up to the next one, the first levels at which memory may be read and written.
  struct Free {
    uint32_t to_read = 0, to_write = 0;
  };
  std::map<uint64_t, Free> ranges = {{0, {}}};
  const auto cut = [&](uint64_t address) {
    return ranges.try_emplace(address, std::prev(ranges.upper_bound(address))->second).first;
  };
  const auto ranges_of = [&](const Use& use) {
    return std::ranges::subrange(cut(use.storage->address + use.begin), cut(use.storage->address + use.end));
  };
  std::vector<uint32_t> levels;
  uint32_t highest = kFarthestMove;
  for (const LaunchRecord& record : records) {
    uint32_t& level = levels.emplace_back(highest - kFarthestMove);
    auto uses = record.uses;
    uses.remove_if(std::not_fn(needs_order));
    for (const Use& use : uses) {
      for (const auto& [address, free] : ranges_of(use))
        level = std::max(level, use.writes ? free.to_write : free.to_read);
    }
    highest = std::max(highest, level);
    for (const Use& use : uses) {
      for (auto& [address, free] : ranges_of(use))
        free = {use.writes ? level + 1 : free.to_read, std::max(free.to_write, level + 1)};
    }
  }
  return levels;
}

}  // namespace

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

void Graph::finish() {
  std::map<uint32_t, std::vector<LaunchRecord>> by_level;
  for (size_t i = 0; const uint32_t level : levels_of(records_))
    by_level[level].push_back(std::move(records_[i++]));
  records_.clear();
  for (auto& [level, records] : by_level) std::ranges::move(records, std::back_inserter(records_));
}

void Graph::replay(const std::function<void(LaunchRecord&)>& issue) {
  // An idle GPU starts on the first few, while the host issues the next.
  const bool was_idle = stream_.is_done(stream_.latest());
  for (size_t count = 0; LaunchRecord& record : records_) {
    issue(record);
    ++count;
    if (was_idle && count >= 8 && count <= 64 && std::has_single_bit(count)) stream_.submit();
  }
  end_replay();
}

bool Graph::replay_encoded() {
  std::vector<uint64_t> addresses;
  for (const LaunchRecord& record : records_) {
    for (const auto& [slot, storage] : record.buffers) {
      if (block_of(storage).is_shared || block_of(storage).failure) return false;
      addresses.push_back(storage->address);
    }
  }
  if (!encoded_.commands) encoded_ = stream_.encode(records_), encoded_addresses_ = addresses;
  // Another thread has another place for its faults.
  if (!encoded_.commands || addresses != encoded_addresses_ || !stream_.run(encoded_)) return false;
  end_replay();
  return true;
}

void Graph::end_replay() {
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
