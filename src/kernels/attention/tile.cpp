#include "kernels/attention/tile.h"

#include "math/bits.h"

namespace anygpu::kernels {

std::unique_ptr<Tile> Tile::make(const BoundPass& pass, const BoundPass::Place& place, Blocks& blocks) {
  return (pass.schedule.has_matrices ? make_matrix_tile : make_register_tile)(pass, place, blocks);
}

uint32_t Tile::shared_bytes(const Target& target, const AttentionSchedule& schedule, AttentionPass pass) {
  // The gradients have two numbers for each query.
  const uint32_t numbers = pass == AttentionPass::Output ? 0 : 2 * std::max(schedule.rows, schedule.columns);
  if (!schedule.has_matrices) return 4 * numbers;
  return 16 * SharedBlock::Shape{DType::F32, schedule.rows, target.matrix_columns}.entries() +
         4 * (numbers + schedule.rows + target.matrix_columns);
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
  Values are_bad;
  if (const std::optional<Function>& change = pass_.functions.score) {
    scores.given = std::exchange(scores.values, {});
    for (Values& changed : call(*change, scores.given)) {
      if (pass_.functions.bad_data.exists()) are_bad.push_back(changed.back()), changed.pop_back();
      scores.values.push_back(changed[0]);
      if (changed.size() > 1) scores.slopes.push_back(changed[1]);
    }
  }
  // Most steps lie wholly inside the sequence and the mask.
  const Coverage coverage = pass_.coverage(region_);
  const auto whole = [&] {
    pass_.fail_if(std::accumulate(are_bad.begin(), are_bad.end(), constant(Type::Bool, 0), lang::operator|));
    return scores.values;
  };
  scores.values = branch(region_.first_column + region_.columns <= pass_.end && coverage.all, whole,
                         [&] { return masked(scores.values, are_bad, coverage); });
  return scores;
}

Values Tile::masked(const Values& scores, const Values& are_bad, const Coverage& coverage) const {
  const AttentionFunctions& functions = pass_.functions;
  const std::vector<Values> answers = functions.mask ? call(*functions.mask) : std::vector<Values>();
  const Values down = rows(), across = columns();
  Value is_bad = constant(Type::Bool, 0);
  Values results;
  for (size_t n = 0; n < across.size(); ++n) {
    Value is_shown = across[n] < pass_.end;
    if (functions.mask) {
      Value is_asked = is_shown;
      if (functions.block_keys != 0) {
        const Coverage block = pass_.is_in_one_block(region_)
                                   ? coverage
                                   : pass_.coverage({region_.head, down[n % slots()], 1, across[n], 1});
        is_asked = is_shown && block.any && !block.all;
        is_shown = (is_shown && block.all) || (is_asked && answers[n][0]);
      } else {
        is_shown = is_shown && answers[n][0];
      }
      if (functions.bad_data.exists()) is_bad = is_bad || (is_asked && answers[n].back());
    }
    if (!are_bad.empty()) is_bad = is_bad || (is_shown && are_bad[n]);
    results.push_back(select(is_shown, scores[n], -INFINITY));
  }
  pass_.fail_if(is_bad);
  return results;
}

void Tile::hand_over(const Scores& scores, const Values& probabilities, const Values& gradients) const {
  const std::optional<Function>& take = pass_.functions.score_gradient;
  if (!take) return;
  const Values down = rows(), across = columns();
  for (size_t n = 0; n < across.size(); ++n) {
    const Value row = down[n % slots()], exists = row < pass_.row_count && across[n] < pass_.end;
    // The launches for other features compute the same gradients.
    when(exists && pass_.first_feature == 0 && !math::is_zero(probabilities[n]), [&] {
      Loads loads(pass_.functions.operands);
      pass_.call(*take, loads, region_.head, row, across[n], scores.given[n], gradients[n]);
    });
  }
}

Values Tile::kept() const {
  Values all;
  if (const std::optional<Function>& dropout = pass_.functions.dropout) {
    for (const Values& is_kept : call(*dropout)) all.push_back(is_kept[0]);
  }
  return all;
}

}  // namespace anygpu::kernels
