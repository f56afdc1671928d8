#include <ATen/native/IndexingUtils.h>
#include <ATen/ops/_resize_output_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/gather_meta.h>
#include <ATen/ops/index_meta.h>

#include "torch/ops/lookup.h"
#include "torch/registry.h"

namespace anygpu::backend {
namespace {

using namespace at::meta;
using Combine = Lookup::Combine;

// NumPy's advanced indexing: the indices are broadcast together, and their shape takes the place of the axes
// that they index, or goes first if those are not neighbours.
struct Advanced {
  Advanced(const char* op, const Tensor& self, const c10::List<std::optional<Tensor>>& listed) {
    TORCH_CHECK_INDEX(static_cast<int64_t>(listed.size()) <= self.dim(),
                      "too many indices for tensor of dimension ", self.dim(), " (got ", listed.size(), ")");
    at::native::checkIndexTensorTypes(listed, true);
    indices = at::native::expandTensors(self, listed);
    for (Tensor& index : indices) index = index.defined() ? index.to(self.device()) : index;
    try {
      indices = at::expand_outplace(indices);
    } catch (const c10::Error&) {
      TORCH_CHECK_INDEX(false, "shape mismatch: indexing tensors could not be broadcast together");
    }
    indices.resize(self.dim());
    const auto defined = [](const Tensor& index) { return index.defined(); };
    expect(std::ranges::any_of(indices, defined));
    Tensor table = self;
    if (!at::native::hasContiguousSubspace(indices))
      std::tie(table, indices) = at::native::transposeToFront(self, indices);

    const int64_t first = std::ranges::find_if(indices, defined) - indices.begin(),
                  end = first + std::ranges::count_if(indices, defined);
    const IntArrayRef inner = indices[first].sizes();
    shape.assign(table.sizes().begin(), table.sizes().end());
    at::DimVector strides(table.strides());
    shape.insert(shape.erase(shape.begin() + first, shape.begin() + end), inner.begin(), inner.end());
    strides.insert(strides.erase(strides.begin() + first, strides.begin() + end), inner.size(), 0);
    lookup = std::make_unique<Lookup>(op, table, to_dims(shape), to_dims(strides));
    for (int64_t axis = first; axis < end; ++axis) {
      Operand index = element(indices[axis], first + inner.size());
      while (index.view.strides.size() < shape.size()) index.view.strides.push_back(0);
      lookup->by(index, axis, table.size(axis), table.stride(axis), true);
    }
  }

  std::vector<Tensor> indices;
  at::DimVector shape;
  std::unique_ptr<Lookup> lookup;
};

Tensor& index_put(Tensor& self, const c10::List<std::optional<Tensor>>& indices, const Tensor& values,
                  bool accumulate, bool) {
  expect(values.dtype() == self.dtype());
  if (values.device() == self.device()) at::assert_no_overlap(self, values);
  for (const std::optional<Tensor> index : indices) {
    if (index && index->defined()) at::assert_no_overlap(self, *index);
  }
  // One value under one mask needs no list of places, and so no wait for their number.
  const Tensor mask = indices.size() == 1 ? given(indices.get(0)) : Tensor();
  if (!accumulate && values.dim() == 0 && mask.defined() && mask.scalar_type() == at::kBool &&
      mask.device() == self.device() && mask.sizes() == self.sizes()) {
    return self.masked_fill_(mask, values);
  }
  const Advanced advanced("index_put", self, indices);
  expect(at::is_expandable_to(values.sizes(), advanced.shape));
  advanced.lookup->scatter(element(values, advanced.shape.size()),
                           accumulate ? Combine::Add : Combine::Assign);
  return self;
}

Tensor index(const Tensor& self, const c10::List<std::optional<Tensor>>& indices) {
  // PyTorch's meta function gives the result the CPU's strides. Its operands are the result, `self`, and the
  // indices.
  Structured<structured_index_Tensor> op;
  const auto indexed = op.meta(self, indices);
  const Iteration iteration(op);
  Lookup lookup("index", self, iteration.shape, iteration.strides(1));
  for (int i = 0; i < static_cast<int>(indexed.sizes.size()); ++i) {
    lookup.by(iteration.input(i + 1, op.input_dtype(i + 1)), i, indexed.sizes[i],
              indexed.strides[i] / self.element_size(), true);
  }
  lookup.gather(iteration.outputs()[0]);
  return op.out();
}

Tensor& index_select_out(const Tensor& self, int64_t dim, const Tensor& index, Tensor& out) {
  expect(index.dim() <= 1 && is_index(index) && out.dtype() == self.dtype() &&
         (self.dim() > 0 || index.numel() == 1));
  const int64_t axis = at::maybe_wrap_dim(dim, self.dim());
  at::DimVector shape(self.sizes());
  if (self.dim() > 0) shape[axis] = index.numel();
  at::assert_no_internal_overlap(out);
  at::assert_no_overlap(out, self);
  at::assert_no_overlap(out, index);
  at::native::resize_output(out, shape);
  const Tensor result = at_least_1d(out);
  Lookup("index_select", at_least_1d(self), axis, result, along_axis(index, result.dim(), axis))
      .gather(output_of(result));
  return out;
}

void gather(const Tensor& out, const Tensor& self, int64_t dim, const Tensor& index) {
  if (index.numel() == 0) return;
  const Tensor indices = at_least_1d(index), result = at_least_1d(out);
  Lookup("gather", at_least_1d(self), at::maybe_wrap_dim(dim, self.dim()), indices, element(indices))
      .gather(output_of(result));
}

// `self` as one row, by `index`.
Lookup flat_lookup(const char* op, const Tensor& flat, const Tensor& index) {
  expect(index.scalar_type() == at::kLong && (flat.numel() > 0 || index.numel() == 0));
  Lookup lookup(op, flat, to_dims(index.sizes()), Dims(index.dim(), 0));
  lookup.by(element(index), 0, flat.numel(), flat.stride(0), true);
  return lookup;
}

Tensor take(const Tensor& self, const Tensor& index) {
  Tensor out = at::empty_like(index, self.options());
  flat_lookup("take", self.reshape(-1), index).gather(output_of(out));
  return out;
}

Tensor& put(Tensor& self, const Tensor& index, const Tensor& source, bool accumulate) {
  expect(source.dtype() == self.dtype() && source.numel() == index.numel());
  at::assert_no_internal_overlap(self);
  at::assert_no_overlap(self, index);
  at::assert_no_overlap(self, source);
  const Tensor flat = self.reshape(-1), values = source.reshape(index.sizes());
  flat_lookup("put", flat, index).scatter(element(values), accumulate ? Combine::Add : Combine::Assign);
  return flat.is_alias_of(self) ? self : self.copy_(flat.view(self.sizes()));
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  implement("index.Tensor", index);
  implement("_index_put_impl_", index_put);
  implement("index_select.out", index_select_out);
  implement("index_select", [](T self, int64_t dim, T index) {
    Tensor out = empty({0}, self.options());
    return index_select_out(self, dim, index, out);
  });
  structured<structured_gather>(
      "gather", [](auto& op, T self, int64_t dim, T index, bool) { gather(op.out(), self, dim, index); });
  implement("take", take);
  implement("put_", put);
  implement_out("take.out", "take");
  implement_out("index.Tensor_out", "index.Tensor");
}

}  // namespace anygpu::backend
