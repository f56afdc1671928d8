#pragma once

#include "kernels/contract/contract.h"

namespace anygpu::kernels {

// The numbers that a decoder is handed: index, row and column.
constexpr size_t kPositions = 3;

// Neighbouring elements of a decoded factor. From one to the next, each position either stays or steps by
// one. Those that step start at a multiple of `length`.
struct DecodedRun {
  uint8_t length = 1;
  std::array<bool, kPositions> steps = {};
};

// The longest such run along `axis`, up to `most` elements.
DecodedRun run_along(const Dims& shape, const Factor& factor, int axis, uint32_t most);

// A factor inside a launch. Beside its own stream are those of its bounds, or of its decoder's row and
// column.
class FactorStreams {
 public:
  FactorStreams(Launch& launch, const Factor& factor);
  FactorStreams(const FactorStreams&) = delete;

  Arguments decoder_arguments() const { return decoder_operands_.value().arguments({}); }

  Streams all;
  SmallVector<Param, 3> limits;  // of the bounds

 private:
  SmallVector<View, 3> coordinates_;
  std::optional<BoundOperands> decoder_operands_;
};

// The elements of the run that starts at `positions`.
Values decode_run(const Decoder& decoder, Arguments arguments, Loads& loads, const DecodedRun& run,
                  const Values& positions);

}  // namespace anygpu::kernels
