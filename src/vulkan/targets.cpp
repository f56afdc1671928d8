#include "vulkan/targets.h"

#include "lang/group.h"
#include "queue/settings.h"

#include <thread>

namespace anygpu::vulkan {
namespace {

uint32_t widths(VkBool32 half, VkBool32 single, VkBool32 wide) { return 16 * half + 32 * single + 64 * wide; }

// The floats to declare a mode for. Those that the driver ties together get it all, or not at all.
uint32_t declarable(uint32_t wanted, uint32_t offered, uint32_t existing,
                    VkShaderFloatControlsIndependence independence) {
  uint32_t tied = 0;
  if (independence != VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL)
    tied = existing & (independence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE ? ~0U : ~32U);
  return (wanted & offered & existing & ~tied) | ((tied & ~offered) == 0 ? tied : 0);
}

// Rounding is declared for float32 too, since Adreno otherwise truncates integers that it converts.
lang::FloatControls float_controls(const Description& gpu, const Family& family) {
  const VkPhysicalDeviceVulkan12Properties& all = gpu.properties12;
  const uint32_t existing =
      widths(gpu.features12.shaderFloat16, VK_TRUE, gpu.features.features.shaderFloat64);
  return {
      existing & widths(all.shaderSignedZeroInfNanPreserveFloat16, all.shaderSignedZeroInfNanPreserveFloat32,
                        all.shaderSignedZeroInfNanPreserveFloat64),
      declarable(16 + 64,
                 widths(all.shaderDenormPreserveFloat16, all.shaderDenormPreserveFloat32,
                        all.shaderDenormPreserveFloat64),
                 existing, all.denormBehaviorIndependence),
      declarable(family.rounds_unasked ? 16 : existing,
                 widths(all.shaderRoundingModeRTEFloat16, all.shaderRoundingModeRTEFloat32,
                        all.shaderRoundingModeRTEFloat64),
                 existing, all.roundingModeIndependence)};
}

// Takes the largest shape that the tiles can use, for float16, and for bfloat16 if that has the same.
void add_matrices(const Description& gpu, lang::Target& target) {
  const auto& sizes = gpu.subgroup_sizes;
  const bool size_is_known = sizes.minSubgroupSize == sizes.maxSubgroupSize ||
                             (sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0;
  if (!target.has(lang::kSubgroups) || !size_is_known || !gpu.features12.vulkanMemoryModel ||
      !gpu.features12.vulkanMemoryModelDeviceScope || !gpu.features12.shaderFloat16 ||
      target.subgroup_size < 8 || target.subgroup_size > 64) {
    return;
  }
  const auto offers = [&](VkComponentTypeKHR type, uint32_t rows, uint32_t columns, uint32_t depth) {
    return std::ranges::any_of(gpu.matrix_shapes, [&](const auto& shape) {
      return shape.MSize == rows && shape.NSize == columns && shape.KSize == depth && shape.AType == type &&
             shape.BType == type && shape.CType == VK_COMPONENT_TYPE_FLOAT32_KHR &&
             shape.ResultType == shape.CType && shape.scope == VK_SCOPE_SUBGROUP_KHR;
    });
  };
  for (const auto& [rows, columns, depth] : {std::array{16U, 16U, 16U}, {8, 16, 16}, {8, 8, 16}, {8, 8, 8}}) {
    // The tiles give each subgroup at least 16 sums a thread, and whole matrices.
    if (!offers(VK_COMPONENT_TYPE_FLOAT16_KHR, rows, columns, depth) ||
        rows * columns > 16 * target.subgroup_size)
      continue;
    std::tie(target.matrix_rows, target.matrix_columns, target.matrix_depth) = std::tie(rows, columns, depth);
    target.features |= lang::kHalfMatrices | lang::kMatrixSubnormals;
    if (gpu.bfloat.shaderBFloat16CooperativeMatrix &&
        offers(VK_COMPONENT_TYPE_BFLOAT16_KHR, rows, columns, depth))
      target.features |= lang::kBfloatMatrices;
    if (columns == depth && rows * columns == lang::kMatrixShare * target.subgroup_size &&
        (gpu.properties11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_VOTE_BIT) != 0)
      target.features |= lang::kMatrixElements | lang::kMatrixLayout;
    return;
  }
}

uint32_t count_cores(const Description& gpu) {
  if (gpu.basics().deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU)
    return std::max(std::thread::hardware_concurrency(), 1U);
  const uint32_t reported = gpu.nvidia.shaderSMCount + gpu.amd.activeComputeUnitCount;
  const uint32_t usual = gpu.is_integrated() ? 8 : 32;
  return reported > 0 ? reported : usual;
}

// With ANYGPU_TEST_FAMILY, a GPU starts from another family's row, as an unknown one would.
const Family& played_family(const Description& gpu) {
  const std::string_view name = queue::setting("ANYGPU_TEST_FAMILY");
  const auto named =
      std::ranges::find_if(families(), [&](const Family& one) { return one.tuning.family == name; });
  return named != families().end() ? *named : family_of(gpu);
}

// With all the features that the GPU has.
lang::Target widest_target(const Description& gpu) {
  const VkPhysicalDeviceLimits& limits = gpu.basics().limits;
  const Family& family = family_of(gpu);
  lang::Target target = {
      .features = lang::kVectors | lang::kFma,
      .is_web = false,
      .cores = count_cores(gpu),
      .max_groups = limits.maxComputeWorkGroupCount[0],
      .max_threads = std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
      .max_subgroups = gpu.subgroup_sizes.maxComputeWorkgroupSubgroups,
      .max_buffers = UINT32_MAX,
      .shared_bytes = limits.maxComputeSharedMemorySize,
      .inline_parameters = std::min(limits.maxPushConstantsSize, 256U) / 4,
      .subgroup_size = std::clamp(family.matrix_subgroup, gpu.subgroup_sizes.minSubgroupSize,
                                  gpu.subgroup_sizes.maxSubgroupSize),
      .largest_subgroup = gpu.subgroup_sizes.maxSubgroupSize,
      .is_lavapipe = gpu.properties12.driverID == VK_DRIVER_ID_MESA_LLVMPIPE,
      .floats = float_controls(gpu, family),
      .tuning = family.tuning};
  const Family& played = played_family(gpu);
  target.tuning.family = played.tuning.family;
  target.take_row(played.tuning);
  const auto offer = [&](lang::Feature feature, auto... present) {
    if ((present && ...)) target.features |= feature;
  };
  offer(lang::kInt64, gpu.features.features.shaderInt64);
  offer(lang::kFloat64, gpu.features.features.shaderFloat64);
  offer(lang::kFloatAtomics, gpu.atomics.shaderBufferFloat32AtomicAdd);
  offer(lang::kStorage8, gpu.features12.storageBuffer8BitAccess);
  offer(lang::kStorage16, gpu.features11.storageBuffer16BitAccess);
  offer(lang::kFloat16,
        target.floats.keeps_specials & target.floats.keeps_subnormals & target.floats.rounds_to_even & 16);
  offer(lang::kBfloat16, gpu.bfloat.shaderBFloat16Type);
  offer(lang::kHalfDots, gpu.float_dots.shaderMixedFloatDotProductFloat16AccFloat32,
        gpu.features12.shaderFloat16);
  offer(lang::kBfloatDots, gpu.float_dots.shaderMixedFloatDotProductBFloat16Acc,
        gpu.bfloat.shaderBFloat16Type);
  offer(lang::kSubgroups, gpu.properties11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT,
        gpu.properties11.subgroupSupportedStages & VK_SHADER_STAGE_COMPUTE_BIT,
        gpu.subgroups.subgroupSizeControl, gpu.subgroups.computeFullSubgroups, target.largest_subgroup);
  add_matrices(gpu, target);
  return target;
}

}  // namespace

uint32_t untried_features(const Description& gpu) {
  const Family& family = played_family(gpu);
  return widest_target(gpu).features &
         (~lang::features_used_by(family.tuning) | (family.has_one_layout ? 0U : lang::kMatrixLayout));
}

lang::Target target_for(const Description& gpu) {
  lang::Target target = widest_target(gpu);
  target.features &= ~untried_features(gpu);
  return target;
}

}  // namespace anygpu::vulkan
