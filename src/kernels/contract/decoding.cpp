#include "kernels/contract/decoding.h"

namespace anygpu::kernels {

DecodedRun run_along(const Dims& shape, const Factor& factor, int axis, uint32_t most) {
  constexpr uint32_t kLongest = 128;
  DecodedRun run;
  // The length must divide each of these.
  uint64_t multiples = std::min(most, kLongest) | shape[axis];
  const std::array positions = {&factor.view.strides, &factor.decoder->rows, &factor.decoder->columns};
  for (size_t i = 0; i < kPositions; ++i) {
    const Dims& strides = *positions[i];
    run.steps[i] = strides[axis] != 0;
    if (!run.steps[i]) continue;
    if (strides[axis] != 1) return {};
    if (i == 0) multiples |= factor.view.offset;
    for (int other = 0; other < std::ssize(shape); ++other)
      multiples |= other != axis && shape[other] > 1 ? strides[other] : 0;
  }
  run.length = 1U << std::countr_zero(multiples);
  return run;
}

FactorStreams::FactorStreams(Launch& launch, const Factor& factor) {
  if (launch.specialize(factor.decoder != nullptr)) {
    const Decoder& decoder = *factor.decoder;
    Streams none;
    decoder_operands_.emplace(launch, decoder.element.operands, none);
    decoder.element.function.specialize(launch);
    Loads::identify(launch.key(), decoder.element.operands);
    launch.key().add(decoder.rounds, factor.view.dtype);
    coordinates_ = {{.strides = decoder.rows}, {.strides = decoder.columns}};
    const Bound zero = {.offset = launch.param(0)};
    all = {{&factor.view, {.offset = launch.param(factor.view.offset)}},
           {&coordinates_[0], zero},
           {&coordinates_[1], zero}};
    return;
  }
  all = {{&factor.view, launch.bind(factor.view, false)}};
  launch.specialize(factor.bounds.size());
  for (const Bounds& within : factor.bounds) {
    coordinates_.push_back({.strides = within.strides});
    limits.push_back(launch.count(within.size));
  }
  for (size_t i = 0; i < coordinates_.size(); ++i)
    all.push_back({&coordinates_[i], {.offset = launch.param(factor.bounds[i].offset)}});
}

Values decode_run(const Decoder& decoder, Arguments arguments, Loads& loads, const DecodedRun& run,
                  const Values& positions) {
  arguments.loads = &loads;
  // Written so, the decoder's loads can see how the positions are aligned.
  Values first = positions;
  for (size_t i = 0; i < kPositions; ++i)
    first[i] = run.steps[i] ? positions[i] / run.length * run.length : positions[i];
  Values elements;
  for (uint32_t n = 0; n < run.length; ++n) {
    arguments.handed = first;
    for (size_t i = 0; i < kPositions; ++i) arguments.handed[i] = run.steps[i] ? first[i] + n : first[i];
    elements.push_back(decoder.element.function.call(arguments)[0]);
  }
  return elements;
}

}  // namespace anygpu::kernels
