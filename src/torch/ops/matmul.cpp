#include <ATen/ops/addmm_meta.h>
#include <ATen/ops/addmv_meta.h>
#include <ATen/ops/baddbmm_meta.h>
#include <ATen/ops/bmm_meta.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_cross_meta.h>
#include <ATen/ops/mm_meta.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "kernels/contract.h"
#include "torch/ops/reduction.h"
#include "torch/registry.h"

namespace anygpu::backend {
namespace {

using namespace at::meta;

// A matrix's or a vector's strides, placed among (batch, row, column, depth). `roles` names the tensor's
// axes.
View placed(View view, std::string_view roles) {
  Dims strides(4, 0);
  for (size_t axis = 0; axis < roles.size(); ++axis)
    strides[std::string_view("brcd").find(roles[axis])] = view.strides[axis];
  view.strides = strides;
  return view;
}

// A factor that the kernel can read while it writes `out`.
Tensor readable(const Tensor& factor, const Tensor& out) {
  const Tensor resolved = factor.resolve_conj().resolve_neg();
  return resolved.is_alias_of(out) ? resolved.clone() : resolved;
}

struct Addend {
  Tensor tensor;
  Scalar beta = 0, alpha = 1;
};

// out = alpha * left @ right + beta * addend, for matrices, batches of them, or a matrix and a vector.
void multiply(const Tensor& out, const Tensor& left, const Tensor& right, const Addend& addend = {}) {
  const ScalarType dtype = out.scalar_type();
  expect(is_in(kNumber, dtype) && left.dtype() == dtype && right.dtype() == dtype &&
         (!addend.tensor.defined() || addend.tensor.dtype() == dtype));
  at::assert_no_internal_overlap(out);
  const size_t rank = out.dim();
  const std::string_view left_roles = rank == 3 ? "brd" : "rd",
                         right_roles = std::array{"d", "dc", "bdc"}[rank - 1],
                         out_roles = std::array{"r", "rc", "brc"}[rank - 1];
  const Tensor a = readable(left, out), b = readable(right, out);
  Contraction contraction = {
      .shape = {rank == 3 ? out.size(0) : 1, left.size(-2), rank == 1 ? 1 : out.size(-1), left.size(-1)},
      .rows = 2,
      .columns = 4,
      .depth = 8,
      .left = {placed(view_of(a), left_roles)},
      .right = {placed(view_of(b), right_roles)},
      .output = placed(output_of(out), out_roles)};
  Tensor added;
  // With beta = 0 the addend is ignored, even if it holds NaN.
  if (addend.beta.toComplexDouble() != 0.0) {
    expect(at::is_expandable_to(addend.tensor.sizes(), out.sizes()));
    added = addend.tensor.is_same(out) ? out : readable(addend.tensor, out);
    const View view = placed(broadcast(view_of(added), added.sizes(), rank), out_roles);
    contraction.finish = {
        [](Value x, Value beta, Value alpha, Value sum) { return fma(beta, x, alpha * sum); },
        {Operand::element(view), math_scalar(addend.beta, dtype), math_scalar(addend.alpha, dtype)}};
  } else if (addend.alpha.toComplexDouble() != 1.0) {
    contraction.finish = {[](Value alpha, Value sum) { return alpha * sum; },
                          {math_scalar(addend.alpha, dtype)}};
  }
  contract(queue_of(out), std::move(contraction));
}

Tensor dot(const Tensor& first, const Tensor& second) {
  expect(first.dim() == 1 && first.sizes() == second.sizes() && first.dtype() == second.dtype() &&
         is_in(kNumber, first.scalar_type()));
  Tensor out = empty({}, first.options());
  const Tensor a = readable(first, out), b = readable(second, out);
  reduce_into(out, a, kAllAxes, {[](Value x, Value y) { return x * y; }, {element(a), element(b)}},
              {.type = math_type(a.scalar_type())});
  return out;
}

Tensor addbmm(const Tensor& self, const Tensor& left, const Tensor& right, const Scalar& beta,
              const Scalar& alpha) {
  expect(left.dim() == 3 && right.dim() == 3 && left.size(0) == right.size(0) &&
         left.size(2) == right.size(1));
  return self.addmm(left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta, alpha);
}

void cross(const Tensor& out, const Tensor& first, const Tensor& second, int64_t dim) {
  at::assert_no_internal_overlap(out);
  at::assert_no_overlap(out, first);
  at::assert_no_overlap(out, second);
  expect(is_in(kNumber, out.scalar_type()) && first.dtype() == second.dtype());
  for (int64_t i = 0; i < 3; ++i) {
    const auto part = [&](const Tensor& tensor, int64_t shift) {
      return element(tensor.select(dim, (i + shift) % 3));
    };
    map_into(out.select(dim, i), [](Value a, Value b, Value c, Value d) { return a * b - c * d; },
             {part(first, 1), part(second, 2), part(first, 2), part(second, 1)});
  }
}

// A Taylor series of the matrix halved until its norm is under 1, and then as many squarings.
Tensor matrix_exp(const Tensor& self) {
  expect(self.dim() >= 2 && self.size(-1) == self.size(-2) && is_in(kFloating, self.scalar_type()));
  if (self.numel() == 0) return self.clone();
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

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  const auto plain = [](auto& op, T left, T right) { multiply(op.out(), left, right); };
  const auto added = [](auto& op, T self, T left, T right, const Scalar& beta, const Scalar& alpha) {
    multiply(op.out(), left, right, {self, beta, alpha});
  };
  structured<structured_mm>("mm", plain);
  structured<structured_bmm>("bmm", plain);
  structured<structured_addmm>("addmm", added);
  structured<structured_baddbmm>("baddbmm", added);
  structured<structured_addmv>("addmv", added);
  implement("addbmm", addbmm);
  implement("dot", dot);
  implement("vdot", [](T first, T second) { return dot(first.conj(), second); });
  implement_out("addbmm.out", "addbmm");
  implement("addbmm_", [](Tensor& self, T left, T right, const Scalar& beta, const Scalar& alpha) -> Tensor& {
    const Tensor sum = addbmm(self, left, right, beta, alpha);
    return self.resize_(sum.sizes()).copy_(sum), self;
  });
  implement("_int_mm", [](T left, T right) {
    expect(left.itemsize() == 1 && is_in(kInteger, left.scalar_type()) && right.scalar_type() == at::kChar);
    return left.to(at::kInt).mm(right.to(at::kInt));
  });
  implement_out("_int_mm.out", "_int_mm");
  structured<structured_linalg_cross>(
      "linalg_cross", [](auto& op, T first, T second, int64_t dim) { cross(op.out(), first, second, dim); });
  implement("linalg_matrix_exp", matrix_exp);
}

}  // namespace anygpu::backend
