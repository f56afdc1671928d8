#include <ATen/autocast_mode.h>

// Autocast, with CUDA's lists of which operators run in which precision.
namespace at::autocast {
namespace {

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
#define ANYGPU_LOWER(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define ANYGPU_FLOAT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define ANYGPU_FLOAT_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define ANYGPU_WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(ANYGPU_LOWER)
  AT_FORALL_FP32(ANYGPU_FLOAT)
  AT_FORALL_FP32_SET_OPT_DTYPE(ANYGPU_FLOAT_RESULT)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
  AT_FORALL_PROMOTE(ANYGPU_WIDEST)
}

}  // namespace
}  // namespace at::autocast
