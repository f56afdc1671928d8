#include "vulkan/logical_device.h"

namespace anygpu::vulkan {
namespace {

VkDevice create(const Adapter& adapter) {
  const auto has = [&](lang::Feature feature) { return VkBool32{adapter.target.has(feature)}; };
  VkPhysicalDeviceVulkan12Features features12 = {
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
      .storageBuffer8BitAccess = has(lang::kStorage8),
      .shaderFloat16 = has(lang::kFloat16) | has(lang::kHalfMatrices) | has(lang::kHalfDots),
      .timelineSemaphore = VK_TRUE,
      .bufferDeviceAddress = VK_TRUE,
      .vulkanMemoryModel = has(lang::kHalfMatrices),
      .vulkanMemoryModelDeviceScope = has(lang::kHalfMatrices)};
  VkPhysicalDeviceVulkan11Features features11 = {
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
      .pNext = &features12,
      .storageBuffer16BitAccess = has(lang::kStorage16)};
  const VkPhysicalDeviceFeatures features = {.shaderFloat64 = has(lang::kFloat64),
                                             .shaderInt64 = has(lang::kInt64)};
  std::vector<const char*> extensions;
  for (const char* name : {"VK_KHR_portability_subset", VK_EXT_MEMORY_BUDGET_EXTENSION_NAME}) {
    if (lists(adapter.extensions, name)) extensions.push_back(name);
  }
  if (adapter.can_share) extensions.push_back(VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME);
  VkPhysicalDeviceShaderBfloat16FeaturesKHR bfloat = {
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_BFLOAT16_FEATURES_KHR,
      .shaderBFloat16Type = VK_TRUE,
      .shaderBFloat16CooperativeMatrix = has(lang::kBfloatMatrices)};
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices = {
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR,
      .cooperativeMatrix = VK_TRUE};
  VkPhysicalDeviceSubgroupSizeControlFeatures subgroups = {
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES,
      .subgroupSizeControl = VK_TRUE,
      .computeFullSubgroups = VK_TRUE};
  if (has(lang::kSubgroups)) {
    features12.pNext = &subgroups;
    extensions.push_back(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME);
  }
  if (has(lang::kHalfMatrices)) {
    subgroups.pNext = &matrices;
    extensions.push_back(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
  }
  VkPhysicalDeviceShaderAtomicFloatFeaturesEXT atomics = {
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_ATOMIC_FLOAT_FEATURES_EXT,
      .pNext = &features12,
      .shaderBufferFloat32AtomicAdd = VK_TRUE};
  if (has(lang::kFloatAtomics)) {
    features11.pNext = &atomics;
    extensions.push_back(VK_EXT_SHADER_ATOMIC_FLOAT_EXTENSION_NAME);
  }
  if (has(lang::kBfloat16) || has(lang::kBfloatMatrices)) {
    bfloat.pNext = std::exchange(features11.pNext, &bfloat);
    extensions.push_back(VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME);
  }
  VkPhysicalDeviceShaderMixedFloatDotProductFeaturesVALVE dots = {
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_MIXED_FLOAT_DOT_PRODUCT_FEATURES_VALVE,
      .shaderMixedFloatDotProductFloat16AccFloat32 = has(lang::kHalfDots),
      .shaderMixedFloatDotProductBFloat16Acc = has(lang::kBfloatDots)};
  if (has(lang::kHalfDots) || has(lang::kBfloatDots)) {
    dots.pNext = std::exchange(features11.pNext, &dots);
    extensions.push_back(VK_VALVE_SHADER_MIXED_FLOAT_DOT_PRODUCT_EXTENSION_NAME);
  }
  const float priority = 1;
  const VkDeviceQueueCreateInfo queue = {.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                         .queueFamilyIndex = adapter.queue_family,
                                         .queueCount = 1,
                                         .pQueuePriorities = &priority};
  const VkDeviceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                   .pNext = &features11,
                                   .queueCreateInfoCount = 1,
                                   .pQueueCreateInfos = &queue,
                                   .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                   .ppEnabledExtensionNames = extensions.data(),
                                   .pEnabledFeatures = &features};
  VkDevice device = VK_NULL_HANDLE;
  check(adapter.instance->vk.CreateDevice(adapter.handle, &info, nullptr, &device), "open the GPU");
  return device;
}

}  // namespace

LogicalDevice::LogicalDevice(const Adapter& adapter) : adapter(adapter), handle(create(adapter)) {
#define ANYGPU_LOAD(name) \
  vk.name = reinterpret_cast<PFN_vk##name>(adapter.instance->vk.GetDeviceProcAddr(handle, "vk" #name));
  ANYGPU_DEVICE_FUNCTIONS(ANYGPU_LOAD)
#undef ANYGPU_LOAD
  vk.GetDeviceQueue(handle, adapter.queue_family, 0, &queue);

  const VkDescriptorSetLayoutBinding binding = {0, VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC, 1,
                                                VK_SHADER_STAGE_COMPUTE_BIT};
  const VkDescriptorSetLayoutCreateInfo set = {
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO, .bindingCount = 1, .pBindings = &binding};
  check(vk.CreateDescriptorSetLayout(handle, &set, nullptr, &parameter_layout), "describe kernel parameters");
  const VkPushConstantRange constants = {VK_SHADER_STAGE_COMPUTE_BIT, 0,
                                         4 * adapter.target.inline_parameters};
  const VkPipelineLayoutCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                           .setLayoutCount = 1,
                                           .pSetLayouts = &parameter_layout,
                                           .pushConstantRangeCount = 1,
                                           .pPushConstantRanges = &constants};
  check(vk.CreatePipelineLayout(handle, &info, nullptr, &layout), "describe kernel parameters");
}

}  // namespace anygpu::vulkan
