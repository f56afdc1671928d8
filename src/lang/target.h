#pragma once

#include "lang/tuning.h"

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
  kBfloat16 = 1U << 11,          // conversions, as for kFloat16
  kMatrixElements = 1U << 12,    // each thread can get at its share of a matrix of sums
  kMatrixLayout = 1U << 13,      // that share lies as the thread's share of a left factor does
  kMatrixSubnormals = 1U << 14,  // float16 matrices keep them, which gives bfloat16 a way onto those
  kHalfDots = 1U << 15,          // the dot product of two pairs, added to a float32
  kBfloatDots = 1U << 16,
};

constexpr uint32_t kAllOfMatrices =
    kHalfMatrices | kBfloatMatrices | kMatrixElements | kMatrixLayout | kMatrixSubnormals;
constexpr uint32_t kDots = kHalfDots | kBfloatDots;

// All but those that a row of tuning turns off. Only a variation that `tune` tries has dot products.
constexpr uint32_t features_used_by(const Tuning& tuning) {
  if (tuning.products.matrix_sums == 0) return ~(kAllOfMatrices | kDots);
  return tuning.attention.matrix_registers == 0 ? ~(kMatrixElements | kMatrixLayout | kDots) : ~kDots;
}

// The features in a comma-separated list of names. Throws std::invalid_argument on an unknown one.
uint32_t parse_features(std::string_view names);
std::vector<std::string> feature_names(uint32_t features);

// The floats that each of Vulkan's controls is declared for, as a sum of their widths: 16, 32 and 64.
struct FloatControls {
  uint32_t keeps_specials = 0, keeps_subnormals = 0, rounds_to_even = 0;
};

// The defaults are WebGPU's.
struct Target {
  uint32_t features = kVectors;
  // Whether kernels become WGSL. A browser must fetch and compile them, and gives each buffer one type.
  bool is_web = true;
  uint32_t cores = 32;  // that each run their own workgroups
  uint32_t max_groups = 65535;
  uint32_t max_threads = 256;  // of a group
  uint32_t max_subgroups = 0;  // of a group with cooperative matrices
  uint32_t max_buffers = 8;    // of one kernel
  uint32_t shared_bytes = 16384;
  uint32_t inline_parameters = 0;  // words of push constants; longer lists go through memory
  // Of kernels with cooperative matrices; the driver chooses for the others. On the web, the least there may
  // be.
  uint32_t subgroup_size = 0;
  uint32_t largest_subgroup = 0;
  uint32_t matrix_rows = 0, matrix_columns = 0, matrix_depth = 0;
  bool is_lavapipe = false;
  FloatControls floats;
  Tuning tuning;

  bool has(Feature feature) const { return (features & feature) != 0; }
  // Takes another family's choices, and keeps the quirks of its own driver.
  void take_row(const Tuning& row) {
    tuning.products = row.products;
    tuning.attention = row.attention;
    tuning.has_spare_registers = row.has_spare_registers;
  }
};

// A valid operation that this target, or anygpu, has no kernel for.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};
constexpr const char* kNoFloat64 = "this GPU has no float64";

}  // namespace anygpu::lang
