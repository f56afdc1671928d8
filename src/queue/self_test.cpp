#include "queue/self_test.h"

#include <random>

#include "kernels/probes.h"
#include "lang/trace.h"

namespace anygpu::queue {
namespace {

using kernels::Probe;

// Runs probes, apart from the queue and its caches.
class Bench {
 public:
  explicit Bench(Device& device)
      : device_(device),
        on_gpu_(device.allocate(kBytes, Placement::Device)),
        on_host_(device.allocate(kBytes, Placement::Host)) {}

  bool passes(const Probe& probe, uint32_t trusted) {
    return run(probe, trusted | probe.feature) == run(probe, trusted);
  }

 private:
  static constexpr uint64_t kBytes = 4 * uint64_t{Probe::kInputs + Probe::kOutputs};

  // Empty if the driver refuses the kernel.
  std::vector<uint32_t> run(const Probe& probe, uint32_t features) {
    lang::Target target = device_.properties().target;
    target.features = features;
    const std::array<uint32_t, 3> parameters = {0, static_cast<uint32_t>(on_gpu_->address),
                                                static_cast<uint32_t>(on_gpu_->address >> 32)};
    const lang::Program program =
        lang::trace(target, Probe::kThreads, parameters.size(), [&] { probe.body(1); });
    const FuturePipeline pipeline = device_.compile(program, target, false, Need::Now);
    try {
      pipeline.get();
    } catch (const OutOfMemory&) {
      throw;
    } catch (const std::runtime_error&) {
      return {};
    }
    std::vector<uint32_t> words(kBytes / 4);
    std::generate_n(words.begin(), Probe::kInputs, std::mt19937());
    std::memcpy(on_host_->mapped, words.data(), kBytes);
    device_.copy({on_gpu_.get(), 0}, {on_host_.get(), 0}, kBytes);
    device_.barrier();
    device_.dispatch(*pipeline.get(), parameters, {}, 1);
    device_.barrier();
    device_.copy({on_host_.get(), 0}, {on_gpu_.get(), 0}, kBytes);
    device_.barrier();
    device_.submit();
    device_.wait(device_.submitted());
    std::memcpy(words.data(), on_host_->mapped, kBytes);
    return {words.begin() + Probe::kInputs, words.end()};
  }

  Device& device_;
  std::unique_ptr<Memory> on_gpu_, on_host_;
};

}  // namespace

uint32_t with_prerequisites(uint32_t features) {
  if ((features & lang::kHalfMatrices) == 0) features &= ~(lang::kMatrixElements | lang::kMatrixSubnormals);
  if ((features & lang::kMatrixElements) == 0) features &= ~lang::kMatrixLayout;
  return (features & lang::kInt64) != 0 ? features : features & ~(lang::kStorage8 | lang::kStorage16);
}

uint32_t faulty_features(Device& device, uint32_t features) {
  Bench bench(device);
  uint32_t faulty = 0, sound = 0;
  for (const Probe& probe : kernels::probes()) {
    if (((probe.feature | probe.needs) & ~with_prerequisites(features & ~faulty)) != 0) continue;
    // Addresses are computed as in the kernels that will run.
    (bench.passes(probe, sound & lang::kInt64) ? sound : faulty) |= probe.feature;
  }
  return faulty;
}

}  // namespace anygpu::queue
