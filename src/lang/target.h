#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace anygpu::lang {

// What a GPU may lack. Apart from kFloat64, each has a stand-in that every GPU can run.
enum Feature : uint32_t {
  kInt64 = 1U << 0,
  kFloat64 = 1U << 1,
  kStorage8 = 1U << 2,
  kStorage16 = 1U << 3,
  kFloat16 = 1U << 4,  // conversions that round to nearest even and keep subnormals
  kSubgroups = 1U << 5,
  kFma = 1U << 6,  // fma rounds once
  kVectors = 1U << 7,
  kFloatAtomics = 1U << 8,
  kHalfMatrices = 1U << 9,  // cooperative matrices of float16, with float32 sums
  kBfloatMatrices = 1U << 10,
};

// The features in a comma-separated list of names. Throws std::invalid_argument on an unknown one.
uint32_t parse_features(std::string_view names);
std::vector<std::string> feature_names(uint32_t features);

// The defaults are WebGPU's.
struct Target {
  uint32_t features = 0;
  uint32_t cores = 32;  // that each run their own workgroups
  uint32_t max_groups = 65535;
  uint32_t max_buffers = 8;  // of one kernel
  uint32_t shared_bytes = 16384;
  uint32_t inline_parameters = 0;  // words of push constants; longer lists go through memory
  uint32_t subgroup_size = 0;
  uint32_t matrix_rows = 0, matrix_columns = 0, matrix_depth = 0;
  bool preserves_specials32 = false;
  bool preserves_specials64 = false;
  bool preserves_subnormals64 = false;

  bool has(Feature feature) const { return (features & feature) != 0; }
};

// A valid operation that this target, or anygpu, has no kernel for.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace anygpu::lang
