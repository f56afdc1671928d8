#include <ATen/native/SparseTensorUtils.h>

#include "ops/elements.h"
#include "torch/sparse/sparse.h"

namespace anygpu::backend::sparse {
namespace {

void require(T condition, const char* message) {
  const Tensor holds = condition.all();
  with_torch_errors([&] { ops::assert_true(holds, message); });
}

Tensor is_within(T indices, int64_t size) { return indices.ge(0).logical_and_(indices.lt(size)); }

Tensor are_offsets(T offsets, int64_t count) {
  return offsets.diff()
      .ge(0)
      .all(-1)
      .logical_and_(offsets.select(-1, 0).eq(0))
      .logical_and_(offsets.select(-1, -1).eq(count));
}

// The compressed row or column of each of `count` elements.
Tensor owners_of(T offsets, int64_t count) {
  at::DimVector sizes(offsets.sizes());
  sizes.back() = count;
  const Tensor places = at::arange(count, offsets.options()).expand(sizes).contiguous();
  return at::searchsorted(offsets.slice(-1, 1).contiguous(), places, false, true);
}

void compress(T out, T rows, int64_t size) {
  out.copy_(at::searchsorted(rows.reshape(-1).contiguous(), at::arange(size + 1, rows.options())));
}

void decompress(T out, T offsets, T plain, bool transposes) {
  if (plain.numel() == 0) return;
  check_offsets(offsets, plain.size(-1));
  const int64_t batch_axes = plain.dim() - 1;
  const Tensor parts = out.unflatten(1, plain.sizes());
  for (int64_t axis = 0; axis < batch_axes; ++axis)
    parts[axis].movedim(axis, -1).copy_(at::arange(plain.size(axis), out.options()));
  parts[batch_axes + (transposes ? 1 : 0)].copy_(owners_of(offsets, plain.size(-1)));
  parts[batch_axes + (transposes ? 0 : 1)].copy_(plain);
}

// What is wrong, the CPU says.
void validate(bool, T offsets, T plain, int64_t, int64_t plain_size, int64_t count) {
  expect_valid(offsets.dim() > 0 && offsets.size(-1) > 0 && plain.dim() == offsets.dim() &&
               plain.size(-1) == count);
  const Tensor rises = owners_of(offsets, count).diff().gt(0).logical_or_(plain.diff().gt(0));
  expect_valid(are_offsets(offsets, count)
                   .all()
                   .logical_and_(is_within(plain, plain_size).all())
                   .logical_and_(rises.all())
                   .item<bool>());
}

ANYGPU_OPERATORS {
  implement_stub(native::flatten_indices_stub, flat_keys);
  structured<structured__convert_indices_from_coo_to_csr>(
      [](auto& op, T rows, int64_t size, bool) { compress(op.out(), rows, size); });
  structured<structured__convert_indices_from_csr_to_coo>(
      [](auto& op, T offsets, T plain, bool, bool transposes) {
        decompress(op.out(), offsets, plain, transposes);
      });
  implement("_validate_compressed_sparse_indices", validate);
}

}  // namespace

void check_offsets(T offsets, int64_t count) {
  require(are_offsets(offsets, count),
          "a sparse tensor's compressed indices must rise from 0 to its number of stored elements");
}

void check_indices(T sparse) {
  constexpr const char* kMessage = "a sparse tensor has an index that is out of bounds";
  if (sparse._nnz() == 0) return;
  if (sparse.is_sparse()) {
    const Tensor indices = sparse._indices();
    for (int64_t axis = 0; axis < sparse.sparse_dim(); ++axis)
      require(is_within(indices[axis], sparse.size(axis)), kMessage);
    return;
  }
  const auto [offsets, plain] = at::sparse_csr::getCompressedPlainIndices(sparse);
  const int64_t first = offsets.dim() - 1, along = at::sparse_csr::isCompressedRow(sparse.layout()) ? 1 : 0;
  const bool has_blocks = sparse.layout() == at::kSparseBsr || sparse.layout() == at::kSparseBsc;
  const auto count = [&](int64_t axis) {
    return sparse.size(first + axis) / (has_blocks ? at::sparse_csr::getBlockSize(sparse)[axis] : 1);
  };
  TORCH_CHECK(offsets.size(-1) == count(1 - along) + 1, "a sparse tensor of shape ", sparse.sizes(),
              " needs ", count(1 - along) + 1, " compressed indices, but has ", offsets.size(-1));
  check_offsets(offsets, sparse._nnz());
  require(is_within(plain, count(along)), kMessage);
}

Tensor flat_keys(T indices, IntArrayRef sizes) {
  Tensor keys = at::zeros({indices.size(1)}, indices.options().dtype(at::kLong));
  for (int64_t axis = 0; axis < indices.size(0); ++axis)
    keys = indices[axis].to(at::kLong).add(keys, sizes[axis]);
  return keys;
}

Matches::Matches(T ascending, T keys) : places(at::searchsorted(ascending, keys)) {
  found = at::constant_pad_nd(ascending, {0, 1}, -1).index_select(0, places).eq(keys);
}

Tensor Matches::pick(T values) const {
  at::DimVector one_row(values.sizes());
  one_row[0] = 1;
  return at::cat({values, values.new_zeros(one_row)})
      .index_select(0, at::where(found, places, values.size(0)));
}

Tensor make_coo(T indices, T values, IntArrayRef sizes, bool is_coalesced) {
  return at::_sparse_coo_tensor_with_dims_and_tensors(indices.size(0), values.dim() - 1, sizes, indices,
                                                      values, values.options().layout(at::kSparse),
                                                      is_coalesced);
}

Tensor as_coo(T sparse) { return sparse.is_sparse() ? (check_indices(sparse), sparse) : sparse._to_sparse(); }

Tensor in_layout_of(T model, T coo) {
  if (model.is_sparse()) return coo;
  const Tensor wide = coo._to_sparse(model.layout());
  const auto [offsets, plain] = at::sparse_csr::getCompressedPlainIndices(wide);
  const ScalarType index = at::sparse_csr::getIndexDtype(model);
  return at::_sparse_compressed_tensor_unsafe(offsets.to(index), plain.to(index), wide.values(), wide.sizes(),
                                              wide.options());
}

Tensor& assign(Tensor& out, T result) {
  TORCH_CHECK(out.layout() == result.layout() && out.device() == result.device(),
              "Expected out tensor to be ", result.layout(), " on ", result.device(), ", but got ",
              out.layout(), " on ", out.device());
  TORCH_CHECK(at::canCast(result.scalar_type(), out.scalar_type()), "result type ", result.scalar_type(),
              " can't be cast to the desired output type ", out.scalar_type());
  if (out.is_sparse()) {
    const Tensor values = result._values().to(out.scalar_type());
    at::sparse::get_sparse_impl(out)->raw_resize_(result.sparse_dim(), result.dense_dim(), result.sizes());
    at::sparse::alias_into_sparse(out, result._indices(), values);
    return out._coalesced_(result.is_coalesced());
  }
  const auto [offsets, plain] = at::sparse_csr::getCompressedPlainIndices(result);
  at::sparse_csr::get_sparse_csr_impl(out)->set_member_tensors(
      offsets, plain, result.values().to(out.scalar_type()), result.sizes());
  return out;
}

}  // namespace anygpu::backend::sparse
