#include "queue/race.h"

#include "kernels/skeletons.h"

namespace anygpu::queue {
namespace {

// Less may be noise.
constexpr double kLeastGain = 1.05;

// An output keeps its offset from such a multiple, so that it gets the same vectors, and the same kernel.
int64_t aligned_begin(const kernels::View& output) { return output.begin / 16 * 16; }

int64_t words_of(const kernels::View& output) {
  return kernels::ceil_div((output.end - aligned_begin(output)) * size_of(output.dtype), 4);
}

// Any one word that differs changes it.
void add_up(kernels::Launcher& launcher, const kernels::View& words, const kernels::View& checksum) {
  using kernels::Operand;
  const auto weigh = [](lang::Value word, lang::Value place) {
    return (word ^ (word >> 15)) * (place * 2 + 1);
  };
  kernels::reduce(launcher, {.shape = {words.end},
                             .axes = kernels::only_axis(0),
                             .element = {weigh, {Operand::element(words), Operand::position({1})}},
                             .reducer = {.type = lang::Type::U32},
                             .outputs = {checksum}});
}

// Each contender runs twice, in turn and back, since the GPU's clock may be rising.
void run_laps(kernels::Launcher& launcher, const Contest& contest, const Storage& checksums,
              const std::function<void(size_t contender)>& run) {
  std::deque<kernels::Scratch> areas;
  for (kernels::View* output : contest.outputs) {
    const int64_t shift = aligned_begin(*output);
    output->storage =
        areas.emplace_back(launcher, lang::DType::U32, words_of(*output), kernels::Dims{1}).view.storage;
    output->offset -= shift, output->begin -= shift, output->end -= shift;
  }
  int64_t slot = 0;
  for (size_t lap = 0; lap < 2 * contest.contenders; ++lap) {
    for (const kernels::Scratch& area : areas)
      kernels::map(launcher, {area.view.end}, {area.view}, {{}, {kernels::Operand::word(0)}});
    run(std::min(lap, 2 * contest.contenders - 1 - lap));
    for (const kernels::Scratch& area : areas) {
      add_up(launcher, area.view, {&checksums, lang::DType::U32, slot, {0}, slot, slot + 1});
      ++slot;
    }
  }
}

}  // namespace

uint64_t Race::bytes_for(const Contest& contest) {
  uint64_t bytes = 0;
  for (const kernels::View* output : contest.outputs) bytes += 4 * words_of(*output);
  return bytes;
}

void Race::rehearse(kernels::Launcher& launcher, const Contest& contest) {
  run_laps(launcher, contest, *launcher.scratch(0),
           [&](size_t contender) { contest.run(launcher, contender); });
}

Race::Race(kernels::Launcher& queue, Device& device, Stream& stream, KernelCache& kernels, Issue issue,
           const Contest& contest)
    : queue_(queue),
      device_(device),
      stream_(stream),
      kernels_(kernels),
      issue_(std::move(issue)),
      contenders_(contest.contenders),
      outputs_(contest.outputs.size()) {
  try {
    checksums_ = allocate(2 * contenders_ * outputs_ * sizeof(uint32_t), Placement::Host);
    run_laps(*this, contest, *checksums_, [&](size_t contender) {
      stream_.barrier();
      const Timer start = stream_.stamp();
      contest.run(*this, contender);
      laps_.push_back({contender, start, stream_.stamp()});
    });
    stream_.submit();
  } catch (const std::exception&) {
    is_void_ = true;  // whatever also troubles the program, its own call will raise
  }
  last_batch_ = stream_.latest();
}

std::optional<size_t> Race::finish() {
  std::vector<double> times(contenders_, INFINITY);
  std::vector<bool> differs(contenders_);
  for (size_t lap = 0; lap < laps_.size(); ++lap) {
    const auto& [contender, start, end] = laps_[lap];
    const std::byte* first = checksums_->memory->mapped;
    const size_t bytes = outputs_ * sizeof(uint32_t);
    if (std::memcmp(first, first + lap * bytes, bytes) != 0) differs[contender] = true;
    times[contender] = std::min(times[contender], device_.milliseconds_between(start, end));
    stream_.release(start);
    stream_.release(end);
  }
  if (is_void_ || differs[0]) return {};
  size_t winner = 0;
  times[0] /= kLeastGain;
  for (size_t i = 1; i < contenders_; ++i) {
    if (!differs[i] && times[i] > 0 && times[i] < times[winner]) winner = i;
  }
  return winner;
}

std::shared_ptr<Race::Allocation> Race::allocate(uint64_t bytes, Placement placement) {
  auto allocation = std::make_shared<Allocation>();
  allocation->bytes = Pool::extent_size(bytes);
  allocation->memory = device_.allocate(allocation->bytes, placement);
  allocation->address = allocation->memory->address;
  allocation->owner = &queue_;
  return allocation;
}

std::shared_ptr<Storage> Race::scratch(uint64_t bytes) {
  const auto idle = std::ranges::find_if(
      scratches_, [&](const auto& one) { return one.use_count() == 1 && one->bytes >= bytes; });
  return idle != scratches_.end() ? *idle : scratches_.emplace_back(allocate(bytes, Placement::Device));
}

void Race::launch(const kernels::Launch& launch) {
  LaunchRecord record = kernels_.record_of(launch, Need::Now);
  issue_(record);
}

}  // namespace anygpu::queue
