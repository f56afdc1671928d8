#include <ATen/native/RangeUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/repeat_interleave.h>
#include <ATen/ops/rsub.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include "kernels/map.h"
#include "math/arithmetic.h"
#include "math/cast.h"
#include "torch/registry.h"

namespace anygpu::backend {
namespace {

Tensor& fill(Tensor& self, const Scalar& value) {
  Operand bits = scalar(value, self.scalar_type());
  bits.as = bits_dtype(self);
  map(queue_of(self), to_dims(self.sizes()), {raw_view(self, bits.as, true)}, {{}, {bits}});
  return self;
}

Tensor& fill_from(Tensor& self, const Tensor& value) {
  TORCH_CHECK(value.dim() == 0, "fill_ only supports 0-dimension value tensor but got tensor with ",
              value.dim(), " dimensions.");
  if (value.device() != self.device()) return fill(self, value.item());
  const Tensor source = self.is_alias_of(value) ? value.clone() : value;
  map_into(self, {}, {element(source, self.dim())});
  return self;
}

// Steps are taken in double, as on the CPU, where the GPU has it.
ScalarType step_dtype(const Tensor& out) {
  if (!at::isFloatingType(out.scalar_type())) return at::kLong;
  return out.scalar_type() != at::kDouble && !queue_of(out).target().has(kFloat64) ? at::kFloat : at::kDouble;
}

Tensor& count_from(const Scalar& start, const Scalar& step, int64_t size, Tensor& out) {
  expect(is_in(kSigned, out.scalar_type()));
  if (out.numel() != size) out.resize_({size});
  const auto term = [](Value first, Value increment, Value index) {
    return first + increment * convert(index, first.type());
  };
  map_into(out, term,
           {scalar(start, step_dtype(out)), scalar(step, step_dtype(out)), flat_position(out.sizes())});
  return out;
}

Tensor& arange(const Scalar& start, const Scalar& end, const Scalar& step, Tensor& out) {
  const int64_t size = out.scalar_type() == at::kLong
                           ? at::native::compute_arange_size<int64_t>(start, end, step)
                           : at::native::compute_arange_size<float>(start, end, step);
  return count_from(start, step, size, out);
}

Tensor& range(const Scalar& start, const Scalar& end, const Scalar& step, Tensor& out) {
  at::native::arange_check_bounds(start, end, step);
  return count_from(start, step,
                    static_cast<int64_t>((end.toDouble() - start.toDouble()) / step.toDouble() + 1), out);
}

// Each half counts from its own end, so that both ends are exact.
Value linspace_term(Value start, Value end, Value step, Value steps, Value index) {
  const auto times = [&](Value count) { return step * convert(count, real_type(step.type())); };
  return select(index < steps / 2, start + times(index), end - times(steps - 1 - index));
}

Tensor& linspace(const Scalar& start, const Scalar& end, int64_t steps, Tensor& out) {
  const ScalarType dtype = out.scalar_type(), exact = at::isIntegralType(dtype, true) ? at::kDouble : dtype;
  expect(steps >= 0 && is_in(kNumber, dtype));
  if (out.numel() != steps) out.resize_({steps});
  if (steps < 2) return fill(out, start);
  const auto rounded = [&](const Scalar& value) { return at::scalar_tensor(value, dtype).to(exact); };
  const Tensor first = rounded(start), last = rounded(end), step = last.sub(first).div(steps - 1);
  map_into(out, linspace_term,
           {element(first), element(last), element(step), Operand::word(steps), flat_position(out.sizes())});
  return out;
}

Tensor& eye(int64_t rows, int64_t columns, Tensor& out) {
  expect(rows >= 0 && columns >= 0);
  out.resize_({rows, columns});
  map_into(out, [](Value row, Value column) { return row == column; }, {coordinate(2, 0), coordinate(2, 1)});
  return out;
}

Tensor& logspace(const Scalar& start, const Scalar& end, int64_t steps, double base, Tensor& out) {
  const ScalarType dtype = out.scalar_type();
  expect(steps >= 0 && is_in(kNumber, dtype));
  const ScalarType exact = out.is_complex() ? at::kComplexDouble : at::kDouble;
  const auto rounded = [&](const Scalar& value) {
    return steps == 1 ? value : at::scalar_tensor(value, dtype).to(exact).item();
  };
  Tensor exponents =
      empty({steps}, out.options().dtype(queue_of(out).target().has(kFloat64) ? exact : dtype));
  if (out.numel() != steps) out.resize_({steps});
  return out.copy_(at::pow(base, linspace(rounded(start), rounded(end), steps, exponents)).view(out.sizes()));
}

// The places of a matrix on one side of a diagonal, row by row.
template <bool upper>
Tensor triangle_indices(int64_t rows, int64_t columns, int64_t offset, std::optional<ScalarType> dtype,
                        std::optional<at::Layout> layout, std::optional<at::Device> device,
                        std::optional<bool>) {
  expect(rows >= 0 && columns >= 0 && layout.value_or(at::kStrided) == at::kStrided);
  const at::TensorOptions whole = at::device(device.value_or(kDeviceType)).dtype(at::kLong);
  const Tensor edges = at::arange(rows, whole).add_(upper ? offset : offset + 1).clamp_(0, columns);
  const Tensor counts = upper ? at::rsub(edges, columns) : edges, row = at::repeat_interleave(counts);
  const Tensor shifts = counts.cumsum(0).sub_(upper ? at::full_like(edges, columns) : edges);
  return at::stack({row, at::arange(row.numel(), whole).sub_(shifts.index_select(0, row))})
      .to(dtype.value_or(at::kLong));
}

}  // namespace

ANYGPU_OPERATORS {
  implement("fill_.Scalar", fill);
  implement("fill_.Tensor", fill_from);
  implement("zero_", [](Tensor& self) -> Tensor& {
    map(queue_of(self), to_dims(self.sizes()), {raw_view(self, bits_dtype(self), true)},
        {{}, {{.kind = Operand::Kind::Constant, .as = bits_dtype(self)}}});
    return self;
  });
  implement("_efficientzerotensor",
            [](IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<at::Layout> layout,
               std::optional<at::Device> device,
               std::optional<bool> pinned) { return at::zeros(sizes, dtype, layout, device, pinned); });
  implement("arange.start_out", arange);
  implement("linspace.out", linspace);
  implement("eye.m_out", eye);
  implement("eye.out", [](int64_t size, Tensor& out) -> Tensor& { return eye(size, size, out); });
  implement("range.out", range);
  implement("logspace.out", logspace);
  implement("tril_indices", triangle_indices<false>);
  implement("triu_indices", triangle_indices<true>);
}

}  // namespace anygpu::backend
