#pragma once

#include <map>
#include <mutex>

#include "kernels/expression.h"
#include "queue/fusion.h"
#include "queue/hazards.h"
#include "queue/kernel_cache.h"
#include "queue/pool.h"
#include "queue/recorder.h"

namespace anygpu::queue {

using vulkan::Serial;

// A kernel met bad data, such as an index out of range. The device is still usable.
struct Fault : std::runtime_error {
  Fault(const std::string& message, bool is_index) : std::runtime_error(message), is_index(is_index) {}
  bool is_index;
};

struct Counts {
  int64_t launches = 0, barriers = 0, batches = 0, compiles = 0, disk_hits = 0, reads = 0, bytes_read = 0;
};

// A place in the queue, with the GPU's time there if it has a timer.
struct Event {
  Serial serial = 0;
  VkQueryPool timer = VK_NULL_HANDLE;
};

struct KernelTime {
  std::string kernel, operators;
  double start, duration;  // microseconds, from the first launch
};

// One GPU's memory and its single stream of work. Any thread may call any method.
class Queue final : public kernels::Launcher {
 public:
  Queue(const vulkan::Adapter& adapter, uint32_t disabled_features);

  const vulkan::Adapter& adapter() const { return device_.adapter; }
  const lang::Target& target() const override { return recorder_ ? web_target_ : target_; }
  void launch(kernels::Launch& launch) override;
  bool defer(const Dims& shape, const kernels::Views& outputs,
             const kernels::Expression& expression) override;
  bool defer(const kernels::Reduction& reduction) override;
  // Operations made during `action` wait for fusion together, as one call's do.
  void as_one_call(const std::function<void()>& action);
  // An operand through which a kernel makes the next synchronisation throw this Fault. "{index}" and
  // "{size}" in the message stand for what the kernel reports.
  kernels::Operand fault(const std::string& message, bool is_index);
  // A kernel reports one of these by its index plus one.
  std::vector<Fault> faults();
  void synchronize();
  // What is held back is launched first, so that it counts.
  Counts counts();

  void record(Event& event, bool timed);
  void release(const Event& event);
  bool is_done(const Event& event);
  void wait(const Event& event);
  double milliseconds_between(const Event& start, const Event& end);

  // In profile.cpp. Between these, launches are timed, and run one at a time.
  void start_profile();
  std::vector<KernelTime> stop_profile();

  // In recording.cpp. Between these, operations are lowered for WebGPU's default limits, and kept. They also
  // run if `runs`, and stopping undoes what they wrote to memory that outlives a call.
  void start_recording(bool runs);
  Recording stop_recording();
  bool is_recording() const { return recorder_ != nullptr; }
  void begin_recorded_call(bool lenient);
  int64_t recorded_index(const Block& block);
  // As Recorder::obstruct, if there is a recording.
  void obstruct_recording(const std::string& reason);
  // Memory that the recording takes to have held `contents` all along.
  std::shared_ptr<kernels::Storage> recorded_memory(std::string_view contents, bool is_constant);

  // In memory.cpp.
  Block* allocate(uint64_t bytes);
  void free(Block* block);
  std::shared_ptr<kernels::Storage> scratch(uint64_t bytes) override;
  // Stands for the memory of tensors that have none.
  const Block& nothing() const { return *status_; }
  std::byte* allocate_pinned(uint64_t bytes);
  void free_pinned(const std::byte* data);
  bool is_pinned(const void* data);
  void empty_cache();
  // `visit` may reset the figures.
  void with_figures(const std::function<void(MemoryFigures&)>& visit);

  // In transfers.cpp. Unless `blocking`, pinned memory is read or written later, in the queue's order.
  void upload(const Block& to, uint64_t offset, const void* from, uint64_t bytes, bool blocking);
  void download(void* to, const Block& from, uint64_t offset, uint64_t bytes, bool blocking);

 private:
  using Lock = std::unique_lock<std::recursive_mutex>;

  bool fma_is_fused();
  int64_t dispatch(VkPipeline pipeline, kernels::Launch& launch);
  void order(std::span<const Access> accesses);
  void recorded(int64_t work);
  void submit();
  // Lets other threads in while it waits.
  void wait(Lock& lock, Serial serial);
  void throw_fault();
  VkQueryPool stamp();
  void time(const kernels::Launch& launch, const std::function<void()>& dispatch);

  Pool::Source source(vulkan::Placement placement);
  Block* allocate_from(Pool& pool, uint64_t bytes);
  Block* allocate_host(uint64_t bytes);
  void retire_host(Block* block);
  void reclaim_host();
  void trim();
  Block* find_pinned(const void* data, uint64_t bytes);
  void copy(const Block& to, uint64_t to_offset, const Block& from, uint64_t from_offset, uint64_t bytes);
  // These go through staging memory, and ignore what Fusion holds back.
  void write(const Block& to, uint64_t offset, std::string_view contents);
  void read(Lock& lock, void* to, const Block& from, uint64_t offset, uint64_t bytes);
  void record_upload(const Block& to, uint64_t offset, std::string_view contents);

  std::recursive_mutex mutex_;  // what Fusion holds back comes in again as launches
  vulkan::Device device_;
  lang::Target target_, web_target_;
  vulkan::Commands commands_;
  KernelCache kernels_, web_kernels_;
  Hazards hazards_;
  Pool device_pool_, host_pool_;
  Fusion fusion_;
  std::map<const std::byte*, Block*> pinned_;
  std::multimap<Serial, Block*> retired_;  // host blocks that the GPU may still be using
  uint64_t retired_bytes_ = 0;
  Block* status_;  // host memory for Operand::fault, whose code is zero or 1 + an index into faults_
  std::vector<Fault> faults_;
  std::vector<VkQueryPool> spare_timers_;
  struct Timing {
    KernelTime launch;
    VkQueryPool start, end;
  };
  std::optional<std::vector<Timing>> profile_;
  std::unique_ptr<Recorder> recorder_;
  bool runs_recorded_ = false;
  int64_t batch_commands_ = 0, batch_work_ = 0;
  Counts counts_;
};

}  // namespace anygpu::queue
