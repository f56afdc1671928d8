#include <ATen/ops/cumprod_meta.h>
#include <ATen/ops/cumsum_meta.h>

#include "kernels/scan.h"
#include "torch/registry.h"

namespace anygpu::backend {
namespace {

using namespace at::meta;
using Kind = Reducer::Kind;

void cumulate(const Tensor& out, const Tensor& self, int64_t dim, Kind kind) {
  const ScalarType dtype = out.scalar_type();
  expect(is_in(kind == Kind::LogSumExp ? kFloating : kNumber, dtype));
  const auto axis = static_cast<int>(at::maybe_wrap_dim(dim, self.dim()));
  at::assert_no_internal_overlap(out);
  at::assert_no_partial_overlap(out, self);
  if (self.dim() == 0) return map_into(out, {}, {element(self)});
  // The order picks the branch of a complex logarithm.
  scan(queue_of(self), {to_dims(self.sizes()),
                        axis,
                        {element(self, self.dim(), dtype)},
                        {kind, math_type(dtype)},
                        {},
                        {output_of(out)},
                        kind == Kind::LogSumExp && self.is_complex()});
}

// The last of equal extremes wins, so the reducer gets complemented positions.
template <Kind kind>
void running_extreme(const Tensor& self, Tensor& values, Tensor& indices, int64_t dim) {
  expect(is_in(kReal, self.scalar_type()));
  Dims backwards(self.dim(), 0);
  backwards[dim] = -1;
  scan(queue_of(self), {to_dims(self.sizes()),
                        static_cast<int>(dim),
                        {element(self), Operand::position(backwards, -1)},
                        {kind, math_type(self.scalar_type())},
                        [](Value x, Value position) { return Values{x, ~position}; },
                        {output_of(values), output_of(indices)}});
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  using Dtype = std::optional<ScalarType>;
  structured<structured_cumsum>(
      "cumsum", [](auto& op, T self, int64_t dim, Dtype) { cumulate(op.out(), self, dim, Kind::Sum); });
  structured<structured_cumprod>(
      "cumprod", [](auto& op, T self, int64_t dim, Dtype) { cumulate(op.out(), self, dim, Kind::Product); });
  implement("_logcumsumexp", [](T self, int64_t dim) {
    Tensor out = empty(self.sizes(), self.options());
    cumulate(out, self, dim, Kind::LogSumExp);
    return out;
  });
  implement_out("_logcumsumexp.out", "_logcumsumexp");
  implement("_cummax_helper", running_extreme<Kind::ArgMax>);
  implement("_cummin_helper", running_extreme<Kind::ArgMin>);
}

}  // namespace anygpu::backend
