#pragma once

#include "standard.h"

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
  std::vector<Access> read_, written_;  // sorted and disjoint
};

}  // namespace anygpu::queue
