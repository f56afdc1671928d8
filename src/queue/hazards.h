#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace anygpu::queue {

struct Access {
  uint64_t begin, end;
  bool writes;
};

// Decides where barriers go, from the address ranges touched since the last one.
class Hazards {
 public:
  // Notes a command's accesses, and says whether a barrier must come before it.
  bool needs_barrier(std::span<const Access> accesses);

 private:
  // Sorted, disjoint ranges.
  class Ranges {
   public:
    bool overlaps(const Access& access) const;
    void add(const Access& access);
    void clear() { ranges_.clear(); }

   private:
    std::vector<Access> ranges_;
  };

  Ranges read_, written_;
};

}  // namespace anygpu::queue
