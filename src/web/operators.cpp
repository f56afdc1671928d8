#include "kernels/probes.h"
#include "ops/elements.h"
#include "ops/formulas.h"
#include "ops/linalg/linalg.h"
#include "ops/lookup.h"
#include "ops/normalization.h"
#include "ops/products.h"
#include "ops/random.h"
#include "ops/reductions.h"
#include "ops/resampling.h"
#include "ops/sorting.h"
#include "ops/training.h"
#include "web/calls.h"

// JavaScript has checked the arguments, promoted the dtypes and allocated the results.
namespace anygpu::web {
namespace {

using namespace ops;
using In = const Array&;
using Out = const Output&;
using List = const Dims&;

// Each input is cast to its element of `dtypes`.
void pointwise(size_t formula, Out out, const std::vector<Array>& inputs, List dtypes) {
  Domain each(out);
  for (size_t i = 0; i < inputs.size(); ++i) each.element(inputs[i], static_cast<DType>(dtypes[i]));
  each.map({out}, formulas()[formula].second);
}

void divide_integers(Out out, In first, In second, bool gives_rest) {
  Domain each(out);
  each.element(first, out.dtype);
  each.element(second, out.dtype);
  const Check check = each.check("ZeroDivisionError");
  each.map({out}, gives_rest ? unless_by_zero<math::remainder>(check) : unless_by_zero<floor_divide>(check));
}

// `index` has the shape of the places.
Lookup lookup(In table, int64_t axis, In index, bool wraps) {
  return {"indexing", table, axis, index.shape, index.element(index.rank()), wraps};
}

RandomStream stream_of(List seed_and_offset) {
  return {{seed_and_offset[0], DType::U64}, {seed_and_offset[1], DType::U64}};
}

// With no sizes, the windows share the inputs out.
Windows windows(List sizes, List strides, List paddings, List dilations, bool counts_padding = true) {
  Windows all = {2};
  for (size_t i = 0; i < sizes.size(); ++i)
    all.sliding.push_back({sizes[i], strides[i], paddings[i], dilations[i], counts_padding});
  return all;
}

void resize(Out out, In source, Filter filter, const std::vector<double>& ratios, bool aligns_corners,
            bool is_gradient) {
  const bool skips_equal_sizes = filter == Filter::Linear || (filter >= Filter::SmoothLinear && !is_gradient);
  std::vector<Resizing> axes;
  for (int64_t axis = 2; axis < out.rank(); ++axis) {
    const int64_t inputs = (is_gradient ? out : source).size(axis),
                  outputs = (is_gradient ? source : out).size(axis);
    axes.push_back({filter, inputs, outputs, DType::F32, ratios[axis - 2], aligns_corners,
                    skips_equal_sizes && inputs == outputs});
  }
  interpolate(out, source, axes, is_gradient);
}

// JavaScript keeps a complex number as two floats along a last axis, which starts at an even element.
Array as_complex(In pairs) {
  Array numbers = pairs.select(-1, 0);
  numbers.dtype = DType::C64;
  numbers.offset /= 2;
  for (int64_t& stride : numbers.strides) stride /= 2;
  return numbers;
}

void probe(Out words, Feature feature) {
  Launch launch(words.launcher(), "probe");
  const uint32_t binding = launch.bind(words.view(), true).buffer.binding;
  const Probe& chosen = *std::ranges::find(probes(), launch.specialize(feature), &Probe::feature);
  launch.run(1, Probe::kThreads, 0, [&](Value) { chosen.body(binding); });
}

}  // namespace

const std::vector<Operator>& operators() {
  static const std::vector<Operator> kOperators = {
      {"probe", probe},
      {"pointwise", pointwise},
      {"divide_integers", divide_integers},
      {"copy", [](Out out, In from) { copy(out, from); }},
      {"concatenate", concatenate},
      {"arange", [](Out out, In start, In step) { arange(out, start.element(0), step.element(0)); }},
      {"linspace", [](Out out, In start, In end, In step) { linspace(out, start.element(0), end.element(0), step.element(0)); }},
      {"eye", eye},
      {"triangle", triangle},

      {"uniform", [](Out out, List stream, In from, In to) { sample_uniform(out, stream_of(stream), from.element(0), to.element(0)); }},
      {"normal", [](Out out, List stream, double mean, double deviation) { sample(out, stream_of(stream), Distribution::Normal, mean, deviation); }},
      {"integers", [](Out out, List stream, uint64_t range, int64_t base) { sample_integers(out, stream_of(stream), range, base); }},
      {"classes", [](Out out, List stream, In totals) { sample_classes(out, stream_of(stream), totals); }},
      {"dropout", [](Out out, Out mask, List stream, In input, double keep) { dropout(out, mask, stream_of(stream), input, keep); }},
      {"assert_weights", [](In holds) { assert_true(holds, "multinomial: the weights must be finite, not negative, and not all zero"); }},

      {"fold", [](Out out, In input, Axes axes, Fold kind) { fold(out, input, axes, kind, out.dtype); }},
      {"mean", [](Out out, In input, Axes axes) { mean(out, input, axes); }},
      {"variance", [](Out out, In input, Axes axes, double freedom, bool root) { variance(out, {}, input, axes, freedom, root); }},
      {"norm", [](Out out, In input, Axes axes, double order) { norm(out, input.shape, input, order, axes); }},
      {"extreme", [](Out values, Out indices, In input, int64_t axis, Fold kind) { arg_extreme(values, indices, input, axis, kind); }},
      {"cumsum", [](Out out, In input, int64_t axis) { cumulate(out, input, axis, Fold::Sum); }},
      {"sort", [](Out values, Out indices, In rows, bool descending) { ops::sort(values, indices, rows, descending); }},

      {"gather", [](Out out, In table, int64_t axis, In index, bool wraps) { lookup(table, axis, index, wraps).gather(out.view()); }},
      {"scatter", [](Out table, int64_t axis, In index, bool wraps, In values, Combine combine) {
         lookup(table, axis, index, wraps).scatter(values.element(index.rank()), combine);
       }},

      {"matmul", [](Out out, In left, In right, In bias) {
         const Operand one = Number(1).as(out.dtype);
         matmul(out, left, right, bias.exists() ? Scaling{one, bias, one} : Scaling{});
       }},
      {"attention", [](Out out, Out log_sums, In query, In key, In value, In bias, float scale, bool causal) {
         attention(out, log_sums, {{scale, 0, causal}, query, key, value, bias});
       }},
      {"attention_backward", [](Out of_query, Out of_key, Out of_value, In grad, In out, In log_sums, In query, In key, In value, In bias, float scale, bool causal) {
         attention_backward(of_query, of_key, of_value, grad, out, log_sums, {{scale, 0, causal}, query, key, value, bias});
       }},
      {"convolve", [](Out out, In input, In weight, In bias, List stride, List padding, List dilation, int64_t groups, bool transposed) {
         convolve(out, input, weight, bias, {stride, padding, dilation, groups, transposed});
       }},
      {"convolve_backward", [](Out of_input, Out of_weight, In grad, In input, In weight, List stride, List padding, List dilation, int64_t groups, bool transposed) {
         convolve_backward(of_input, of_weight, grad, input, weight, {stride, padding, dilation, groups, transposed});
       }},
      {"average_pool", [](Out out, In source, List sizes, List strides, List paddings, List dilations, bool counts_padding, int64_t divisor, bool is_gradient) {
         average_pool(out, source, windows(sizes, strides, paddings, dilations, counts_padding), divisor != 0 ? std::optional(divisor) : std::nullopt, is_gradient);
       }},
      {"max_pool", [](Out out, Out indices, In input, List sizes, List strides, List paddings, List dilations) { max_pool(out, indices, input, windows(sizes, strides, paddings, dilations)); }},
      {"max_pool_backward", [](Out out, In grad, In indices, List sizes, List strides, List paddings, List dilations) {
         max_pool_backward(out, grad, indices, windows(sizes, strides, paddings, dilations));
       }},
      {"resize", resize},

      {"softmax", [](Out out, In input, Axes axes, Softmax flavour) { softmax(out, input, axes, flavour); }},
      {"softmax_backward", [](Out out, In grad, In result, Axes axes, Softmax flavour) { softmax_backward(out, grad, result, axes, flavour); }},
      {"normalize", [](Out out, Out mean, Out inverse, Out variance, In input, Axes axes, In weight, In bias, double epsilon) {
         normalize(out, {mean, inverse, variance}, input, axes, {weight, bias}, epsilon);
       }},
      {"normalize_backward", [](Out out, In grad, In input, In mean, In inverse, In weight, Axes axes) {
         input_gradient(out, {grad, input, mean, inverse, weight}, axes.set);
       }},
      {"nll_loss", [](Out out, Out total, In scores, In targets, In weights, int64_t ignored, Reduce reduce) {
         nll_loss(out, total, scores, {targets, weights, ignored}, reduce);
       }},
      {"nll_loss_backward", [](Out out, In grad, In targets, In weights, int64_t ignored) { nll_loss_backward(out, grad, {targets, weights, ignored}); }},

      {"fft", [](Out out, In input, int64_t axis, bool forward, double scale) { fft(as_complex(out), as_complex(input), {axis}, forward, scale); }},
      {"real_fft", [](Out out, In input, int64_t axis, double scale) { fft(as_complex(out), input, {axis}, true, scale); }},
      {"inverse_real_fft", [](Out out, In half, int64_t axis, double scale) { inverse_real_fft(out, as_complex(half), axis, scale); }},

      {"solve_triangular", [](Out sides, In matrices, bool is_upper, bool is_unit) { solve_triangular(sides, {matrices, is_upper, is_unit}); }},
      {"cholesky", cholesky},
      {"lu_factor", [](Out matrices, Out pivots, Out info) { lu_factor(matrices, pivots, info, true); }},
      {"lu_solve", lu_solve},
      {"qr_factor", qr_factor},
      {"expand_reflectors", expand_reflectors},
      {"eigh", eigh},
      {"svd", svd},
      {"assert_invertible", [](In holds) { assert_true(holds, "linalg: the matrix is singular"); }},
      {"assert_definite", [](In holds) { assert_true(holds, "linalg.cholesky: the matrix is not positive-definite"); }},
      {"assert_converged", [](In holds) { assert_true(holds, "linalg: the matrix has values that are not finite"); }},

      {"sgd", [](Out parameter, Out gradient, Out velocity, double rate, double decay, bool maximizes, double momentum, double dampening, bool nesterov, bool is_first) {
         take_step({parameter, gradient, {rate, DType::F32}, decay, maximizes}, Sgd{velocity, momentum, dampening, nesterov, is_first});
       }},
      {"adam", [](Out parameter, Out gradient, Out mean, Out square, Out peak, double step, double rate, double decay, bool maximizes, double beta1, double beta2, double epsilon, bool decouples) {
         take_step({parameter, gradient, {rate, DType::F32}, decay, maximizes}, Adam{mean, square, peak, {step, DType::F32}, beta1, beta2, epsilon, decouples});
       }},
  };
  return kOperators;
}

}  // namespace anygpu::web
