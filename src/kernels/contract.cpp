#include "kernels/contract.h"

#include "kernels/signature.h"
#include "kernels/tiles.h"
#include "lang/group.h"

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

// With so few rows or columns, no element is used often enough for tiles to pay.
void contract_by_reduction(Launcher& launcher, const Contraction& contraction, bool left_is_larger) {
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

// A model repeats a few shapes, and the search costs as much as the launch.
Plan plan_for(const Target& target, const MatrixAxes& axes, DType dtype) {
  constexpr size_t kMostPlans = 4096;
  using Key = std::tuple<int64_t, int64_t, int64_t, int64_t, DType, bool, uint32_t, uint32_t, uint32_t>;
  static thread_local std::map<Key, Plan> plans;
  const bool cooperative = has_matrices(target, dtype);
  const uint32_t sums = cooperative ? target.tuning.matrix_sums : target.tuning.plain_sums;
  const Key key(axes.row_count, axes.column_count, axes.depth_count, axes.batch_count, dtype, cooperative,
                target.cores, target.shared_bytes, sums);
  if (const auto known = plans.find(key); known != plans.end()) return known->second;
  if (plans.size() == kMostPlans) plans.clear();
  const Plan plan = cheapest_plan(
      target, axes, cooperative ? matrix_tiles(target) : plain_tiles(target, value_type(dtype)));
  return plans[key] = plan;
}

void multiply(Launcher& launcher, const Contraction& contraction, const MatrixAxes& axes) {
  const DType dtype = contraction.left.view.dtype;
  const Type type = value_type(dtype);
  const auto run_tiles = has_matrices(launcher.target(), dtype) ? multiply_matrices : multiply_plain;
  // The ranges are taken to be equal.
  MatrixAxes planned = axes;
  const AxisSet ragged = contraction.ragged ? only_axis(contraction.ragged->axis) : 0;
  for (const auto& [count, set] : {std::pair(&planned.row_count, contraction.rows),
                                   {&planned.column_count, contraction.columns},
                                   {&planned.depth_count, contraction.depth}})
    *count = set == ragged ? ceil_div(*count, axes.batch_count) : *count;
  const auto [tile, splits] = plan_for(launcher.target(), planned, dtype);
  if (splits == 1 || ragged != 0) return run_tiles(launcher, contraction, axes, tile, 1, 0);

  AxisList order = axes.columns;
  for (const AxisList* list : {&axes.rows, &axes.batch}) {
    for (const int axis : *list) order.push_back(axis);
  }
  Reduction sum = {without_axes(contraction.shape, contraction.depth), contraction.depth, {}, {.type = type}};
  sum.finish = contraction.finish;
  sum.outputs = {contraction.output};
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

int64_t count_along(const Contraction& contraction, AxisSet axes) {
  return product(without_axes(contraction.shape, ~axes));
}

bool is_a_reduction(const Contraction& contraction) {
  const auto count = [&](AxisSet axes) { return count_along(contraction, axes); };
  return !contraction.ragged &&
         (count(contraction.rows) == 1 || count(contraction.columns) == 1 || count(contraction.depth) == 0);
}

// Tiles are written along their columns.
void orient(Contraction& contraction, MatrixAxes& axes) {
  const Dims& strides = contraction.output.strides;
  if (axes.rows.empty() || axes.columns.empty() || strides[axes.rows[0]] >= strides[axes.columns[0]]) return;
  std::swap(contraction.left, contraction.right);
  std::swap(contraction.rows, contraction.columns);
  std::swap(axes.rows, axes.columns);
  std::swap(axes.row_count, axes.column_count);
}

}  // namespace

// A reduction that runs across memory, as that of a split depth does, takes its order from its outputs too.
bool takes_epilogue(const Target& target, const Contraction& contraction) {
  MatrixAxes axes(contraction);
  if (contraction.ragged || axes.depth_count == 0 || axes.depth_count > INT32_MAX) return false;
  if (!is_a_reduction(contraction)) {
    const Dims& strides = contraction.output.strides;
    if (strides[axes.rows[0]] < strides[axes.columns[0]]) std::swap(axes.row_count, axes.column_count);
    return plan_for(target, axes, contraction.left.view.dtype).splits == 1;
  }
  const auto runs_along_depth = [&](const Factor& factor) {
    return factor.bounds.empty() && factor.view.strides[axes.depth[0]] == 1;
  };
  return axes.depth.size() == 1 && runs_along_depth(contraction.left) && runs_along_depth(contraction.right);
}

void contract(Launcher& launcher, const Contraction& contraction) {
  if (count_along(contraction, ~contraction.depth) == 0 || launcher.defer(contraction)) return;
  if (is_a_reduction(contraction))
    return contract_by_reduction(launcher, contraction, count_along(contraction, contraction.rows) > 1);
  planned(launcher, Signature("contract", contraction), [&](Launcher& to) {
    Contraction oriented = contraction;
    MatrixAxes axes(oriented);
    orient(oriented, axes);
    multiply(to, oriented, axes);
  });
}

}  // namespace anygpu::kernels
