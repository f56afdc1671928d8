#include <ATen/native/SpectralOpsUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/real.h>
#include <ATen/ops/zeros.h>

#include <numbers>

#include "math/arithmetic.h"
#include "math/complex.h"
#include "math/trigonometric.h"
#include "torch/ops/sorting.h"
#include "torch/registry.h"

// Fourier transforms of any length: Stockham's passes for small prime factors, and Bluestein's convolution
// for the rest.
namespace anygpu::backend {
namespace {

constexpr int64_t kLargestRadix = 127;

// exp(-2 pi i n / period) for n in [0, count), or for n^2. Whole quarter turns are taken off as integers, so
// every root is as accurate as the first.
Tensor roots(int64_t count, int64_t period, bool squares, const at::TensorOptions& options) {
  const auto root = [](Value index, Value size, Value squared, Value quarter) {
    const Value n = convert(index, Type::I64), scaled = 4 * select(squared, n * n % size, n);
    const Value turns = (scaled + size / 2) / size;
    const auto [sine, cosine] =
        math::sincos(quarter * math::divide(convert(turns * size - scaled, quarter.type()),
                                            convert(size, quarter.type())));
    const Value z = select((turns & 1) != 0, math::over_i(complex(cosine, sine)), complex(cosine, sine));
    return select((turns & 2) != 0, -z, z);
  };
  Tensor out = empty({count}, options);
  map_into(out, Function::lengthy(root),
           {coordinate(1, 0), scalar(period, at::kLong), scalar(squares, at::kBool),
            scalar(std::numbers::pi / 2, c10::toRealValueType(out.scalar_type()))});
  return out;
}

// One output of a pass: `radix` inputs, `gap` apart, each turned by a further `step` roots.
Value butterfly_sum(const Argument& from, const Argument& turns, Value first, Value step, Value gap,
                    Value radix, Value length) {
  Variable sum(from.table.load(first)), turn(u32(0));
  loop(u32(1), radix, 1, [&](Value r) {
    turn = select(turn >= length - step, turn - (length - step), turn + step);
    const Value x = from.table.load(first + r * gap);
    sum = sum + select(turn == 0, x, x * turns.table.load(turn));
  });
  return sum;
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

Tensor transform_rows(const Tensor& rows, bool forward);

Tensor bluestein(const Tensor& rows, bool forward) {
  const int64_t length = rows.size(1), padded = static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * length - 1));
  Tensor chirp = roots(length, 2 * length, true, rows.options());
  if (!forward) chirp.conj_physical_();
  const Tensor filter =
      at::cat({chirp, at::zeros({padded - 2 * length + 1}, rows.options()), chirp.slice(0, 1).flip(0)})
          .conj_physical_();
  const Tensor spectrum = transform_rows(at::constant_pad_nd(rows.mul(chirp), {0, padded - length}), true);
  spectrum.mul_(transform_rows(filter.unsqueeze(0), true).div_(padded));
  return transform_rows(spectrum, false).slice(1, 0, length).mul(chirp);
}

// The unscaled transform of each row of a complex matrix.
Tensor transform_rows(const Tensor& rows, bool forward) {
  const int64_t count = rows.size(0), length = rows.size(1);
  const std::vector<int64_t> passes = radices(length);
  if (passes.empty()) return length == 1 ? rows.clone() : bluestein(rows, forward);
  Tensor turns = roots(length, length, false, rows.options()), from = rows.contiguous();
  if (!forward) turns.conj_physical_();
  int64_t done = 1;  // the length of the transforms so far
  for (const int64_t radix : passes) {
    const int64_t groups = length / (done * radix);
    const Tensor to = empty({count, groups, radix, done}, rows.options());
    map_into(to, butterfly_sum,
             {table(from), table(turns), Operand::position({length, done, 0, 1}),
              Operand::position({0, 0, done * groups, groups}), Operand::word(length / radix),
              Operand::word(radix), Operand::word(length)});
    from = to;
    done *= radix;
  }
  return from.view({count, length});
}

Tensor transform(Tensor self, IntArrayRef dims, bool forward) {
  for (const int64_t dim : dims) {
    const Tensor rows = along_last(self, dim);
    self = transform_rows(rows.reshape({-1, rows.size(-1)}), forward).view(rows.sizes()).movedim(-1, dim);
  }
  return self;
}

// The CPU's layout: the other axes, and then the transformed ones, each in the order of the input's strides.
// A real transform's halved axis stays last.
Tensor laid_out(const Tensor& input, IntArrayRef sizes, IntArrayRef dims, bool is_real, ScalarType dtype) {
  at::DimVector order;
  for (int64_t axis = 0; axis < input.dim(); ++axis) {
    if (std::ranges::find(dims, axis) == dims.end()) order.push_back(axis);
  }
  const auto outer = [&](int64_t a, int64_t b) { return input.stride(a) > input.stride(b); };
  std::ranges::stable_sort(order, outer);
  order.append(dims.begin(), dims.end());
  std::stable_sort(order.end() - dims.size(), order.end() - (is_real ? 1 : 0), outer);
  return at::empty_permuted(sizes, order, input.options().dtype(dtype));
}

Tensor scaled_into(const Tensor& out, const Tensor& values, IntArrayRef sizes, IntArrayRef dims,
                   int64_t normalization) {
  using at::native::fft_norm_mode;
  double count = 1;
  for (const int64_t dim : dims) count *= static_cast<double>(sizes[dim]);
  const auto mode = static_cast<fft_norm_mode>(normalization);
  const double factor =
      mode == fft_norm_mode::none ? 1 : 1 / (mode == fft_norm_mode::by_n ? count : std::sqrt(count));
  map_into(out, [](Value x, Value scale) { return x * scale; },
           {element(values), scalar(factor, c10::toRealValueType(out.scalar_type()))});
  return out;
}

Tensor complex_to_complex(const Tensor& self, IntArrayRef dims, int64_t normalization, bool forward) {
  expect(is_in(kComplex, self.scalar_type()) && self.scalar_type() != at::kComplexHalf && self.numel() > 0);
  if (dims.empty()) return self.clone();
  return scaled_into(laid_out(self, self.sizes(), dims, false, self.scalar_type()),
                     transform(self, dims, forward), self.sizes(), dims, normalization);
}

Tensor real_to_complex(const Tensor& self, IntArrayRef dims, int64_t normalization, bool onesided) {
  expect((self.scalar_type() == at::kFloat || self.scalar_type() == at::kDouble) && self.numel() > 0 &&
         !dims.empty());
  const ScalarType dtype = c10::toComplexType(self.scalar_type());
  const int64_t last = dims.back(), length = self.size(last);
  const Tensor first =
      transform(self.to(dtype), last, true).slice(last, 0, onesided ? length / 2 + 1 : length);
  return scaled_into(laid_out(self, first.sizes(), dims, true, dtype),
                     transform(first, dims.slice(0, dims.size() - 1), true), self.sizes(), dims,
                     normalization);
}

Tensor complex_to_real(const Tensor& self, IntArrayRef dims, int64_t normalization, int64_t length) {
  expect(is_in(kComplex, self.scalar_type()) && self.scalar_type() != at::kComplexHalf && self.numel() > 0 &&
         !dims.empty() && length > 0 && self.size(dims.back()) > length / 2);
  const int64_t last = dims.back();
  const Tensor half = complex_to_complex(self, dims.slice(0, dims.size() - 1), normalization, false);
  const Tensor whole = at::cat(
      {half.slice(last, 0, length / 2 + 1), half.slice(last, 1, (length + 1) / 2).flip(last).conj()}, last);
  const Tensor values = at::real(transform(whole, last, false));
  return scaled_into(
      laid_out(dims.size() > 1 ? half : self, values.sizes(), last, true, values.scalar_type()), values,
      values.sizes(), last, normalization);
}

}  // namespace

ANYGPU_OPERATORS {
  implement("_fft_c2c", complex_to_complex);
  implement("_fft_r2c", real_to_complex);
  implement("_fft_c2r", complex_to_real);
  for (const std::string name : {"_fft_c2c", "_fft_r2c", "_fft_c2r"})
    implement_out(name + ".out", name, Resized::Contiguous);
}

}  // namespace anygpu::backend
