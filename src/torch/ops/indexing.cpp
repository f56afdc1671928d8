#include <ATen/native/IndexKernel.h>
#include <ATen/ops/_index_put_impl_native.h>
#include <ATen/ops/gather_meta.h>
#include <ATen/ops/index_add_meta.h>
#include <ATen/ops/index_copy_meta.h>
#include <ATen/ops/index_meta.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scatter_add_meta.h>
#include <ATen/ops/scatter_meta.h>
#include <ATen/ops/zeros.h>

#include "kernels/map.h"
#include "torch/ops/lookup.h"
#include "torch/registry.h"

namespace anygpu::backend {
namespace {

using namespace at::meta;
using Combine = Lookup::Combine;

Tensor at_least_1d(const Tensor& tensor) { return tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor; }
bool is_index(const Tensor& index) { return index.scalar_type() == at::kLong || index.scalar_type() == at::kInt; }

// `table` along `dim`, by `index`, over the shape of `shaped`.
Lookup along(const char* op, const Tensor& table, int64_t dim, const Tensor& shaped, const Operand& index, bool wraps = false) {
  Lookup lookup(op, table, to_dims(shaped.sizes()), strides_without(table, dim));
  lookup.by(index, table.size(dim), table.stride(dim), wraps);
  return lookup;
}

// The iterator's operands are two tensors and then the indices; the strides are in bytes.
Lookup advanced(const char* op, const Iteration& iteration, int table, IntArrayRef sizes, IntArrayRef strides) {
  const at::TensorIteratorBase& iter = iteration.iter;
  // The iterator's tensor has stride 0 along the indexed axes, so it does not show how far they reach.
  const Tensor& restrided = iter.tensor(table);
  const int64_t rest = static_cast<int64_t>(restrided.storage().nbytes() / restrided.itemsize()) - restrided.storage_offset();
  Lookup lookup(op, restrided.as_strided({std::max<int64_t>(rest, 0)}, {1}), iteration.shape, iteration.strides(table));
  for (size_t i = 0; i < sizes.size(); ++i) {
    const int input = static_cast<int>(i) + 1;
    lookup.by(iteration.input(input, iter.input_dtype(input)), sizes[i], strides[i] / iter.element_size(table), true);
  }
  return lookup;
}

Tensor& index_select_out(const Tensor& self, int64_t dim, const Tensor& index, Tensor& out) {
  expect(index.dim() <= 1 && is_index(index) && out.dtype() == self.dtype() && (self.dim() > 0 || index.numel() == 1));
  const int64_t axis = at::maybe_wrap_dim(dim, self.dim());
  at::DimVector shape(self.sizes());
  if (self.dim() > 0) shape[axis] = index.numel();
  at::native::resize_output(out, shape);
  at::assert_no_internal_overlap(out);
  at::assert_no_overlap(out, self);
  at::assert_no_overlap(out, index);
  const Tensor result = at_least_1d(out);
  along("index_select", at_least_1d(self), axis, result, along_axis(index, result.dim(), axis)).gather(output_of(result));
  return out;
}

void gather(const Tensor& out, const Tensor& self, int64_t dim, const Tensor& index) {
  if (index.numel() == 0) return;
  const Tensor indices = at_least_1d(index), result = at_least_1d(out);
  along("gather", at_least_1d(self), at::maybe_wrap_dim(dim, self.dim()), indices, element(indices)).gather(output_of(result));
}

// The result of a scatter starts as a copy of `self`.
Tensor starting_from(const Tensor& out, const Tensor& self) { return at_least_1d(out.is_same(self) ? out : out.copy_(self)); }

void scatter(const char* op, const Tensor& table, int64_t dim, const Tensor& index, const Operand& values, Combine combine) {
  if (index.numel() == 0) return;
  const Tensor indices = at_least_1d(index);
  along(op, table, at::maybe_wrap_dim(dim, table.dim()), indices, element(indices)).scatter(values, combine);
}

void scatter_slices(const char* op, const Tensor& table, int64_t dim, const Tensor& index, const Tensor& source, Combine combine) {
  const Tensor slices = at_least_1d(source);
  const int64_t axis = at::maybe_wrap_dim(dim, table.dim());
  along(op, table, axis, slices, along_axis(index, slices.dim(), axis)).scatter(element(slices), combine);
}

Tensor& index_fill(Tensor& self, int64_t dim, const Tensor& index, const Scalar& value) {
  expect(index.dim() <= 1 && index.scalar_type() == at::kLong && (self.is_complex() || !value.isComplex()));
  at::assert_no_overlap(self, index);
  const Tensor table = at_least_1d(self);
  const int64_t axis = at::maybe_wrap_dim(dim, table.dim());
  Dims shape = to_dims(table.sizes());
  shape[axis] = index.numel();
  Lookup("index_fill", table, shape, strides_without(table, axis))
      .by(along_axis(index, table.dim(), axis), table.size(axis), table.stride(axis), true)
      .scatter(scalar(value, self.scalar_type()), Combine::Assign);
  return self;
}

// A running count of the non-zero elements tells each one its row of the result.
Tensor nonzero(const Tensor& self) {
  const Tensor flags = self.to(at::kBool).reshape(-1), ranks = flags.cumsum(0, at::kInt);
  expect(flags.numel() <= INT32_MAX);
  Tensor out = empty({flags.numel() == 0 ? 0 : ranks[-1].item<int64_t>(), self.dim()}, self.options().dtype(at::kLong));
  if (out.numel() == 0) return out;
  Operands operands = {Operand::output_table(output_of(out)), element(flags), element(ranks), coordinate(1, 0), Operand::word(self.dim())};
  for (int64_t axis = self.dim(); axis-- > 0;) operands.push_back(Operand::word(self.size(axis)));
  const auto record = [](Arguments& arguments) {
    const Table& table = arguments.next().table;
    const Value flag = arguments.next(), rank = convert(arguments.next(), Type::U32);
    Value rest = arguments.next(), slot = rank * arguments.next();
    when(flag, [&] {
      while (!arguments.done()) {
        const Value size = arguments.next();
        table.store(slot = slot - 1, convert(rest % size, Type::I64));
        rest = rest / size;
      }
    });
  };
  map(queue_of(self), {flags.numel()}, {}, {record, operands});
  return out;
}

Tensor masked_select(const Tensor& self, const Tensor& mask) {
  expect(mask.scalar_type() == at::kBool);
  const auto [values, flags] = at::expand_outplace(self, mask);
  return values->reshape(-1).index_select(0, nonzero(flags->reshape(-1)).squeeze(1));
}

Tensor embedding_backward(const Tensor& grad, const Tensor& indices, int64_t count, int64_t padding, bool by_frequency) {
  expect(is_in(kFloat, grad.scalar_type()) && is_index(indices));
  const at::TensorOptions exact = grad.options().dtype(math_dtype(grad.scalar_type()));
  const Tensor flat = indices.reshape(-1), sums = at::zeros({count, grad.size(-1)}, exact);
  sums.index_add_(0, flat, grad.reshape({flat.numel(), grad.size(-1)}).to(exact));
  if (by_frequency) sums.div_(at::zeros({count, 1}, exact).index_add_(0, flat, at::ones({flat.numel(), 1}, exact)).clamp_min_(1));
  if (padding >= 0) sums[padding].zero_();
  return sums.to(grad.scalar_type());
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  using S = const Scalar&;
  using Indices = const c10::List<std::optional<Tensor>>&;
  implement("index.Tensor", [](T self, Indices indices) {
    Structured<structured_index_Tensor> op;
    const auto indexed = op.meta(self, indices);
    const Iteration iteration(op);
    advanced("index", iteration, 1, indexed.sizes, indexed.strides).gather(iteration.outputs()[0]);
    return op.out();
  });
  implement_stub(at::native::index_put_stub, [](at::TensorIterator& iter, IntArrayRef sizes, IntArrayRef strides, bool accumulate) {
    const Iteration iteration(iter);
    advanced("index_put", iteration, 0, sizes, strides).scatter(iteration.input(0, iter.dtype()), accumulate ? Combine::Add : Combine::Assign);
  });
  implement("_index_put_impl_", at::native::_index_put_impl_);
  implement("index_select.out", index_select_out);
  implement("index_select", [](T self, int64_t dim, T index) {
    Tensor out = empty({0}, self.options());
    return index_select_out(self, dim, index, out);
  });
  structured<structured_gather>("gather", [](auto& op, T self, int64_t dim, T index, bool) { gather(op.out(), self, dim, index); });
  structured<structured_scatter_src>("scatter.src", [](auto& op, T self, int64_t dim, T index, T source) { scatter("scatter", starting_from(op.out(), self), dim, index, element(at_least_1d(source)), Combine::Assign); });
  structured<structured_scatter_value>("scatter.value", [](auto& op, T self, int64_t dim, T index, S value) { scatter("scatter", starting_from(op.out(), self), dim, index, scalar(value, self.scalar_type()), Combine::Assign); });
  structured<structured_scatter_add>("scatter_add", [](auto& op, T self, int64_t dim, T index, T source) { scatter("scatter_add", starting_from(op.out(), self), dim, index, element(at_least_1d(source)), Combine::Add); });
  structured<structured_index_add>("index_add", [](auto& op, T self, int64_t dim, T index, T source, S alpha) {
    scatter_slices("index_add", starting_from(op.out(), self), dim, index, alpha.equal(1) ? source : source.mul(alpha).to(source.scalar_type()), Combine::Add);
  });
  structured<structured_index_copy>("index_copy", [](auto& op, T self, int64_t dim, T index, T source) { scatter_slices("index_copy", starting_from(op.out(), self), dim, index, source, Combine::Assign); });
  implement("index_fill_.int_Scalar", index_fill);
  implement("index_fill_.int_Tensor", [](Tensor& self, int64_t dim, T index, T value) -> Tensor& {
    expect(value.dim() == 0);
    return index_fill(self, dim, index, value.item());
  });
  implement("nonzero", nonzero);
  implement("masked_select", masked_select);
  implement("embedding_dense_backward", embedding_backward);
}

}  // namespace anygpu::backend
