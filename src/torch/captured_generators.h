#pragma once

#include "torch/runtime.h"

// Random numbers in graphs. A capture runs nothing, so it leaves the generators alone, and counts its draws
// from wherever they will stand when a replay begins.
namespace anygpu::backend {

using GeneratorState = std::array<uint64_t, 2>;  // the seed and the offset

// The place that captured draws are counted from.
struct Origin;

// What a generator gives as its state during a capture. Activation checkpointing sets it again later, in the
// same capture, in another one or outside any, and must then draw what the latest replay drew.
struct CapturedState {
  uint64_t seed, skipped, origin;
};
// The state that it stands for, since the latest replay.
GeneratorState resolved(const CapturedState& state);

// The generators of one graph.
class CapturedGenerators {
 public:
  // Those of the capture that this thread takes part in, if there is one.
  static CapturedGenerators* active(c10::DeviceIndex device);

  void begin_capture(c10::DeviceIndex device);
  // False if the capture has left a generator at a state that it set, which a replay would not set again.
  bool end_capture();
  void begin_replay();

  CapturedDraw draw(const at::Generator& generator);
  CapturedState state_of(const at::Generator& generator);
  void set_state(const at::Generator& generator, const CapturedState& state);
  void set_state(const at::Generator& generator, const GeneratorState& state);

 private:
  struct Followed {
    at::Generator generator;
    std::shared_ptr<Origin> start, current;
    uint64_t skipped = 0;  // from `current`
  };

  Followed& follow(const at::Generator& generator);
  std::shared_ptr<Origin> new_origin(const GeneratorState& state);

  c10::DeviceIndex device_ = 0;
  std::vector<Followed> followed_;
  std::vector<std::shared_ptr<Origin>> origins_;
};

}  // namespace anygpu::backend
