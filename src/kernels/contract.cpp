#include "kernels/contract.h"

#include <bit>
#include <cmath>

#include "kernels/reduce.h"
#include "kernels/tiles.h"
#include "lang/matrix.h"

namespace anygpu::kernels {
namespace {

void append_factor(Operands& operands, const Factor& factor) {
  operands.push_back(Operand::option(static_cast<int64_t>(factor.windows.size())));
  operands.push_back(factor.windows.empty() ? Operand::element(factor.view) : Operand::table(factor.view));
  if (!factor.windows.empty()) operands.push_back(Operand::position(factor.view.strides));
  for (const Window& window : factor.windows) {
    operands.push_back(Operand::position(window.strides, window.offset));
    operands.push_back(Operand::word(window.size));
  }
}

Value next_factor(Arguments& arguments) {
  const int windows = arguments.next().option;
  const Argument& source = arguments.next();
  if (windows == 0) return source;
  const Value offset = arguments.next();
  Value valid = constant(Type::Bool, 1);
  for (int i = 0; i < windows; ++i) {
    const Value coordinate = arguments.next();
    valid = valid && coordinate < arguments.next();
  }
  const Bound& bound = source.table.bound;
  return select(valid, bound.buffer.load(select(valid, bound.offset + offset, 0)), 0);
}

// With so few rows or columns, no element is used often enough for tiles to pay.
void contract_by_reduction(Launcher& launcher, const Contraction& contraction, bool left_is_larger) {
  const auto multiply = [](Arguments& arguments) {
    const Value first = next_factor(arguments);
    return first * next_factor(arguments);
  };
  Reduction reduction = {contraction.shape,  contraction.depth,
                         {multiply, {}},     {.type = value_type(contraction.left.view.dtype)},
                         contraction.finish, {contraction.output}};
  // The first operand sets the way that threads walk.
  append_factor(reduction.element.operands, left_is_larger ? contraction.left : contraction.right);
  append_factor(reduction.element.operands, left_is_larger ? contraction.right : contraction.left);
  reduce(launcher, reduction);
}

struct Plan {
  Tile tile;
  int64_t splits;
};

// The tile and the split of the depth with the least estimated time, in clocks.
Plan cheapest_plan(const Target& target, const MatrixAxes& axes, const SmallVector<Tile, 4>& tiles) {
  constexpr double kFixedSteps = 4, kSecondPass = 8000, kPartialSumsPerClock = 1.5;
  constexpr int64_t kShortestSplit = 128, kLongestSplit = 1 << 16;
  const auto outputs = static_cast<double>(axes.batch_count * axes.row_count * axes.column_count);
  Plan best = {};
  double least = INFINITY;
  for (const Tile& tile : tiles) {
    const int64_t count =
        axes.batch_count * ceil_div(axes.row_count, tile.rows) * ceil_div(axes.column_count, tile.columns);
    for (int64_t splits = std::max<int64_t>(1, ceil_div(axes.depth_count, kLongestSplit));;
         splits += 1 + splits / 4) {
      const auto rounds = static_cast<double>(ceil_div(count * splits, target.cores));
      // A core needs some hundreds of threads to hide its latencies.
      const double speed = tile.speed * std::min(1.0, 0.4 + rounds * tile.threads / 640);
      const double depth = static_cast<double>(ceil_div(axes.depth_count, splits)) + kFixedSteps * tile.depth;
      double time = rounds * tile.rows * tile.columns * depth / speed;
      if (splits > 1)
        time += kSecondPass + outputs * static_cast<double>(splits) / (kPartialSumsPerClock * target.cores);
      if (time < least) std::tie(least, best) = std::pair(time, Plan{tile, splits});
      if (axes.depth_count / (splits + 1) < kShortestSplit || count * splits > 8 * int64_t{target.cores})
        break;
    }
  }
  return best;
}

void multiply(Launcher& launcher, const Contraction& contraction, const MatrixAxes& axes) {
  const Type type = value_type(contraction.left.view.dtype);
  const Target& target = launcher.target();
  const bool cooperative = has_matrices(target, contraction.left.view.dtype);
  const auto run_tiles = cooperative ? multiply_matrices : multiply_plain;
  const auto [tile, splits] =
      cheapest_plan(target, axes, cooperative ? matrix_tiles(target) : plain_tiles(target, type));
  if (splits == 1) return run_tiles(launcher, contraction, axes, tile, 1, 0);

  AxisList order = axes.columns;
  for (const AxisList* list : {&axes.rows, &axes.batch}) {
    for (const int axis : *list) order.push_back(axis);
  }
  Reduction sum = {without_axes(contraction.shape, contraction.depth),
                   contraction.depth,
                   {},
                   {.type = type},
                   contraction.finish,
                   {contraction.output}};
  const int64_t stride = ceil_div(product(sum.shape), 8) * 8;
  Scratch partial(launcher, storage_type(type), stride * splits, dense_strides(sum.shape, order));
  Contraction parts = contraction;
  parts.finish = {};
  parts.output = partial.view;
  run_tiles(launcher, parts, axes, tile, splits, stride);
  const int split_axis = std::countr_zero(contraction.depth);
  sum.shape[split_axis] = splits;
  partial.view.strides[split_axis] = stride;
  sum.element.operands.push_back(Operand::element(partial.view));
  reduce(launcher, sum);
}

}  // namespace

void contract(Launcher& launcher, Contraction contraction) {
  MatrixAxes axes(contraction);
  if (axes.batch_count * axes.row_count * axes.column_count == 0) return;
  if (std::min(axes.row_count, axes.column_count) == 1 || axes.depth_count == 0) {
    return contract_by_reduction(launcher, contraction, axes.row_count > axes.column_count);
  }
  // Tiles are written along their columns.
  const Dims& strides = contraction.output.strides;
  if (strides[axes.rows[0]] < strides[axes.columns[0]]) {
    std::swap(contraction.left, contraction.right);
    std::swap(contraction.rows, contraction.columns);
    std::swap(axes.rows, axes.columns);
    std::swap(axes.row_count, axes.column_count);
  }
  multiply(launcher, contraction, axes);
}

}  // namespace anygpu::kernels
