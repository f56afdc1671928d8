#pragma once

#include <gtest/gtest.h>

#include <random>

#include "arrays.h"
#include "vulkan/targets.h"

// For tests that run the schedules of other families on the first GPU.
namespace anygpu::ops {

// That GPU as each family would use it. A schedule holds all that its kernel takes from the family's row.
inline std::vector<Target> as_each_family() {
  Target web = gpu().target();
  web.tuning = {};
  web.shared_bytes = Target().shared_bytes;
  web.features &= features_used_by(web.tuning);
  std::vector<Target> targets = {web};
  for (const vulkan::Family& family : vulkan::families()) {
    Target& target = targets.emplace_back(gpu().target());
    target.tuning = family.tuning;
    target.features &= features_used_by(family.tuning) & ~(family.has_one_layout ? 0U : kMatrixLayout);
  }
  return targets;
}

// Lavapipe's time to compile grows with the square of the matrices that a kernel loads. So there each
// candidate runs on one problem, and the costly ones skip the others.
inline bool compiles_slowly() { return vulkan::adapter(0).is_software(); }

// The candidates of all those targets, each once.
template <class... Problem>
auto all_candidates(const std::vector<Target>& targets, const Problem&... problem) {
  decltype(candidates(Target(), problem...)) all;
  for (const Target& target : targets) {
    const auto own = candidates(target, problem...);
    EXPECT_NE(std::ranges::find(own, choose(target, problem...)), own.end()) << target.tuning.family;
    for (const auto& schedule : own) {
      if (std::ranges::find(all, schedule) == all.end()) all.push_back(schedule);
    }
  }
  return all;
}

// Whole numbers from `least` to `most`, in `unit`s. Every float dtype holds them.
inline Floats drawn(std::mt19937& bits, int64_t count, int least, int most, float unit = 1) {
  Floats values(count);
  for (float& x : values)
    x = static_cast<float>(least + static_cast<int>(bits() % (most - least + 1))) * unit;
  return values;
}

}  // namespace anygpu::ops
