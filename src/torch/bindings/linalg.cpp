#include <ATen/native/BatchLinearAlgebra.h>
#include <ATen/native/LinearAlgebraUtils.h>
#include <ATen/ops/_linalg_solve_ex_compositeexplicitautogradnonfunctional_dispatch.h>
#include <ATen/ops/triangular_solve_compositeexplicitautogradnonfunctional_dispatch.h>

#include "ops/linalg/linalg.h"
#include "torch/portable.h"

// PyTorch's own functions check the arguments, lay out the results, and call the stubs that are filled in
// here.
namespace anygpu::backend::linalg {
namespace {

using native::TransposeType;
using ops::conjugated;
using ops::transposed;

// The tensor's memory, with its last `inner` axes after one for the batch, to which it is broadcast.
// Stubs ignore lazy conjugation, which their callers have accounted for.
Array batched(T tensor, IntArrayRef batch, int64_t inner, bool writes) {
  at::DimVector sizes(batch);
  sizes.append(tensor.sizes().end() - inner, tensor.sizes().end());
  const Array whole = raw_array(tensor.expand(sizes), to_dtype(tensor.scalar_type()), writes);
  Array flat = ops::flatten(whole.unsqueeze(0), 0, std::ssize(batch));
  TORCH_INTERNAL_ASSERT(!writes || flat.storage == whole.storage, "a result's batches are not evenly spaced");
  return flat;
}

// The arguments of a stub, as stacks with the batch of its result.
class Batch {
 public:
  explicit Batch(T result) : sizes_(result.sizes().slice(0, result.dim() - 2)) {
    const ScalarType dtype = result.scalar_type();
    expect_valid(is_in(kFloating, dtype) && dtype == math_dtype(dtype));
  }

  Array matrices(T tensor) const { return batched(tensor, sizes_, 2, false); }
  Array vectors(T tensor) const { return batched(tensor, sizes_, 1, false); }
  Array pivots(T tensor) const { return ops::contiguous(vectors(tensor), DType::I32); }
  Output out_matrices(T tensor) const { return batched(tensor, sizes_, 2, true); }
  Output out_vectors(T tensor) const { return batched(tensor, sizes_, 1, true); }
  Output info(T tensor) const { return batched(tensor.view(sizes_), sizes_, 0, true); }

 private:
  at::DimVector sizes_;
};

Array conjugated_if(bool condition, const Array& matrices) {
  return condition ? conjugated(matrices) : matrices;
}

void cholesky(T factors, T info, bool upper) {
  const Batch batch(factors);
  const Array matrices = batch.out_matrices(factors);
  ops::cholesky(upper ? transposed(matrices) : matrices, batch.info(info));
}

void solve_triangular(T matrices, T sides, bool left, bool upper, TransposeType transpose, bool unit) {
  const Batch batch(sides);
  const ops::Triangle triangle = {
      conjugated_if(transpose == TransposeType::ConjTranspose, batch.matrices(matrices)), upper, unit};
  const Array x = batch.out_matrices(sides);
  ops::solve_triangular(left ? x : transposed(x),
                        left == (transpose == TransposeType::NoTranspose) ? triangle : transposed(triangle));
}

// PyTorch may pass a row-major matrix, and expect it to be read by columns, as BLAS would.
void solve_as_blas(T matrices, T sides, bool left, bool upper, TransposeType transpose, bool unit) {
  solve_triangular(matrices.stride(-1) == 1 ? matrices.mT() : matrices, sides, left, upper, transpose, unit);
}

void lu_factor(T factors, T pivots, T info, bool exchanges_rows) {
  const Batch batch(factors);
  ops::lu_factor(batch.out_matrices(factors), batch.out_vectors(pivots), batch.info(info), exchanges_rows);
}

void lu_solve(T factors, T pivots, T sides, TransposeType transpose) {
  const Batch batch(sides);
  if (sides.numel() == 0) return;
  ops::lu_solve(batch.out_matrices(sides),
                conjugated_if(transpose == TransposeType::ConjTranspose, batch.matrices(factors)),
                batch.pivots(pivots), transpose != TransposeType::NoTranspose);
}

void unpack_pivots(at::TensorIterator& iter, int64_t, int64_t) {
  const Tensor &order = iter.tensor(0), &pivots = iter.tensor(1);
  if (pivots.numel() == 0) return;
  const IntArrayRef batch = order.sizes().slice(0, order.dim() - 1);
  ops::copy(batched(order, batch, 1, true),
            ops::row_sources(batched(pivots, batch, 1, false), order.size(-1)));
}

void ldl_factor(T factors, T pivots, T info, bool upper, bool hermitian) {
  const Batch batch(factors);
  expect_valid(!upper);
  ops::ldl_factor(batch.out_matrices(factors), batch.out_vectors(pivots), batch.info(info), hermitian);
}

void ldl_solve(T factors, T pivots, T sides, bool upper, bool hermitian) {
  const Batch batch(sides);
  expect_valid(!upper);
  ops::ldl_solve(batch.out_matrices(sides), batch.matrices(factors), batch.pivots(pivots), hermitian);
}

void qr_factor(T factors, T scales) {
  const Batch batch(factors);
  ops::qr_factor(batch.out_matrices(factors), batch.out_vectors(scales));
}

Tensor& expand_reflectors(Tensor& vectors, T scales) {
  const Batch batch(vectors);
  ops::expand_reflectors(batch.out_matrices(vectors), batch.vectors(scales));
  return vectors;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

// X Q is the transpose of conj(Q)^H X^T.
void reflect(T vectors, T scales, T other, bool left, bool adjoint) {
  const Batch batch(other);
  const Array x = batch.out_matrices(other);
  ops::reflect(left ? x : transposed(x),
               {conjugated_if(!left, batch.matrices(vectors)), conjugated_if(!left, batch.vectors(scales))},
               left == adjoint);
}

void eigh(T values, T vectors, T info, bool upper, bool wants_vectors) {
  const Batch batch(vectors);
  const Array matrices = batch.out_matrices(vectors);
  ops::eigh(batch.out_vectors(values), wants_vectors ? matrices : Array(), batch.info(info),
            upper ? conjugated(transposed(matrices)) : matrices);
}

void svd(T input, bool, bool wants_vectors, const std::optional<std::string_view>&, T left, T values, T right,
         T info) {
  const Batch batch(input);
  const Tensor matrices = input.resolve_conj().resolve_neg();
  ops::svd(wants_vectors ? batch.out_matrices(left) : Output(), batch.out_vectors(values),
           wants_vectors ? batch.out_matrices(right) : Output(), batch.info(info), batch.matrices(matrices));
}

Tensor solve_with_cholesky(T sides, T factors, bool upper) {
  expect_valid(sides.dtype() == factors.dtype());
  const Tensor solution = native::cloneBatchedColumnMajor(sides),
               resolved = factors.resolve_conj().resolve_neg();
  for (const bool is_adjoint : {upper, !upper})
    solve_triangular(resolved, solution, true, upper,
                     is_adjoint ? TransposeType::ConjTranspose : TransposeType::NoTranspose, false);
  return solution;
}

// LAPACK's `info` for a triangular matrix.
Tensor first_zero_on_diagonal(T matrices) {
  const auto [is_singular, first] = matrices.diagonal(0, -2, -1).eq(0).max(-1);
  return ((first + 1) * is_singular).to(at::kInt);
}

Tensor& cholesky_inverse(Tensor& factors, Tensor& info, bool upper) {
  if (factors.numel() == 0) return factors;
  info.copy_(first_zero_on_diagonal(factors).view_as(info));
  const Tensor inverse =
      solve_with_cholesky(at::eye(factors.size(-1), factors.options()).expand_as(factors), factors, upper);
  return factors.copy_(inverse * 0.5 + inverse.mH() * 0.5);
}

// For a matrix of full rank, and the shortest solution if it is wide.
Tensor solve_by_qr(T matrices, T sides) {
  const bool is_wide = matrices.size(-2) < matrices.size(-1);
  const auto [q, r] = at::linalg_qr(is_wide ? matrices.mH() : matrices);
  // LAPACK solves a zero matrix with zeros.
  const Tensor is_zero = r.eq(0).all({-2, -1}, true);
  if (r.numel() > 0) {
    at::_linalg_check_errors(first_zero_on_diagonal(r).masked_fill(is_zero.squeeze({-2, -1}), 0).contiguous(),
                             "torch.linalg.lstsq", r.dim() == 2);
  }
  const Tensor solution = is_wide ? q.matmul(at::linalg_solve_triangular(r.mH(), sides, false))
                                  : at::linalg_solve_triangular(r, q.mH().matmul(sides), true);
  return solution.masked_fill(is_zero, 0);
}

// PyTorch's own function allows only "gels" off the CPU. The drivers that find the rank all use the SVD here.
std::tuple<Tensor, Tensor, Tensor, Tensor> least_squares(T matrices, T other, std::optional<double> rcond,
                                                         std::optional<std::string_view> named) {
  const NoAutocast no_autocast;
  std::string driver(named.value_or("gelsy"));
  std::ranges::transform(driver, driver.begin(), [](unsigned char letter) { return std::tolower(letter); });
  const bool gives_values = driver == "gelsd" || driver == "gelss";
  const int64_t missing_axes = matrices.dim() - other.dim();
  expect_valid((gives_values || driver == "gels" || driver == "gelsy") && matrices.dim() >= 2 &&
               missing_axes >= 0 && missing_axes <= 1 && matrices.dtype() == other.dtype());
  const bool is_vector = native::linalg_solve_is_vector_rhs(matrices, other);
  const Tensor sides = is_vector ? other.unsqueeze(-1) : other;
  const int64_t rows = matrices.size(-2), columns = matrices.size(-1);
  expect_valid(sides.dim() >= 2 && sides.size(-2) == rows);
  const auto nothing = [&](ScalarType dtype) { return at::empty({0}, matrices.options().dtype(dtype)); };
  const ScalarType real_dtype = c10::toRealValueType(matrices.scalar_type());
  Tensor solved, residuals = nothing(real_dtype), rank = nothing(at::kLong), values = nothing(real_dtype);
  if (driver == "gels") {
    solved = solve_by_qr(matrices, sides);
  } else {
    const auto [u, s, vh] = at::linalg_svd(matrices, false);
    const double epsilon = native::_get_epsilon(real_dtype);
    const double share = rcond.value_or(epsilon * static_cast<double>(std::max(rows, columns)));
    const Tensor is_dropped = s.le(s.slice(-1, 0, 1) * (share < 0 ? epsilon : share));
    solved =
        vh.mH().matmul((u.mH().matmul(sides) / s.unsqueeze(-1)).masked_fill(is_dropped.unsqueeze(-1), 0));
    rank = is_dropped.logical_not().sum(-1);
    if (gives_values) values = s;
  }
  if (rows > columns && (driver == "gels" || (gives_values && rank.eq(columns).all().item<bool>())))
    residuals = (matrices.matmul(solved) - sides).abs().square().sum(-2);
  // The CPU's solution is the top of a column-major array that once held the right-hand sides.
  at::DimVector sizes(solved.mT().sizes());
  sizes.back() = std::max(rows, columns);
  const Tensor solution = at::empty(sizes, solved.options()).mT().slice(-2, 0, columns).copy_(solved);
  return {is_vector ? solution.squeeze(-1) : solution, residuals, rank, values};
}

// For functions of two tensors that would copy one to the other's device, or assert.
template <auto function, class Result, class... Rest>
Result checked(T first, T second, Rest... rest) {
  queue_of(first), queue_of(second);
  return function(first, second, rest...);
}

template <auto function>
void on_one_device(const char* name) {
  [name]<class Result, class... Rest>(Result (*)(T, T, Rest...)) {
    implement(name, checked<function, Result, Rest...>);
  }(function);
}

}  // namespace

ANYGPU_OPERATORS {
  implement_stub(native::cholesky_stub, cholesky);
  implement_stub(native::cholesky_inverse_stub, cholesky_inverse);
  implement_stub(native::triangular_solve_stub, solve_as_blas);
  implement_stub(native::lu_factor_stub, lu_factor);
  implement_stub(native::lu_solve_stub, lu_solve);
  implement_stub(native::unpack_pivots_stub, unpack_pivots);
  implement_stub(native::ldl_factor_stub, ldl_factor);
  implement_stub(native::ldl_solve_stub, ldl_solve);
  implement_stub(native::geqrf_stub, qr_factor);
  implement_stub(native::orgqr_stub, expand_reflectors);
  implement_stub(native::ormqr_stub, reflect);
  implement_stub(native::linalg_eigh_stub, eigh);
  implement_stub(native::svd_stub, svd);
  implement("_cholesky_solve_helper", solve_with_cholesky);
  implement_with_out("linalg_lstsq", least_squares);

  implement("cholesky_inverse", native::cholesky_inverse);
  implement("cholesky_inverse.out", native::cholesky_inverse_out);
  implement("geqrf", native::geqrf);
  implement("geqrf.a", native::geqrf_out);
  implement("ormqr", native::ormqr);
  implement("ormqr.out", native::ormqr_out);
  implement("linalg_householder_product", native::linalg_householder_product);
  implement("linalg_householder_product.out", native::linalg_householder_product_out);
  on_one_device<native::linalg_solve_triangular>("linalg_solve_triangular");
  on_one_device<native::linalg_solve_triangular_out>("linalg_solve_triangular.out");
  on_one_device<at::compositeexplicitautogradnonfunctional::_linalg_solve_ex>("_linalg_solve_ex");
  on_one_device<at::compositeexplicitautogradnonfunctional::triangular_solve>("triangular_solve");

  using namespace at::_ops;
  portable<native::structured_triangular_solve_out, triangular_solve_X>();
  portable<native::structured_linalg_cholesky_ex_out, linalg_cholesky_ex_L>();
  portable<native::structured_linalg_lu_factor_ex_out, linalg_lu_factor_ex_out>();
  portable<native::structured_linalg_lu_out, linalg_lu_out>();
  portable<native::structured_lu_unpack_out, lu_unpack_out>();
  portable<native::structured_linalg_lu_solve_out, linalg_lu_solve_out>();
  portable<native::structured__linalg_solve_ex_out, _linalg_solve_ex_result>();
  portable<native::structured_linalg_inv_ex_out, linalg_inv_ex_inverse>();
  portable<native::structured__linalg_det_out, _linalg_det_result>();
  portable<native::structured__linalg_slogdet_out, _linalg_slogdet_sign>();
  portable<native::structured_linalg_ldl_factor_ex_out, linalg_ldl_factor_ex_out>();
  portable<native::structured_linalg_ldl_solve_out, linalg_ldl_solve_out>();
  portable<native::structured_linalg_qr_out, linalg_qr_out>();
  portable<native::structured__linalg_eigh_out, _linalg_eigh_eigenvalues>();
  portable<native::structured__linalg_svd_out, _linalg_svd_U>();

  // Only some releases of PyTorch have these.
#if __has_include(<ATen/ops/linalg_polar.h>)
  portable<native::structured_linalg_polar_out, linalg_polar_out>();
#endif
#if __has_include(<ATen/ops/linalg_matrix_sqrth.h>)
  implement("linalg_matrix_sqrth", [](T matrices) {
    const NoAutocast no_autocast;
    return native::linalg_matrix_sqrth(matrices);
  });
#endif
#if __has_include(<ATen/ops/cholesky.h>)
  implement("cholesky", native::cholesky);
  implement("cholesky.out", native::cholesky_out);
#endif
}

}  // namespace anygpu::backend::linalg
