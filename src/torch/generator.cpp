
#include "torch/captured_generators.h"

namespace anygpu::backend {
namespace {

// The state is the seed and the offset, eight bytes each, as CUDA's is. During a capture it is a
// CapturedState.
class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex device, uint64_t seed = c10::default_rng_seed_val)
      : GeneratorImpl({kDeviceType, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        state_{seed, 0} {}

  static c10::DeviceType device_type() { return kDeviceType; }
  void set_current_seed(uint64_t seed) override { refuse_in_capture("seeded"), state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_[0]; }
  void set_offset(uint64_t offset) override { refuse_in_capture("moved"), state_[1] = offset; }
  uint64_t get_offset() const override { return state_[1]; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return current_seed();
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    CapturedGenerators* const capture = CapturedGenerators::active(device().index());
    if (state.numel() == sizeof(CapturedState)) {
      const auto captured = read<CapturedState>(state);
      return capture != nullptr ? capture->set_state(handle(), captured) : void(state_ = resolved(captured));
    }
    TORCH_CHECK(state.numel() == sizeof state_, "RNG state is wrong size: an anygpu generator's has ",
                sizeof state_, " bytes");
    const auto plain = read<GeneratorState>(state);
    capture != nullptr ? capture->set_state(handle(), plain) : void(state_ = plain);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    CapturedGenerators* const capture = CapturedGenerators::active(device().index());
    return capture != nullptr ? as_bytes(capture->state_of(handle())) : as_bytes(state_);
  }

 private:
  template <class State>
  static State read(const c10::TensorImpl& bytes) {
    State state;
    std::memcpy(&state, bytes.data(), sizeof state);
    return state;
  }

  static c10::intrusive_ptr<c10::TensorImpl> as_bytes(const auto& state) {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof state}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }

  at::Generator handle() const {
    return at::Generator(c10::intrusive_ptr<GeneratorImpl>::reclaim_copy(const_cast<Generator*>(this)));
  }

  void refuse_in_capture(const char* what) const {
    TORCH_CHECK(CapturedGenerators::active(device().index()) == nullptr, "A generator cannot be ", what,
                " while a graph is captured.");
  }

  Generator* clone_impl() const override {
    refuse_in_capture("cloned");
    auto* copy = new Generator(device().index());
    copy->state_ = state_;
    return copy;
  }

  GeneratorState state_;
};

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(resolve(device));
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  // One for every possible device, so that seeding need not start Vulkan.
  static const auto* const generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (c10::DeviceIndex index = 0; index < vulkan::kMaxDevices; ++index)
      all->push_back(at::make_generator<Generator>(index, c10::detail::getNonDeterministicRandom(true)));
    return all;
  }();
  TORCH_CHECK(resolve(device) < vulkan::kMaxDevices, "there is no device anygpu:", static_cast<int>(device));
  return (*generators)[resolve(device)];
}

at::Generator generator_or_default(const std::optional<at::Generator>& generator, c10::DeviceIndex device) {
  return generator && generator->defined() ? *generator : default_generator(device);
}

std::pair<uint64_t, uint64_t> next_stream(const std::optional<at::Generator>& generator,
                                          c10::DeviceIndex device) {
  auto* state = at::get_generator_or_default<Generator>(generator, default_generator(device));
  const std::scoped_lock lock(state->mutex_);
  const uint64_t offset = state->get_offset();
  state->set_offset(offset + kStreamStep);
  return {state->current_seed(), offset};
}

}  // namespace anygpu::backend
