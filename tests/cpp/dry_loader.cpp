// Stands in for the Vulkan loader where the driver has no GPU behind it. Work counts as done once it is
// submitted, and the file DRY_LOG gets a line of JSON for each kernel that is compiled and each timestamp.
#include <cstring>
#include <fstream>
#include <iomanip>
#include <map>
#include <spirv/unified1/spirv.hpp>
#include <string_view>
#include <vector>

#include "interpose.h"

namespace {

using namespace interpose;

VkInstance the_instance;
uint32_t advertised_width;
uint64_t submitted;
thread_local bool shuffles, has_matrices;  // of the latest shader

#define DRIVER(name) reinterpret_cast<PFN_##name>(find_real(the_instance, #name))

std::ofstream open_log() { return std::ofstream(asked("DRY_LOG"), std::ios::app); }

template <class T>
const T* chained(const void* chain, VkStructureType type) {
  const auto* link = static_cast<const VkBaseInStructure*>(chain);
  while (link != nullptr && link->sType != type) link = link->pNext;
  return reinterpret_cast<const T*>(link);
}

VkResult open_device(VkPhysicalDevice gpu, const VkDeviceCreateInfo* given,
                     const VkAllocationCallbacks* callbacks, VkDevice* device) {
  VkPhysicalDeviceSubgroupProperties subgroups = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES};
  VkPhysicalDeviceProperties2 properties = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &subgroups};
  DRIVER(vkGetPhysicalDeviceProperties2)(gpu, &properties);
  advertised_width = subgroups.subgroupSize;

  VkDeviceCreateInfo info = *given;
  std::vector<const char*> extensions(info.ppEnabledExtensionNames,
                                      info.ppEnabledExtensionNames + info.enabledExtensionCount);
  extensions.push_back(VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME);
  const VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR,
      const_cast<void*>(info.pNext), VK_TRUE};
  info.pNext = &statistics;
  info.enabledExtensionCount = extensions.size();
  info.ppEnabledExtensionNames = extensions.data();
  return pass_on<open_device>(gpu, &info, callbacks, device);
}

VkResult add_shader(VkDevice device, const VkShaderModuleCreateInfo* info,
                    const VkAllocationCallbacks* callbacks, VkShaderModule* shader) {
  constexpr size_t kHeaderWords = 5;
  shuffles = has_matrices = false;
  for (size_t i = kHeaderWords; i < info->codeSize / 4; i += info->pCode[i] >> spv::WordCountShift) {
    const uint32_t op = info->pCode[i] & spv::OpCodeMask;
    shuffles |= op >= spv::OpGroupNonUniformShuffle && op <= spv::OpGroupNonUniformShuffleDown;
    has_matrices |= op == spv::OpTypeCooperativeMatrixKHR;
  }
  return pass_on<add_shader>(device, info, callbacks, shader);
}

void write_statistics(std::ostream& log, VkDevice device, VkPipeline pipeline) {
  const VkPipelineInfoKHR whole = {VK_STRUCTURE_TYPE_PIPELINE_INFO_KHR, nullptr, pipeline};
  VkPipelineExecutablePropertiesKHR code = {VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_PROPERTIES_KHR};
  uint32_t count = 1;
  DRIVER(vkGetPipelineExecutablePropertiesKHR)(device, &whole, &count, &code);
  log << R"(, "width": )" << code.subgroupSize << R"(, "statistics": {)";

  const VkPipelineExecutableInfoKHR first = {VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR, nullptr,
                                             pipeline};
  const auto query = DRIVER(vkGetPipelineExecutableStatisticsKHR);
  query(device, &first, &count, nullptr);
  std::vector<VkPipelineExecutableStatisticKHR> all(count,
                                                    {VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR});
  query(device, &first, &count, all.data());
  const char* separator = "";
  for (const VkPipelineExecutableStatisticKHR& one : all) {
    if (one.format != VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR) continue;
    log << separator << std::quoted(one.name) << ": " << one.value.u64;
    separator = ", ";
  }
  log << '}';
}

VkResult compile(VkDevice device, VkPipelineCache cache, uint32_t count,
                 const VkComputePipelineCreateInfo* given, const VkAllocationCallbacks* callbacks,
                 VkPipeline* pipeline) {
  if (count != 1) return VK_ERROR_FEATURE_NOT_PRESENT;
  VkComputePipelineCreateInfo info = *given;
  info.flags |= VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR;
  const VkResult result = pass_on<compile>(device, cache, count, &info, callbacks, pipeline);
  const auto* required = chained<VkPipelineShaderStageRequiredSubgroupSizeCreateInfo>(
      info.stage.pNext, VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO);
  const bool varies =
      (info.stage.flags & VK_PIPELINE_SHADER_STAGE_CREATE_ALLOW_VARYING_SUBGROUP_SIZE_BIT) != 0;
  std::ofstream log = open_log();
  log << std::boolalpha << R"({"result": )" << result << R"(, "shuffles": )" << shuffles
      << R"(, "matrices": )" << has_matrices << R"(, "varies": )" << varies << R"(, "assumed_width": )"
      << (required != nullptr ? required->requiredSubgroupSize : advertised_width);
  if (result == VK_SUCCESS) write_statistics(log, device, *pipeline);
  log << "}\n";
  return result;
}

void stamp(VkCommandBuffer, VkPipelineStageFlagBits, VkQueryPool, uint32_t) {
  open_log() << "\"timestamp\"\n";
}

VkResult read_timers(VkDevice, VkQueryPool, uint32_t, uint32_t, size_t bytes, void* ticks, VkDeviceSize,
                     VkQueryResultFlags) {
  std::memset(ticks, 0, bytes);
  return VK_SUCCESS;
}

std::map<VkBuffer, VkDeviceMemory> memory_of;
std::map<VkDeviceMemory, void*> mapping_of;

VkResult bind(VkDevice device, VkBuffer buffer, VkDeviceMemory memory, VkDeviceSize offset) {
  return pass_on<bind>(device, buffer, memory_of[buffer] = memory, offset);
}

VkResult map(VkDevice device, VkDeviceMemory memory, VkDeviceSize offset, VkDeviceSize bytes,
             VkMemoryMapFlags flags, void** data) {
  const VkResult result = pass_on<map>(device, memory, offset, bytes, flags, data);
  mapping_of[memory] = *data;
  return result;
}

// A batch that left no receipt would count as lost.
void fill(VkCommandBuffer, VkBuffer buffer, VkDeviceSize offset, VkDeviceSize, uint32_t word) {
  static_cast<uint32_t*>(mapping_of.at(memory_of.at(buffer)))[offset / sizeof word] = word;
}

VkResult submit(VkQueue, uint32_t count, const VkSubmitInfo* batches, VkFence) {
  const auto* signal = chained<VkTimelineSemaphoreSubmitInfo>(
      batches[count - 1].pNext, VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO);
  submitted = signal->pSignalSemaphoreValues[0];
  return VK_SUCCESS;
}

VkResult poll(VkDevice, VkSemaphore, uint64_t* value) {
  *value = submitted;
  return VK_SUCCESS;
}

PFN_vkVoidFunction find_for_device(VkDevice device, const char* text) {
  const PFN_vkVoidFunction function = pass_on<find_for_device>(device, text);
  const std::string_view name = text;
  if (name == "vkCreateShaderModule") return replace<add_shader>(function);
  if (name == "vkCreateComputePipelines") return replace<compile>(function);
  if (name == "vkCmdWriteTimestamp") return replace<stamp>(function);
  if (name == "vkGetQueryPoolResults") return replace<read_timers>(function);
  if (name == "vkBindBufferMemory") return replace<bind>(function);
  if (name == "vkMapMemory") return replace<map>(function);
  if (name == "vkCmdFillBuffer") return replace<fill>(function);
  if (name == "vkQueueSubmit") return replace<submit>(function);
  if (name == "vkGetSemaphoreCounterValue") return replace<poll>(function);
  return function;
}

}  // namespace

extern "C" PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char* text) {
  if (instance != VK_NULL_HANDLE) the_instance = instance;
  const PFN_vkVoidFunction function = find_real(instance, text);
  const std::string_view name = text;
  if (name == "vkGetDeviceProcAddr") return replace<find_for_device>(function);
  if (name == "vkCreateDevice") return replace<open_device>(function);
  return function;
}
