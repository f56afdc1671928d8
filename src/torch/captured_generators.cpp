#include "torch/captured_generators.h"

#include "torch/operands.h"

namespace anygpu::backend {

struct Origin {
  void move_to(const GeneratorState& next) {
    const Place place = locate(on_device.storage().data(), on_device.device().index());
    place.queue.upload(place.block, 0, &next, sizeof next, false);
    state = next;
  }

  uint64_t number = 0;
  Tensor on_device;
  GeneratorState state = {};
};

namespace {

// The origins of all graphs, by number.
class Origins {
 public:
  static Origins& all() {
    static auto* const instance = new Origins;
    return *instance;
  }

  void add(const std::shared_ptr<Origin>& origin) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
    known_[origin->number = ++count_] = origin;
  }

  std::shared_ptr<Origin> of(const CapturedState& state) {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<Origin> origin = known_[state.origin].lock();
    TORCH_CHECK(origin, "This RNG state was taken while a graph was captured, and that graph is gone.");
    return origin;
  }

 private:
  std::mutex mutex_;
  std::map<uint64_t, std::weak_ptr<Origin>> known_;
  uint64_t count_ = 0;
};

std::array<CapturedGenerators*, vulkan::kMaxDevices> under_way = {};

}  // namespace

GeneratorState resolved(const CapturedState& state) {
  const auto [seed, offset] = Origins::all().of(state)->state;
  return {seed, offset + state.skipped};
}

CapturedGenerators* CapturedGenerators::active(c10::DeviceIndex device) {
  const queue::Queue* queue = vulkan::if_open(device);
  return queue != nullptr && queue->is_capturing() ? under_way.at(device) : nullptr;
}

void CapturedGenerators::begin_capture(c10::DeviceIndex device) {
  *this = {};
  under_way.at(device_ = device) = this;
}

bool CapturedGenerators::end_capture() {
  under_way.at(device_) = nullptr;
  return std::ranges::all_of(followed_, [](const Followed& one) { return one.current == one.start; });
}

void CapturedGenerators::begin_replay() {
  if (!origins_.empty())
    vulkan::open(device_).refuse_in_capture("the replay of one that draws random numbers");
  for (Followed& one : followed_) {
    const std::scoped_lock lock(one.generator.mutex());
    const uint64_t offset = one.generator.get_offset();
    one.start->move_to({one.generator.current_seed(), offset});
    one.generator.set_offset(offset + one.skipped);
  }
}

CapturedDraw CapturedGenerators::draw(const at::Generator& generator) {
  Followed& one = follow(generator);
  return {one.current->on_device, std::exchange(one.skipped, one.skipped + kStreamStep)};
}

CapturedState CapturedGenerators::state_of(const at::Generator& generator) {
  const Followed& one = follow(generator);
  return {one.current->state[0], one.skipped, one.current->number};
}

void CapturedGenerators::set_state(const at::Generator& generator, const CapturedState& state) {
  Followed& one = follow(generator);
  one.current = origins_.emplace_back(Origins::all().of(state));
  one.skipped = state.skipped;
}

void CapturedGenerators::set_state(const at::Generator& generator, const GeneratorState& state) {
  Followed& one = follow(generator);
  one.current = new_origin(state);
  one.skipped = 0;
}

CapturedGenerators::Followed& CapturedGenerators::follow(const at::Generator& generator) {
  const auto known = std::ranges::find(followed_, generator, &Followed::generator);
  if (known != followed_.end()) return *known;
  const std::shared_ptr<Origin> start = new_origin({generator.current_seed(), generator.get_offset()});
  return followed_.emplace_back(Followed{generator, start, start});
}

// It is written before the launches of a replay, so it cannot be in memory that those reuse.
std::shared_ptr<Origin> CapturedGenerators::new_origin(const GeneratorState& state) {
  const auto origin = std::make_shared<Origin>();
  const c10::InferenceMode ordinary_tensors(false);  // attention saves it for its backward pass
  vulkan::open(device_).outside_capture([&] {
    origin->on_device = empty({2}, at::device(c10::Device(kDeviceType, device_)).dtype(at::kLong));
    origin->move_to(state);
  });
  Origins::all().add(origin);
  return origins_.emplace_back(origin);
}

CapturedDraw next_captured_draw(const at::Generator& generator, c10::DeviceIndex device) {
  TORCH_CHECK(generator.device() == c10::Device(kDeviceType, device), "A graph on anygpu:", int{device},
              " cannot draw from a generator on ", generator.device(), ".");
  return CapturedGenerators::active(device)->draw(generator);
}

}  // namespace anygpu::backend
