#pragma once

#include "queue/faults.h"
#include "queue/fusion.h"
#include "queue/graph.h"
#include "queue/plans.h"
#include "queue/profiler.h"
#include "queue/recorder.h"
#include "queue/transfers.h"
#include "queue/tuner.h"

namespace anygpu::queue {

// Ticks whenever an operator writes a block, in any queue.
inline std::atomic<uint64_t> write_clock = 0;

// If it is set, the thread that writes to a tensor calls it, unless that GPU is being captured.
inline std::atomic<void (*)(const kernels::Launcher& queue)> on_uncaptured_write = nullptr;

struct Counts {
  int64_t launches = 0, barriers = 0, batches = 0, compiles = 0, disk_hits = 0, reads = 0, bytes_read = 0,
          races = 0;
};

// A place in the stream, with the GPU's time there if it has a timer.
struct Event {
  Serial serial = 0;
  Timer timer = 0;
  Suspicion suspicion;  // so that any thread that sees the event hears of its recorder's fault
};

// A part of the queue, for one expression or for as long as this lives.
template <class Part>
struct Locked {
  Part* operator->() const { return &part; }

  Lock lock;
  Part& part;
};

// One GPU's front door, for any thread: it takes the lock, and passes each request through its parts.
class Queue final : public kernels::Launcher {
 public:
  // Kernels use only `features` of those that the device has.
  Queue(std::unique_ptr<Device> device, uint32_t features, Tuner::Setup tuning);

  const lang::Target& target() const override { return is_recording() ? web_target_ : target_; }
  void launch(const kernels::Launch& launch) override;
  bool defer(const Dims& shape, const kernels::Views& outputs,
             const kernels::Expression& expression) override;
  bool defer(const kernels::Reduction& reduction) override;
  bool defer(const kernels::RowProgram& rows) override;
  bool defer(const kernels::Contraction& product) override;
  void plan(const kernels::Signature& signature, const kernels::Planner& planner) override;
  kernels::ProductSchedule schedule(const kernels::Contraction& product) override;
  kernels::AttentionPasses schedule(const kernels::Attention& attention, bool is_backward) override;
  bool has_kernels(const std::function<void(kernels::Launcher&)>& work) override;
  Locked<Tuner> tuner() { return {Lock(mutex_), tuner_}; }
  // Waits for the kernels that are compiled in the background.
  void finish_compiling();
  // Operations made during `action` wait for fusion together, as one call's do.
  void as_one_call(const std::function<void()>& action);
  kernels::Operand fault(const std::string& message, bool is_index) override;
  Locked<const Faults> faults() { return {Lock(mutex_), faults_}; }
  void synchronize();
  // Throws the fault of any thread, if it has finished and nobody has heard of it.
  void raise_unheard();
  // From here on it fuses and plans as in a new process. It keeps its kernels.
  void forget_history();
  // What is held back is launched first, and every kernel is compiled, so that it counts.
  Counts counts();

  Block* allocate(uint64_t bytes);
  void free(Block* block);
  std::shared_ptr<Storage> scratch(uint64_t bytes) override;
  // Moves the block to memory that other processes can open, unless it is there.
  SharedRange share(Block& block);
  Block* open_shared(const SharedRange& range);
  // Stands for the memory of tensors that have none.
  const Block& nothing() const { return *nothing_; }
  Locked<Allocator> allocator() { return {Lock(mutex_), allocator_}; }
  // See Transfers.
  void upload(const Block& to, uint64_t offset, const void* from, uint64_t bytes, bool blocking);
  void download(void* to, const Block& from, uint64_t offset, uint64_t bytes, bool blocking);
  // Waits for those to and from this address, if it is pinned.
  void wait_for_copies(const void* host);

  void record(Event& event, bool timed);
  void release(const Event& event);
  bool is_done(const Event& event);
  void wait(const Event& event);
  double milliseconds_between(const Event& start, const Event& end);
  void start_profile();
  std::vector<KernelTime> stop_profile();

  // In recording.cpp. Between these, this thread's operations are lowered for WebGPU's default limits, and
  // kept. They also run if `runs`, and stopping undoes what they wrote to memory that outlives a call.
  void start_recording(bool runs);
  Recording stop_recording();
  // Whether this thread's operations are recorded, or those that it runs for the thread that records.
  bool is_recording() const;
  // What Fusion holds back is recorded first. There must be a recording.
  Locked<Recorder> recorder();
  // Memory that the recording takes to have held `contents` all along.
  std::shared_ptr<Storage> recorded_memory(std::string_view contents, bool is_constant);

  // In capture.cpp. Between these, the launches of the threads for which `is_captured` holds are kept, and do
  // not run. Graphs with the same number for `pool` share their memory.
  void begin_capture(uint64_t pool, std::function<bool()> is_captured);
  std::shared_ptr<Graph> end_capture();
  bool is_capturing() const;
  void refuse_in_capture(const std::string& what) const;
  void outside_capture(const std::function<void()>& action);
  void replay(Graph& graph);
  Locked<const Graph> locked(const Graph& graph) { return {Lock(mutex_), graph}; }

 private:
  // Whether another thread records or captures. This one then keeps out of Fusion, which would change what
  // that one gets.
  bool is_bystander() const { return recorder_ ? !is_recording() : capture_ && !is_capturing(); }
  bool runs_launches() const { return runs_recorded_ || !is_recording(); }
  Tuner::Track race_track();
  void flush();
  // Waits for all commands, and keeps the lock.
  void finish() { stream_.wait(stream_.latest()); }
  void make_way(std::span<const Use> uses);
  void raise_failure_of(std::span<const Use> uses);
  void raise_for(const Suspicion& suspicion, uint64_t done);
  void issue(LaunchRecord& record);
  void note_launch(const LaunchRecord& record);
  void note_write(const Storage* storage);
  void record_upload(const Block& to, uint64_t offset, std::string_view contents);
  void capture_upload(const Block& to, uint64_t offset, std::string_view contents);
  // So that what is recorded or captured has only one kind of step.
  void copy_by_kernel(const Block& to, uint64_t to_offset, const Block& from, uint64_t from_offset,
                      uint64_t bytes);

  mutable std::recursive_mutex mutex_;
  std::unique_ptr<Device> device_;
  lang::Target target_, web_target_;
  Failures failures_;
  Stream stream_;
  KernelCache kernels_, web_kernels_;
  Plans plans_;
  Allocator allocator_;
  Transfers transfers_;
  Fusion fusion_;
  Faults faults_;
  Tuner tuner_;
  Block* nothing_;
  Serial latest_event_ = 0;
  std::unique_ptr<Profiler> profiler_;
  std::unique_ptr<Recorder> recorder_;
  std::atomic<std::thread::id> recording_thread_;
  bool runs_recorded_ = false;
  std::shared_ptr<Graph> capture_;
  std::function<bool()> is_captured_;
  std::atomic<bool> has_capture_ = false;
  Counts counts_;
};

}  // namespace anygpu::queue
