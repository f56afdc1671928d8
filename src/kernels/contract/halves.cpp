#include "kernels/contract/halves.h"

#include "kernels/skeletons.h"

namespace anygpu::kernels {
namespace {

constexpr int kBias = 127, kLargestOfHalves = 15;
// The last of a bfloat16's eight bits must be at least float16's smallest subnormal, 2^-24.
constexpr int kWidestSpan = kLargestOfHalves + 24 - 7;
// With a largest exponent beyond this, undoing the scales might overflow. Infinities and NaN are beyond it.
constexpr int kFarthest = 40;

Value power_of_two(Value exponent) { return bitcast((exponent + kBias) << 23, Type::F32); }

}  // namespace

Scratch find_exponents(Launcher& launcher, const Contraction& contraction) {
  Scratch exponents(launcher, DType::I32, 4, Dims(contraction.shape.size(), 0));
  for (int64_t slot = 0; const Factor* factor : {&contraction.left, &contraction.right}) {
    View bits = factor->view;
    bits.dtype = DType::U16;
    Dims shape = contraction.shape;
    for (size_t axis = 0; axis < shape.size(); ++axis)
      shape[axis] = bits.strides[axis] == 0 ? 1 : shape[axis];
    Views outputs;
    for (const int64_t end = slot + 2; slot < end; ++slot)
      outputs.push_back({exponents.view.storage, DType::I32, slot, exponents.view.strides, slot, slot + 1});
    const auto exponent = [](Value word) {
      const Value own = (word >> 7 & 255) - kBias, is_zero = (word & 0x7fff) == 0;
      // Zeros take no part.
      return Values{select(is_zero, kFarthest, own), select(is_zero, -kFarthest, own)};
    };
    reduce(launcher, {.shape = shape,
                      .axes = ~axes_from(shape.size()),
                      .element = {exponent, {Operand::element(bits)}},
                      .reducer = {.kind = Reducer::Kind::MinMax, .type = Type::I32},
                      .outputs = outputs});
  }
  return exponents;
}

Halves::Halves(const Bound& exponents)
    : are_exact_(constant(Type::Bool, 1)), undoing_(constant(Type::F32, 1)) {
  for (uint32_t factor = 0; factor < 2; ++factor) {
    const Value smallest = exponents.load(2 * factor), largest = exponents.load(2 * factor + 1);
    are_exact_ = are_exact_ && largest - smallest <= kWidestSpan && max(largest, -largest) <= kFarthest;
    scales_[factor] = power_of_two(kLargestOfHalves - largest);
    undoing_ = undoing_ * power_of_two(largest - kLargestOfHalves);
  }
}

Values Halves::narrowed(size_t factor, Values words) const {
  for (Value& word : words) {
    word = encode_pair(DType::F16, decode(DType::BF16, {word}) * scales_[factor],
                       decode(DType::BF16, {word >> 16}) * scales_[factor]);
  }
  return words;
}

}  // namespace anygpu::kernels
