#include "kernels/attention/tile.h"

namespace anygpu::kernels {

std::unique_ptr<Tile> Tile::make(const BoundPass& pass, const BoundPass::Place& place, Blocks& blocks) {
  return (pass.schedule.has_matrices ? make_matrix_tile : make_register_tile)(pass, place, blocks);
}

uint32_t Tile::shared_bytes(const Target& target, const AttentionSchedule& schedule, AttentionPass pass) {
  // The gradients have two numbers for each query, and the output two exchanges between threads.
  const uint32_t words =
      schedule.rows + 2 * (pass != AttentionPass::Output ? std::max(schedule.rows, schedule.columns)
                           : schedule.has_matrices       ? 0
                                                         : schedule.threads);
  if (schedule.has_matrices)
    return SharedBlock::bytes(DType::F32, schedule.rows, target.matrix_columns) +
           4 * (words + target.matrix_columns);
  return count_products(pass) * SharedBlock::bytes(DType::F32, schedule.rows, schedule.columns) + 4 * words;
}

std::vector<Values> Tile::call(const Function& function, const Values& scores) const {
  Loads loads(pass_.functions.operands);
  const Values down = rows(), across = columns();
  std::vector<Values> results;
  for (size_t n = 0; n < across.size(); ++n) {
    results.push_back(pass_.call(function, loads, region_.head, down[n % slots()], across[n],
                                 scores.empty() ? std::nullopt : std::optional(scores[n])));
  }
  return results;
}

Tile::Scores Tile::scores() {
  Scores scores = {product(kKeySide)};
  if (!pass_.schedule.defers_scale) {
    for (Value& score : scores.values) score = score * bitcast(pass_.scale, Type::F32);
  }
  if (const std::optional<Function>& change = pass_.functions.score) {
    for (const Values& changed : call(*change, std::exchange(scores.values, {}))) {
      scores.values.push_back(changed[0]);
      if (changed.size() > 1) scores.slopes.push_back(changed[1]);
    }
  }
  // Most steps lie wholly inside the sequence and the mask.
  const Value is_whole = region_.first_column + region_.columns <= pass_.end && pass_.coverage(region_).all;
  scores.values = branch(is_whole, [&] { return scores.values; }, [&] { return masked(scores.values); });
  return scores;
}

Values Tile::masked(const Values& scores) const {
  const std::optional<Function>& mask = pass_.functions.mask;
  const std::vector<Values> shown = mask ? call(*mask) : std::vector<Values>();
  Values results;
  for (size_t n = 0; const Value column : columns()) {
    const Value exists = column < pass_.end;
    results.push_back(select(mask ? exists && shown[n][0] : exists, scores[n], -INFINITY));
    ++n;
  }
  return results;
}

Values Tile::kept() const {
  Values all;
  if (const std::optional<Function>& dropout = pass_.functions.dropout) {
    for (const Values& is_kept : call(*dropout)) all.push_back(is_kept[0]);
  }
  return all;
}

}  // namespace anygpu::kernels
