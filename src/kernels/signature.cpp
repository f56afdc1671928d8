#include "kernels/signature.h"

#include "kernels/contract/contract.h"
#include "kernels/skeletons.h"

// Each struct is taken apart by a structured binding, so that a new member cannot be forgotten here.
namespace anygpu::kernels {

uint64_t Signature::digest() const {
  uint64_t digest = 0;
  for (const uint64_t word : words_) digest = (digest ^ (digest >> 32) ^ word) * 0x9E3779B97F4A7C15;
  return digest;
}

void Signature::take(const View& view) {
  const auto& [storage, dtype, offset, strides, begin, end] = view;
  size_t number = 0;
  while (number < storages_.size() && storages_[number] != storage) ++number;
  if (number == storages_.size() && storage != nullptr) storages_.push_back(storage);
  add((storage == nullptr ? 0 : number + 1) << 8 | static_cast<uint8_t>(dtype), offset, strides, begin, end);
}

void Signature::take(const Operand& operand) {
  const auto& [kind, as, words, view] = operand;
  take(Operand::Form{kind, as, view.dtype});
  if (!operand.is_walked()) take(words);
  if (kind > Operand::Kind::Constant) take(view);
}

void Signature::take(const Function& function) {
  is_transient_ |= function.is_composite();
  function.identify(*this);
  take(function.is_lengthy() ? function.trips() : 0);
}

void Signature::take(const Expression& expression) {
  const auto& [function, operands] = expression;
  add(function, operands);
}

void Signature::take(const Reduction& reduction) {
  const auto& [shape, axes, element, reducer, finish, outputs, model] = reduction;
  add(shape, axes, element, reducer, finish, outputs, model);
}

void Signature::take(const RowStage& stage) {
  const auto& [element, reducer, finish, results] = stage;
  add(element, reducer, finish, results);
}

void Signature::take(const RowStatistic& statistic) {
  const auto& [result, output] = statistic;
  add(result, output);
}

void Signature::take(const RowProgram& program) {
  const auto& [shape, axes, operands, stages, element, outputs, statistics, unread, model] = program;
  add(shape, axes, operands, stages, element, outputs, statistics, unread, model);
}

void Signature::take(const Bounds& bounds) {
  const auto& [strides, offset, size] = bounds;
  add(strides, offset, size);
}

void Signature::take(const Decoder& decoder) {
  const auto& [element, rows, columns, run, side_by_side, rounds] = decoder;
  add(element, rows, columns, run, side_by_side, rounds);
}

void Signature::take(const Factor& factor) {
  const auto& [view, bounds, decoder] = factor;
  add(view, bounds, decoder);
}

void Signature::take(const Ragged& ragged) {
  const auto& [axis, ends] = ragged;
  add(axis, ends);
}

void Signature::take(const Contraction& contraction) {
  const auto& [shape, rows, columns, depth, left, right, finish, output, ragged, sliding, results] =
      contraction;
  add(shape, rows, columns, depth, left, right, finish, output, ragged, sliding, results);
}

}  // namespace anygpu::kernels
