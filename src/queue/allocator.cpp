#include "queue/allocator.h"

#include <iomanip>

#include "queue/settings.h"

namespace anygpu::queue {
namespace {

// Staging memory in flight; beyond it, the host waits for the GPU.
constexpr uint64_t kMostRetiredBytes = 256 << 20;

// Asking the driver for its budget may cost as much as hundreds of operators, so it gets a share of the time.
constexpr std::chrono::milliseconds kBudgetCheckInterval(100);
constexpr int kTimeOverBudgetChecks = 1000;

std::string readable(uint64_t bytes) {
  if (bytes < 1 << 20) return std::to_string(bytes) + " bytes";
  std::ostringstream text;
  text << std::fixed << std::setprecision(1) << static_cast<double>(bytes) / (1 << 20) << " MiB";
  return text.str();
}

}  // namespace

Allocator::Allocator(Device& device, Stream& stream, kernels::Launcher& owner, std::function<void()> finish)
    : device_(device),
      properties_(device.properties()),
      stream_(stream),
      owner_(owner),
      finish_(std::move(finish)),
      pools_{Pool(source(Placement::Device)), Pool(source(Placement::Host)),
             Pool(source(Placement::Download))},
      shared_(device, source(Placement::Shared), pool(Placement::Device)) {
  // Downloads must still work when tensors have taken all the memory.
  pool(Placement::Download).allocate(1);
}

Pool::Source Allocator::source(Placement placement) {
  return [this, placement](uint64_t bytes) {
    if (holds_tensors(placement) && figures().reserved_bytes.current + bytes > limit_)
      throw OutOfMemory("the process's limit is reached");
    return device_.allocate(bytes, placement);
  };
}

template <class Attempt>
auto Allocator::insist(uint64_t bytes, MemoryFigures& figures, const Attempt& attempt) {
  const auto failure = [&](const std::string& reason) {
    ++figures.failures;
    // Scripts for CUDA recover by looking for its words.
    const std::string as_cuda = setting("_ANYGPU_AS_CUDA").empty() ? "" : "CUDA out of memory: ";
    return OutOfMemory(as_cuda + "anygpu is out of memory. Tried to allocate " + readable(bytes) + " on " +
                       properties_.name + ", " + reason + ".");
  };
  if (bytes > properties_.max_allocation)
    throw failure("where one tensor can have at most " + readable(properties_.max_allocation));
  try {
    return attempt(false);
  } catch (const OutOfMemory&) {
    ++figures.retries;
    empty_cache();
  }
  try {
    return attempt(true);
  } catch (const OutOfMemory&) {
    if (drop_expendables()) return insist(bytes, figures, attempt);
    throw failure("where tensors hold " + readable(figures.allocated_bytes.current) + " of " +
                  readable(std::min(limit_, device_.total_memory())) + ". Another " +
                  readable(figures.reserved_bytes.current - figures.allocated_bytes.current) +
                  " is reserved but unused, in blocks that tensors partly fill");
  }
}

bool Allocator::drop_expendables() {
  bool has_freed = false;
  for (const auto& [owner, give_way] : expendables_) has_freed |= give_way();
  return has_freed;
}

Extent* Allocator::take(uint64_t bytes, Pool& pool, bool may_trim) {
  if (may_trim && budget_has_shrunk()) {
    stream_.wait(stream_.latest());
    reclaim();
    for (Pool& one : pools_) one.trim();
  } else if (may_trim && pool.would_hoard(bytes)) {
    stream_.wait(stream_.latest());
    pool.trim();
  }
  return insist(bytes, pool.figures(), [&](bool is_scarce) { return pool.allocate(bytes, is_scarce); });
}

// A program in a steady state asks the driver for nothing, while another may need the memory that it caches.
bool Allocator::budget_has_shrunk() {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_budget_check_) return false;
  const bool is_over = device_.is_over_budget();
  const auto cost = std::chrono::steady_clock::now() - now;
  next_budget_check_ =
      now + std::clamp<std::chrono::nanoseconds>(kTimeOverBudgetChecks * cost, kBudgetCheckInterval,
                                                 10 * kBudgetCheckInterval);
  return is_over;
}

Block* Allocator::allocate(uint64_t bytes, Placement placement, const std::shared_ptr<Pool>& graph_pool) {
  if (placement == Placement::Host) reclaim();
  Extent* extent = take(bytes, graph_pool ? *graph_pool : pool(placement), !graph_pool);
  return new Block{{&owner_, extent->address}, extent, bytes, 0, 0, {}, {}, {.pool = graph_pool}};
}

void Allocator::recycle(Block* block, Placement placement) {
  auto& graphs = block->graphs;
  if (const std::shared_ptr<Pool> own = graphs.pool.lock(); own && block->extent != nullptr)
    own->recycle_later(std::exchange(block->extent, nullptr));
  if (graphs.count > 0) {
    graphs.freed_from = placement;
    return;
  }
  if (block->is_shared) delete std::exchange(block->extent, nullptr);
  if (block->extent != nullptr) pool(placement).recycle(block->extent);
  stream_.forget(block);
}

void Allocator::release(Block* block) {
  if (--block->graphs.count == 0 && block->graphs.freed_from)
    recycle(block, block->graphs.freed_from.value());
}

std::shared_ptr<Pool> Allocator::graph_pool(uint64_t number) {
  if (std::shared_ptr<Pool> known = graph_pools_[number].lock()) return known;
  const std::shared_ptr<Pool> fresh(new Pool(pool(Placement::Device).branch()), [this, number](Pool* branch) {
    pool(Placement::Device).merge(*branch);
    graph_pools_.erase(number);
    delete branch;
  });
  graph_pools_[number] = fresh;
  return fresh;
}

void Allocator::share(Block& block) {
  const auto discard = [this](Block* spare) { free(spare, Placement::Device); };
  const std::unique_ptr<Block, decltype(discard)> spare(
      shared_block(block.bytes, [&] { return shared_.allocate(block.bytes); }), discard);
  stream_.copy(*spare, 0, block, 0, block.bytes);
  std::swap(block.address, spare->address);
  std::swap(block.extent, spare->extent);
  std::swap(block.graphs.pool, spare->graphs.pool);
  std::swap(block.is_shared, spare->is_shared);
}

Block* Allocator::open_shared(const SharedRange& range) {
  return shared_block(range.bytes, [&] { return shared_.open(range); });
}

Block* Allocator::shared_block(uint64_t bytes, const std::function<std::unique_ptr<Extent>()>& attempt) {
  Extent* extent = insist(bytes, figures(), [&](bool) { return attempt(); }).release();
  auto* block = new Block{{&owner_, extent->address}, extent, bytes};
  block->is_shared = true;
  return block;
}

void Allocator::retire(Block* block) {
  retired_.emplace(block->last_use, block);
  retired_bytes_ += block->extent->size;
}

void Allocator::reclaim() {
  while (!retired_.empty()) {
    const auto [serial, block] = *retired_.begin();
    if (retired_bytes_ > kMostRetiredBytes) stream_.wait(serial);
    if (!stream_.is_done(serial)) return;
    retired_bytes_ -= block->extent->size;
    retired_.erase(retired_.begin());
    free(block, Placement::Host);
  }
}

std::byte* Allocator::allocate_pinned(uint64_t bytes) {
  Block* block = allocate(bytes, Placement::Host);
  return pinned_.emplace(block->mapped(), block).first->second->mapped();
}

Block* Allocator::find_pinned(const void* data, uint64_t bytes) const {
  const auto* first = static_cast<const std::byte*>(data);
  const auto after = pinned_.upper_bound(first);
  if (after == pinned_.begin()) return nullptr;
  Block* block = std::prev(after)->second;
  return first + bytes <= block->mapped() + block->extent->size ? block : nullptr;
}

void Allocator::empty_cache() {
  finish_();
  reclaim();
  for (Pool& one : pools_) one.trim();
}

}  // namespace anygpu::queue
