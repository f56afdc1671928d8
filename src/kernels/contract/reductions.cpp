#include "kernels/contract/kernels.h"
#include "kernels/skeletons.h"

// Products with one row or one column. They are limited by memory, and `reduce` runs them.
namespace anygpu::kernels {
namespace {

// A factor at one place.
class FactorReader {
 public:
  FactorReader(Operands& operands, const Factor& factor) {
    if (factor.bounds.empty()) {
      element_ = operands.add(Operand::element(factor.view));
      return;
    }
    table_ = operands.table(factor.view);
    offset_ = operands.add(Operand::position(factor.view.strides));
    for (const auto& [strides, offset, size] : factor.bounds)
      limits_.push_back(
          {operands.add(Operand::position(strides, offset)), operands.add(Operand::word(size))});
  }

  Value read() const {
    if (element_.exists()) return element_;
    Value valid = constant(Type::Bool, 1);
    for (const auto& [coordinate, size] : limits_) valid = valid && coordinate < size;
    return select(valid, table_.buffer().load(select(valid, table_.at(offset_), 0)), 0);
  }

 private:
  struct Limit {
    Input coordinate, size;
  };

  Input element_, offset_;
  Table table_;
  Few<Limit, 3> limits_;
};

}  // namespace

void run_schedule(Launcher& launcher, const Contraction& contraction, const ByReduction&) {
  const bool left_is_larger = contraction.count_along(contraction.rows) > 1;
  Operands operands;
  // The first operand sets the way that threads walk.
  const FactorReader larger(operands, left_is_larger ? contraction.left : contraction.right),
      smaller(operands, left_is_larger ? contraction.right : contraction.left);
  reduce(launcher, {contraction.shape,
                    contraction.depth,
                    {[=] { return larger.read() * smaller.read(); }, std::move(operands)},
                    {.type = value_type(contraction.left.view.dtype)},
                    contraction.finish,
                    contraction.results.value_or(Views{contraction.output})});
}

}  // namespace anygpu::kernels
