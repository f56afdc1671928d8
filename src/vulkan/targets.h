#pragma once

#include "lang/target.h"
#include "vulkan/description.h"

namespace anygpu::vulkan {

struct Family {
  bool (*has)(const Description& gpu);
  uint32_t matrix_subgroup = 32;  // the size to ask for, where there is a choice
  lang::Tuning tuning;
  // Whether it rounds float32 and float64 to even unasked, and divides more slowly when it is asked.
  bool rounds_unasked = false;
  // Whether to try kMatrixLayout, which no specification promises.
  bool has_one_layout = false;
};

std::span<const Family> families();
const Family& family_of(const Description& gpu);

// The features, limits and tuning that kernels for this GPU are written to.
lang::Target target_for(const Description& gpu);
// Those that the GPU has beside them, which its family's row does not use.
uint32_t untried_features(const Description& gpu);

}  // namespace anygpu::vulkan
