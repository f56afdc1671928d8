#include "queue/stream.h"

namespace anygpu::queue {
namespace {

using kernels::ceil_div;

// A batch goes out early if the GPU would otherwise run dry. For the watchdog it ends at about 1.5 ms of a
// fast core's time on every core, and a launch is cut into slices of four times that.
constexpr int64_t kEarlyWork = 32 << 20, kBatchWorkPerCore = 32 << 20,
                  kSliceWorkPerCore = 4 * kBatchWorkPerCore;
constexpr int64_t kEarlyCommands = 128, kMostCommands = 512, kMostEncoded = 4 * kMostCommands;
constexpr int64_t kLongGroup = kSliceWorkPerCore / kMostCommands;
// The bus is about this much slower than the GPU's own memory.
constexpr int64_t kBusCost = 32;
constexpr size_t kLongestBacklog = 1 << 14;

// Throws the compiler's error, if it had one.
const Pipeline& pipeline_of(const Kernel& kernel) {
  if (kernel.compiled != nullptr) return *kernel.compiled;
  kernel.has_failed = true;
  kernel.compiled = kernel.pipeline.get().get();
  kernel.has_failed = false;
  return *kernel.compiled;
}

SmallVector<Access, 8> accesses_of(const LaunchRecord& record) {
  SmallVector<Access, 8> accesses;
  for (const Use& use : record.uses) {
    if (needs_order(use))
      accesses.push_back({use.storage->address + use.begin, use.storage->address + use.end, use.writes});
  }
  return accesses;
}

// A kept record may have been pointed at other blocks, and a block moves when it is first shared.
void fill_in_addresses(LaunchRecord& record) {
  for (const auto& [slot, storage] : record.buffers) {
    record.parameters[slot] = static_cast<uint32_t>(storage->address);
    record.parameters[slot + 1] = static_cast<uint32_t>(storage->address >> 32);
  }
}

}  // namespace

Stream::Stream(Device& device, Failures& failures)
    : device_(device),
      failures_(failures),
      target_(device.properties().target),
      closed_(device.submitted()) {}

template <class Issue>
void Stream::add(Issue issue) {
  backlog_.empty() ? issue() : backlog_.push_back({nullptr, std::move(issue)});
}

template <class Commands>
void Stream::borrowing_shared(std::span<const Use> uses, const Commands& commands) {
  SmallVector<const Block*, 4> shared;
  for (const Use& use : uses) {
    const Block& block = block_of(use.storage);
    if (block.is_shared && std::ranges::find(shared, &block) == shared.end()) shared.push_back(&block);
  }
  if (shared.empty()) return commands();
  const auto hand_over = [&](bool to_others) {
    is_open_ = true;
    for (const Block* block : shared) {
      add([this, first = block->at(0), bytes = block->extent->size, to_others] {
        device_.hand_over(first, bytes, to_others);
      });
    }
  };
  std::exception_ptr error;
  hand_over(false);
  try {
    commands();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  hand_over(true);
  wait(latest());
  if (error) std::rethrow_exception(error);
}

void Stream::catch_up(size_t length) {
  while (!backlog_.empty()) {
    const std::shared_ptr<const Kernel>& kernel = backlog_.front().kernel;
    if (backlog_.size() <= length && kernel && !kernel->is_ready()) return;
    const std::function<void()> issue = std::move(backlog_.front().issue);
    backlog_.pop_front();
    issue();
  }
}

void Stream::launch(LaunchRecord& record, const std::function<void(const std::function<void()>&)>& around) {
  catch_up(kLongestBacklog);
  fill_in_addresses(record);
  borrowing_shared(record.uses, [&] {
    order(accesses_of(record));
    if (!around) return count(dispatch(record));
    int64_t work = 0;
    around([&] { work = dispatch(record); });
    count(work);
  });
}

EncodedLaunches Stream::encode(std::span<LaunchRecord> records) {
  int64_t work = 0;
  uint32_t parameter_space = Device::kMostParameterBytes;
  for (const LaunchRecord& record : records) {
    if (record.kernel->compiled == nullptr || record.groups > target_.max_groups) return {};
    work += work_of(record, record.groups);
    parameter_space += Device::space_for(record.parameters.size(), target_);
  }
  if (work > kBatchWorkPerCore * target_.cores || std::ssize(records) > kMostEncoded) return {};
  EncodedLaunches encoded;
  encoded.commands = device_.encode(parameter_space, [&] {
    Hazards hazards;
    for (LaunchRecord& record : records) {
      if (hazards.needs_barrier(accesses_of(record))) device_.barrier(), ++encoded.barriers;
      fill_in_addresses(record);
      record.parameters[0] = 0;
      device_.dispatch(*record.kernel->compiled, record.parameters, record.buffers, record.groups);
    }
  });
  return encoded;
}

bool Stream::run(const EncodedLaunches& launches) {
  catch_up();
  if (!backlog_.empty()) return false;
  order(std::array{Access{0, UINT64_MAX, true}});
  is_open_ = true;
  device_.run(*launches.commands);
  barriers_ += launches.barriers;
  submit();
  return true;
}

// Too few long groups to fill the cores take as long as enough would.
int64_t Stream::work_of(const LaunchRecord& record, int64_t groups) const {
  const int64_t each = record.work / record.groups;
  return each * (each < kLongGroup ? groups : std::max<int64_t>(groups, target_.cores));
}

// Long launches are cut up, so that no batch outlasts the watchdog. Returns the last slice's work.
int64_t Stream::dispatch(LaunchRecord& record) {
  const int64_t groups = record.groups, cores = target_.cores;
  const int64_t slices = record.work / (kSliceWorkPerCore * cores) + 1;
  // Whole rounds of the cores.
  const int64_t slice = std::min<int64_t>(target_.max_groups, ceil_div(groups, slices * cores) * cores);
  for (int64_t first = 0;; first += slice) {
    const int64_t size = std::min(slice, groups - first);
    record.parameters[0] = first;
    dispatch_slice(record, size);
    const int64_t work = work_of(record, size);
    if (first + size == groups) return work;
    count(work);
  }
}

void Stream::dispatch_slice(const LaunchRecord& record, uint32_t groups) {
  if (const uint32_t bytes = Device::space_for(record.parameters.size(), target_)) {
    if (batch_parameter_bytes_ + Device::kMostParameterBytes > Device::kParameterSpace) submit();
    batch_parameter_bytes_ += bytes;
  }
  is_open_ = true;
  const auto issue = [this, groups](const LaunchRecord& launch) {
    if (const std::exception_ptr failure = Failures::among_inputs(launch.uses))
      std::rethrow_exception(failure);
    device_.dispatch(pipeline_of(*launch.kernel), launch.parameters, launch.buffers, groups);
  };
  if (backlog_.empty() && record.kernel->compiled != nullptr) return issue(record);
  backlog_.push_back({record.kernel, [this, issue, record] {
                        try {
                          issue(record);
                        } catch (const std::exception&) {
                          failures_.spoil(record.uses, std::current_exception());
                        }
                      }});
}

void Stream::copy(const Block& to, uint64_t to_offset, const Block& from, uint64_t from_offset,
                  uint64_t bytes) {
  catch_up(kLongestBacklog);
  const uint64_t target = to.address + to_offset, source = from.address + from_offset;
  const std::array uses = {Use{&to, to_offset, to_offset + bytes, true},
                           Use{&from, from_offset, from_offset + bytes, false}};
  borrowing_shared(uses, [&] {
    order(std::array{Access{target, target + bytes, true}, Access{source, source + bytes, false}});
    is_open_ = true;
    add([this, into = to.at(to_offset), out_of = from.at(from_offset), bytes] {
      device_.copy(into, out_of, bytes);
    });
    count(static_cast<int64_t>(bytes) * kBusCost);
  });
}

void Stream::order(std::span<const Access> accesses) {
  if (!hazards_.needs_barrier(accesses)) return;
  barrier();
  ++barriers_;
}

void Stream::barrier() {
  is_open_ = true;
  add([this] { device_.barrier(); });
}

Timer Stream::stamp(Timer timer) {
  if (timer == 0 && spare_timers_.empty()) timer = device_.create_timer();
  if (timer == 0) timer = spare_timers_.back(), spare_timers_.pop_back();
  is_open_ = true;
  add([this, timer] { device_.stamp(timer); });
  return timer;
}

void Stream::forget(Block* block) {
  add([block] { delete block; });
}

void Stream::count(int64_t work) {
  batch_work_ += work;
  ++batch_commands_;
  const bool worth_it = batch_work_ >= kEarlyWork || batch_commands_ % kEarlyCommands == 0;
  if (batch_work_ >= kBatchWorkPerCore * target_.cores || batch_commands_ >= kMostCommands ||
      (worth_it && device_.is_done(std::max<Serial>(closed_, 1) - 1)))
    submit();
}

void Stream::submit(Serial serial) {
  if (!is_open_ || serial <= closed_) return;
  is_open_ = false;
  ++closed_;
  batch_commands_ = batch_work_ = batch_parameter_bytes_ = 0;
  add([this] { device_.submit(); });
}

bool Stream::is_done(Serial serial) {
  catch_up();
  return device_.is_done(serial);
}

void Stream::wait(Serial serial) {
  submit(serial);
  if (serial > device_.submitted()) catch_up(0);
  device_.wait(serial);
}

void Stream::wait(Lock& lock, Serial serial) {
  submit(serial);
  for (catch_up(); serial > device_.submitted() && !backlog_.empty(); catch_up()) {
    const FuturePipeline awaited = backlog_.front().kernel->pipeline;
    lock.unlock();
    awaited.wait();
    lock.lock();
  }
  lock.unlock();
  device_.wait(serial);
  lock.lock();
}

}  // namespace anygpu::queue
