#include <ATen/ops/_log_softmax_backward_data_meta.h>
#include <ATen/ops/_log_softmax_meta.h>
#include <ATen/ops/_softmax_backward_data_meta.h>
#include <ATen/ops/_softmax_meta.h>

#include "kernels/rows.h"
#include "math/arithmetic.h"
#include "math/exponential.h"
#include "torch/ops/reduction.h"
#include "torch/registry.h"

namespace anygpu::backend {
namespace {

using namespace at::meta;
using Kind = Reducer::Kind;

void run(const Tensor& out, int64_t dim, Operands operands, SmallVector<RowProgram::Stage, 2> stages,
         Function element) {
  expect(is_in(kFloat, out.scalar_type()));
  run_rows(queue_of(out), {to_dims(out.sizes()),
                           axes_of(out, dim),
                           std::move(operands),
                           std::move(stages),
                           element,
                           {output_of(out)}});
}

enum class Flavour : uint8_t { Plain, Log, Safe };

// The safe flavour gives zeros for a row that is all -inf.
void softmax(const Tensor& out, const Tensor& self, int64_t dim, Flavour flavour) {
  expect(self.is_floating_point());
  const Type type = math_type(out.scalar_type());
  RowProgram::Stage peak = {
      [](Value x) { return x; }, {Kind::Max, type}, [](Value, Value top) { return top; }};
  RowProgram::Stage total = {[](Value x, Value top) { return math::exp(x - top); },
                             {Kind::Sum, type},
                             [](Value, Value, Value sum) { return math::reciprocal(sum); }};
  Function result = [](Value x, Value top, Value inverse) { return math::exp(x - top) * inverse; };
  if (flavour == Flavour::Log) {
    total.finish = [](Value, Value, Value sum) { return math::log(sum); };
    result = [](Value x, Value top, Value log_sum) { return x - top - log_sum; };
  } else if (flavour == Flavour::Safe) {
    peak.finish = [](Value, Value top) { return select(math::is_inf(top) && math::sign_bit(top), 0, top); };
    total.finish = [](Value, Value, Value sum) {
      return select(math::is_zero(sum), 0, math::reciprocal(sum));
    };
  }
  run(out, dim, {element(self, self.dim(), out.scalar_type())}, {peak, total}, result);
}

void backward(const Tensor& out, const Tensor& grad, const Tensor& result, int64_t dim, Function term,
              Function gradient) {
  expect(grad.sizes() == result.sizes() && grad.dtype() == result.dtype() && grad.is_floating_point());
  run(out, dim, {element(result), element(grad)},
      {{term, {Kind::Sum, math_type(grad.scalar_type())}, [](Value, Value, Value sum) { return sum; }}},
      gradient);
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  structured<structured__softmax>(
      "_softmax", [](auto& op, T self, int64_t dim, bool) { softmax(op.out(), self, dim, Flavour::Plain); });
  structured<structured__log_softmax>("_log_softmax", [](auto& op, T self, int64_t dim, bool) {
    softmax(op.out(), self, dim, Flavour::Log);
  });
  implement("_safe_softmax", [](T self, int64_t dim, std::optional<ScalarType> dtype) {
    Tensor out = empty(self.sizes(), self.options().dtype(dtype.value_or(self.scalar_type())));
    softmax(out, self, dim, Flavour::Safe);
    return out;
  });
  structured<structured__softmax_backward_data>(
      "_softmax_backward_data", [](auto& op, T grad, T result, int64_t dim, ScalarType) {
        backward(
            op.out(), grad, result, dim, [](Value y, Value upstream) { return y * upstream; },
            [](Value y, Value upstream, Value sum) { return y * (upstream - sum); });
      });
  structured<structured__log_softmax_backward_data>(
      "_log_softmax_backward_data", [](auto& op, T grad, T result, int64_t dim, ScalarType) {
        backward(
            op.out(), grad, result, dim, [](Value, Value upstream) { return upstream; },
            [](Value y, Value upstream, Value sum) { return upstream - math::exp(y) * sum; });
      });
}

}  // namespace anygpu::backend
