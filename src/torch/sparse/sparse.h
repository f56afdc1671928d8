#pragma once

#include <ATen/SparseCsrTensorUtils.h>

#include "torch/registry.h"

// Sparse tensors, as operators on the dense tensors that they are made of.
namespace anygpu::backend::sparse {

inline bool is_sparse(T tensor) {
  return tensor.defined() && (tensor.is_sparse() || at::sparse_csr::is_sparse_compressed(tensor));
}

// Unless its indices are within its shape, the next synchronisation raises. The kernels that read through
// them check for themselves, but could not tell a negative index, or one that runs over into the next row.
void check_indices(T sparse);
// The same for compressed indices alone, which must rise from 0 to `count`.
void check_offsets(T offsets, int64_t count);

// A number for each column of `indices`, which ascends in row-major order.
Tensor flat_keys(T indices, IntArrayRef sizes);

// Where each of some keys lies among ascending ones, and whether it is there at all.
struct Matches {
  Matches(T ascending, T keys);
  // The rows of `values` that were found, and zeros for the others.
  Tensor pick(T values) const;

  Tensor places, found;
};

Tensor make_coo(T indices, T values, IntArrayRef sizes, bool is_coalesced);
// Any layout as COO, with its indices checked.
Tensor as_coo(T sparse);
// COO in the layout and with the index dtype of `model`, which has no blocks.
Tensor in_layout_of(T model, T coo);
// Gives `out` the shape and the parts of `result`, which has the same layout.
Tensor& assign(Tensor& out, T result);

// Each registers its kernels for COO, and for the compressed layouts.
void add_arithmetic(torch::Library& coo, torch::Library& compressed);
void add_products(torch::Library& coo, torch::Library& compressed);
void add_slices(torch::Library& coo);

}  // namespace anygpu::backend::sparse
