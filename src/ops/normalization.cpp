#include "ops/normalization.h"

#include "math/rough.h"
#include "ops/reductions.h"

namespace anygpu::ops {
namespace {

// As precise as a result of `dtype` needs.
Value exp_for(DType dtype, Value x) { return size_of(dtype) == 2 ? rough::exp(x) : exp(x); }

// Its logarithm may be taken, so it must not be flushed. Float16 ends long before that matters.
Value probability(DType dtype, Value x, Value factor) {
  if (dtype == DType::F16) return rough::exp(x) * factor;
  return dtype == DType::BF16 ? rough::exp_times(x, factor) : exp_times(x, factor);
}

}  // namespace

void softmax(const Output& out, const Array& input, AxisSet axes, Softmax flavour) {
  Rows row(out, axes);
  const Input x = row.element(input, out.dtype);
  const DType dtype = out.dtype;
  const bool is_safe = flavour == Softmax::Safe;
  const auto lifted = [=](Value peak) {
    return is_safe ? select(is_inf(peak) && sign_bit(peak), 0, peak) : peak;
  };
  const auto [top] = row.fold<1>([=] { return x; }, {Fold::Max, out.type()}, lifted);
  const auto [scale] =
      row.fold<1>([=] { return exp_for(dtype, x - top); }, {Fold::Sum, out.type()},
                  [=](Value sum) {
                    if (flavour == Softmax::Log) return log(sum);
                    return is_safe ? select(is_zero(sum), 0, reciprocal(sum)) : reciprocal(sum);
                  });
  row.run({out},
          [=] { return flavour == Softmax::Log ? x - top - scale : probability(dtype, x - top, scale); });
}

void softmax_backward(const Output& out, const Array& grad, const Array& result, AxisSet axes,
                      Softmax flavour) {
  const DType dtype = out.dtype;
  const bool is_log = flavour == Softmax::Log;
  Rows row(out, axes);
  const Input y = row.element(result), upstream = row.element(grad);
  const auto [sum] =
      row.fold<1>([=]() -> Value { return is_log ? upstream : y * upstream; }, {Fold::Sum, grad.type()});
  row.run({out}, [=] { return is_log ? upstream - exp_for(dtype, y) * sum : y * (upstream - sum); });
}

void normalize(const Output& out, const Statistics& statistics, const Array& input, AxisSet axes,
               const Affine& affine, double epsilon) {
  const DType dtype = input.dtype;
  const auto length = static_cast<double>(input.count_along(axes));
  Rows row(input, axes);
  const Input x = row.element(input), gain = row.element(affine.weight.or_else(1, dtype)),
              shift = row.element(affine.bias.or_else(0, dtype)), count = row.number(length, dtype),
              share = row.number(1 / length, dtype), floor = row.number(epsilon, dtype);
  // A power of two keeps the sum from overflowing, and rounds nothing.
  const Input shrink =
      row.number(1 / static_cast<double>(std::bit_ceil(static_cast<uint64_t>(length))), dtype);
  const auto [centre] = row.fold<1>([=] { return x * shrink; }, {Fold::Sum, input.type()},
                                    [=](Value total) { return divide(total, count * shrink); });
  const auto deviations = [=] { return Values{(x - centre) * (x - centre), x - centre}; };
  const auto [mean, inverse, variance] =
      row.fold<3>(deviations, {Fold::Sum, input.type(), 2}, [=](Value squares, Value drift) {
        const Moments moments = corrected_moments(centre, squares, drift, share);
        const Value mean_square = divide(moments.squares, count);
        return Values{moments.mean, rsqrt(mean_square + floor), mean_square};
      });
  row.keep(mean, statistics.mean);
  row.keep(inverse, statistics.inverse_deviation);
  row.keep(variance, statistics.variance);
  row.run({out}, [=] { return fma((x - mean) * inverse, gain, shift); }, {centre, variance});
}

void normalize(const Output& out, const Array& input, const Array& mean, const Array& inverse_deviation,
               const Affine& affine) {
  Domain each(out);
  const Input x = each.element(input), centre = each.element(mean), inverse = each.element(inverse_deviation),
              gain = each.element(affine.weight.or_else(1, input.dtype)),
              shift = each.element(affine.bias.or_else(0, input.dtype));
  each.map({out}, [=] { return fma((x - centre) * inverse, gain, shift); });
}

void blend(const Output& running, const Array& now, double factor, double momentum) {
  Domain each(running);
  const Input old = each.element(running), x = each.element(now), by = each.number(factor, now.dtype),
              share = each.number(momentum, now.dtype);
  each.map({running}, [=] { return share * (x * by) + (1 - share) * old; });
}

namespace {

struct Saved {
  Saved(Domain& each, const Normalized& saved)
      : x(each.element(saved.input)),
        grad(each.element(saved.grad)),
        mean(each.element(saved.mean)),
        inverse(each.element(saved.inverse_deviation)) {}

  Value normalized() const { return (x - mean) * inverse; }

  Input x, grad, mean, inverse;
};

}  // namespace

void input_gradient(const Output& out, const Normalized& saved, AxisSet axes) {
  Rows row(out, axes);
  const Saved in(row, saved);
  const Input gain = row.element(saved.weight.or_else(1, out.dtype)),
              share = row.number(1 / static_cast<double>(out.count_along(axes)), out.dtype);
  const auto [plain, weighted] = row.fold<2>(
      [=] { return Values{in.grad * gain, in.grad * gain * in.normalized()}; }, {Fold::Sum, out.type(), 2},
      [=](Value first, Value second) { return Values{first * share, second * share}; });
  row.run({out}, [=] { return (in.grad * gain - plain - in.normalized() * weighted) * in.inverse; });
}

void parameter_gradients(const Output& of_weight, const Output& of_bias, const Normalized& saved,
                         AxisSet axes) {
  Domain each(saved.input);
  const Saved in(each, saved);
  each.reduce(axes, {of_weight, of_bias}, [=] { return Values{in.grad * in.normalized(), in.grad}; },
              {Fold::Sum, saved.input.type(), 2});
}

void input_gradient(const Output& out, const Normalized& saved, const Affine& gradients) {
  Domain each(out);
  const Saved in(each, saved);
  const Input gain = each.element(saved.weight.or_else(1, out.dtype));
  if (!gradients.weight.exists()) return each.map({out}, [=] { return in.grad * in.inverse * gain; });
  const Input weighted = each.element(gradients.weight), plain = each.element(gradients.bias),
              share = each.number(
                  static_cast<double>(gradients.bias.count()) / static_cast<double>(out.count()), out.dtype);
  each.map({out}, [=] {
    return (in.grad - plain * share - in.normalized() * (weighted * share)) * (in.inverse * gain);
  });
}

}  // namespace anygpu::ops
