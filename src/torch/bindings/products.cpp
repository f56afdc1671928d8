#include "ops/products.h"
#include <ATen/native/GroupedMMUtils.h>
#include <ATen/native/LinearAlgebra.h>
#include "ops/formulas.h"
#include "ops/reductions.h"
#include "torch/registry.h"

namespace anygpu::backend::products {
namespace {

// A second reference to a tensor that only Python holds costs two turns at Python's lock.
using Borrowed = c10::MaybeOwned<Tensor>;

// A factor that the kernel can read while it writes `out`.
Borrowed readable(T factor, T out) {
  return factor.is_conj() || factor.is_neg() || factor.is_alias_of(out) ? Borrowed::owned(factor.clone())
                                                                        : Borrowed::borrowed(factor);
}

struct Addend {
  const Tensor* tensor = nullptr;
  Scalar beta = 0, alpha = 1;
};

// With alpha = 0, BLAS does not read the factors, even if they hold NaN. The CPU has loops of its own, which
// do, for the 16-bit floats, complex vectors and batches of small matrices.
bool skips_product(T out, int64_t depth, S alpha) {
  if (alpha.toComplexDouble() != 0.0 || at::isReducedFloatingType(out.scalar_type())) return false;
  if (out.dim() == 3) return depth * out.size(1) * out.size(2) >= 400;
  return out.dim() == 2 || !out.is_complex();
}

// out = alpha * left @ right + beta * addend, for matrices, batches of them, or a matrix and a vector.
void multiply(T out, T left, T right, const Addend& addend = {}) {
  const ScalarType dtype = out.scalar_type();
  expect_dtype(kNumber, dtype);
  expect_valid(left.dtype() == dtype && right.dtype() == dtype &&
               (addend.tensor == nullptr || addend.tensor->dtype() == dtype));
  at::assert_no_internal_overlap(out);
  const int64_t depth = skips_product(out, left.size(-1), addend.alpha) ? 0 : left.size(-1);
  const Scalar alpha = depth == 0 ? Scalar(1) : addend.alpha;
  const Borrowed a = readable(left, out), b = readable(right, out);
  Borrowed added;
  ops::Scaling scaling;
  // With beta = 0 the addend is ignored, even if it holds NaN.
  if (addend.beta.toComplexDouble() != 0.0) {
    expect_valid(at::is_expandable_to(addend.tensor->sizes(), out.sizes()));
    added = addend.tensor->is_same(out) ? Borrowed::borrowed(out) : readable(*addend.tensor, out);
    scaling = {math_scalar(alpha, dtype), *added, math_scalar(addend.beta, dtype)};
  } else if (alpha.toComplexDouble() != 1.0) {
    scaling.alpha = math_scalar(alpha, dtype);
  }
  Array first = *a, second = *b;
  first.shape.back() = second.shape[out.dim() == 3 ? 1 : 0] = depth;
  ops::matmul(out, first, second, scaling);
}

Tensor grouped(T left, T right, Optional ends, Optional bias, std::optional<ScalarType> dtype) {
  native::_grouped_mm_validate_inputs(left, right, ends, bias, dtype);
  TORCH_CHECK(left.dtype() == right.dtype(), "the factors must have the same dtype, but got ", left.dtype(),
              " and ", right.dtype());
  Tensor out = native::create_grouped_gemm_output_tensor(
      left, right, ends, native::_resolve_grouped_mm_out_dtype(left, right, dtype));
  if (!ends) return multiply(out, left, right), out;
  return computed(out, ops::grouped_matmul, left.resolve_neg(), right.resolve_neg(), ends.value());
}

Tensor dot(T first, T second) {
  expect_valid(first.dim() == 1 && first.sizes() == second.sizes() && first.dtype() == second.dtype() &&
               is_in(kNumber, first.scalar_type()));
  return computed(empty({}, first.options()), ops::dot, first.resolve_conj().resolve_neg(),
                  second.resolve_conj().resolve_neg(), kAllAxes);
}

Tensor addbmm(T self, T left, T right, S beta, S alpha) {
  expect_valid(left.dim() == 3 && right.dim() == 3 && left.size(0) == right.size(0) &&
               left.size(2) == right.size(1));
  return self.addmm(left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta, alpha);
}

// A Taylor series of the matrix halved until its norm is under 1, and then as many squarings.
Tensor matrix_exp(T self) {
  expect_valid(self.dim() >= 2 && self.size(-1) == self.size(-2) && is_in(kFloating, self.scalar_type()));
  if (self.numel() == 0) return self.clone();
  const NoAutocast no_autocast;
  if (self.size(-1) == 1) return self.exp();
  const Tensor matrices = self.to(math_dtype(self.scalar_type()));
  const Tensor halvings =
      matrices.abs().sum(-2, true).amax(-1, true).log2_().ceil_().nan_to_num_(0, 0, 0).clamp_min_(0);
  const Tensor small = matrices.mul(halvings.neg().exp2_());
  // The identity is left out until the end, so that it does not swallow the small terms.
  Tensor rest = at::zeros_like(small);
  for (int term = halvings.scalar_type() == at::kDouble ? 19 : 11; term > 0; --term)
    rest = small.matmul(rest).add_(small).div_(term);
  Tensor result = rest.add_(at::eye(self.size(-1), small.options()));
  for (int64_t i = 0, most = halvings.max().item<int64_t>(); i < most; ++i)
    result = at::where(halvings.gt(i), result.matmul(result), result);
  return result.to(self.scalar_type()).contiguous();
}

// Matrix products with an `out_dtype`, which only CUDA has: 16-bit factors may give a float32 result.

void check_dtypes(T left, T right, ScalarType dtype) {
  TORCH_CHECK(left.dtype() == right.dtype(), "the factors must have the same dtype, but got ", left.dtype(),
              " and ", right.dtype());
  TORCH_CHECK(dtype == left.scalar_type() ||
                  (dtype == at::kFloat && is_in(kFloat, left.scalar_type()) && left.itemsize() == 2),
              "out_dtype must be the factors' dtype, or float32 for 16-bit floats, but got ", dtype, " for ",
              left.dtype());
}

template <auto product>
Tensor widened(T left, T right, ScalarType dtype) {
  check_dtypes(left, right, dtype);
  return (left.to(dtype).*product)(right.to(dtype));
}

template <auto product>
Tensor widened_sum(T self, T left, T right, ScalarType dtype, S beta, S alpha) {
  check_dtypes(left, right, dtype);
  TORCH_CHECK(self.scalar_type() == dtype || self.dtype() == left.dtype(),
              "the addend must have out_dtype or the factors' dtype, but got ", self.dtype());
  return (self.to(dtype).*product)(left.to(dtype), right.to(dtype), beta, alpha);
}

// `implement_out` would hand an output that overlaps an input to the CPU, which has no such operator.
template <auto functional, class... Parameters>
void add_forms(const std::string& name) {
  implement(name + ".dtype", functional);
  implement(name + ".dtype_out", [](Parameters... arguments, Tensor& out) -> Tensor& {
    const Tensor result = functional(arguments...);
    TORCH_CHECK(out.dtype() == result.dtype() && out.device() == result.device(),
                "out must have out_dtype and the factors' device, but got ", out.dtype(), " on ",
                out.device());
    native::resize_output(out, result.sizes());
    return out.copy_(result);
  });
}

// (batch..., rows of the first, `last`).
at::DimVector paired_shape(T first, T second, std::optional<int64_t> last = {}) {
  expect_dtype(kFloat, first);
  expect_valid(first.dim() >= 2 && second.dim() >= 2 && first.size(-1) == second.size(-1) &&
               first.dtype() == second.dtype());
  at::DimVector shape = at::infer_size_dimvector(first.sizes().slice(0, first.dim() - 2),
                                                 second.sizes().slice(0, second.dim() - 2));
  shape.append({first.size(-2), last.value_or(second.size(-2))});
  return shape;
}

Tensor distances(T first, T second, double order, std::optional<int64_t>) {
  expect_valid(order >= 0);
  return computed(empty(paired_shape(first, second), first.options()), ops::distances, first, second, order);
}

// What cdist takes for many rows: a product, in which a GPU would flush the squares of tiny points.
Tensor euclidean_distances(T first, T second) {
  if (first.numel() == 0 || second.numel() == 0 ||
      (first.dtype() != at::kFloat && first.dtype() != at::kBFloat16))
    return native::_euclidean_dist(first, second);
  const Tensor is_tiny = first.abs().max().maximum(second.abs().max()).lt(0x1p-40),
               zoom = first.new_ones({}).masked_fill_(is_tiny, 0x1p64),
               back = first.new_ones({}).masked_fill_(is_tiny, 0x1p-64);
  return native::_euclidean_dist(first.mul(zoom), second.mul(zoom)).mul_(back);
}

Tensor distances_backward(T grad, T first, T second, double order, T distance) {
  const at::DimVector shape = paired_shape(first, second);
  return computed(empty(paired_shape(first, second, first.size(-1)), first.options()),
                  ops::distances_backward, grad.expand(shape), first, second, order, distance.expand(shape));
}

int64_t pair_count(T rows) {
  expect_dtype(kFloat, rows);
  expect_valid(rows.dim() == 2);
  return rows.size(0) * (rows.size(0) - 1) / 2;
}

Tensor pair_distances(T self, double order) {
  expect_valid(order >= 0);
  return computed(empty({pair_count(self)}, self.options()), ops::pair_distances, self, order);
}

Tensor pair_distances_backward(T grad, T self, double order, T distance) {
  expect_valid(grad.sizes() == distance.sizes() && grad.dim() == 1 && grad.size(0) == pair_count(self));
  return computed(empty(self.sizes(), self.options()), ops::pair_distances_backward, grad, self, order,
                  distance);
}

ANYGPU_OPERATORS {
  const auto plain = [](auto& op, T left, T right) { multiply(op.out(), left, right); };
  const auto added = [](auto& op, T self, T left, T right, S beta, S alpha) {
    multiply(op.out(), left, right, {&self, beta, alpha});
  };
  structured<structured_mm>(plain);
  structured<structured_bmm>(plain);
  structured<structured_addmm>(added);
  structured<structured_baddbmm>(added);
  structured<structured_addmv>(added);
  implement("_grouped_mm", grouped);
  implement_with_out("addbmm", addbmm);
  implement_stub(native::addr_stub, [](at::TensorIterator& iter, S beta, S alpha) {
    pointwise(iter, kAll, beta.toComplexDouble() == 0.0 ? Function(ops::outer) : ops::addr,
              {scalar(alpha, iter.common_dtype()), scalar(beta, iter.common_dtype())});
  });
  implement("addr", native::addr);
  implement("addr.out", native::addr_out);
  implement("dot", dot);
  implement("vdot", [](T first, T second) { return products::dot(first.conj(), second); });
  implement("addbmm_", [](Tensor& self, T left, T right, S beta, S alpha) -> Tensor& {
    const Tensor sum = products::addbmm(self, left, right, beta, alpha);
    return self.resize_(sum.sizes()).copy_(sum), self;
  });
  implement_with_out("_int_mm", [](T left, T right) {
    expect_valid(left.itemsize() == 1 && is_in(kInteger, left.scalar_type()) &&
                 right.scalar_type() == at::kChar);
    return left.to(at::kInt).mm(right.to(at::kInt));
  });
  structured<structured_linalg_cross>([](auto& op, T first, T second, int64_t dim) {
    at::assert_no_internal_overlap(op.out());
    for (T vectors : {first, second}) at::assert_no_overlap(op.out(), vectors);
    expect_dtype(kNumber, op.out());
    expect_valid(first.dtype() == second.dtype());
    ops::cross(op.out(), first, second, at::maybe_wrap_dim(dim, op.out().dim()));
  });
  implement("linalg_matrix_exp", matrix_exp);

  add_forms<widened<&Tensor::mm>, T, T, ScalarType>("mm");
  add_forms<widened<&Tensor::bmm>, T, T, ScalarType>("bmm");
  add_forms<widened_sum<&Tensor::addmm>, T, T, T, ScalarType, S, S>("addmm");
  add_forms<widened_sum<&Tensor::baddbmm>, T, T, T, ScalarType, S, S>("baddbmm");

  implement("_euclidean_dist", euclidean_distances);
  implement("_cdist_forward", distances);
  implement("_cdist_backward", distances_backward);
  implement("_pdist_forward", pair_distances);
  implement("_pdist_backward", pair_distances_backward);
}

}  // namespace
}  // namespace anygpu::backend::products
