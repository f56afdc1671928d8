#include <ATen/ops/broadcast_tensors.h>
#include <ATen/ops/triu_indices.h>
#include <ATen/ops/zeros.h>

#include "math/arithmetic.h"
#include "math/exponential.h"
#include "torch/ops/reduction.h"
#include "torch/registry.h"

// Distances between all pairs of rows, without a tensor of their differences.
namespace anygpu::backend {
namespace {

// Both sets of rows, over (batch..., row of the first, row of the second, feature).
std::vector<Tensor> paired(const Tensor& first, const Tensor& second) {
  expect(first.dim() >= 2 && second.dim() >= 2 && first.size(-1) == second.size(-1) &&
         first.dtype() == second.dtype() && is_in(kFloat, first.scalar_type()));
  return at::broadcast_tensors({first.unsqueeze(-2), second.unsqueeze(-3)});
}

Tensor distances(const Tensor& first, const Tensor& second, double order, std::optional<int64_t>) {
  expect(order >= 0);
  const std::vector<Tensor> pair = paired(first, second);
  const AxisSet features = axes_of(pair[0], -1);
  Tensor out = empty(reduced_shape(pair[0], features, false), first.options());
  if (first.size(-1) == 0) return out.zero_();
  norm_into(out, pair[0], order, features, pair[1]);
  return out;
}

Tensor distances_backward(const Tensor& grad, const Tensor& first, const Tensor& second, double order,
                          const Tensor& distance) {
  const std::vector<Tensor> pair = paired(first, second);
  const auto slope = [](Value x, Value y, Value upstream, Value length, Value p) {
    const Value gap = math::abs(x - y);
    const auto general = [&] {
      return select(math::is_zero(gap), 0, math::pow(math::divide(gap, length), p - 1));
    };
    const Value share = choose(p == 2, [&] { return math::divide(gap, length); }, general);
    const Value peak = convert(math::equal(gap, length), gap.type());
    return select(math::is_zero(length) || p == 0, 0,
                  math::sign(x - y) * upstream * select(math::is_inf(p), peak, share));
  };
  const AxisSet others = axes_of(pair[0], -2);
  const size_t rank = pair[0].dim();
  Tensor out = empty(reduced_shape(pair[0], others, false), first.options());
  reduce_into(out, pair[0], others,
              {slope,
               {element(pair[0]), element(pair[1]), element(grad.unsqueeze(-1), rank),
                element(distance.unsqueeze(-1), rank), math_scalar(order, first.scalar_type())}},
              {.type = math_type(first.scalar_type())});
  return out;
}

c10::List<std::optional<Tensor>> upper_triangle(const Tensor& rows) {
  const Tensor places = at::triu_indices(rows.size(0), rows.size(0), 1, rows.options().dtype(at::kLong));
  return c10::List<std::optional<Tensor>>({places[0], places[1]});
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  implement("_cdist_forward", distances);
  implement("_cdist_backward", distances_backward);
  implement("_pdist_forward", [](T self, double order) {
    return distances(self, self, order, {}).index(upper_triangle(self));
  });
  implement("_pdist_backward", [](T grad, T self, double order, T distance) {
    const auto symmetric = [&, places = upper_triangle(self)](T values) {
      const Tensor half = at::zeros({self.size(0), self.size(0)}, self.options()).index_put_(places, values);
      return half.add(half.t());
    };
    return distances_backward(symmetric(grad), self, self, order, symmetric(distance));
  });
}

}  // namespace anygpu::backend
