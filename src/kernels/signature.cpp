#include "kernels/signature.h"

// Each struct is taken apart by a structured binding, so that a new member cannot be forgotten here.
namespace anygpu::kernels {
namespace {

uint64_t bytes(auto... small) {
  uint64_t word = 0;
  return ((word = word << 8 | static_cast<uint8_t>(small)), ...);
}

uint64_t pair(uint32_t low, uint32_t high) { return uint64_t{high} << 32 | low; }

}  // namespace

uint64_t Signature::digest() const {
  uint64_t digest = 0;
  for (const uint64_t word : words_) digest = mixed(digest, word);
  return digest;
}

void Signature::take(const View& view) {
  const auto& [storage, dtype, offset, strides, begin, end] = view;
  size_t number = 0;
  while (number < storages_.size() && storages_[number] != storage) ++number;
  if (number == storages_.size() && storage != nullptr) storages_.push_back(storage);
  add(pair(storage == nullptr ? 0 : number + 1, bytes(dtype)), offset, strides, begin, end);
}

void Signature::take(const Operand& operand) {
  const auto& [kind, as, words, view] = operand;
  take(bytes(kind, as));
  if (!operand.is_walked()) add(pair(words[0], words[1]), pair(words[2], words[3]));
  if (kind > Operand::Kind::Constant) take(view);
}

void Signature::take(const Function& function) {
  is_complete_ &= !function.is_composite();
  function.identify([&](uint64_t word) { take(word); });
  take(function.is_lengthy() ? function.trips() : 0);
}

void Signature::take(const Expression& expression) {
  const auto& [function, operands] = expression;
  add(function, operands);
}

void Signature::take(const Reducer& reducer) {
  const auto& [kind, type, count] = reducer;
  take(bytes(kind, type, count));
}

void Signature::take(const Reduction& reduction) {
  const auto& [shape, axes, element, reducer, finish, outputs, model] = reduction;
  add(shape, axes, element, reducer, finish, outputs, model);
}

void Signature::take(const RowProgram::Stage& stage) {
  const auto& [element, reducer, finish, results] = stage;
  add(element, reducer, finish, results);
}

void Signature::take(const RowProgram::Statistic& statistic) {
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

void Signature::take(const Factor& factor) {
  const auto& [view, bounds] = factor;
  add(view, bounds);
}

void Signature::take(const Ragged& ragged) {
  const auto& [axis, ends] = ragged;
  add(axis, ends);
}

void Signature::take(const Contraction& contraction) {
  const auto& [shape, rows, columns, depth, left, right, finish, output, ragged, results] = contraction;
  add(shape, rows, columns, depth, left, right, finish, output, ragged, results);
}

}  // namespace anygpu::kernels
