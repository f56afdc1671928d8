#pragma once

#include "lang/target.h"

namespace anygpu::kernels {

// A kernel of one group that must write the same bits with a feature as with its stand-in. Its buffer holds
// kInputs random words, and then kOutputs zeros to write over.
struct Probe {
  static constexpr uint32_t kThreads = 256, kInputs = 1024, kOutputs = 1024;
  static constexpr int kVersion = 3;  // raise it with any change to a probe, since verdicts are cached

  lang::Feature feature;
  void (*body)(uint32_t binding);
  uint32_t needs = 0;  // without these other features, it is not run
};

std::span<const Probe> probes();

}  // namespace anygpu::kernels
