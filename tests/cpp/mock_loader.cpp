// Stands in for the Vulkan loader, and passes calls on to the real one, with the faults that a test asks for.
//
// clang-format off
//   MOCK_LOSE_AT        "submit" or "wait": the device is lost there
//   MOCK_LOSE_QUIETLY   batches no longer run, but all calls succeed; the timeline is "largest", "usual" or "stuck"
//   MOCK_MEMORY         the bytes that can be allocated
//   MOCK_GPUS           the first GPU stands for several, by kind and UUID: "discrete:1 integrated:2 old:3"
//   MOCK_VENDOR         Vulkan's number for it
//   MOCK_DRIVER         likewise
//   MOCK_OTHER_DRIVER   another pipeline cache UUID
//   MOCK_SMALL_HEAP     the device's own heap has 16 MiB, and the shared one's cached memory is not coherent
//   MOCK_HEAPS          the memory of an 8 GB "card", an "apu", or a "mac", which is lost if it passes its budget
//   MOCK_BUDGET         the bytes that the driver grants of the first heap
//   MOCK_TIMER_POOLS    the number of query pools that can be made, of up to 4096 timers, as in Metal
//   MOCK_NO_SHARING     memory cannot be exported
//   MOCK_NARROW         subgroups are said to have 32 threads, and do not hold neighbouring invocations
//   MOCK_BREAK          kernels with the SPIR-V capability of this number do nothing
//   MOCK_BREAK_THREADS  likewise those whose groups have this many threads
//   MOCK_QUICK_THREADS  by the timers, a dispatch takes 10 ms, or 5 if its groups have this many threads
//   MOCK_REFUSE         no kernel compiles
//   MOCK_HOLD_COMPILER  no kernel compiles while a file of this name exists
//   MOCK_KEEP_SHADERS   a folder for each kernel's SPIR-V
// clang-format on
#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <mutex>
#include <optional>
#include <sstream>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <spirv/unified1/spirv.hpp>

#include "interpose.h"

namespace {

using namespace interpose;
using Words = std::vector<uint32_t>;

std::string_view text_of(const char* variable) { return asked(variable) != nullptr ? asked(variable) : ""; }
std::string_view quiet_loss() { return text_of("MOCK_LOSE_QUIETLY"); }

bool is_lost = false;
bool fails(std::string_view name) { return is_lost || name == text_of("MOCK_LOSE_AT"); }

template <class Number>
void replace_if_asked(Number& number, const char* variable) {
  if (const char* text = asked(variable)) number = static_cast<Number>(std::stoul(text, nullptr, 0));
}

VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo* batches, VkFence fence) {
  if (fails("submit")) return VK_ERROR_DEVICE_LOST;
  if (quiet_loss().empty()) return pass_on<submit>(queue, count, batches, fence);
  VkSubmitInfo only_signal = *batches;
  only_signal.commandBufferCount = 0;
  return quiet_loss() == "usual" ? pass_on<submit>(queue, 1U, &only_signal, fence) : VK_SUCCESS;
}

VkResult poll(VkDevice device, VkSemaphore semaphore, uint64_t* value) {
  if (fails("wait")) return VK_ERROR_DEVICE_LOST;
  const VkResult result = pass_on<poll>(device, semaphore, value);
  if (quiet_loss() == "largest") *value = UINT64_MAX;
  return result;
}

VkResult await(VkDevice device, const VkSemaphoreWaitInfo* info, uint64_t patience) {
  return quiet_loss() == "stuck" ? VK_SUCCESS : pass_on<await>(device, info, patience);
}

std::optional<VkPhysicalDeviceMemoryProperties> heaps() {
  constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
                                  kVisible = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT,
                                  kMapped = kVisible | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
                                  kCached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
  constexpr VkMemoryHeapFlags kOwn = VK_MEMORY_HEAP_DEVICE_LOCAL_BIT;
  constexpr uint64_t kMiB = 1 << 20, kGiB = 1 << 30;
  const std::string_view kind = text_of("MOCK_HEAPS");
  using Heaps = VkPhysicalDeviceMemoryProperties;
  if (asked("MOCK_SMALL_HEAP") != nullptr)
    return Heaps{
        3, {{kLocal, 0}, {kMapped, 1}, {kVisible | kCached, 1}}, 2, {{16 * kMiB, kOwn}, {256 * kMiB, 0}}};
  if (kind == "card")
    return Heaps{
        3, {{kLocal, 0}, {kMapped, 1}, {kMapped | kCached, 1}}, 2, {{8 * kGiB, kOwn}, {16 * kGiB, 0}}};
  if (kind == "apu")
    return Heaps{4,
                 {{kLocal, 0}, {kMapped, 1}, {kLocal | kMapped, 0}, {kMapped | kCached, 1}},
                 2,
                 {{512 * kMiB, kOwn}, {kGiB, 0}}};
  if (kind == "mac") return Heaps{2, {{kLocal, 0}, {kLocal | kMapped | kCached, 0}}, 1, {{16 * kGiB, kOwn}}};
  return std::nullopt;
}

struct Allocation {
  uint32_t heap;
  uint64_t size;
};
std::map<VkDeviceMemory, Allocation> allocations;
uint32_t mappable_type = 0;  // of the real GPU, which serves for all that are played

uint64_t usage_of(uint32_t heap) {
  uint64_t total = 0;
  for (const auto& [handle, allocation] : allocations) total += allocation.heap == heap ? allocation.size : 0;
  return total;
}

uint64_t budget_of(const VkPhysicalDeviceMemoryProperties& memory, uint32_t heap) {
  uint64_t budget = memory.memoryHeaps[heap].size;
  if (heap == 0) replace_if_asked(budget, "MOCK_BUDGET");
  return budget;
}

VkResult allocate(VkDevice device, const VkMemoryAllocateInfo* given, const VkAllocationCallbacks* callbacks,
                  VkDeviceMemory* memory) {
  VkMemoryAllocateInfo info = *given;
  uint32_t heap = 0;
  if (const auto played = heaps()) {
    heap = played->memoryTypes[std::exchange(info.memoryTypeIndex, mappable_type)].heapIndex;
    is_lost |= text_of("MOCK_HEAPS") == "mac" && usage_of(0) + info.allocationSize > budget_of(*played, 0);
  }
  const uint64_t total = usage_of(0) + usage_of(1) + info.allocationSize;
  if (const char* limit = asked("MOCK_MEMORY"); limit != nullptr && total > std::stoull(limit))
    return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  const VkResult result = pass_on<allocate>(device, &info, callbacks, memory);
  if (result == VK_SUCCESS) allocations[*memory] = {heap, info.allocationSize};
  return result;
}

void release(VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks* callbacks) {
  allocations.erase(memory);
  pass_on<release>(device, memory, callbacks);
}

void describe_memory(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties2* properties) {
  pass_on<describe_memory>(device, properties);
  const auto played = heaps();
  if (!played) return;
  const VkMemoryType* real_types = properties->memoryProperties.memoryTypes;
  while ((real_types[mappable_type].propertyFlags & VK_MEMORY_PROPERTY_HOST_COHERENT_BIT) == 0)
    ++mappable_type;
  properties->memoryProperties = *played;
  auto* budgets = static_cast<VkPhysicalDeviceMemoryBudgetPropertiesEXT*>(properties->pNext);
  for (uint32_t heap = 0; budgets != nullptr && heap < played->memoryHeapCount; ++heap) {
    budgets->heapBudget[heap] = budget_of(*played, heap);
    budgets->heapUsage[heap] = usage_of(heap);
  }
}

void describe_needs(VkDevice device, VkBuffer buffer, VkMemoryRequirements* needs) {
  pass_on<describe_needs>(device, buffer, needs);
  if (const auto played = heaps()) needs->memoryTypeBits = (1U << played->memoryTypeCount) - 1;
}

void describe_sharing(VkPhysicalDevice device, const VkPhysicalDeviceExternalBufferInfo* buffer,
                      VkExternalBufferProperties* offered) {
  if (asked("MOCK_NO_SHARING") == nullptr) pass_on<describe_sharing>(device, buffer, offered);
}

VkResult add_timers(VkDevice device, const VkQueryPoolCreateInfo* info,
                    const VkAllocationCallbacks* callbacks, VkQueryPool* pool) {
  static int pools = 0;
  const char* limit = asked("MOCK_TIMER_POOLS");
  if (limit != nullptr && (++pools > std::stoi(limit) || info->queryCount > 4096))
    return VK_ERROR_INITIALIZATION_FAILED;
  return pass_on<add_timers>(device, info, callbacks, pool);
}

std::vector<std::string> gpus() {
  std::istringstream list(asked("MOCK_GPUS") != nullptr ? asked("MOCK_GPUS") : "");
  return {std::istream_iterator<std::string>(list), {}};
}

// The one being described. They share a handle, but are examined in turn.
std::string gpu;

VkResult list_devices(VkInstance instance, uint32_t* count, VkPhysicalDevice* devices) {
  if (gpus().empty()) return pass_on<list_devices>(instance, count, devices);
  *count = gpus().size();
  if (devices == nullptr) return VK_SUCCESS;
  uint32_t one = 1;
  pass_on<list_devices>(instance, &one, devices);
  std::fill_n(devices, *count, devices[0]);
  return VK_SUCCESS;
}

void disguise(VkPhysicalDeviceProperties& properties) {
  if (asked("MOCK_OTHER_DRIVER") != nullptr) properties.pipelineCacheUUID[0] ^= 1;
  replace_if_asked(properties.vendorID, "MOCK_VENDOR");
  if (gpu.empty()) return;
  std::memcpy(properties.deviceName, gpu.c_str(), gpu.size() + 1);
  properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  if (gpu.starts_with("integrated")) properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
  if (gpu.starts_with("software")) properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_CPU;
  if (gpu.starts_with("old")) properties.apiVersion = VK_API_VERSION_1_1;
}

void describe(VkPhysicalDevice device, VkPhysicalDeviceProperties* properties) {
  static size_t next = 0;
  if (!gpus().empty()) gpu = gpus().at(next++);
  pass_on<describe>(device, properties);
  disguise(*properties);
}

template <class Part>
Part& part_of(VkPhysicalDeviceProperties2* properties, VkStructureType type) {
  auto* part = reinterpret_cast<VkBaseOutStructure*>(properties);
  while (part->sType != type) part = part->pNext;
  return *reinterpret_cast<Part*>(part);
}

void describe_fully(VkPhysicalDevice device, VkPhysicalDeviceProperties2* properties) {
  pass_on<describe_fully>(device, properties);
  disguise(properties->properties);
  auto& first = part_of<VkPhysicalDeviceVulkan11Properties>(
      properties, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES);
  auto& second = part_of<VkPhysicalDeviceVulkan12Properties>(
      properties, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES);
  if (asked("MOCK_NARROW") != nullptr) first.subgroupSize = 32;
  if (!gpu.empty()) first.deviceUUID[0] = gpu.back();
  replace_if_asked(second.driverID, "MOCK_DRIVER");
  if (gpu.starts_with("integrated-moltenvk")) second.driverID = VK_DRIVER_ID_MOLTENVK;
}

uint32_t header(spv::Op op, uint32_t length) { return length << spv::WordCountShift | op; }

template <class Visit>
void for_each_instruction(const Words& module, const Visit& visit) {
  for (size_t i = 5; i < module.size(); i += module[i] >> spv::WordCountShift)
    visit(static_cast<spv::Op>(module[i] & spv::OpCodeMask),
          Words(&module[i], &module[i] + (module[i] >> spv::WordCountShift)));
}

// SubgroupSize reads as 32, and LocalInvocationIndex as 13 times itself, modulo the size of the group.
Words narrowed(const Words& module) {
  Words out(module.begin(), module.begin() + 5);
  const uint32_t reported = out[3]++, factor = out[3]++, size = out[3]++;
  uint32_t threads = 0;
  std::map<uint32_t, uint32_t> builtins;
  for_each_instruction(module, [&](spv::Op op, Words words) {
    if (op == spv::OpExecutionMode && words[2] == spv::ExecutionModeLocalSize) threads = words[3];
    if (op == spv::OpDecorate && words[2] == spv::DecorationBuiltIn) builtins[words[1]] = words[3];
    if (op == spv::OpTypeInt && words[2] == 32 && words[3] == 0) {
      for (const auto& [id, value] : {std::pair(reported, 32U), {factor, 13}, {size, threads}})
        words.insert(words.end(), {header(spv::OpConstant, 4), words[1], id, value});
    }
    const uint32_t builtin = op == spv::OpLoad && builtins.contains(words[3]) ? builtins[words[3]] : 0;
    if (builtin == spv::BuiltInSubgroupSize)
      words = {header(spv::OpCopyObject, 4), words[1], words[2], reported};
    if (builtin == spv::BuiltInLocalInvocationIndex) {
      const uint32_t type = words[1], result = words[2], index = words[2] = out[3]++, product = out[3]++;
      words.insert(words.end(), {header(spv::OpIMul, 5), type, product, index, factor, header(spv::OpUMod, 5),
                                 type, result, product, size});
    }
    out.insert(out.end(), words.begin(), words.end());
  });
  return out;
}

struct Traits {
  bool is_broken = false;
  uint32_t threads = 0;
};

// Kernels are compiled on several threads.
thread_local Traits latest;
Traits bound;
std::mutex traits_mutex;
std::map<VkPipeline, Traits> traits;
uint64_t made_up_time = 0;
std::map<std::pair<VkQueryPool, uint32_t>, uint64_t> made_up_stamps;

VkResult add_shader(VkDevice device, const VkShaderModuleCreateInfo* given,
                    const VkAllocationCallbacks* callbacks, VkShaderModule* shader) {
  static std::atomic<int> count = 0;
  if (const char* folder = asked("MOCK_KEEP_SHADERS")) {
    std::ofstream(std::filesystem::path(folder) / (std::to_string(count++) + ".spv"), std::ios::binary)
        .write(reinterpret_cast<const char*>(given->pCode), static_cast<std::streamsize>(given->codeSize));
  }
  Words module(given->pCode, given->pCode + given->codeSize / 4);
  uint32_t capability = UINT32_MAX, threads = UINT32_MAX;
  replace_if_asked(capability, "MOCK_BREAK");
  replace_if_asked(threads, "MOCK_BREAK_THREADS");
  latest = {};
  for_each_instruction(module, [&](spv::Op op, const Words& words) {
    if (op == spv::OpExecutionMode && words[2] == spv::ExecutionModeLocalSize) latest.threads = words[3];
    latest.is_broken |= (op == spv::OpCapability && words[1] == capability) || latest.threads == threads;
  });
  if (asked("MOCK_NARROW") != nullptr) module = narrowed(module);
  VkShaderModuleCreateInfo info = *given;
  info.codeSize = 4 * module.size();
  info.pCode = module.data();
  return pass_on<add_shader>(device, &info, callbacks, shader);
}

VkResult add_pipeline(VkDevice device, VkPipelineCache cache, uint32_t count,
                      const VkComputePipelineCreateInfo* info, const VkAllocationCallbacks* callbacks,
                      VkPipeline* pipeline) {
  if (asked("MOCK_REFUSE") != nullptr) return VK_ERROR_UNKNOWN;
  while (std::filesystem::exists(text_of("MOCK_HOLD_COMPILER")))
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  const VkResult result = pass_on<add_pipeline>(device, cache, count, info, callbacks, pipeline);
  const std::scoped_lock lock(traits_mutex);
  traits[*pipeline] = latest;
  return result;
}

void bind(VkCommandBuffer commands, VkPipelineBindPoint point, VkPipeline pipeline) {
  const std::scoped_lock lock(traits_mutex);
  bound = traits[pipeline];
  pass_on<bind>(commands, point, pipeline);
}

void dispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
  made_up_time += text_of("MOCK_QUICK_THREADS") == std::to_string(bound.threads) ? 5'000'000 : 10'000'000;
  if (!bound.is_broken) pass_on<dispatch>(commands, x, y, z);
}

void stamp(VkCommandBuffer commands, VkPipelineStageFlagBits stage, VkQueryPool pool, uint32_t query) {
  made_up_stamps[{pool, query}] = made_up_time;
  pass_on<stamp>(commands, stage, pool, query);
}

VkResult read_timer(VkDevice device, VkQueryPool pool, uint32_t query, uint32_t count, size_t bytes,
                    void* ticks, VkDeviceSize stride, VkQueryResultFlags flags) {
  const VkResult result = pass_on<read_timer>(device, pool, query, count, bytes, ticks, stride, flags);
  if (asked("MOCK_QUICK_THREADS") != nullptr) *static_cast<uint64_t*>(ticks) = made_up_stamps[{pool, query}];
  return result;
}

PFN_vkVoidFunction find_for_device(VkDevice device, const char* text) {
  const PFN_vkVoidFunction function = pass_on<find_for_device>(device, text);
  const std::string_view name = text;
  if (name == "vkQueueSubmit") return replace<submit>(function);
  if (name == "vkGetSemaphoreCounterValue") return replace<poll>(function);
  if (name == "vkWaitSemaphores") return replace<await>(function);
  if (name == "vkAllocateMemory") return replace<allocate>(function);
  if (name == "vkFreeMemory") return replace<release>(function);
  if (name == "vkGetBufferMemoryRequirements") return replace<describe_needs>(function);
  if (name == "vkCreateQueryPool") return replace<add_timers>(function);
  if (name == "vkCreateShaderModule") return replace<add_shader>(function);
  if (name == "vkCreateComputePipelines") return replace<add_pipeline>(function);
  if (name == "vkCmdBindPipeline") return replace<bind>(function);
  if (name == "vkCmdDispatch") return replace<dispatch>(function);
  if (name == "vkCmdWriteTimestamp") return replace<stamp>(function);
  if (name == "vkGetQueryPoolResults") return replace<read_timer>(function);
  return function;
}

}  // namespace

// For tests, through ctypes.
extern "C" int mebibytes_in_heap(uint32_t heap) { return static_cast<int>(usage_of(heap) >> 20); }

extern "C" PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char* text) {
  const PFN_vkVoidFunction function = find_real(instance, text);
  const std::string_view name = text;
  if (name == "vkGetDeviceProcAddr") return replace<find_for_device>(function);
  if (name == "vkGetPhysicalDeviceExternalBufferProperties") return replace<describe_sharing>(function);
  if (name == "vkEnumeratePhysicalDevices") return replace<list_devices>(function);
  if (name == "vkGetPhysicalDeviceProperties") return replace<describe>(function);
  if (name == "vkGetPhysicalDeviceProperties2") return replace<describe_fully>(function);
  if (name == "vkGetPhysicalDeviceMemoryProperties2") return replace<describe_memory>(function);
  return function;
}
