#include <ATen/native/IndexingUtils.h>
#include <ATen/ops/_resize_output_native.h>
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
bool is_index(const Tensor& index) {
  return index.scalar_type() == at::kLong || index.scalar_type() == at::kInt;
}

// `table` along `dim`, by `index`, over the shape of `shaped`.
Lookup along(const char* op, const Tensor& table, int64_t dim, const Tensor& shaped, const Operand& index,
             bool wraps = false) {
  Lookup lookup(op, table, to_dims(shaped.sizes()), strides_without(table, dim));
  lookup.by(index, table.size(dim), table.stride(dim), wraps);
  return lookup;
}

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
      lookup->by(index, table.size(axis), table.stride(axis), true);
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
    lookup.by(iteration.input(i + 1, op.input_dtype(i + 1)), indexed.sizes[i],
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
  at::native::resize_output(out, shape);
  at::assert_no_internal_overlap(out);
  at::assert_no_overlap(out, self);
  at::assert_no_overlap(out, index);
  const Tensor result = at_least_1d(out);
  along("index_select", at_least_1d(self), axis, result, along_axis(index, result.dim(), axis))
      .gather(output_of(result));
  return out;
}

void gather(const Tensor& out, const Tensor& self, int64_t dim, const Tensor& index) {
  if (index.numel() == 0) return;
  const Tensor indices = at_least_1d(index), result = at_least_1d(out);
  along("gather", at_least_1d(self), at::maybe_wrap_dim(dim, self.dim()), indices, element(indices))
      .gather(output_of(result));
}

// The result of a scatter starts as a copy of `self`.
Tensor starting_from(const Tensor& out, const Tensor& self) {
  return at_least_1d(out.is_same(self) ? out : out.copy_(self));
}

void scatter(const char* op, const Tensor& table, int64_t dim, const Tensor& index, const Operand& values,
             Combine combine) {
  if (index.numel() == 0) return;
  const Tensor indices = at_least_1d(index);
  along(op, table, at::maybe_wrap_dim(dim, table.dim()), indices, element(indices)).scatter(values, combine);
}

void scatter_slices(const char* op, const Tensor& table, int64_t dim, const Tensor& index,
                    const Tensor& source, Combine combine) {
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
  Tensor out = empty({flags.numel() == 0 ? 0 : ranks[-1].item<int64_t>(), self.dim()},
                     self.options().dtype(at::kLong));
  if (out.numel() == 0) return out;
  Operands operands = {Operand::output_table(output_of(out)), element(flags), element(ranks),
                       coordinate(1, 0), Operand::word(self.dim())};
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
  return values->reshape(-1).index_select(0, flags->reshape(-1).nonzero().squeeze(1));
}

Tensor embedding_backward(const Tensor& grad, const Tensor& indices, int64_t count, int64_t padding,
                          bool by_frequency) {
  expect(is_in(kFloat, grad.scalar_type()) && is_index(indices));
  const at::TensorOptions exact = grad.options().dtype(math_dtype(grad.scalar_type()));
  const Tensor flat = indices.reshape(-1), sums = at::zeros({count, grad.size(-1)}, exact);
  sums.index_add_(0, flat, grad.reshape({flat.numel(), grad.size(-1)}).to(exact));
  if (by_frequency)
    sums.div_(
        at::zeros({count, 1}, exact).index_add_(0, flat, at::ones({flat.numel(), 1}, exact)).clamp_min_(1));
  if (padding >= 0) sums[padding].zero_();
  return sums.to(grad.scalar_type());
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  using S = const Scalar&;
  implement("index.Tensor", index);
  implement("_index_put_impl_", index_put);
  implement("index_select.out", index_select_out);
  implement("index_select", [](T self, int64_t dim, T index) {
    Tensor out = empty({0}, self.options());
    return index_select_out(self, dim, index, out);
  });
  structured<structured_gather>(
      "gather", [](auto& op, T self, int64_t dim, T index, bool) { gather(op.out(), self, dim, index); });
  structured<structured_scatter_src>("scatter.src", [](auto& op, T self, int64_t dim, T index, T source) {
    scatter("scatter", starting_from(op.out(), self), dim, index, element(at_least_1d(source)),
            Combine::Assign);
  });
  structured<structured_scatter_value>("scatter.value", [](auto& op, T self, int64_t dim, T index, S value) {
    scatter("scatter", starting_from(op.out(), self), dim, index, scalar(value, self.scalar_type()),
            Combine::Assign);
  });
  structured<structured_scatter_add>("scatter_add", [](auto& op, T self, int64_t dim, T index, T source) {
    scatter("scatter_add", starting_from(op.out(), self), dim, index, element(at_least_1d(source)),
            Combine::Add);
  });
  structured<structured_index_add>(
      "index_add", [](auto& op, T self, int64_t dim, T index, T source, S alpha) {
        scatter_slices("index_add", starting_from(op.out(), self), dim, index,
                       alpha.equal(1) ? source : source.mul(alpha).to(source.scalar_type()), Combine::Add);
      });
  structured<structured_index_copy>("index_copy", [](auto& op, T self, int64_t dim, T index, T source) {
    scatter_slices("index_copy", starting_from(op.out(), self), dim, index, source, Combine::Assign);
  });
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
