#include "ops/products.h"

#include "kernels/fourier.h"
#include "ops/domain.h"
#include "ops/elements.h"

// A line that fits in shared memory takes one launch. A longer one is transformed as a matrix, and one with a
// large prime factor as a convolution.
namespace anygpu::ops {
namespace {

using Kind = Fourier::Kind;

DType complex_dtype(DType dtype) { return real_math_dtype(dtype) == DType::F64 ? DType::C128 : DType::C64; }

// exp(-+2 pi i n / period). Whole quarter turns are taken off as integers, so every root is as accurate as
// the first.
struct Roots {
  Roots(Domain& each, int64_t period, DType dtype, bool forward)
      : period(each.word(period)),
        clockwise(each.flag(forward)),
        quarter(each.number(std::numbers::pi / 2, real_math_dtype(dtype))) {}

  Value operator()(Value n) const {
    const Value turns = (4 * n + period / 2) / period, rest = bitcast(turns * period - 4 * n, Type::I32);
    const auto [sine, cosine] =
        sincos(quarter * divide(convert(rest, quarter.type()), convert(period, quarter.type())));
    const Value near = select((turns & 1) != 0, over_i(complex(cosine, sine)), complex(cosine, sine)),
                z = select((turns & 2) != 0, -near, near);
    return select(clockwise, z, conj(z));
  }

  Input period, clockwise, quarter;
};

// A real `out` gets the real part.
void multiply(const Array& out, const Array& first, const Array& second) {
  Domain each(out);
  each.map({out}, [a = each.element(first, second.dtype), b = each.element(second)] { return a * b; });
}

// All of these work along the last axis, and write as much of the result as `out` has room for.

bool fits(const Array& out, const Array& input, int64_t points) {
  const bool across =
      std::min(input.count() / input.size(-1), std::max(input.stride(-1), out.stride(-1))) >= 4;
  return points <= most_points(out.launcher().target(), complex_dtype(input.dtype), across) &&
         (points == 1 || !radices(points).empty());
}

void in_one_launch(Kind kind, const Array& out, const Array& input, int64_t points, bool forward,
                   double scale) {
  const Array roots =
      empty(out.launcher(), {kind == Kind::Complex ? points : 2 * points}, complex_dtype(input.dtype));
  Domain each(roots);
  each.map({roots}, Function::lengthy([root = Roots(each, roots.count(), roots.dtype, true),
                                       n = each.coordinate(0)] { return root(n); }));
  const size_t axis = out.rank() - 1;
  transform(out.launcher(),
            {kind, without_axes(out.shape, only_axis(axis)), axis, points, out.size(-1), input.view(),
             out.view(), roots.view(), forward, Number(scale).as(real_math_dtype(roots.dtype))});
}

void transform_lines(const Array& out, const Array& input, bool forward, double scale = 1);

// Transforms the columns, turns each element by the product of its coordinates, and transforms the rows.
void as_matrix(const Array& out, const Array& input, bool forward, double scale) {
  const DType dtype = complex_dtype(input.dtype);
  const int64_t length = input.size(-1), most = most_points(out.launcher().target(), dtype, true);
  int64_t rows = std::min(most, static_cast<int64_t>(std::sqrt(length)));
  while (length % rows != 0) --rows;
  const Array matrix = empty_like(input, dtype).unflatten(-1, rows, length / rows);
  transform_lines(matrix.move_axis(-2, -1), input.unflatten(-1, rows, length / rows).move_axis(-2, -1),
                  forward);
  Domain each(matrix);
  const auto turned = [z = each.element(matrix), root = Roots(each, length, dtype, forward),
                       row = each.coordinate(matrix.rank() - 2),
                       column = each.coordinate(matrix.rank() - 1)] { return z * root(row * column); };
  each.map({matrix}, Function::lengthy(turned));
  const Array whole = out.size(-1) == length ? out : empty_like(input, dtype);
  transform_lines(whole.unflatten(-1, length / rows, rows).move_axis(-2, -1), matrix, forward, scale);
  if (whole.storage != out.storage) copy(out, whole.slice(-1, 0, out.size(-1)));
}

// Bluestein's way.
void as_convolution(const Array& out, const Array& input, bool forward, double scale) {
  const DType dtype = complex_dtype(input.dtype);
  const int64_t length = input.size(-1), kept = out.size(-1);
  Dims shape = input.shape;
  const int64_t padded = shape.back() = static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * length - 1));
  const Array chirp = empty(out.launcher(), {length}, dtype), signal = zeros(out.launcher(), shape, dtype),
              filter = zeros(out.launcher(), {padded}, dtype);
  Domain each(chirp);
  each.map(
      {chirp}, Function::lengthy([root = Roots(each, 2 * length, dtype, forward), n = each.coordinate(0)] {
        return root(low(convert(n, Type::U64) * convert(n, Type::U64) % convert(root.period, Type::U64)));
      }));
  multiply(signal.slice(-1, 0, length), input, chirp);
  copy(filter.slice(0, 0, length), chirp, true, false);
  copy(filter.slice(0, padded - length + 1), chirp.slice(0, 1).flip(0), true, false);
  const Array spectrum = empty_like(signal), response = empty_like(filter);
  transform_lines(spectrum, signal, true);
  transform_lines(response, filter, true, 1 / static_cast<double>(padded));
  multiply(spectrum, spectrum, response);
  transform_lines(signal, spectrum, false, scale);
  multiply(out, signal.slice(-1, 0, kept), chirp.slice(0, 0, kept));
}

void transform_lines(const Array& out, const Array& input, bool forward, double scale) {
  const int64_t length = input.size(-1);
  const std::vector<uint32_t> passes = radices(length);
  if (length > 1 && passes.empty()) return as_convolution(out, input, forward, scale);
  if (forward && !is_complex(input.type()) && length % 2 == 0 && fits(out, input, length / 2))
    return in_one_launch(Kind::FromReal, out, input, length / 2, true, scale);
  if (passes.size() <= 1 || fits(out, input, length))
    return in_one_launch(Kind::Complex, out, input, length, forward, scale);
  as_matrix(out, input, forward, scale);
}

}  // namespace

void fft(const Output& out, const Array& input, const Dims& axes, bool forward, double scale) {
  if (out.count() == 0) return;
  Array from = input;
  for (const int64_t axis : axes) {
    const bool is_last = axis == axes.back();
    const Array to = is_last ? Array(out) : empty_like(out, complex_dtype(input.dtype));
    transform_lines(to.move_axis(axis, -1), from.move_axis(axis, -1), forward, is_last ? scale : 1);
    from = to;
  }
}

void inverse_real_fft(const Output& out, const Array& half, int64_t axis, double scale) {
  if (out.count() == 0) return;
  const Array signal = out.move_axis(axis, -1), known = half.move_axis(axis, -1);
  const int64_t length = signal.size(-1), count = length / 2 + 1;
  if (length % 2 == 0 && fits(signal, known, length / 2))
    return in_one_launch(Kind::ToReal, signal, known, length / 2, false, scale);
  const Array whole = empty_like(signal, complex_dtype(half.dtype));
  copy(whole.slice(-1, 0, count), known.slice(-1, 0, count));
  copy(whole.slice(-1, count), known.slice(-1, 1, (length + 1) / 2).flip(-1), true, false);
  transform_lines(signal, whole, false, scale);
}

}  // namespace anygpu::ops
