
#include "torch/runtime.h"

namespace anygpu::backend {
namespace {

// The state is the seed and the offset, eight bytes each, as CUDA's is.
class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl({kDeviceType, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  static c10::DeviceType device_type() { return kDeviceType; }
  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_[0]; }
  void set_offset(uint64_t offset) override { state_[1] = offset; }
  uint64_t get_offset() const override { return state_[1]; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return current_seed();
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof state_, "RNG state is wrong size: an anygpu generator's has ",
                sizeof state_, " bytes");
    std::memcpy(state_.data(), state.data(), sizeof state_);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof state_}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), state_.data(), sizeof state_);
    return state.getIntrusivePtr();
  }

 private:
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state_ = state_;
    return copy;
  }

  std::array<uint64_t, 2> state_ = {c10::default_rng_seed_val, 0};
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
      all->emplace_back(new_generator(index)).seed();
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
