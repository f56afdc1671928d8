#include <ATen/ops/cat_meta.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/roll_native.h>
#include <ATen/ops/tril_meta.h>
#include <ATen/ops/triu_meta.h>

#include "kernels/map.h"
#include "torch/ops/reduction.h"
#include "torch/registry.h"

// Operators that move elements to places known in advance.
namespace anygpu::backend {
namespace {

using namespace at::meta;

void cat(const Tensor& out, const at::ITensorListRef& tensors, int64_t dim) {
  if (out.numel() == 0) return;
  const int64_t axis = at::maybe_wrap_dim(dim, out.dim());
  View slot = output_of(out);
  for (const Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    // Each piece claims only its own range, so that pieces along the first axis need no barrier between them.
    slot.begin = slot.offset;
    slot.end = slot.offset +
               static_cast<int64_t>(at::detail::computeStorageNbytes(tensor.sizes(), out.strides(), 1));
    map(queue_of(out), to_dims(tensor.sizes()), {slot}, {{}, {element(tensor)}});
    slot.offset += tensor.size(axis) * out.stride(axis);
  }
}

Tensor flip(const Tensor& self, IntArrayRef dims) {
  const AxisSet axes = dims.empty() ? 0 : axes_of(self, dims);
  Tensor out = at::empty_like(self);
  View source = view_of(self);
  for (int64_t axis = 0; axis < self.dim(); ++axis) {
    if ((axes >> axis & 1) == 0) continue;
    source.offset += (self.size(axis) - 1) * self.stride(axis);
    source.strides[axis] = -source.strides[axis];
  }
  map_into(out, {}, {Operand::element(source)});
  return out;
}

// Keeps the elements with sign * (column - row - diagonal) >= 0.
void triangle(const Tensor& out, const Tensor& self, int64_t diagonal, int sign) {
  at::assert_no_internal_overlap(out);
  Dims strides(self.dim() - 2, 0);
  strides.push_back(-sign);
  strides.push_back(sign);
  const Operand side =
      Operand::position(strides, -sign * std::clamp(diagonal, -self.size(-2), self.size(-1)));
  map_into(out, [](Value x, Value distance) { return select(bitcast(distance, Type::I32) >= 0, x, 0); },
           {element(self), side});
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  structured<structured_cat>(
      "cat", [](auto& op, const at::ITensorListRef& tensors, int64_t dim) { cat(op.out(), tensors, dim); });
  structured<structured_tril>(
      "tril", [](auto& op, T self, int64_t diagonal) { triangle(op.out(), self, diagonal, -1); });
  structured<structured_triu>(
      "triu", [](auto& op, T self, int64_t diagonal) { triangle(op.out(), self, diagonal, 1); });
  implement("flip", flip);
  implement("roll", at::native::roll);
  implement("trace", [](T self) {
    expect(self.dim() == 2 && self.scalar_type() != at::kBool);
    return self.diagonal().sum();
  });
  implement("channel_shuffle", [](T self, int64_t groups) {
    expect(self.dim() > 2 && groups > 0 && self.size(1) % groups == 0);
    Tensor out = at::empty_like(self, self.suggest_memory_format());
    const int64_t members = self.size(1) / groups;
    out.unflatten(1, {members, groups}).copy_(self.unflatten(1, {groups, members}).transpose(1, 2));
    return out;
  });
  implement("narrow_copy", [](T self, int64_t dim, int64_t start, int64_t length) {
    expect(dim >= -self.dim() && dim < self.dim() && length >= 0 && std::abs(start) <= self.size(dim) &&
           (start < 0 ? start : start - self.size(dim)) + length <= 0);
    return self.narrow(dim, start, length).clone(at::MemoryFormat::Contiguous);
  });
  implement_out("narrow_copy.out", "narrow_copy");
}

}  // namespace anygpu::backend
