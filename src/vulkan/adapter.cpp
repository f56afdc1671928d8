#include "vulkan/adapter.h"

#include <algorithm>
#include <optional>
#include <thread>

namespace anygpu::vulkan {
namespace {

struct Description {
  explicit Description(const Adapter& adapter) {
    void** next = &properties12.pNext;
    const auto chain_if = [&](const char* extension, auto& part) {
      if (!lists(adapter.extensions, extension)) return;
      *next = &part;
      next = &part.pNext;
    };
    chain_if(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME, nvidia);
    chain_if(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME, amd);
    next = &features12.pNext;
    chain_if(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME, subgroups);
    chain_if(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME, matrices);
    chain_if(VK_EXT_SHADER_ATOMIC_FLOAT_EXTENSION_NAME, atomics);
    chain_if(VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME, bfloat);
    adapter.instance->vk.GetPhysicalDeviceProperties2(adapter.handle, &properties);
    adapter.instance->vk.GetPhysicalDeviceFeatures2(adapter.handle, &features);
  }

  VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV};
  VkPhysicalDeviceShaderCoreProperties2AMD amd = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD};
  VkPhysicalDeviceVulkan12Properties properties12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES};
  VkPhysicalDeviceVulkan11Properties properties11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES,
                                                     &properties12};
  VkPhysicalDeviceProperties2 properties = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &properties11};
  VkPhysicalDeviceSubgroupSizeControlFeatures subgroups = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES};
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
  VkPhysicalDeviceShaderBfloat16FeaturesKHR bfloat = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_BFLOAT16_FEATURES_KHR};
  VkPhysicalDeviceShaderAtomicFloatFeaturesEXT atomics = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_ATOMIC_FLOAT_FEATURES_EXT};
  VkPhysicalDeviceVulkan12Features features12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceVulkan11Features features11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
                                                 &features12};
  VkPhysicalDeviceFeatures2 features = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &features11};
};

// Takes the largest shape that the tiles can use, for float16, and for bfloat16 if that has the same.
void add_matrices(const Adapter& adapter, const Description& gpu, lang::Target& target) {
  if (!gpu.matrices.cooperativeMatrix || !gpu.subgroups.computeFullSubgroups ||
      !gpu.features12.vulkanMemoryModel || !gpu.features12.vulkanMemoryModelDeviceScope ||
      !gpu.features12.shaderFloat16 || target.subgroup_size < 8 || target.subgroup_size > 64) {
    return;
  }
  uint32_t count = 0;
  const auto query = adapter.instance->vk.GetPhysicalDeviceCooperativeMatrixPropertiesKHR;
  query(adapter.handle, &count, nullptr);
  std::vector<VkCooperativeMatrixPropertiesKHR> shapes(count,
                                                       {VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR});
  query(adapter.handle, &count, shapes.data());
  const auto offers = [&](VkComponentTypeKHR type, uint32_t rows, uint32_t columns, uint32_t depth) {
    return std::ranges::any_of(shapes, [&](const auto& shape) {
      return shape.MSize == rows && shape.NSize == columns && shape.KSize == depth && shape.AType == type &&
             shape.BType == type && shape.CType == VK_COMPONENT_TYPE_FLOAT32_KHR &&
             shape.ResultType == shape.CType && shape.scope == VK_SCOPE_SUBGROUP_KHR;
    });
  };
  for (const auto& [rows, columns, depth] : {std::array{16U, 16U, 16U}, {8, 16, 16}, {8, 8, 16}, {8, 8, 8}}) {
    if (!offers(VK_COMPONENT_TYPE_FLOAT16_KHR, rows, columns, depth)) continue;
    std::tie(target.matrix_rows, target.matrix_columns, target.matrix_depth) = std::tie(rows, columns, depth);
    target.features |= lang::kHalfMatrices;
    if (gpu.bfloat.shaderBFloat16CooperativeMatrix &&
        offers(VK_COMPONENT_TYPE_BFLOAT16_KHR, rows, columns, depth))
      target.features |= lang::kBfloatMatrices;
    return;
  }
}

lang::Target make_target(const Adapter& adapter, const Description& gpu) {
  const VkPhysicalDeviceLimits& limits = gpu.properties.properties.limits;
  const VkPhysicalDeviceVulkan12Properties& floats = gpu.properties12;
  const bool separate_modes =
      floats.denormBehaviorIndependence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL &&
      floats.roundingModeIndependence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL;
  lang::Target target = {.features = lang::kVectors | lang::kFma,
                         .max_groups = limits.maxComputeWorkGroupCount[0],
                         .max_buffers = UINT32_MAX,
                         .shared_bytes = limits.maxComputeSharedMemorySize,
                         .inline_parameters = std::min(limits.maxPushConstantsSize, 256U) / 4,
                         .subgroup_size = gpu.properties11.subgroupSize,
                         .preserves_specials32 = floats.shaderSignedZeroInfNanPreserveFloat32 != 0,
                         .preserves_specials64 = floats.shaderSignedZeroInfNanPreserveFloat64 != 0,
                         .preserves_subnormals64 = separate_modes && floats.shaderDenormPreserveFloat64 != 0};
  const auto offer = [&](lang::Feature feature, auto... present) {
    if ((present && ...)) target.features |= feature;
  };
  offer(lang::kInt64, gpu.features.features.shaderInt64);
  offer(lang::kFloat64, gpu.features.features.shaderFloat64);
  offer(lang::kFloatAtomics, gpu.atomics.shaderBufferFloat32AtomicAdd);
  offer(lang::kStorage8, gpu.features12.storageBuffer8BitAccess);
  offer(lang::kStorage16, gpu.features11.storageBuffer16BitAccess);
  offer(lang::kFloat16, separate_modes, gpu.features12.shaderFloat16, floats.shaderRoundingModeRTEFloat16,
        floats.shaderDenormPreserveFloat16, floats.shaderSignedZeroInfNanPreserveFloat16);
  offer(lang::kSubgroups, gpu.properties11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT,
        gpu.properties11.subgroupSupportedStages & VK_SHADER_STAGE_COMPUTE_BIT);
  const uint32_t cores = adapter.is_software() ? std::thread::hardware_concurrency()
                                               : gpu.nvidia.shaderSMCount + gpu.amd.activeComputeUnitCount;
  if (cores > 0) target.cores = cores;
  add_matrices(adapter, gpu, target);
  return target;
}

VkPhysicalDeviceMemoryProperties query_memory(const Adapter& adapter, void* extension) {
  VkPhysicalDeviceMemoryProperties2 memory = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                              extension};
  adapter.instance->vk.GetPhysicalDeviceMemoryProperties2(adapter.handle, &memory);
  return memory.memoryProperties;
}

std::optional<Adapter> examine(const std::shared_ptr<const Instance>& instance, VkPhysicalDevice handle) {
  const InstanceApi& vk = instance->vk;
  VkPhysicalDeviceProperties basics;
  vk.GetPhysicalDeviceProperties(handle, &basics);
  if (basics.apiVersion < VK_API_VERSION_1_2) return {};
  Adapter adapter = {
      .instance = instance, .handle = handle, .name = basics.deviceName, .type = basics.deviceType};
  adapter.extensions =
      enumerate<VkExtensionProperties>(vk.EnumerateDeviceExtensionProperties, handle, nullptr);
  const Description gpu(adapter);
  adapter.target = make_target(adapter, gpu);
  const auto families = enumerate<VkQueueFamilyProperties>(vk.GetPhysicalDeviceQueueFamilyProperties, handle);
  const auto family = std::ranges::find_if(
      families, [](const auto& one) { return (one.queueFlags & VK_QUEUE_COMPUTE_BIT) != 0; });
  if (family == families.end() || gpu.features12.bufferDeviceAddress == 0 ||
      gpu.features12.timelineSemaphore == 0 ||
      std::min(basics.limits.maxComputeWorkGroupInvocations, basics.limits.maxComputeWorkGroupSize[0]) < 256)
    return {};

  adapter.driver = std::string(gpu.properties12.driverName) + " " + gpu.properties12.driverInfo;
  std::ranges::copy(basics.pipelineCacheUUID, adapter.cache_id.begin());
  adapter.queue_family = family - families.begin();
  adapter.timestamp_bits = family->timestampValidBits;
  adapter.nanoseconds_per_tick = basics.limits.timestampPeriod;
  // Kernels index with 32 bits, and the pool asks for multiples of 2 MiB.
  adapter.max_allocation = std::min<uint64_t>(gpu.properties11.maxMemoryAllocationSize >> 21 << 21,
                                              (uint64_t{1} << 32) - (2 << 20));
  adapter.memory = query_memory(adapter, nullptr);
  const auto rank = [](const VkMemoryHeap& heap) {
    return std::pair(heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT, heap.size);
  };
  const VkMemoryHeap* heaps = adapter.memory.memoryHeaps;
  adapter.heap = std::ranges::max_element(heaps, heaps + adapter.memory.memoryHeapCount, {}, rank) - heaps;
  return adapter;
}

}  // namespace

std::pair<uint64_t, uint64_t> Adapter::memory_budget(uint64_t reserved) const {
  const uint64_t total = memory.memoryHeaps[heap].size;
  if (!lists(extensions, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME))
    return {total - std::min(total, reserved), total};
  VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  query_memory(*this, &budget);
  return {budget.heapBudget[heap] - std::min(budget.heapBudget[heap], budget.heapUsage[heap]), total};
}

std::vector<Adapter> find_adapters() {
  const auto instance = std::make_shared<const Instance>();
  std::vector<Adapter> adapters;
  for (VkPhysicalDevice handle :
       enumerate<VkPhysicalDevice>(instance->vk.EnumeratePhysicalDevices, instance->handle)) {
    if (auto adapter = examine(instance, handle)) adapters.push_back(std::move(*adapter));
  }
  if (adapters.empty()) throw std::runtime_error("no driver offers Vulkan 1.2 with buffer device addresses");
  std::ranges::stable_sort(adapters, {}, [](const Adapter& adapter) {
    return std::pair(adapter.is_software(), adapter.type != VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU);
  });
  return adapters;
}

}  // namespace anygpu::vulkan
