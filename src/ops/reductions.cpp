#include "ops/reductions.h"

namespace anygpu::ops {
namespace {

// A complex64 array as float32, with the two parts along a new last axis.
Array as_pairs(const Array& array) {
  Array pairs = array;
  pairs.dtype = DType::F32;
  pairs.offset *= 2;
  for (int64_t& stride : pairs.strides) stride *= 2;
  pairs.shape.push_back(2);
  pairs.strides.push_back(1);
  return pairs;
}

}  // namespace

void fold(const Output& out, const Array& input, AxisSet axes, Fold kind, DType as, const Output& second) {
  Domain each(input);
  each.element(input, as);
  each.reduce(axes, {out, second}, {}, {kind, value_type(as)});
}

void nansum(const Output& out, const Array& input, AxisSet axes) {
  Domain each(input);
  const Input x = each.element(input, out.dtype);
  each.reduce(axes, {out}, [=] { return select(is_nan(x), 0, x); }, {Fold::Sum, out.type()});
}

Expression divided_by(double count, DType dtype) {
  Operands operands;
  const Input divisor = operands.add(Number(count).as(real_math_dtype(dtype)));
  const auto share = [=](Value total) {
    if (!is_complex(total.type())) return divide(total, divisor);
    return complex(divide(real(total), divisor), divide(imag(total), divisor));
  };
  return {share, operands};
}

void mean(const Output& out, const Array& input, AxisSet axes) {
  Domain each(input);
  each.element(input, math_dtype(out.dtype));
  each.reduce(axes, {out}, {}, {Fold::Sum, out.type()},
              divided_by(static_cast<double>(input.count_along(axes)), out.dtype));
}

void dot(const Output& out, const Array& first, const Array& second, AxisSet axes) {
  Domain each(first);
  const Input x = each.element(first), y = each.element(second);
  each.reduce(axes, {out}, [=] { return x * y; }, {Fold::Sum, first.type()});
}

void arg_extreme(const Output& values, const Output& indices, const Array& input, std::optional<int64_t> axis,
                 Fold kind) {
  Domain each(input);
  each.element(input);
  axis ? each.coordinate(*axis) : each.flat_position();
  const Function index_only = [](Value /*extreme*/, Value index) { return index; };
  each.reduce(axis ? only_axis(*axis) : kAllAxes, {values, indices}, {}, {kind, input.type()},
              {values.exists() ? Function() : index_only, {}});
}

void hash(const Output& out, const Array& input, AxisSet axes) {
  Domain each(input);
  const Input x = each.element(input, is_float(input.type()) ? DType::F64 : DType::I64);
  each.reduce(axes, {out}, [=] { return bitcast(x, Type::U64); }, {Fold::Xor, Type::U64});
}

void cumulate(const Output& out, const Array& input, int64_t axis, Fold kind) {
  const auto run = [&](const Array& to, const Array& from, bool in_order) {
    Scan steps = {to.shape, static_cast<int>(axis), {from.element(to.rank(), to.dtype)}, {kind, to.type()}};
    // As on the CPU, float32 is summed in float64, so a sum can come back from beyond the range.
    if (kind == Fold::Sum && to.dtype == DType::F32)
      steps.reducer = {Fold::WideSum, to.launcher().target().has(kFloat64) ? Type::F64 : Type::I64};
    steps.outputs = {to.view()};
    steps.in_order = in_order;
    scan(to.launcher(), steps);
  };
  if (input.rank() == 0) return copy(out, input);
  if (kind == Fold::Sum && out.dtype == DType::C64) {
    if (input.dtype != out.dtype) copy(out, input);
    return run(as_pairs(out), as_pairs(input.dtype == out.dtype ? input : out), false);
  }
  if (kind != Fold::LogSumExp || !is_complex(input.type())) return run(out, input, false);
  // The order picks the branch of a complex logarithm, so one thread takes a line. It goes in spans for the
  // watchdog, each starting from the last result of the one before.
  constexpr int64_t kSpan = 1024;
  copy(out, input);
  for (int64_t first = 0; first == 0 || first + 1 < out.size(axis); first += kSpan) {
    const Array span = out.slice(axis, first, first + kSpan + 1);
    run(span, span, true);
  }
}

// The last of equal extremes wins, so the reducer gets complemented positions.
void running_extreme(const Output& values, const Output& indices, const Array& input, int64_t axis,
                     Fold kind) {
  Dims backwards(input.rank(), 0);
  backwards[axis] = -1;
  Scan steps = {.shape = input.shape, .axis = static_cast<int>(axis), .reducer = {kind, input.type()}};
  steps.inputs = {input.element(input.rank()), Operand::position(backwards, -1)};
  steps.finish = [](Value x, Value position) { return Values{x, ~position}; };
  steps.outputs = {values.view(), indices.view()};
  scan(input.launcher(), steps);
}

}  // namespace anygpu::ops
