#include "queue/pool.h"

namespace anygpu::queue {
namespace {

constexpr uint32_t kMiB = 1 << 20;
constexpr uint64_t kAlignment = 512;
// Small extents have their own segments, so that they never pin a large one.
constexpr uint64_t kLargestSmall = kMiB;

uint64_t round_up(uint64_t bytes, uint64_t unit) { return (bytes + unit - 1) / unit * unit; }

uint64_t segment_size(uint64_t size, bool is_scarce) {
  if (is_scarce) return round_up(size, 2 * kMiB);
  if (size <= kLargestSmall) return 4 * kMiB;
  return size < 10 * kMiB ? 32 * kMiB : round_up(size, 2 * kMiB);
}

bool is_whole_segment(const Extent* extent) { return extent->before == nullptr && extent->after == nullptr; }

}  // namespace

void Gauge::add(int64_t amount) {
  current += amount;
  peak = std::max(peak, current);
  (amount > 0 ? added : removed) += std::abs(amount);
}

Extent* Pool::give_idle_segment(uint64_t size, bool small) {
  FreeExtents& extents = free_extents(small);
  const auto idle = std::ranges::find_if(extents, [&](const Extent* extent) {
    return is_whole_segment(extent) && extent->size >= size && extent->size <= 2 * size;
  });
  return idle == extents.end() ? nullptr : extents.extract(idle).value();
}

Extent* Pool::new_segment(uint64_t size, bool small) {
  if (Extent* idle = trunk_ != nullptr ? trunk_->give_idle_segment(size, small) : nullptr) return idle;
  const std::shared_ptr<Memory> memory = source_(size);
  figures_->segments.add(1);
  figures_->reserved_bytes.add(static_cast<int64_t>(size));
  return new Extent{.memory = memory, .address = memory->address, .size = size, .small = small};
}

uint64_t Pool::extent_size(uint64_t bytes) { return round_up(std::max<uint64_t>(bytes, 1), kAlignment); }

Extent* Pool::allocate(uint64_t bytes, bool is_scarce) {
  Extent wanted;
  const uint64_t size = wanted.size = extent_size(bytes);
  const bool small = size <= kLargestSmall;
  FreeExtents& candidates = free_extents(small);
  const auto fit = candidates.lower_bound(&wanted);
  auto node = candidates.extract(
      fit != candidates.end() ? fit
                              : candidates.insert(new_segment(segment_size(size, is_scarce), small)).first);
  Extent* extent = node.value();
  if (extent->size - size >= (small ? kAlignment : kLargestSmall)) {
    Extent* rest = node.value() = new Extent(*extent);
    rest->address += size, rest->offset += size, rest->size -= size, rest->before = extent;
    if (rest->after != nullptr) rest->after->before = rest;
    extent->after = rest;
    extent->size = size;
    candidates.insert(std::move(node));
  }
  extent->in_use = true;
  in_use_.add(static_cast<int64_t>(extent->size));
  figures_->allocations.add(1);
  figures_->allocated_bytes.add(static_cast<int64_t>(extent->size));
  return extent;
}

bool Pool::would_hoard(uint64_t bytes) const {
  const FreeExtents& large = free_[1];
  if (bytes <= kLargestSmall || large.empty() || (*large.rbegin())->size >= bytes) return false;
  const auto size = static_cast<int64_t>(bytes);
  const int64_t needed = std::max(in_use_.peak, in_use_.current + size);
  return figures_->reserved_bytes.current + size > needed + needed / 2 + int64_t{128} * kMiB &&
         std::ranges::any_of(large, is_whole_segment);
}

void Pool::absorb_next(Extent* extent) {
  const std::unique_ptr<Extent> next(extent->after);
  extent->size += next->size;
  extent->after = next->after;
  if (extent->after != nullptr) extent->after->before = extent;
}

void Pool::write_off(const Extent& extent) {
  figures_->allocations.add(-1);
  figures_->allocated_bytes.add(-static_cast<int64_t>(extent.size));
}

void Pool::recycle(Extent* extent) {
  extent->in_use = false;
  in_use_.add(-static_cast<int64_t>(extent->size));
  FreeExtents& extents = free_extents(extent->small);
  if (extent->after != nullptr && !extent->after->in_use) {
    extents.erase(extent->after);
    absorb_next(extent);
  }
  if (extent->before != nullptr && !extent->before->in_use) {
    extent = extent->before;
    extents.erase(extent);
    absorb_next(extent);
  }
  extents.insert(extent);
}

void Pool::recycle_later(Extent* extent) {
  constexpr uint64_t kLargestResting = 32 << 10, kMostResting = 32;
  if (extent->size > kLargestResting) return recycle(extent);
  resting_.push_back(extent);
  if (resting_.size() > kMostResting) recycle(resting_.front()), resting_.pop_front();
}

Pool Pool::branch() {
  Pool branch(source_, figures_);
  branch.trunk_ = this;
  return branch;
}

void Pool::merge(Pool& branch) {
  for (Extent* extent : std::exchange(branch.resting_, {})) branch.recycle(extent);
  in_use_.add(branch.in_use_.current);
  for (size_t i = 0; i < free_.size(); ++i) free_[i].merge(branch.free_[i]);
}

void Pool::trim() {
  for (FreeExtents& extents : free_) {
    std::erase_if(extents, [&](Extent* extent) {
      const std::unique_ptr<Extent> segment(is_whole_segment(extent) ? extent : nullptr);
      if (segment)
        figures_->segments.add(-1), figures_->reserved_bytes.add(-static_cast<int64_t>(segment->size));
      return segment != nullptr;
    });
  }
}

}  // namespace anygpu::queue
