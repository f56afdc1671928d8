#pragma once

#include "kernels/contract.h"

namespace anygpu::kernels {

// How a contraction's right factor slides: a step along the axis `place` moves it as far as `step` elements
// of its image, and one along `tap`, as far as `dilation`. `across` is a further axis of taps.
struct Sliding {
  size_t place, tap, across;
  int64_t step, dilation;
};

// For convolutions with too few rows for tiles, which must lie along one axis. A thread keeps a strip of
// places in registers, so that an element is loaded once for all the taps that reach it.
void contract_by_strips(Launcher& launcher, const Contraction& contraction, const Sliding& sliding);

}  // namespace anygpu::kernels
