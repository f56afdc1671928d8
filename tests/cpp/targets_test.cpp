#include "vulkan/targets.h"

#include <gtest/gtest.h>

#include "vulkan/memory.h"

// What is made of the ways in which drivers describe their GPUs.
namespace anygpu::vulkan {
namespace {

constexpr uint32_t kAmd = 0x1002, kIntel = 0x8086;

Description capable(uint32_t vendor, uint32_t narrowest, uint32_t widest) {
  Description gpu;
  gpu.properties.properties.vendorID = vendor;
  gpu.properties11.subgroupSupportedOperations = VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
  gpu.properties11.subgroupSupportedStages = gpu.subgroup_sizes.requiredSubgroupSizeStages =
      VK_SHADER_STAGE_COMPUTE_BIT;
  gpu.subgroup_sizes.minSubgroupSize = narrowest;
  gpu.subgroup_sizes.maxSubgroupSize = gpu.properties11.subgroupSize = widest;
  gpu.subgroups.subgroupSizeControl = gpu.subgroups.computeFullSubgroups = VK_TRUE;
  gpu.features12.vulkanMemoryModel = gpu.features12.vulkanMemoryModelDeviceScope = VK_TRUE;
  gpu.features12.shaderFloat16 = gpu.features.features.shaderFloat64 = VK_TRUE;
  VkPhysicalDeviceVulkan12Properties& floats = gpu.properties12;
  floats.shaderRoundingModeRTEFloat16 = floats.shaderRoundingModeRTEFloat32 =
      floats.shaderRoundingModeRTEFloat64 = VK_TRUE;
  floats.shaderDenormPreserveFloat16 = floats.shaderDenormPreserveFloat64 = VK_TRUE;
  floats.shaderSignedZeroInfNanPreserveFloat16 = VK_TRUE;
  gpu.matrix_shapes.push_back({.MSize = 8,
                               .NSize = 16,
                               .KSize = 16,
                               .AType = VK_COMPONENT_TYPE_FLOAT16_KHR,
                               .BType = VK_COMPONENT_TYPE_FLOAT16_KHR,
                               .CType = VK_COMPONENT_TYPE_FLOAT32_KHR,
                               .ResultType = VK_COMPONENT_TYPE_FLOAT32_KHR,
                               .scope = VK_SCOPE_SUBGROUP_KHR});
  return gpu;
}

TEST(Targets, MatricesServeOnlyWhereTheyPay) {
  Description radeon = capable(kAmd, 32, 64);
  EXPECT_FALSE(target_for(radeon).has(lang::kHalfMatrices));
  radeon.dot_products.integerDotProduct4x8BitPackedMixedSignednessAccelerated = VK_TRUE;
  EXPECT_TRUE(target_for(radeon).has(lang::kHalfMatrices));
  EXPECT_EQ(target_for(radeon).subgroup_size, 32);
  EXPECT_FALSE(target_for(capable(kAmd, 64, 64)).has(lang::kHalfMatrices));
  EXPECT_FALSE(target_for(capable(kIntel, 8, 32)).has(lang::kHalfMatrices));
  EXPECT_TRUE(target_for(capable(kIntel, 16, 32)).has(lang::kHalfMatrices));
}

TEST(Targets, SubgroupsMustBeFullAndMatricesOfAKnownSize) {
  Description gpu = capable(kIntel, 16, 32);
  gpu.subgroup_sizes.requiredSubgroupSizeStages = 0;
  EXPECT_TRUE(target_for(gpu).has(lang::kSubgroups));
  EXPECT_FALSE(target_for(gpu).has(lang::kHalfMatrices));
  gpu.subgroups.computeFullSubgroups = VK_FALSE;
  EXPECT_FALSE(target_for(gpu).has(lang::kSubgroups));
}

TEST(Targets, TiedFloatsGetAModeTogetherOrNotAtAll) {
  Description gpu = capable(kAmd, 32, 64);
  gpu.properties12.denormBehaviorIndependence = VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY;
  gpu.properties12.roundingModeIndependence = VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE;
  EXPECT_TRUE(target_for(gpu).has(lang::kFloat16));
  EXPECT_EQ(target_for(gpu).floats.keeps_subnormals, 16 + 64);
  EXPECT_EQ(target_for(gpu).floats.rounds_to_even, 16 + 32 + 64);
  gpu.properties12.shaderDenormPreserveFloat64 = VK_FALSE;
  EXPECT_FALSE(target_for(gpu).has(lang::kFloat16));
  EXPECT_EQ(target_for(gpu).floats.keeps_subnormals, 0);
  gpu.features.features.shaderFloat64 = VK_FALSE;
  EXPECT_EQ(target_for(gpu).floats.keeps_subnormals, 16);
}

TEST(Targets, KosmicKrispHasApplesTilesWithoutTheHelpForSpirvCross) {
  Description gpu = capable(0x106b, 32, 32);
  gpu.properties12.driverID = kKosmicKrisp;
  EXPECT_STREQ(target_for(gpu).tuning.family, "KosmicKrisp");
  EXPECT_FALSE(target_for(gpu).tuning.through_metal);
  EXPECT_FALSE(target_for(gpu).has(lang::kHalfMatrices));
}

TEST(Memory, ATensorKeepsToTheLimitsOfBuffersToo) {
  constexpr uint64_t kGiB = 1 << 30;
  Description gpu = capable(kAmd, 32, 64);
  gpu.properties11.maxMemoryAllocationSize = 16 * kGiB;
  EXPECT_EQ(gpu.largest_allocation(), 4 * kGiB - (2 << 20));
  gpu.properties12.driverID = VK_DRIVER_ID_AMD_PROPRIETARY;
  EXPECT_EQ(gpu.largest_allocation(), 2 * kGiB);
  gpu.buffers.maxBufferSize = 3 * kGiB;
  EXPECT_EQ(gpu.largest_allocation(), 3 * kGiB);
}

TEST(Memory, DownloadsPreferCachedTypesAndTensorsKeepToTheirHeap) {
  constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
                                  kVisible = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT,
                                  kMapped = kVisible | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  Adapter adapter;
  adapter.memory = {
      4,
      {{kLocal | kMapped, 2}, {kLocal, 0}, {kMapped, 1}, {kVisible | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, 1}}};
  adapter.tensor_heaps = 1;
  EXPECT_EQ(memory_types(adapter, 15, Placement::Device), std::vector{1U});
  EXPECT_EQ(memory_types(adapter, 15, Placement::Download).at(0), 3);
  EXPECT_EQ(memory_types(adapter, 14, Placement::Host), std::vector{2U});
}

}  // namespace
}  // namespace anygpu::vulkan
