#include "kernels/contract/kernels.h"
#include "kernels/skeletons.h"

namespace anygpu::kernels {

int64_t Contraction::count_along(AxisSet axes) const { return product(without_axes(shape, ~axes)); }

MatrixAxes::MatrixAxes(const Contraction& contraction) {
  const auto order = [&](AxisSet axes, const View& lead, const View& second) {
    return order_axes(contraction.shape, axes, {{&lead, {}}, {&second, {}}});
  };
  const View &left = contraction.left.view, &right = contraction.right.view, &output = contraction.output;
  const AxisSet batches = ~(contraction.rows | contraction.columns | contraction.depth);
  batch = order(batches, output, left);
  rows = order(contraction.rows, output, left);
  columns = order(contraction.columns, output, right);
  // The depth follows a factor whose neighbours in memory lie along it; the larger, if both do.
  const auto claim = [&](const View& view) {
    const AxisList own = order(contraction.depth, view, view);
    return std::pair(!own.empty() && view.strides[own[0]] == 1, view.end - view.begin);
  };
  depth = claim(left) >= claim(right) ? order(contraction.depth, left, right)
                                      : order(contraction.depth, right, left);
  batch_count = contraction.count_along(batches);
  row_count = contraction.count_along(contraction.rows);
  column_count = contraction.count_along(contraction.columns);
  depth_count = contraction.count_along(contraction.depth);
}

Contraction transposed(Contraction contraction) {
  std::swap(contraction.left, contraction.right);
  std::swap(contraction.rows, contraction.columns);
  return contraction;
}

// A reduction that runs across memory, as that of a split depth does, takes its order from its outputs too.
bool takes_epilogue(const Contraction& contraction, const ProductSchedule& schedule) {
  const int64_t depth = contraction.count_along(contraction.depth);
  if (contraction.ragged || depth == 0 || depth > INT32_MAX) return false;
  if (const auto* tiles = std::get_if<ByTiles>(&schedule)) return tiles->splits == 1;
  if (std::holds_alternative<ByRuns>(schedule)) return true;
  const AxisList axes = order_axes(contraction.shape, contraction.depth, {});
  const auto runs_along_depth = [&](const Factor& factor) {
    return factor.bounds.empty() && factor.view.strides[axes[0]] == 1;
  };
  return std::holds_alternative<ByReduction>(schedule) && axes.size() == 1 &&
         runs_along_depth(contraction.left) && runs_along_depth(contraction.right);
}

void contract(Launcher& launcher, const Contraction& contraction, const ProductSchedule& schedule) {
  std::visit([&](const auto& kind) { run_schedule(launcher, contraction, kind); }, schedule);
}

void contract(Launcher& launcher, const Contraction& contraction) {
  if (contraction.count_along(~contraction.depth) == 0 || launcher.defer(contraction)) return;
  // A reduction has plans of its own, and may be fused with the maps before it.
  if (is_reduction(contraction)) return contract(launcher, contraction, ByReduction{});
  planned(launcher, Signature("contract", contraction),
          [&](Launcher& to) { contract(to, contraction, to.schedule(contraction)); });
}

}  // namespace anygpu::kernels
