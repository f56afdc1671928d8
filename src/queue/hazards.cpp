#include "queue/hazards.h"

#include <algorithm>

namespace anygpu::queue {

bool Hazards::Ranges::overlaps(const Access& access) const {
  const auto next = std::ranges::upper_bound(ranges_, access.begin, {}, &Access::end);
  return next != ranges_.end() && next->begin < access.end;
}

void Hazards::Ranges::add(const Access& access) {
  const auto first = std::ranges::lower_bound(ranges_, access.begin, {}, &Access::end);
  const auto last = std::ranges::upper_bound(first, ranges_.end(), access.end, {}, &Access::begin);
  if (first == last) {
    ranges_.insert(first, access);
    return;
  }
  first->begin = std::min(first->begin, access.begin);
  first->end = std::max(std::prev(last)->end, access.end);
  ranges_.erase(first + 1, last);
}

bool Hazards::needs_barrier(std::span<const Access> accesses) {
  const bool conflicts = std::ranges::any_of(accesses, [&](const Access& access) {
    return written_.overlaps(access) || (access.writes && read_.overlaps(access));
  });
  if (conflicts) {
    read_.clear();
    written_.clear();
  }
  for (const Access& access : accesses) (access.writes ? written_ : read_).add(access);
  return conflicts;
}

}  // namespace anygpu::queue
