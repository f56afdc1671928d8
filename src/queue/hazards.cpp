#include "queue/hazards.h"

namespace anygpu::queue {
namespace {

bool overlaps(const std::vector<Access>& ranges, const Access& access) {
  const auto next = std::ranges::upper_bound(ranges, access.begin, {}, &Access::end);
  return next != ranges.end() && next->begin < access.end;
}

void add(std::vector<Access>& ranges, const Access& access) {
  const auto first = std::ranges::lower_bound(ranges, access.begin, {}, &Access::end);
  const auto last = std::ranges::upper_bound(first, ranges.end(), access.end, {}, &Access::begin);
  if (first == last) {
    ranges.insert(first, access);
    return;
  }
  first->begin = std::min(first->begin, access.begin);
  first->end = std::max(std::prev(last)->end, access.end);
  ranges.erase(first + 1, last);
}

}  // namespace

bool Hazards::needs_barrier(std::span<const Access> accesses) {
  const bool conflicts = std::ranges::any_of(accesses, [&](const Access& access) {
    return overlaps(written_, access) || (access.writes && overlaps(read_, access));
  });
  if (conflicts) {
    read_.clear();
    written_.clear();
  }
  for (const Access& access : accesses) add(access.writes ? written_ : read_, access);
  return conflicts;
}

}  // namespace anygpu::queue
