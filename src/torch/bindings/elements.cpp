#include "ops/elements.h"
#include <ATen/native/RangeUtils.h>
#include "torch/registry.h"

namespace anygpu::backend::elements {
namespace {

Tensor& fill(Tensor& self, S value) {
  ops::fill(bits_of(self, true), scalar(value, self.scalar_type()));
  return self;
}

Tensor& fill_from(Tensor& self, T value) {
  TORCH_CHECK(value.dim() == 0, "fill_ only supports 0-dimension value tensor but got tensor with ",
              value.dim(), " dimensions.");
  if (value.device() != self.device()) return fill(self, value.item());
  const Tensor source = self.is_alias_of(value) ? value.clone() : value;
  ops::copy(self, source);
  return self;
}

// Steps are taken in double, as on the CPU, where the GPU has it.
ScalarType step_dtype(T out) {
  if (!at::isFloatingType(out.scalar_type())) return at::kLong;
  return out.scalar_type() != at::kDouble && !queue_of(out).target().has(kFloat64) ? at::kFloat : at::kDouble;
}

Tensor& count_from(S start, S step, int64_t size, Tensor& out) {
  expect_dtype(kSigned, out);
  if (out.numel() != size) out.resize_({size});
  ops::arange(out, scalar(start, step_dtype(out)), scalar(step, step_dtype(out)));
  return out;
}

Tensor& arange(S start, S end, S step, Tensor& out) {
  const int64_t size = out.scalar_type() == at::kLong ? native::compute_arange_size<int64_t>(start, end, step)
                                                      : native::compute_arange_size<float>(start, end, step);
  return count_from(start, step, size, out);
}

Tensor& range(S start, S end, S step, Tensor& out) {
  native::arange_check_bounds(start, end, step);
  return count_from(start, step,
                    static_cast<int64_t>((end.toDouble() - start.toDouble()) / step.toDouble() + 1), out);
}

Tensor& linspace(S start, S end, int64_t steps, Tensor& out) {
  const ScalarType dtype = out.scalar_type(), exact = at::isIntegralType(dtype, true) ? at::kDouble : dtype;
  expect_valid(steps >= 0);
  expect_dtype(kNumber, dtype);
  if (out.numel() != steps) out.resize_({steps});
  if (steps < 2) return fill(out, start);
  const auto rounded = [&](S value) { return at::scalar_tensor(value, dtype).to(exact); };
  const Tensor first = rounded(start), last = rounded(end), step = last.sub(first).div(steps - 1);
  ops::linspace(out, element(first, 0), element(last, 0), element(step, 0));
  return out;
}

Tensor& eye(int64_t rows, int64_t columns, Tensor& out) {
  expect_valid(rows >= 0 && columns >= 0);
  out.resize_({rows, columns});
  ops::eye(out);
  return out;
}

Tensor& logspace(S start, S end, int64_t steps, double base, Tensor& out) {
  const ScalarType dtype = out.scalar_type();
  expect_valid(steps >= 0);
  expect_dtype(kNumber, dtype);
  const ScalarType exact = out.is_complex() ? at::kComplexDouble : at::kDouble;
  const auto rounded = [&](S x) { return steps == 1 ? x : at::scalar_tensor(x, dtype).to(exact).item(); };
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
  expect_valid(rows >= 0 && columns >= 0 && layout.value_or(at::kStrided) == at::kStrided &&
               is_in(kIntegral, dtype.value_or(at::kLong)));
  const at::TensorOptions whole = at::device(device.value_or(kDeviceType)).dtype(at::kLong);
  const Tensor edges = at::arange(rows, whole).add_(upper ? offset : offset + 1).clamp_(0, columns);
  const Tensor counts = upper ? at::rsub(edges, columns) : edges, row = at::repeat_interleave(counts);
  const Tensor shifts = counts.cumsum(0).sub_(upper ? at::full_like(edges, columns) : edges);
  return at::stack({row, at::arange(row.numel(), whole).sub_(shifts.index_select(0, row))})
      .to(dtype.value_or(at::kLong));
}

// Operators that move elements to places known in advance.

void cat(T out, const at::ITensorListRef& tensors, int64_t dim) {
  if (out.numel() == 0) return;
  std::vector<Array> parts;
  parts.reserve(tensors.size());
  for (T tensor : tensors) {
    if (tensor.numel() > 0) parts.emplace_back(tensor);
  }
  ops::concatenate(out, parts, at::maybe_wrap_dim(dim, out.dim()));
}

Tensor flip(T self, IntArrayRef dims) {
  const AxisSet axes = dims.empty() ? 0 : axes_of(self, dims);
  Tensor out = at::empty_like(self);
  Array source = self;
  for (int64_t axis = 0; axis < self.dim(); ++axis)
    source = has_axis(axes, axis) ? source.flip(axis) : source;
  ops::copy(out, source);
  return out;
}

ANYGPU_OPERATORS {
  implement("fill_.Scalar", fill);
  implement("fill_.Tensor", fill_from);
  implement("zero_", [](Tensor& self) -> Tensor& { return ops::fill(bits_of(self, true)), self; });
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

  structured<structured_cat>(
      [](auto& op, const at::ITensorListRef& tensors, int64_t dim) { cat(op.out(), tensors, dim); });
  structured<structured_tril>([](auto& op, T self, int64_t diagonal) {
    at::assert_no_internal_overlap(op.out());
    ops::triangle(op.out(), self, diagonal, false);
  });
  structured<structured_triu>([](auto& op, T self, int64_t diagonal) {
    at::assert_no_internal_overlap(op.out());
    ops::triangle(op.out(), self, diagonal, true);
  });
  implement("flip", flip);
  implement("roll", native::roll);
  implement("trace", [](T self) {
    expect_valid(self.dim() == 2);
    return self.diagonal().sum();
  });
  implement("channel_shuffle", [](T self, int64_t groups) {
    expect_valid(self.dim() > 2 && groups > 0 && self.size(1) % groups == 0);
    Tensor out = at::empty_like(self, self.suggest_memory_format());
    const int64_t members = self.size(1) / groups;
    out.unflatten(1, {members, groups}).copy_(self.unflatten(1, {groups, members}).transpose(1, 2));
    return out;
  });
  implement_with_out("narrow_copy", [](T self, int64_t dim, int64_t start, int64_t length) {
    expect_valid(dim >= -self.dim() && dim < self.dim() && length >= 0 && std::abs(start) <= self.size(dim) &&
                 (start < 0 ? start : start - self.size(dim)) + length <= 0);
    return self.narrow(dim, start, length).clone(at::MemoryFormat::Contiguous);
  });
}

}  // namespace
}  // namespace anygpu::backend::elements
