#include <ATen/native/IndexingUtils.h>
#include "ops/lookup.h"
#include "torch/registry.h"

namespace anygpu::backend::indexing {
namespace {

using ops::Combine;
using ops::Lookup;

// NumPy's advanced indexing: the indices are broadcast together, and their shape takes the place of the axes
// that they index, or goes first if those are not neighbours.
struct Advanced {
  Advanced(T self, const c10::List<std::optional<Tensor>>& listed) {
    TORCH_CHECK_INDEX(static_cast<int64_t>(listed.size()) <= self.dim(),
                      "too many indices for tensor of dimension ", self.dim(), " (got ", listed.size(), ")");
    native::checkIndexTensorTypes(listed, true);
    indices = native::expandTensors(self, listed);
    for (Tensor& index : indices) index = index.defined() ? index.to(self.device()) : index;
    try {
      indices = at::expand_outplace(indices);
    } catch (const c10::Error&) {
      TORCH_CHECK_INDEX(false, "shape mismatch: indexing tensors could not be broadcast together");
    }
    indices.resize(self.dim());
    const auto defined = [](T index) { return index.defined(); };
    expect_valid(std::ranges::any_of(indices, defined));
    table = self;
    if (!native::hasContiguousSubspace(indices))
      std::tie(table, indices) = native::transposeToFront(self, indices);

    const int64_t first = std::ranges::find_if(indices, defined) - indices.begin(),
                  end = first + std::ranges::count_if(indices, defined);
    const IntArrayRef inner = indices[first].sizes();
    shape.assign(table.sizes().begin(), table.sizes().end());
    at::DimVector strides(table.strides());
    shape.insert(shape.erase(shape.begin() + first, shape.begin() + end), inner.begin(), inner.end());
    strides.insert(strides.erase(strides.begin() + first, strides.begin() + end), inner.size(), 0);
    lookup = std::make_unique<Lookup>("index_put", Output(table), to_dims(shape), to_dims(strides));
    for (int64_t axis = first; axis < end; ++axis) {
      Operand index = element(indices[axis], first + inner.size());
      while (index.view.strides.size() < shape.size()) index.view.strides.push_back(0);
      lookup->by(index, axis, table.size(axis), table.stride(axis), true);
    }
  }

  Tensor table;
  std::vector<Tensor> indices;
  at::DimVector shape;
  std::unique_ptr<Lookup> lookup;
};

// Whether `mask` has a flag for each element.
bool covers(T mask, T self) {
  return mask.defined() && mask.scalar_type() == at::kBool && mask.device() == self.device() &&
         mask.sizes() == self.sizes();
}

Tensor& index_put(Tensor& self, const c10::List<std::optional<Tensor>>& indices, T values, bool accumulate,
                  bool) {
  expect_valid(values.dtype() == self.dtype());
  if (values.device() == self.device()) at::assert_no_overlap(self, values);
  for (const std::optional<Tensor> index : indices) {
    if (index && index->defined()) at::assert_no_overlap(self, *index);
  }
  // One value under one mask needs no list of places, and so no wait for their number.
  const Tensor mask = indices.size() == 1 ? given(indices.get(0)) : Tensor();
  if (!accumulate && values.dim() == 0 && covers(mask, self)) return self.masked_fill_(mask, values);
  const Advanced advanced(self, indices);
  expect_valid(at::is_expandable_to(values.sizes(), advanced.shape));
  advanced.lookup->scatter(element(values, advanced.shape.size()),
                           accumulate ? Combine::Add : Combine::Assign);
  return self;
}

Tensor masked_select(T self, T mask);

Tensor index(T self, const c10::List<std::optional<Tensor>>& indices) {
  const Tensor mask = indices.size() == 1 ? given(indices.get(0)) : Tensor();
  if (self.dim() > 0 && covers(mask, self) && self.is_contiguous())
    return indexing::masked_select(self, mask);
  // The meta function gives the result the CPU's strides. Its operands are the result, `self` and indices.
  Structured<structured_index_Tensor> op;
  const auto indexed = op.meta(self, indices);
  const Iteration iteration(op);
  Lookup lookup("index", self, iteration.shape, iteration.view(1).strides);
  for (int i = 0; i < static_cast<int>(indexed.sizes.size()); ++i) {
    lookup.by(iteration.input(i + 1, op.input_dtype(i + 1)), i, indexed.sizes[i],
              indexed.strides[i] / self.element_size(), true);
  }
  lookup.gather(iteration.view(0));
  return op.out();
}

Tensor& index_select_out(T self, int64_t dim, T index, Tensor& out) {
  expect_valid(index.dim() <= 1 && is_index(index) && out.dtype() == self.dtype() &&
               (self.dim() > 0 || index.numel() == 1));
  const int64_t axis = at::maybe_wrap_dim(dim, self.dim());
  at::DimVector shape(self.sizes());
  if (self.dim() > 0) shape[axis] = index.numel();
  at::assert_no_internal_overlap(out);
  at::assert_no_overlap(out, self);
  at::assert_no_overlap(out, index);
  native::resize_output(out, shape);
  const Tensor result = at_least_1d(out);
  Lookup("index_select", at_least_1d(self), axis, to_dims(result.sizes()),
         Array(index).along(result.dim(), axis))
      .gather(Output(result).view());
  return out;
}

// `self` as one row, by `index`. Where no view is that row, `row` is a copy, unless the indices are so few
// that their offsets in `self` take less memory.
struct Flat {
  Flat(const char* op, T self, T index, bool writes) {
    const int64_t count = self.numel();
    expect_valid(index.scalar_type() == at::kLong && (count > 0 || index.numel() == 0));
    const bool by_offsets = !self.is_contiguous() && self.dim() > 1 && 32 * index.numel() < count &&
                            (!writes || count <= INT32_MAX);
    row = by_offsets ? self : self.reshape(-1);
    lookup =
        std::make_unique<Lookup>(op, to_array(row, writes), to_dims(index.sizes()), Dims(index.dim(), 0));
    lookup->by(element(index, index.dim()), 0, count, by_offsets ? 0 : row.stride(0), true);
    if (!by_offsets) return;
    offsets = at::zeros_like(index);
    for (int64_t axis = 0, inner = count; axis < self.dim(); ++axis) {
      inner /= self.size(axis);
      offsets.add_(index.div(inner, "floor").remainder_(self.size(axis)), self.stride(axis));
    }
    const View view = Array(self).view();
    lookup->by(element(offsets, index.dim()), 0, view.end - view.begin, 1);
  }

  Tensor row, offsets;
  std::unique_ptr<Lookup> lookup;
};

Tensor take(T self, T index) {
  Tensor out = at::empty_like(index, self.options());
  Flat("take", self, index, false).lookup->gather(Output(out).view());
  return out;
}

Tensor& put(Tensor& self, T index, T source, bool accumulate) {
  expect_valid(source.dtype() == self.dtype() && source.numel() == index.numel());
  at::assert_no_internal_overlap(self);
  at::assert_no_overlap(self, index);
  at::assert_no_overlap(self, source);
  const Flat flat("put", self, index, true);
  const Tensor values = source.reshape(index.sizes());
  flat.lookup->scatter(element(values, index.dim()), accumulate ? Combine::Add : Combine::Assign);
  return flat.row.is_alias_of(self) ? self : self.copy_(flat.row.view(self.sizes()));
}

// Operators that number the true elements of a mask.

ops::Numbered numbered(T mask) {
  const Tensor plain = mask.resolve_conj().resolve_neg();
  return ops::Numbered(plain);
}

int64_t count_of(const ops::Numbered& mask) {
  uint32_t count = 0;
  if (mask.counts.count() == 0) return count;
  const Array last = mask.counts.select(0, mask.counts.count() - 1);
  static_cast<queue::Queue&>(last.launcher())
      .download(&count, queue::block_of(last.storage), last.offset * sizeof count, sizeof count, true);
  return count;
}

// The result is column-major, as on the CPU.
Tensor list_into(T columns, const ops::Numbered& mask) {
  return computed(columns.t(), ops::list_places, mask);
}

Tensor nonzero(T self) {
  const ops::Numbered mask = numbered(self);
  return list_into(empty({self.dim(), count_of(mask)}, self.options().dtype(at::kLong)), mask);
}

Tensor nonzero_static(T self, int64_t size, int64_t filler) {
  expect_valid(size >= 0);
  return list_into(at::full({self.dim(), size}, filler, self.options().dtype(at::kLong)), numbered(self))
      .contiguous();
}

Tensor masked_select(T self, T mask) {
  expect_valid(mask.scalar_type() == at::kBool);
  const auto [values, flags] = at::expand_outplace(self, mask);
  const ops::Numbered chosen = numbered(*flags);
  const Tensor source = values->contiguous();
  return computed(empty({count_of(chosen)}, self.options()), ops::masked_select, chosen, source);
}

Tensor& masked_scatter(Tensor& self, T mask, T source) {
  at::assert_no_internal_overlap(self);
  expect_valid(mask.scalar_type() == at::kBool && source.dtype() == self.dtype() &&
               at::is_expandable_to(mask.sizes(), self.sizes()));
  const ops::Numbered chosen = numbered(mask.expand(self.sizes()));
  const Tensor supply =
      source.is_alias_of(self) ? source.clone(at::MemoryFormat::Contiguous) : source.contiguous();
  ops::masked_scatter(self, chosen, supply);
  return self;
}

ANYGPU_OPERATORS {
  implement_with_out("index.Tensor", index);
  implement("_index_put_impl_", index_put);
  implement("index_select.out", index_select_out);
  implement("index_select", [](T self, int64_t dim, T index) {
    Tensor out = empty({0}, self.options());
    return index_select_out(self, dim, index, out);
  });
  structured<structured_gather>([](auto& op, T self, int64_t dim, T index, bool) {
    if (index.numel() == 0) return;
    const Array indices = at_least_1d(index);
    Lookup("gather", at_least_1d(self), at::maybe_wrap_dim(dim, self.dim()), indices.shape,
           indices.element(indices.rank()))
        .gather(Output(at_least_1d(op.out())).view());
  });
  implement_with_out("take", take);
  implement("put_", put);

  implement_with_out("nonzero", nonzero);
  implement_with_out("nonzero_static", nonzero_static);
  implement_with_out("masked_select", masked_select);

  implement("masked_scatter_", masked_scatter);
}

}  // namespace
}  // namespace anygpu::backend::indexing
