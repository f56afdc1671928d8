#include "kernels/contract/contract.h"
#include "ops/domain.h"
#include "ops/products.h"

namespace anygpu::ops {
namespace {

constexpr size_t kRow = 1, kColumn = 2, kDepth = 3;

size_t axis_for(char role) { return role == 'r' ? kRow : role == 'c' ? kColumn : role == 'd' ? kDepth : 0; }

// A view's strides, placed among (batch, row, column, depth). `roles` names its axes by their initials.
View placed(const View& view, std::string_view roles) {
  View result = {view.storage, view.dtype, view.offset, Dims(4, 0), view.begin, view.end};
  for (size_t axis = 0; axis < roles.size(); ++axis)
    result.strides[axis_for(roles[axis])] = view.strides[axis];
  return result;
}

Expression finish_of(const Scaling& scaling, std::string_view roles) {
  if (!scaling.alpha) return {};
  Operands operands;
  const Input alpha = operands.add(scaling.alpha.value());
  if (!scaling.addend.exists()) return {[=](Value sum) { return alpha * sum; }, operands};
  const Input x = operands.add(Operand::element(placed(scaling.addend.element(roles.size()).view, roles))),
              beta = operands.add(scaling.beta);
  return {[=](Value sum) { return fma(beta, x, alpha * sum); }, operands};
}

}  // namespace

void matmul(const Output& out, const Array& left, const Array& right, const Scaling& scaling) {
  const int64_t rank = out.rank();
  const std::string_view out_roles = std::array{"r", "rc", "brc"}[rank - 1];
  contract(out.launcher(), {.shape = {rank == 3 ? out.size(0) : 1, left.size(-2),
                                      rank == 1 ? 1 : out.size(-1), left.size(-1)},
                            .rows = only_axis(kRow),
                            .columns = only_axis(kColumn),
                            .depth = only_axis(kDepth),
                            .left = {placed(left.view(), rank == 3 ? "brd" : "rd")},
                            .right = {placed(right.view(), std::array{"d", "dc", "bdc"}[rank - 1])},
                            .finish = finish_of(scaling, out_roles),
                            .output = placed(out.view(), out_roles)});
}

void grouped_matmul(const Output& out, const Array& left, const Array& right, const Array& ends) {
  const Array words = contiguous(ends).as_bits();
  const size_t axis = left.rank() == 3 ? kColumn : right.rank() == 3 ? kRow : kDepth;
  contract(out.launcher(),
           {.shape = {ends.count(), left.size(-2), right.size(-1), std::min(left.size(-1), right.size(-2))},
            .rows = only_axis(kRow),
            .columns = only_axis(kColumn),
            .depth = only_axis(kDepth),
            .left = {placed(left.view(), left.rank() == 3 ? "brd" : "rd")},
            .right = {placed(right.view(), right.rank() == 3 ? "bdc" : "dc")},
            .output = placed(out.view(), out.rank() == 3 ? "brc" : "rc"),
            .ragged = Ragged{axis, words.view()}});
}

void cross(const Output& out, const Array& first, const Array& second, int64_t axis) {
  for (int64_t i = 0; i < 3; ++i) {
    Domain each(out.select(axis, i));
    const auto part = [&](const Array& vector, int64_t shift) {
      return each.element(vector.select(axis, (i + shift) % 3));
    };
    const Input a1 = part(first, 1), b2 = part(second, 2), a2 = part(first, 2), b1 = part(second, 1);
    each.map({out.select(axis, i)}, [=] { return a1 * b2 - a2 * b1; });
  }
}

}  // namespace anygpu::ops
