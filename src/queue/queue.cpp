#include "queue/queue.h"

#include "queue/lazy_memory.h"
#include "queue/rehearsal.h"

namespace anygpu::queue {
namespace {

lang::Target with_only(lang::Target target, uint32_t features) { return target.features &= features, target; }

}  // namespace

Queue::Queue(std::unique_ptr<Device> device, uint32_t features, Tuner::Setup tuning)
    : device_(std::move(device)),
      target_(with_only(device_->properties().target, features)),
      // WebGPU's features and limits, in kernels that this GPU can run too.
      // An export may meet any GPU, and spare groups cost a small one less than idle cores cost a large one.
      web_target_{.cores = 128, .inline_parameters = target_.inline_parameters, .floats = target_.floats},
      stream_(*device_, failures_),
      kernels_(*device_, false, [this] { finish(), plans_.clear(); }),
      web_kernels_(*device_, true, [this] { finish(); }),
      plans_(*this, kernels_, [this](LaunchRecord& record) { issue(record); }),
      allocator_(*device_, stream_, *this, [this] { flush(), finish(), tuner_.collect(); }),
      transfers_(stream_, allocator_),
      fusion_(*this, failures_, [this](Block* block) { allocator_.recycle(block, Placement::Device); }),
      faults_([this] { return allocator_.allocate(Faults::kStatusBytes, Placement::Host); },
              [this] { flush(), finish(); }),
      tuner_(*this, std::move(tuning), race_track()),
      nothing_(allocator_.allocate(Faults::kStatusBytes, Placement::Host)) {}

// A race is no part of the program, so nothing counts it, and it keeps out of profiles and graphs.
Tuner::Track Queue::race_track() {
  const auto is_free = [this](uint64_t bytes) {
    if (!device_->properties().has_timers || profiler_ || recorder_ || capture_) return false;
    const uint64_t room = std::min(allocator_.limit(), device_->total_memory());
    return allocator_.figures().reserved_bytes.current + 2 * bytes <= room - room / 8;
  };
  const auto issue = [this](LaunchRecord& record) {
    fusion_.make_way(record.uses, false), stream_.launch(record);
  };
  const auto start = [this, issue](const Contest& contest) {
    return std::make_unique<Race>(*this, *device_, stream_, kernels_, issue, contest);
  };
  return {is_free, start, [this] { plans_.clear(), fusion_.forget_schedules(); }};
}

void Queue::flush() {
  if (!is_bystander()) fusion_.flush();
}

void Queue::make_way(std::span<const Use> uses) {
  fusion_.make_way(uses, !is_bystander());
  raise_failure_of(uses);
  try {
    lazy_memory::back(allocator_, uses);
  } catch (const OutOfMemory&) {
    if (fusion_.running() != nullptr) ++lazy_memory::shortages;
    throw;
  }
}

void Queue::raise_failure_of(std::span<const Use> uses) {
  const std::exception_ptr failure = Failures::among_inputs(uses);
  if (!failure) return;
  if (fusion_.running() == nullptr) failures_.take();
  std::rethrow_exception(failure);
}

void Queue::note_write(const Storage* storage) {
  if (fusion_.running() != nullptr) return;  // it counted when it was held back
  block_of(storage).written_at = write_clock.fetch_add(1, std::memory_order_relaxed) + 1;
  if (recorder_ && is_bystander()) recorder_->written_elsewhere(block_of(storage));
  if (const auto tell = on_uncaptured_write.load(std::memory_order_relaxed); tell != nullptr && !capture_)
    tell(*this);
}

void Queue::launch(const kernels::Launch& launch) {
  const Lock lock(mutex_);
  LaunchRecord record =
      (is_recording() ? web_kernels_ : kernels_).record_of(launch, runs_launches() ? Need::Now : Need::Never);
  issue(record);
}

void Queue::plan(const kernels::Signature& signature, const kernels::Planner& planner) {
  const Lock lock(mutex_);
  signature.is_transient() || is_recording() ? void(planner(*this)) : plans_.run(signature, planner);
}

kernels::ProductSchedule Queue::schedule(const kernels::Contraction& product) {
  const Lock lock(mutex_);
  return is_recording() ? Launcher::schedule(product) : tuner_.choose(product);
}

kernels::AttentionPasses Queue::schedule(const kernels::Attention& attention, bool is_backward) {
  const Lock lock(mutex_);
  return is_recording() ? Launcher::schedule(attention, is_backward) : tuner_.choose(attention, is_backward);
}

// A profile should show what the program settles down to.
bool Queue::has_kernels(const std::function<void(kernels::Launcher&)>& work) {
  const Lock lock(mutex_);
  if (profiler_) return true;
  Rehearsal rehearsal(*this, kernels_);
  work(rehearsal);
  return rehearsal.has_all_kernels();
}

void Queue::finish_compiling() {
  const Lock lock(mutex_);
  flush();
  kernels_.finish_compiling();
}

void Queue::issue(LaunchRecord& record) {
  make_way(record.uses);
  if (is_capturing()) return capture_->add(record);
  if (is_recording()) recorder_->launched(record, web_target_.max_groups);
  if (!runs_launches()) return;
  note_launch(record);
  profiler_ ? profiler_->launch(record, fusion_.running()) : stream_.launch(record);
}

void Queue::note_launch(const LaunchRecord& record) {
  for (const Use& use : record.uses) {
    if (use.writes) note_write(use.storage);
  }
  faults_.follow(record.uses);
  ++counts_.launches;
}

bool Queue::defer(const Dims& shape, const kernels::Views& outputs, const kernels::Expression& expression) {
  const Lock lock(mutex_);
  if (is_bystander() || !fusion_.defer(shape, outputs, expression)) return false;
  for (const View& output : outputs) note_write(output.storage);
  return true;
}

bool Queue::defer(const kernels::Reduction& reduction) {
  const Lock lock(mutex_);
  if (is_bystander() || !fusion_.defer(reduction)) return false;
  for (const View& output : reduction.outputs) note_write(output.storage);
  return true;
}

bool Queue::defer(const kernels::RowProgram& rows) {
  const Lock lock(mutex_);
  if (is_bystander() || !fusion_.defer(rows)) return false;
  for (const View& output : rows.outputs) note_write(output.storage);
  for (const kernels::RowStatistic& statistic : rows.statistics) note_write(statistic.output.storage);
  return true;
}

bool Queue::defer(const kernels::Contraction& product) {
  const Lock lock(mutex_);
  if (!is_recording()) tuner_.notice(product);
  if (is_bystander() || !fusion_.defer(product)) return false;
  note_write(product.output.storage);
  return true;
}

void Queue::as_one_call(const std::function<void()>& action) {
  Lock lock(mutex_);
  const bool batches = !is_bystander();
  if (batches) fusion_.begin_batch();
  lock.unlock();
  if (!batches) return action();
  const auto end = [&](Fusion* fusion) { lock.lock(), fusion->end_batch(); };
  const std::unique_ptr<Fusion, decltype(end)> batch(&fusion_, end);
  action();
}

kernels::Operand Queue::fault(const std::string& message, bool is_index) {
  const Lock lock(mutex_);
  return faults_.operand(message, is_index, !recorder_, capture_ != nullptr);
}

void Queue::synchronize() {
  refuse_in_capture("a wait for the device");
  Lock lock(mutex_);
  flush();
  const uint64_t launched = faults_.latest();
  stream_.wait(lock, stream_.latest());
  raise_for({}, launched);
}

void Queue::raise_unheard() {
  const Lock lock(mutex_);
  raise_for({.slots = UINT64_MAX, .launch = UINT64_MAX}, 0);
}

void Queue::raise_for(const Suspicion& suspicion, uint64_t done) {
  if (const std::exception_ptr failure = failures_.take()) std::rethrow_exception(failure);
  faults_.raise(done, suspicion);
}

void Queue::forget_history() {
  const Lock lock(mutex_);
  flush();
  fusion_.forget();
  tuner_.forget();
  plans_.clear();
}

Counts Queue::counts() {
  const Lock lock(mutex_);
  finish_compiling();
  stream_.catch_up(0);
  counts_.races = tuner_.races();
  counts_.barriers = stream_.barriers();
  counts_.batches = stream_.batches();
  counts_.compiles = kernels_.compiles() + web_kernels_.compiles();
  counts_.disk_hits = device_->cache_hits();
  return counts_;
}

Block* Queue::allocate(uint64_t bytes) {
  const Lock lock(mutex_);
  // Captures and recordings lay out their memory as it is allocated, and Fusion must know if scratch fits.
  if (lazy_memory::is_on && !capture_ && !recorder_ && fusion_.running() == nullptr)
    return new Block{{this, 0}, nullptr, bytes};
  Block* block = allocator_.allocate(bytes, Placement::Device, is_capturing() ? capture_->pool() : nullptr);
  if (recorder_) is_recording() ? recorder_->allocated(*block) : recorder_->allocated_elsewhere(*block);
  return block;
}

void Queue::free(Block* block) {
  const Lock lock(mutex_);
  if (recorder_) recorder_->freed(*block);
  if (!lazy_memory::is_unbacked(*block)) allocator_.write_off(*block, Placement::Device);
  fusion_.free(block);
}

std::shared_ptr<Storage> Queue::scratch(uint64_t bytes) {
  return {allocate(bytes), [this](Block* block) { free(block); }};
}

SharedRange Queue::share(Block& block) {
  refuse_in_capture("the sharing of a tensor with another process");
  const Lock lock(mutex_);
  if (!block.is_shared) {
    make_way(std::array{Use{&block, 0, block.bytes, true}});
    allocator_.share(block);
  }
  // The other process could not learn of what went wrong on the way to these contents.
  raise_failure_of(std::array{Use{&block, 0, block.bytes, false}});
  faults_.raise(0, block.faults.suspicion);
  return {block.extent->memory->handle, block.extent->offset, block.bytes};
}

Block* Queue::open_shared(const SharedRange& range) {
  const Lock lock(mutex_);
  Block* block = allocator_.open_shared(range);
  if (recorder_) recorder_->allocated_elsewhere(*block);
  return block;
}

void Queue::upload(const Block& to, uint64_t offset, const void* from, uint64_t bytes, bool blocking) {
  if (bytes == 0) return;
  Lock lock(mutex_);
  const std::string_view contents(static_cast<const char*>(from), bytes);
  if (is_recording()) return record_upload(to, offset, contents);
  if (is_capturing()) return capture_upload(to, offset, contents);
  make_way(std::array{Use{&to, offset, offset + bytes, true}});
  note_write(&to);
  transfers_.upload(lock, to, offset, contents, blocking);
}

void Queue::download(void* to, const Block& from, uint64_t offset, uint64_t bytes, bool blocking) {
  if (bytes == 0) return;
  Lock lock(mutex_);
  if (is_recording()) {
    recorder_->obstruct(
        "it reads a tensor on the host, as .item(), .cpu(), printing and `if` do, and as do operators whose "
        "result's size depends on the data. Return the tensor instead.");
  }
  if (is_capturing()) {
    if (const Block* pinned = allocator_.find_pinned(to, bytes); pinned != nullptr && !blocking)
      return copy_by_kernel(*pinned, pinned->offset_of(to), from, offset, bytes);
    refuse_in_capture(
        "a read on the host, such as .item(), .cpu(), printing, `if`, or an operator whose result's size "
        "depends on the data");
  }
  flush();
  const std::array uses = {Use{&from, offset, offset + bytes, false}};
  make_way(uses);
  const uint64_t launched = faults_.latest();
  ++counts_.reads;
  counts_.bytes_read += static_cast<int64_t>(bytes);
  if (!transfers_.download(lock, to, from, offset, bytes, blocking)) return;
  raise_failure_of(uses);
  faults_.raise(launched, from.faults.suspicion);
}

void Queue::wait_for_copies(const void* host) {
  Lock lock(mutex_);
  if (const Block* pinned = allocator_.find_pinned(host, 1)) stream_.wait(lock, pinned->last_use);
}

void Queue::copy_by_kernel(const Block& to, uint64_t to_offset, const Block& from, uint64_t from_offset,
                           uint64_t bytes) {
  const lang::DType unit = (to_offset | from_offset | bytes) % 4 == 0 ? lang::DType::U32 : lang::DType::U8;
  const auto count = static_cast<int64_t>(bytes / size_of(unit));
  const auto view = [&](const Block& block, uint64_t offset) -> View {
    const auto first = static_cast<int64_t>(offset / size_of(unit));
    return {&block, unit, first, {1}, first, first + count};
  };
  kernels::map(*this, {count}, {view(to, to_offset)},
               {{}, {kernels::Operand::element(view(from, from_offset))}});
  // Fusion does not hear when pinned memory is freed.
  if (to.is_on_host() || from.is_on_host()) fusion_.flush();
}

void Queue::record(Event& event, bool timed) {
  const Lock lock(mutex_);
  flush();
  if (timed) event.timer = stream_.stamp(event.timer);
  event.serial = latest_event_ = stream_.latest();
  event.suspicion = faults_.of_caller();
  if (timed) stream_.submit();
}

void Queue::release(const Event& event) {
  const Lock lock(mutex_);
  if (event.timer != 0) stream_.release(event.timer);
}

bool Queue::is_done(const Event& event) {
  const Lock lock(mutex_);
  stream_.submit(event.serial);
  if (!stream_.is_done(event.serial)) return false;
  raise_for(event.suspicion, 0);
  return true;
}

void Queue::wait(const Event& event) {
  Lock lock(mutex_);
  stream_.wait(lock, event.serial);
  raise_for(event.suspicion, 0);
}

double Queue::milliseconds_between(const Event& start, const Event& end) {
  wait(start);
  wait(end);
  const Lock lock(mutex_);
  return device_->milliseconds_between(start.timer, end.timer);
}

void Queue::start_profile() {
  const Lock lock(mutex_);
  if (profiler_) throw std::runtime_error("this device is being profiled already");
  flush();
  profiler_ = std::make_unique<Profiler>(*device_, stream_);
}

std::vector<KernelTime> Queue::stop_profile() {
  Lock lock(mutex_);
  flush();
  const std::unique_ptr<Profiler> profiler = std::move(profiler_);
  return profiler ? profiler->finish(lock) : std::vector<KernelTime>();
}

}  // namespace anygpu::queue
