#pragma once

#include "ops/random.h"
#include "torch/aten.h"
#include "vulkan/gpus.h"

// The state that PyTorch expects of a device: the current one, its allocators and its generators.
namespace anygpu::backend {

constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

c10::DeviceIndex current_device();
// A negative index stands for the current device.
inline c10::DeviceIndex resolve(int64_t index) {
  return index < 0 ? current_device() : static_cast<c10::DeviceIndex>(index);
}

// Runs `action`, and turns the lower layers' errors into PyTorch's.
template <class Action>
decltype(auto) with_torch_errors(const Action& action) {
  try {
    return action();
  } catch (const queue::OutOfMemory& error) {
    TORCH_CHECK_WITH(OutOfMemoryError, false, error.what());
  } catch (const queue::Fault& fault) {
    TORCH_CHECK_INDEX(!fault.is_index, fault.what());
    TORCH_CHECK(false, fault.what());
  }
}

// What a data pointer stands for. The pointer itself is an address that the host cannot read.
struct Place {
  queue::Queue& queue;
  const queue::Block& block;
  uint64_t offset;
};
Place locate(const void* pointer, c10::DeviceIndex device);
c10::Device device_at(const void* pointer);

// Gives a block its data pointer, which then owns it.
c10::DataPtr own(queue::Block* block);

c10::Allocator& device_allocator();
// {free, total} bytes for tensors, within the driver's budget and the process's limit.
std::pair<uint64_t, uint64_t> memory_info(c10::DeviceIndex device);
c10::Allocator& pinned_allocator();
void resize_storage(const c10::Storage& storage, size_t bytes);
void copy_bytes(const Place& to, const Place& from, uint64_t bytes);

const at::Generator& default_generator(c10::DeviceIndex device);
at::Generator new_generator(c10::DeviceIndex device);
at::Generator generator_or_default(const std::optional<at::Generator>& generator, c10::DeviceIndex device);
// Takes the generator's next Philox stream: {seed, offset}.
std::pair<uint64_t, uint64_t> next_stream(const std::optional<at::Generator>& generator,
                                          c10::DeviceIndex device);
constexpr uint64_t kStreamStep = 4;  // what that adds to the offset; CUDA accepts only multiples of 4
// next_stream while `queue` records, when the generator must live on the device.
ops::RandomStream next_recorded_stream(queue::Queue& queue, at::Generator generator);

// next_stream during a capture. `state` will hold the seed and the offset from which each replay starts.
struct CapturedDraw {
  at::Tensor state;
  uint64_t skipped;
};
CapturedDraw next_captured_draw(const at::Generator& generator, c10::DeviceIndex device);

// If PyTorch's profiler is running, it times this device's kernels from now on.
void join_profile(c10::DeviceIndex device);

// Runs an operator on the CPU, with the same strides, offsets and aliasing.
void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack, const std::string& why);
void for_any_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack);
// The same for a call whose kernel gave up. It raises if the kernel has changed an input since `began`, by
// queue::write_clock, since the CPU would make that change again.
c10::BoxedKernel fallback_since(uint64_t began, std::string why);
int64_t fallback_count();

}  // namespace anygpu::backend
