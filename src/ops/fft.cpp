#include "ops/products.h"

#include "ops/domain.h"
#include "ops/elements.h"

// Stockham's passes for small prime factors, and Bluestein's convolution for the rest.
namespace anygpu::ops {
namespace {

constexpr int64_t kLargestRadix = 127;

DType complex_dtype(DType dtype) { return real_math_dtype(dtype) == DType::F64 ? DType::C128 : DType::C64; }

// exp(-+2 pi i n / period) for each place n of a row, or for n^2. Whole quarter turns are taken off as
// integers, so every root is as accurate as the first.
Array roots(const Array& rows, int64_t period, bool squares, bool forward) {
  Array out = empty(rows.launcher(), {rows.size(1)}, rows.dtype);
  Domain each(out);
  const Input index = each.coordinate(0), size = each.number(period, DType::I64),
              squared = each.flag(squares), clockwise = each.flag(forward),
              quarter = each.number(std::numbers::pi / 2, real_math_dtype(out.dtype));
  const auto root = [=] {
    const Value n = convert(index, Type::I64), scaled = 4 * select(squared, n * n % size, n);
    const Value turns = (scaled + size / 2) / size;
    const auto [sine, cosine] = sincos(
        quarter * divide(convert(turns * size - scaled, quarter.type()), convert(size, quarter.type())));
    const Value near = select((turns & 1) != 0, over_i(complex(cosine, sine)), complex(cosine, sine)),
                z = select((turns & 2) != 0, -near, near);
    return select(clockwise, z, conj(z));
  };
  each.map({out}, Function::lengthy(root));
  return out;
}

// Empty if a prime factor is too large.
std::vector<int64_t> radices(int64_t length) {
  std::vector<int64_t> found;
  const auto take = [&](int64_t radix) {
    for (; length % radix == 0; length /= radix) found.push_back(radix);
  };
  for (const int64_t radix : {8, 4, 2}) take(radix);
  for (int64_t radix = 3; radix <= kLargestRadix; radix += 2) take(radix);
  return length == 1 ? found : std::vector<int64_t>();
}

// A real `out` gets the real part.
Array multiply(const Array& out, const Array& first, const Array& second) {
  Domain each(out);
  each.map({out}, [a = each.element(first), b = each.element(second)] { return a * b; });
  return out;
}

Array transform_rows(const Array& rows, bool forward);

Array bluestein(const Array& rows, bool forward) {
  const int64_t length = rows.size(1), padded = static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * length - 1));
  const Array chirp = roots(rows, 2 * length, true, forward),
              signal = zeros(rows.launcher(), {rows.size(0), padded}, rows.dtype),
              filter = zeros(rows.launcher(), {1, padded}, rows.dtype);
  multiply(signal.slice(1, 0, length), rows, chirp);
  copy(filter.slice(1, 0, length), chirp, true, false);
  copy(filter.slice(1, padded - length + 1), chirp.slice(0, 1).flip(0), true, false);
  const Array spectrum = transform_rows(signal, true), response = transform_rows(filter, true);
  multiply(response, response, {1 / static_cast<double>(padded), real_math_dtype(rows.dtype)});
  multiply(spectrum, spectrum, response);
  return multiply(empty_like(rows), transform_rows(spectrum, false).slice(1, 0, length), chirp);
}

// The unscaled transform of each row of a contiguous complex matrix.
Array transform_rows(const Array& rows, bool forward) {
  const int64_t length = rows.size(1);
  const std::vector<int64_t> passes = radices(length);
  if (passes.empty()) return length == 1 ? rows : bluestein(rows, forward);
  const Array turns = roots(rows, length, false, forward);
  Array from = rows;
  int64_t done = 1;  // the length of the transforms so far
  for (const int64_t size : passes) {
    const int64_t groups = length / (done * size);
    const Array to = empty(rows.launcher(), {rows.size(0), groups, size, done}, rows.dtype);
    Domain each(to);
    const Table inputs = each.table(from), twiddles = each.table(turns);
    const Input first = each.position({length, done, 0, 1}),
                step = each.position({0, 0, done * groups, groups}), gap = each.word(length / size),
                radix = each.word(size), period = each.word(length);
    // One output sums `radix` inputs, `gap` apart, each turned by a further `step` roots.
    const auto butterfly = [=] {
      Variable sum(inputs.load(first)), turn(u32(0));
      loop(u32(1), radix, 1, [&](Value r) {
        turn = select(turn >= period - step, turn - (period - step), turn + step);
        const Value x = inputs.load(first + r * gap);
        sum = sum + select(turn == 0, x, x * twiddles.load(turn));
      });
      return Value(sum);
    };
    each.map({to}, Function::looping(butterfly, size));
    from = to;
    done *= size;
  }
  return from.reshape(rows.shape);
}

}  // namespace

void fft(const Output& out, const Array& input, const Dims& axes, bool forward, double scale) {
  Array values = input;
  for (const int64_t axis : axes) {
    const Array rows = contiguous(values.move_axis(axis, -1), complex_dtype(input.dtype));
    values = transform_rows(rows.reshape({rows.count() / rows.size(-1), rows.size(-1)}), forward)
                 .reshape(rows.shape)
                 .move_axis(-1, axis)
                 .slice(axis, 0, out.size(axis));
  }
  multiply(out, values, {scale, real_math_dtype(input.dtype)});
}

void inverse_real_fft(const Output& out, const Array& half, int64_t axis, double scale) {
  const int64_t length = out.size(axis), known = length / 2 + 1;
  const Array whole = empty_like(out.move_axis(axis, -1), complex_dtype(half.dtype)).move_axis(-1, axis);
  copy(whole.slice(axis, 0, known), half.slice(axis, 0, known));
  copy(whole.slice(axis, known), half.slice(axis, 1, (length + 1) / 2).flip(axis), true, false);
  fft(out, whole, {axis}, false, scale);
}

}  // namespace anygpu::ops
