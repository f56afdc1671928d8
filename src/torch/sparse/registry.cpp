#include "torch/sparse/sparse.h"

// Which kernel serves each operator that the CPU has for sparse tensors.
namespace anygpu::backend::sparse {
namespace {

using c10::DispatchKey;

constexpr std::string_view kConversions =
    "_to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc";

// PyTorch gives CUDA these kernels too. The other forms of `add` and `mul` end in our `out=` form.
constexpr std::string_view kPortable =
    "abs angle asin asinh atan atanh ceil conj_physical _conj_physical deg2rad erf erfinv expm1 floor frac "
    "isinf isnan isneginf isposinf log1p nan_to_num neg rad2deg relu round sgn sign signbit sin sinh sqrt "
    "tan "
    "tanh threshold_backward trunc "
    "add sub mul div floor_divide pow mm mv any sum norm native_norm linalg_vector_norm "
    "empty empty_like zeros zero fill normal clone copy copy_sparse_to_sparse resize resize_as_sparse "
    "sparse_resize sparse_resize_and_clear _sparse_coo_tensor_with_dims "
    "_sparse_coo_tensor_with_dims_and_tensors "
    "cat narrow_copy permute select select_copy unsqueeze _sparse_broadcast_to view_as_real view_as_complex "
    "sparse_dim dense_dim _dimI _dimV _nnz is_coalesced _coalesced indices _indices values _values "
    "crow_indices col_indices ccol_indices row_indices";

template <DispatchKey theirs>
void check_and_borrow(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (argument.isTensor() && is_sparse(argument.toTensor()) && argument.toTensor().is_privateuseone())
      check_indices(argument.toTensor());
  }
  borrowed<theirs>(op, stack);
}

// A backend's fallback would not do: PyTorch prefers an operator's dense composition to it.
template <DispatchKey theirs>
void serve_the_rest(torch::Library& library, DispatchKey ours) {
  implement_like(library, ours, theirs, kConversions, check_and_borrow<theirs>);
  implement_like(library, ours, theirs, "_to_dense sparse_mask", check_and_borrow<theirs>);
  implement_like(library, ours, theirs, kPortable, borrowed<theirs>);
  implement_like(library, ours, theirs, {}, for_any_operator);
}

ANYGPU_OPERATORS {
  constexpr DispatchKey kCoo = DispatchKey::SparsePrivateUse1,
                        kCompressed = DispatchKey::SparseCsrPrivateUse1;
  torch::Library &coo = library_for(kCoo), &compressed = library_for(kCompressed);
  add_arithmetic(coo, compressed);
  add_products(coo, compressed);
  add_slices(coo);
  serve_the_rest<DispatchKey::SparseCPU>(coo, kCoo);
  serve_the_rest<DispatchKey::SparseCsrCPU>(compressed, kCompressed);
  implement_like(aten_library(), DispatchKey::PrivateUse1, DispatchKey::CPU, kConversions,
                 borrowed<DispatchKey::CPU>);
}

}  // namespace
}  // namespace anygpu::backend::sparse
