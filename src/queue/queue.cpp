#include "queue/queue.h"

#include "kernels/map.h"

namespace anygpu::queue {
namespace {

using kernels::Operand;

// A batch goes out early if the GPU would otherwise run dry, and before it could trip a desktop's watchdog.
constexpr int64_t kEarlyWork = 32 << 20, kMostWork = int64_t{4} << 30;
constexpr int64_t kEarlyCommands = 128, kMostCommands = 512;

struct Status {
  uint32_t code, size;
  int64_t index;
};

uint32_t& word_at(const Block& block) { return *reinterpret_cast<uint32_t*>(block.mapped()); }

// WebGPU's features and limits, in kernels that this GPU can run too.
lang::Target as_web(const lang::Target& gpu) {
  return {.inline_parameters = gpu.inline_parameters, .preserves_specials32 = gpu.preserves_specials32};
}

}  // namespace

Queue::Queue(const vulkan::Adapter& adapter, uint32_t disabled_features)
    : device_(adapter),
      target_(adapter.target),
      web_target_(as_web(adapter.target)),
      commands_(device_),
      kernels_(device_),
      web_kernels_(device_),
      device_pool_(this, source(vulkan::Placement::Device)),
      host_pool_(this, source(vulkan::Placement::Host)),
      fusion_(
          *this, [this](Block* block) { device_pool_.recycle(block); },
          [this] { return kernels_.compiles(); }),
      status_(host_pool_.allocate(sizeof(Status))) {
  target_.features &= ~disabled_features;
  word_at(*status_) = 0;
  if (!fma_is_fused()) target_.features &= ~lang::kFma;
}

// Vulkan lets fma round twice, and has no way to ask whether it does.
bool Queue::fma_is_fused() {
  const auto rounding_error = [](lang::Value x) { return fma(x, x, -(x * x)) != 0; };
  const float third = 1.0F / 3;
  Block* answer = host_pool_.allocate(sizeof(uint32_t));
  kernels::map(*this, {}, {{.storage = answer, .end = 1}},
               {rounding_error, {Operand::constant(lang::DType::F32, &third)}});
  synchronize();
  const bool fused = word_at(*answer) != 0;
  host_pool_.free(answer);
  return fused;
}

void Queue::launch(kernels::Launch& launch) {
  SmallVector<Access, 8> accesses;
  for (const auto& [storage, begin, end, writes] : launch.uses())
    accesses.push_back({storage->address + begin, storage->address + end, writes});
  const Lock lock(mutex_);
  fusion_.make_way(launch.uses());
  if (recorder_) recorder_->launched(launch);
  if (recorder_ && !runs_recorded_) return;
  VkPipeline pipeline = (recorder_ ? web_kernels_ : kernels_).find(launch);
  order(accesses);
  int64_t work = 0;
  const auto run = [&] { work = dispatch(pipeline, launch); };
  profile_ ? time(launch, run) : run();
  recorded(work);  // may end the batch, and a time must not span the wait for the next
  ++counts_.launches;
}

// Long launches are cut up, so that no batch outlasts the watchdog. Returns the last slice's work.
int64_t Queue::dispatch(VkPipeline pipeline, kernels::Launch& launch) {
  const int64_t groups = launch.groups();
  const int64_t slice = std::min<int64_t>(
      target_.max_groups,
      std::max<int64_t>(32 * int64_t{target_.cores}, groups / (launch.work() / kMostWork + 1) + 1));
  for (int64_t first = 0; first < groups; first += slice) {
    const int64_t count = std::min(slice, groups - first);
    launch.parameters()[0] = first;
    commands_.dispatch(pipeline, launch.parameters(), count);
    if (first + count == groups) return launch.work() / groups * count;
    recorded(launch.work() / groups * count);
  }
  return 0;
}

bool Queue::defer(const Dims& shape, const kernels::Views& outputs, const kernels::Expression& expression) {
  const Lock lock(mutex_);
  return fusion_.defer(shape, outputs, expression);
}

bool Queue::defer(const kernels::Reduction& reduction) {
  const Lock lock(mutex_);
  return fusion_.defer(reduction);
}

void Queue::as_one_call(const std::function<void()>& action) {
  Lock lock(mutex_);
  fusion_.begin_batch();
  lock.unlock();
  std::exception_ptr failure;
  try {
    action();
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  fusion_.end_batch();
  if (failure) std::rethrow_exception(failure);
}

void Queue::order(std::span<const Access> accesses) {
  if (!hazards_.needs_barrier(accesses)) return;
  commands_.barrier();
  ++counts_.barriers;
}

void Queue::recorded(int64_t work) {
  batch_work_ += work;
  ++batch_commands_;
  const bool worth_it = batch_work_ >= kEarlyWork || batch_commands_ % kEarlyCommands == 0;
  const Serial submitted = commands_.submitted();
  if (batch_work_ >= kMostWork || batch_commands_ >= kMostCommands ||
      (worth_it && commands_.is_done(std::max<Serial>(submitted, 1) - 1)))
    submit();
}

void Queue::submit() {
  batch_commands_ = batch_work_ = 0;
  commands_.submit();
}

void Queue::wait(Lock& lock, Serial serial) {
  if (serial > commands_.submitted()) submit();
  lock.unlock();
  commands_.wait(serial);
  lock.lock();
}

Operand Queue::fault(const std::string& message, bool is_index) {
  const Lock lock(mutex_);
  const size_t index =
      std::ranges::find_if(faults_, [&](const Fault& known) { return message == known.what(); }) -
      faults_.begin();
  if (index == faults_.size()) faults_.emplace_back(message, is_index);
  return Operand::fault({.storage = status_}, index + 1);
}

std::vector<Fault> Queue::faults() {
  const Lock lock(mutex_);
  return faults_;
}

void Queue::throw_fault() {
  if (word_at(*status_) == 0) return;
  // Kernels still running could report the same fault again.
  submit();
  commands_.wait(commands_.submitted());
  const Status status = std::exchange(*reinterpret_cast<Status*>(status_->mapped()), {});
  const Fault& fault = faults_.at(status.code - 1);
  std::string message = fault.what();
  for (const auto& [field, number] :
       {std::pair<std::string_view, int64_t>("{index}", status.index), {"{size}", status.size}}) {
    if (const size_t at = message.find(field); at != std::string::npos)
      message.replace(at, field.size(), std::to_string(number));
  }
  throw Fault(message, fault.is_index);
}

void Queue::synchronize() {
  Lock lock(mutex_);
  fusion_.flush();
  wait(lock, commands_.latest());
  throw_fault();
}

Counts Queue::counts() {
  const Lock lock(mutex_);
  fusion_.flush();
  return {counts_.launches,
          counts_.barriers,
          static_cast<int64_t>(commands_.submitted()),
          kernels_.compiles() + web_kernels_.compiles(),
          kernels_.disk_hits() + web_kernels_.disk_hits(),
          counts_.reads,
          counts_.bytes_read};
}

VkQueryPool Queue::stamp() {
  if (spare_timers_.empty()) spare_timers_.push_back(commands_.create_timer());
  VkQueryPool timer = spare_timers_.back();
  spare_timers_.pop_back();
  commands_.stamp(timer);
  return timer;
}

void Queue::record(Event& event, bool timed) {
  const Lock lock(mutex_);
  fusion_.flush();
  if (timed && event.timer != VK_NULL_HANDLE) commands_.stamp(event.timer);
  if (timed && event.timer == VK_NULL_HANDLE) event.timer = stamp();
  event.serial = commands_.latest();
  if (timed) submit();
}

void Queue::release(const Event& event) {
  const Lock lock(mutex_);
  if (event.timer != VK_NULL_HANDLE) spare_timers_.push_back(event.timer);
}

bool Queue::is_done(const Event& event) {
  const Lock lock(mutex_);
  if (event.serial > commands_.submitted()) submit();
  return commands_.is_done(event.serial);
}

void Queue::wait(const Event& event) {
  Lock lock(mutex_);
  wait(lock, event.serial);
  throw_fault();
}

double Queue::milliseconds_between(const Event& start, const Event& end) {
  wait(start);
  wait(end);
  return commands_.milliseconds_between(start.timer, end.timer);
}

}  // namespace anygpu::queue
