#include "kernels/probes.h"
#include "ops/lookup.h"
#include "ops/normalization.h"
#include "ops/reductions.h"
#include "ops/resampling.h"
#include "ops/training.h"
#include "web/calls.h"

#define ANYGPU_NAMED(constant) {#constant, static_cast<int64_t>(constant)}

namespace anygpu::web {

// JavaScript asks for these by name, and so holds no copy of their numbers.
const std::vector<std::pair<const char*, int64_t>>& constants() {
  using namespace ops;
  // clang-format off
  static const std::vector<std::pair<const char*, int64_t>> kConstants = {
      ANYGPU_NAMED(DType::Bool), ANYGPU_NAMED(DType::U8), ANYGPU_NAMED(DType::I8), ANYGPU_NAMED(DType::I16),
      ANYGPU_NAMED(DType::I32), ANYGPU_NAMED(DType::I64), ANYGPU_NAMED(DType::F16), ANYGPU_NAMED(DType::BF16),
      ANYGPU_NAMED(DType::F32),
      ANYGPU_NAMED(Fold::Sum), ANYGPU_NAMED(Fold::Product), ANYGPU_NAMED(Fold::Max), ANYGPU_NAMED(Fold::Min),
      ANYGPU_NAMED(Fold::ArgMax), ANYGPU_NAMED(Fold::ArgMin),
      ANYGPU_NAMED(Combine::Assign), ANYGPU_NAMED(Combine::Add), ANYGPU_NAMED(Combine::Multiply),
      ANYGPU_NAMED(Combine::Max), ANYGPU_NAMED(Combine::Min),
      ANYGPU_NAMED(Softmax::Plain), ANYGPU_NAMED(Softmax::Log), ANYGPU_NAMED(Softmax::Safe),
      ANYGPU_NAMED(Reduce::None), ANYGPU_NAMED(Reduce::Mean), ANYGPU_NAMED(Reduce::Sum),
      ANYGPU_NAMED(Filter::Nearest), ANYGPU_NAMED(Filter::NearestExact), ANYGPU_NAMED(Filter::Linear),
      ANYGPU_NAMED(Filter::Cubic), ANYGPU_NAMED(Filter::SmoothLinear), ANYGPU_NAMED(Filter::SmoothCubic),
      ANYGPU_NAMED(lang::kFloat16), ANYGPU_NAMED(lang::kSubgroups),
      ANYGPU_NAMED(Probe::kInputs), ANYGPU_NAMED(Probe::kOutputs), ANYGPU_NAMED(web::kMostArguments)};
  // clang-format on
  return kConstants;
}

}  // namespace anygpu::web
