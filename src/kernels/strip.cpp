#include "kernels/strip.h"

#include "lang/trace.h"

namespace anygpu::kernels {
namespace {

Values broadcast(const Shared& memory, Value first, bool for_each_row) {
  return elements_of(load_matrix(Type::SumMatrix, {memory, first, 0, for_each_row}));
}

Value paired(DType dtype, Value first, Value second) {
  if (dtype != DType::BF16 || target().has(kBfloat16)) return encode_pair(dtype, first, second);
  // Adding half a unit makes cutting off round. That is a third of the work of ties to even.
  const auto raised = [](Value x) {
    return bitcast(fma(bitcast(bitcast(x, Type::U32) & 0xff800000U, Type::F32), 0x1p-8, x), Type::U32);
  };
  return (raised(first) >> 16) | (raised(second) & 0xffff0000U);
}

}  // namespace

std::optional<StripPlan> plan_strips(const Target& target, const Attention& attention, uint32_t factors,
                                     uint32_t results) {
  const DType dtype = attention.query.dtype;
  if (!has_matrices(target, dtype) || !target.has(kMatrixElements) || attention.dropout > 0) return {};
  const uint32_t side = target.matrix_columns, features = ceil_div(attention.features, 16) * 16,
                 wide = features / side;
  // Small heads gain most from many small groups on a core, and large ones from sharing their loads.
  const bool is_small = features <= 64;
  const uint32_t subgroups = is_small ? 4 : 8, threads = subgroups * target.subgroup_size,
                 rows = subgroups * target.matrix_rows;
  // AMD's factors are held twice.
  const uint32_t factor_words = target.has(kMatrixLayout) ? kMatrixShare / 2 : kMatrixShare;
  struct Shape {
    uint32_t across, block;
    bool prefetches;
  };
  for (uint32_t slices = 1; slices <= (results == 1 ? 2 : 1); ++slices) {
    const uint32_t held = ceil_div(wide, slices);
    for (const auto& [across, block, prefetches] :
         {Shape{4, 4, true}, {2, 4, true}, {2, 2, true}, {2, 2, false}, {1, 2, false}}) {
      if ((is_small && block > 2) || (prefetches && !target.tuning.prefetches) ||
          (across == 1 && !target.has(kMatrixLayout)))
        continue;
      const uint32_t columns = block * side;
      const uint32_t registers = factors * (wide * factor_words + across * kMatrixShare) +
                                 results * (held + 2) * kMatrixShare +
                                 (prefetches ? columns * features / threads : 0);
      const uint32_t bytes = 2 * SharedBlock::bytes(dtype, columns, features) +
                             SharedBlock::bytes(DType::F32, rows, side) + 2048;
      if (registers <= target.tuning.strip_registers && bytes <= target.shared_bytes)
        return StripPlan{{true, dtype, rows, columns, features, 1}, threads, across, held, prefetches};
    }
  }
  return {};
}

Strip::Strip(const AttentionPass& pass, const StripPlan& plan, Value first_row, bool by_keys)
    : pass_(pass),
      plan_(plan),
      first_row_(first_row),
      own_(subgroup_id() * target().matrix_rows),
      top_(first_row + own_),
      length_(by_keys ? pass.keys : pass.queries),
      lane_(thread_id() % target().subgroup_size),
      by_keys_(by_keys),
      interleaves_(!target().has(kMatrixLayout)),
      stage_(DType::F32, plan.blocks.rows, target().matrix_columns),
      row_results_(Type::F32, plan.blocks.rows),
      counting_(Type::U32, target().matrix_columns) {
  use_matrices(plan.blocks.dtype);
  when(thread_id() < target().matrix_columns, [&] { counting_.store(thread_id(), thread_id()); });
}

Values Strip::coordinates(bool rows) const {
  Values all = broadcast(counting_, u32(0), rows);
  for (Value& x : all) x = bitcast(x, Type::U32);
  return all;
}

// The column that it starts at.
uint32_t Strip::first_of(uint32_t matrix) const {
  return interleaves_ ? matrix / 2 * 2 * target().matrix_columns + matrix % 2
                      : matrix * target().matrix_columns;
}

Value Strip::first_feature(uint32_t matrix) const {
  const bool is_sliced = plan_.result_slices(target()) > 1;
  return ((is_sliced ? pass_.first_slice * plan_.held : u32(0)) + matrix) * target().matrix_columns;
}

std::vector<Values> Strip::keep(const std::vector<const Sequence*>& sequences, const Head& head,
                                const std::array<SharedBlock, 2>& blocks) const {
  const uint32_t side = target().matrix_depth, deep = plan_.blocks.features / side;
  std::vector<Variables> kept;
  while (kept.size() < sequences.size()) kept.emplace_back(Values(deep, constant(Type::LeftMatrix, 0)));
  loop(0, plan_.blocks.rows, plan_.blocks.columns, [&](Value passed) {
    barrier();
    for (size_t n = 0; n < kept.size(); ++n)
      blocks[n].load(pass_.source(*sequences[n], head, first_row_ + passed, length_));
    barrier();
    when(own_ - passed < plan_.blocks.columns, [&] {
      for (size_t n = 0; n < kept.size(); ++n) {
        for (uint32_t k = 0; k < deep; ++k)
          kept[n][k] = load_matrix(Type::LeftMatrix, blocks[n].place(own_ - passed, u32(k) * side));
      }
    });
  });
  return {kept.begin(), kept.end()};
}

void Strip::for_columns(Value first_column, const std::function<void(Value)>& visit) const {
  const uint32_t width = plan_.across * target().matrix_columns;
  const auto visit_if_seen = [&](Value within) {
    const Value left = first_column + within;
    Value is_seen = top_ < length_ && left < pass_.end;
    if (pass_.causal)
      is_seen = is_seen && (by_keys_ ? top_ < left + width : left < top_ + target().matrix_rows);
    when(is_seen, [&] { visit(within); });
  };
  width == plan_.blocks.columns ? visit_if_seen(u32(0)) : loop(0, plan_.blocks.columns, width, visit_if_seen);
}

Values Strip::products(const Values& kept, const SharedBlock& block, Value within) const {
  Values sums(plan_.across, constant(Type::SumMatrix, 0)), elements;
  for (uint32_t k = 0; k < kept.size(); ++k) {
    for (uint32_t j = 0; j < plan_.across; ++j) {
      MatrixPlace place = block.place(within + first_of(j), u32(k) * target().matrix_depth, true);
      place.pitch *= interleaves_ ? 2 : 1;
      sums[j] = multiply_add(kept[k], load_matrix(Type::RightMatrix, place), sums[j]);
    }
  }
  for (const Value sum : sums) {
    for (const Value x : elements_of(sum)) elements.push_back(x);
  }
  return elements;
}

Values Strip::masked(Values scores, const Head& head, Value first_column) const {
  const auto changed = [&](const std::function<Value(Value score, Value query, Value key)>& change) {
    const Values down = coordinates(true), across = coordinates(false);
    Values all;
    for (uint32_t n = 0; n < scores.size(); ++n) {
      const Value row = top_ + down[n % kMatrixShare],
                  column = first_column + first_of(n / kMatrixShare) +
                           across[n % kMatrixShare] * (interleaves_ ? 2 : 1);
      all.push_back(by_keys_ ? change(scores[n], column, row) : change(scores[n], row, column));
    }
    return all;
  };
  if (pass_.has_bias())
    scores =
        changed([&](Value score, Value query, Value key) { return score + pass_.bias(head, query, key); });
  const auto hide = [&](Value score, Value query, Value key) {
    const Value exists = (by_keys_ ? query : key) < pass_.end;
    return select(pass_.causal ? exists && key <= query : exists, score, -INFINITY);
  };
  const Value end = first_column + plan_.across * target().matrix_columns;
  Value inside = end <= pass_.end;
  if (pass_.causal)
    inside = inside && (by_keys_ ? top_ + target().matrix_rows <= first_column + 1 : end <= top_ + 1);
  return branch(inside, [&] { return scores; }, [&] { return changed(hide); });
}

Values Strip::as_left(const Values& elements) const {
  const DType dtype = plan_.blocks.dtype;
  Values factors;
  for (uint32_t first = 0; first < elements.size(); first += (interleaves_ ? 2 : 1) * kMatrixShare) {
    const Value* own = &elements[first];
    Values words;
    if (!interleaves_) {
      for (size_t n = 0; n < kMatrixShare; n += 2) words.push_back(paired(dtype, own[n], own[n + 1]));
      factors.push_back(matrix_of(Type::LeftMatrix, words));
      continue;
    }
    for (size_t n = 0; n < kMatrixShare; ++n)
      words.push_back(bitcast(paired(dtype, own[n], own[kMatrixShare + n]), Type::F32));
    store_matrix(stage(), matrix_of(Type::SumMatrix, words));
    subgroup_barrier();
    for (const uint32_t word : {0U, target().matrix_columns / 2})
      factors.push_back(load_matrix(Type::LeftMatrix, stage(word)));
    subgroup_barrier();
  }
  return factors;
}

void Strip::accumulate(Variables& sums, const Values& elements, const SharedBlock& block,
                       Value within) const {
  const uint32_t side = target().matrix_columns;
  const Values lefts = as_left(elements);
  for (uint32_t k = 0; k < plan_.across; ++k) {
    for (uint32_t j = 0; j < plan_.held; ++j) {
      const Value feature = min(first_feature(j), plan_.blocks.features - side);
      sums[j] = multiply_add(
          lefts[k], load_matrix(Type::RightMatrix, block.place(within + k * side, feature)), sums[j]);
    }
  }
}

Values Strip::of_rows(const Values& elements, Value (*combine)(Value, Value)) const {
  store_matrix(stage(), matrix_of(Type::SumMatrix, elements));
  subgroup_barrier();
  when(lane_ < target().matrix_rows, [&] {
    const Values row = stage_.read(own_ + lane_, u32(0), target().matrix_columns);
    row_results_.store(own_ + lane_, std::accumulate(row.begin() + 1, row.end(), row[0], combine));
  });
  subgroup_barrier();
  return broadcast(row_results_, own_, true);
}

void Strip::for_rows(const Values& elements, const std::function<void(Value, Value)>& visit) const {
  const Values down = coordinates(true), across = coordinates(false);
  for (size_t n = 0; n < elements.size(); ++n)
    when(across[n] == 0 && top_ + down[n] < length_, [&] { visit(top_ + down[n], elements[n]); });
}

Value Strip::slot(Value query) const {
  const uint32_t side = target().matrix_columns;
  return by_keys_ && interleaves_ ? (query & ~(2 * side - 1)) + query % 2 * side + query % (2 * side) / 2
                                  : query;
}

Values Strip::of_queries(const Shared& memory, uint32_t first, Value within) const {
  Values all, matrix;
  for (uint32_t j = 0; j < plan_.across; ++j) {
    if (by_keys_ || j == 0)
      matrix = broadcast(memory, first + (by_keys_ ? within + j * target().matrix_columns : own_), !by_keys_);
    for (const Value x : matrix) all.push_back(x);
  }
  return all;
}

void Strip::write(const Values& sums, Value factor, const Sequence& sequence, const Head& head) const {
  const uint32_t per_row = target().matrix_columns / kMatrixShare;
  const Value down = lane_ / per_row, across = lane_ % per_row * kMatrixShare;
  for (uint32_t j = 0; j < sums.size(); ++j) {
    store_matrix(stage(), sums[j]);
    subgroup_barrier();
    Values values = stage_.read(own_ + down, across, kMatrixShare);
    subgroup_barrier();
    for (Value& x : values) x = x * factor;
    when(top_ + down < length_,
         [&] { pass_.store(sequence, head, top_ + down, first_feature(j) + across, values, 1); });
  }
}

}  // namespace anygpu::kernels
