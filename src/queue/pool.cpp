#include "queue/pool.h"

namespace anygpu::queue {
namespace {

constexpr uint64_t kMiB = 1 << 20;
constexpr uint64_t kAlignment = 512;
// Small blocks have their own segments, so that they never pin a large one.
constexpr uint64_t kLargestSmall = kMiB;

uint64_t round_up(uint64_t bytes, uint64_t unit) { return (bytes + unit - 1) / unit * unit; }

uint64_t segment_size(uint64_t size) {
  if (size <= kLargestSmall) return 4 * kMiB;
  return size < 10 * kMiB ? 32 * kMiB : round_up(size, 2 * kMiB);
}

}  // namespace

void Gauge::add(int64_t amount) {
  current += amount;
  peak = std::max(peak, current);
  (amount > 0 ? added : removed) += std::abs(amount);
}

Block* Pool::new_segment(uint64_t size, bool small) {
  auto [memory, address] = source_(size);
  figures_.segments.add(1);
  figures_.reserved_bytes.add(static_cast<int64_t>(size));
  return new Block{{owner_, address}, std::move(memory), 0, size, 0, nullptr, nullptr, small};
}

Block* Pool::allocate(uint64_t bytes) {
  Block wanted;
  const uint64_t size = wanted.size = round_up(std::max<uint64_t>(bytes, 1), kAlignment);
  const bool small = size <= kLargestSmall;
  FreeBlocks& candidates = free_blocks(small);
  const auto fit = candidates.lower_bound(&wanted);
  Block* block =
      fit == candidates.end() ? new_segment(segment_size(size), small) : candidates.extract(fit).value();
  if (block->size - size >= (small ? kAlignment : kLargestSmall)) {
    auto* rest = new Block{{owner_, block->address + size},
                           block->memory,
                           block->offset + size,
                           block->size - size,
                           0,
                           block,
                           block->after,
                           small};
    if (rest->after != nullptr) rest->after->before = rest;
    block->after = rest;
    block->size = size;
    candidates.insert(rest);
  }
  block->in_use = true;
  block->bytes = bytes;
  figures_.allocations.add(1);
  figures_.allocated_bytes.add(static_cast<int64_t>(block->size));
  return block;
}

void Pool::absorb_next(Block* block) {
  const std::unique_ptr<Block> next(block->after);
  block->size += next->size;
  block->after = next->after;
  if (block->after != nullptr) block->after->before = block;
}

void Pool::write_off(const Block& block) {
  figures_.allocations.add(-1);
  figures_.allocated_bytes.add(-static_cast<int64_t>(block.size));
}

void Pool::recycle(Block* block) {
  block->in_use = block->abandoned = false;
  FreeBlocks& blocks = free_blocks(block->small);
  if (block->after != nullptr && !block->after->in_use) {
    blocks.erase(block->after);
    absorb_next(block);
  }
  if (block->before != nullptr && !block->before->in_use) {
    block = block->before;
    blocks.erase(block);
    absorb_next(block);
  }
  blocks.insert(block);
}

void Pool::trim() {
  for (FreeBlocks& blocks : free_) {
    for (auto it = blocks.begin(); it != blocks.end();) {
      if ((*it)->before != nullptr || (*it)->after != nullptr) {
        ++it;
        continue;
      }
      const std::unique_ptr<Block> segment(*it);
      it = blocks.erase(it);
      figures_.segments.add(-1);
      figures_.reserved_bytes.add(-static_cast<int64_t>(segment->size));
    }
  }
}

}  // namespace anygpu::queue
