#include "kernels/attention_pass.h"

#include "kernels/skeletons.h"
#include "lang/trace.h"
#include "math/random.h"

namespace anygpu::kernels {
namespace {

// The threads of a row lie within this many, as far apart as can be, so that neighbours meet different banks.
constexpr uint32_t kBand = 32;

// Empty unless the blocks fit in shared memory, in whole entries for a thread and matrices for a subgroup.
std::optional<BlockPlan> fitted(const Target& target, BlockPlan plan, uint32_t sets) {
  constexpr uint32_t kReserved = 1024;
  const uint32_t workers = plan.cooperative ? plan.threads() / target.subgroup_size : 0;
  const uint32_t across = std::max(workers * target.matrix_rows / plan.rows * target.matrix_columns, 32U);
  plan.features = ceil_div(plan.features, across) * across;
  const uint32_t bytes = sets * (SharedBlock::bytes(plan.dtype, plan.rows, plan.features) +
                                 SharedBlock::bytes(DType::F32, plan.rows, plan.columns)) +
                         2 * SharedBlock::bytes(plan.dtype, plan.columns, plan.features);
  if (plan.threads() > 256 || plan.threads() < 2 * plan.columns || plan.columns / plan.parts < 8 ||
      plan.columns < across || bytes + kReserved > target.shared_bytes)
    return {};
  return plan;
}

int64_t drop_threshold(const Attention& attention) {
  return std::min<int64_t>(std::llround(attention.dropout * 0x1p32), UINT32_MAX);
}

uint32_t keep_factor_bits(const Attention& attention) {
  return std::bit_cast<uint32_t>(attention.dropout < 1 ? 1 / (1 - attention.dropout) : 0.0F);
}

// For `slices` slices of that many features.
std::optional<BlockPlan> plan_slices(const Target& target, DType dtype, int64_t features, uint32_t slices,
                                     bool backward) {
  const bool cooperative = has_matrices(target, dtype);
  const uint32_t sets = backward ? 2 : 1;
  std::optional<BlockPlan> leanest;
  for (const auto& [rows, columns] : {std::pair(64U, 64U), {64, 32}, {32, 32}, {32, 64}, {16, 32}}) {
    // Blocks of 16 rows read their columns twice as often, so they are for GPUs with little shared memory.
    if (rows == 16 && (leanest || target.shared_bytes > 32768)) break;
    for (const uint32_t parts : {2, 4, 8}) {
      const auto plan = fitted(target,
                               {cooperative, cooperative ? dtype : DType::F32, rows, columns,
                                static_cast<uint32_t>(features), parts},
                               sets);
      // The backward pass fills a core's shared memory with few groups, so they need many threads.
      const bool is_too_few = backward && !cooperative && target.tuning.prefetches && rows * parts < 128;
      if (plan && !is_too_few &&
          sets * (slices * plan->features + columns) / parts <= target.tuning.attention_sums)
        return plan;
      if (plan && (!leanest || parts > leanest->parts)) leanest = plan;
    }
  }
  return leanest;
}

}  // namespace

std::optional<BlockPlan> plan_blocks(const Target& target, DType dtype, int64_t features, bool backward) {
  if (features > 256 || !target.has(kVectors)) return {};
  const auto fills_registers = [&](const BlockPlan& plan) {
    return !target.tuning.prefetches && plan.features / plan.parts >= target.tuning.attention_sums;
  };
  const auto whole = plan_slices(target, dtype, features, 1, backward);
  if (whole && (whole->cooperative || !fills_registers(*whole))) return whole;
  for (const uint32_t width : {128, 64, 32}) {
    std::optional<BlockPlan> plan = plan_slices(target, dtype, width, ceil_div(features, width), backward);
    if (!plan) continue;
    // Slices are loaded at every step, which more rows make up for.
    const bool is_too_low = target.tuning.prefetches && !plan->cooperative && plan->rows < 64;
    if (width > 32 && (is_too_low || fills_registers(*plan))) continue;
    plan->slices = ceil_div(features, plan->features);
    const uint32_t room = target.tuning.attention_sums * plan->parts / (backward ? 2 : 1);
    plan->held = std::clamp((room - std::min(room, plan->columns)) / plan->features, 1U, plan->slices);
    return plan;
  }
  return {};
}

bool can_attend(const Target& target, DType dtype, int64_t features, bool backward) {
  return plan_blocks(target, dtype, features, backward).has_value();
}

std::vector<Span> spans(const BlockPlan& plan, int64_t length, int64_t repeats) {
  const int64_t most =
      (int64_t{plan.cooperative ? 8 : 2} << 20) / (plan.features * plan.slices + 32) / repeats;
  const int64_t size = ceil_div(ceil_div(length, ceil_div(length, most + 1)), plan.columns) * plan.columns;
  std::vector<Span> all;
  for (int64_t begin = 0; begin < length; begin += size) {
    for (uint32_t slice = 0; slice < plan.slices; slice += plan.held)
      all.push_back({begin, std::min(begin + size, length), slice});
  }
  return all;
}

Value fast_exp(Value x) { return native_exp2(x * std::numbers::log2e); }

Sequence::Sequence(Launch& launch, const View& view, bool writes)
    : bound(launch.bind(view, writes)),
      batch_stride(launch.param(view.strides[0])),
      head_stride(launch.param(view.strides[1])),
      position_stride(launch.param(view.strides[2])) {}

Value Sequence::offset(Value batch, Value head, Value position) const {
  return bound.offset + batch * batch_stride + head * head_stride + position * position_stride;
}

AttentionPass::AttentionPass(Launch& launch, const Attention& attention, const BlockPlan& plan,
                             int64_t grouped_heads, int64_t length, Span span)
    : plan(plan),
      causal(launch.specialize(attention.causal)),
      continues(launch.specialize(span.begin > 0)),
      heads(launch.count(attention.heads)),
      queries(launch.count(attention.queries)),
      keys(launch.count(attention.keys)),
      scale(launch.param(std::bit_cast<uint32_t>(attention.scale))),
      begin(launch.count(span.begin)),
      end(launch.count(span.end)),
      first_slice(launch.param(span.first_slice)),
      slices(launch.param(plan.slices)),
      sharing(launch.divisor(attention.heads / attention.key_heads)),
      features_(launch.specialize(attention.features)),
      groups_(attention.batches * grouped_heads * ceil_div(length, plan.rows)),
      work_(attention.batches * attention.heads * std::max<int64_t>(length, plan.rows) *
            (span.end - span.begin) * plan.features * plan.slices / (plan.cooperative ? 8 : 1)),
      grouped_heads_(launch.divisor(grouped_heads)),
      all_heads_(launch.divisor(attention.batches * grouped_heads)),
      blocks_(launch.count(ceil_div(length, plan.rows))),
      drops_(launch.specialize(attention.dropout > 0)) {
  launch.specialize(plan.columns);
  launch.specialize(plan.parts);
  launch.specialize(attention.bias.has_value());
  if (attention.bias) {
    bias_.emplace(launch, *attention.bias, false);
    bias_stride_ = launch.param(attention.bias->strides[3]);
  }
  if (!drops_) return;
  drop_below_ = launch.param(drop_threshold(attention));
  keep_factor_ = launch.param(keep_factor_bits(attention));
  generator_ = launch.long_param(attention.offset);
  launch.long_param(attention.seed);
  if (launch.specialize(attention.generator.has_value()))
    state_ = launch.bind(attention.generator.value(), false);
}

std::pair<AttentionPass::Head, Value> AttentionPass::place(Value group, bool longest_last) const {
  const auto [block, flat_head] = all_heads_.divide(group);
  const auto [batch, head] = grouped_heads_.divide(flat_head);
  return {{batch, head}, (longest_last ? blocks_ - 1 - block : block) * plan.rows};
}

Value AttentionPass::row() const {
  const uint32_t rows = kBand / plan.parts;
  return thread_id() % rows + thread_id() / kBand * rows;
}

Value AttentionPass::part(uint32_t columns) const {
  return thread_id() / (kBand / plan.parts) % plan.parts * (columns / plan.parts);
}

Value AttentionPass::of_row(Value x, Value (*combine)(Value, Value)) const {
  Variables both({x});
  butterfly(both, kBand / plan.parts, u32(kBand),
            [&](Value, const Values& theirs) { both[0] = combine(both[0], theirs[0]); });
  return both[0];
}

SharedBlock::Source AttentionPass::source(const Sequence& sequence, const Head& head, Value first,
                                          Value length, Value slice) const {
  const Value skipped = min(slice * plan.features, features_);
  return {sequence.bound.buffer, sequence.offset(head.batch, head.head, first) + skipped,
          sequence.position_stride, length - min(first, length), features_ - skipped};
}

Value AttentionPass::bias(const Head& head, Value query, Value key) const {
  const Sequence& all = bias_.value();
  return all.bound.buffer.load(all.offset(head.batch, head.head, min(query, queries - 1)) +
                               min(key, keys - 1) * bias_stride_);
}

Values AttentionPass::scores(const SharedBlock& products, const Head& head, Value first_row,
                             Value first_column, bool transposed) const {
  const Value mine = first_row + row(), first = first_column + part(plan.columns);
  Values scores = products.read(row(), part(plan.columns), plan.columns / plan.parts);
  for (uint32_t i = 0; i < scores.size(); ++i) {
    const Value query = transposed ? first + i : mine, key = transposed ? mine : first + i;
    scores[i] = scores[i] * bitcast(scale, Type::F32);
    if (bias_) scores[i] = scores[i] + bias(head, query, key);
  }
  const auto hide = [&] {
    Values shown = scores;
    for (uint32_t i = 0; i < shown.size(); ++i) {
      const Value query = transposed ? first + i : mine, key = transposed ? mine : first + i;
      const Value exists = first + i < end;
      shown[i] = select(causal ? exists && key <= query : exists, shown[i], -INFINITY);
    }
    return shown;
  };
  // Most blocks lie wholly inside.
  Value inside = first_column + plan.columns <= end;
  if (causal)
    inside = inside && (transposed ? first_row + plan.rows <= first_column + 1
                                   : first_column + plan.columns <= first_row + 1);
  return branch(inside, [&] { return scores; }, hide);
}

// One draw of four words serves two queries by two keys, so that rows of either kind use half of it.
Values AttentionPass::dropped(Values values, const Head& head, Value first_row, Value first_column,
                              bool transposed) const {
  if (!drops_) return values;
  const Value mine = first_row + row(), first = first_column + part(plan.columns), odd = (mine & 1) != 0;
  const auto number = [&](uint32_t i) {
    return join(Type::U64, parameter(generator_.slot + i), parameter(generator_.slot + i + 1));
  };
  const Value offset = state_ ? number(0) + state_->load(u32(1)) : number(0),
              seed = state_ ? number(2) + state_->load(u32(0)) : number(2);
  Variable drops(u32(0));  // a bit for each value
  unroll_if_roomy(values.size(), 2, [&](Value i) {
    const Value query = transposed ? first + i : mine, key = transposed ? mine : first + i;
    const math::RandomBits bits = math::philox(
        {low(offset), high(offset), flat_query(head, query & ~1U), key / 2}, low(seed), high(seed));
    for (uint32_t j = 0; j < 2; ++j) {
      const Value draw =
          transposed ? select(odd, bits[2 * j + 1], bits[2 * j]) : select(odd, bits[2 + j], bits[j]);
      drops = drops | select(draw < drop_below_, u32(1) << (i + j), 0);
    }
  });
  for (uint32_t i = 0; i < values.size(); ++i)
    values[i] = select((drops & (1U << i)) != 0, 0, values[i] * bitcast(keep_factor_, Type::F32));
  return values;
}

void dropout_factors(Launcher& launcher, const Attention& attention, const View& factors) {
  Operands operands;
  const auto position = [&](const Dims& strides) { return operands.add(Operand::position(strides)); };
  const Input flat_query = position({attention.heads * attention.queries, attention.queries, 1, 0}),
              query = position({0, 0, 1, 0}), key = position({0, 0, 0, 1}),
              skipped = operands.add(Operand::constant(DType::U64, &attention.offset)),
              own_seed = operands.add(Operand::constant(DType::U64, &attention.seed)),
              threshold = operands.add(Operand::word(drop_threshold(attention))),
              kept = operands.add(Operand::word(keep_factor_bits(attention)));
  const Table state = attention.generator ? operands.table(attention.generator.value()) : Table();
  const auto factor = [=] {
    const Value offset = state.exists() ? skipped + state.load(u32(1)) : Value(skipped),
                seed = state.exists() ? own_seed + state.load(u32(0)) : Value(own_seed);
    const Value odd_query = query & 1, odd_key = (key & 1) != 0;
    const math::RandomBits bits =
        math::philox({low(offset), high(offset), flat_query - odd_query, key / 2}, low(seed), high(seed));
    const Value draw =
        select(odd_query != 0, select(odd_key, bits[3], bits[2]), select(odd_key, bits[1], bits[0]));
    return select(draw < threshold, 0, bitcast(kept, Type::F32));
  };
  map(launcher, {attention.batches, attention.heads, attention.queries, attention.keys}, {factors},
      {Function::lengthy(factor), operands});
}

void AttentionPass::store(const Sequence& sequence, const Head& head, Value row, Value feature, Values values,
                          Value kept) const {
  when(feature < features_, [&] {
    const Value index = sequence.offset(head.batch, head.head, row) + feature;
    const Values before = continues ? sequence.bound.buffer.load_vector(index, values.size()) : Values();
    for (size_t j = 0; j < before.size(); ++j) values[j] = fma(before[j], kept, values[j]);
    sequence.bound.buffer.store_vector(index, values);
  });
}

void AttentionPass::write(std::vector<BlockProduct>& sums, const SharedBlock& stage, Value factor, Value kept,
                          const Sequence& sequence, const Head& head, Value first_row, Value length) const {
  const uint32_t width = 16 / size_of(sequence.bound.buffer.dtype);
  const uint32_t stages = ceil_div(plan.features, stage.columns());
  for (uint32_t turn = 0; turn < plan.held * stages; ++turn) {
    const uint32_t within = turn % stages * stage.columns();
    const Value first = (plan.slices > 1 ? first_slice + turn / stages : u32(0)) * plan.features + within;
    barrier();
    sums[turn / stages].store(stage, within);
    barrier();
    for (uint32_t i = 0; i < stage.columns() / plan.parts; i += width) {
      const Value column = part(stage.columns()) + i;
      Values values = stage.read(row(), column, width);
      for (Value& x : values) x = x * factor;
      when(first_row + row() < length && within + column < plan.features,
           [&] { store(sequence, head, first_row + row(), first + column, values, kept); });
    }
  }
}

BackwardPass::BackwardPass(Launch& launch, const Attention& attention, const AttentionGradients& gradients,
                           const BlockPlan& plan, Span span, int wanted)
    : AttentionPass(launch, attention, plan, wanted == kOfQueries ? attention.heads : attention.key_heads,
                    wanted == kOfQueries ? attention.queries : attention.keys, span),
      by_keys(launch.specialize(wanted) != kOfQueries),
      query(launch, attention.query, false),
      key(launch, attention.key, false),
      value(launch, attention.value, false),
      upstream(launch, gradients.of_output, false),
      first_result(launch, by_keys ? gradients.of_key : gradients.of_query, true),
      second_result(by_keys ? Sequence(launch, gradients.of_value, true) : first_result),
      log_sums(launch.bind(attention.log_sums, false)),
      row_terms(launch.bind(gradients.row_terms, false)) {}

void BackwardPass::for_heads(const Head& own, Value first_row,
                             const std::function<void(const Head&, Value, Value)>& visit) const {
  if (!by_keys) return visit(own, begin, last_key(first_row));
  loop(own.head * sharing.size, (own.head + 1) * sharing.size, 1,
       [&](Value head) { visit({own.batch, head}, causal ? max(first_row, begin) : Value(begin), end); });
}

BlockPair::BlockPair(const AttentionPass& pass, uint32_t rows, const Sequence& first, const Sequence& second,
                     Value length, bool prefetches)
    : blocks{SharedBlock(pass.plan.dtype, rows, pass.plan.features),
             SharedBlock(pass.plan.dtype, rows, pass.plan.features)},
      pass_(pass),
      sequences_{&first, &second},
      length_(length),
      prefetches_(prefetches && target().tuning.prefetches && pass.plan.slices == 1) {}

void BlockPair::request(const Head& head, Value position) {
  if (!prefetches_) return;
  Values words;
  for (size_t i = 0; i < blocks.size(); ++i) {
    for (const Value word : blocks[i].fetch(source(i, head, position))) words.push_back(word);
  }
  if (fetched_) {
    *fetched_ = words;
  } else {
    fetched_.emplace(words);
  }
}

void BlockPair::advance(const Head& head, Value position, std::optional<Value> next, const Block& meanwhile) {
  const Values words = fetched_ ? Values(*fetched_) : Values();
  const auto middle = words.begin() + static_cast<int64_t>(words.size() / 2);
  barrier();
  if (fetched_) {
    blocks[0].stash(source(0, head, position), {words.begin(), middle});
    blocks[1].stash(source(1, head, position), {middle, words.end()});
  } else {
    for (size_t i = 0; i < blocks.size(); ++i) blocks[i].load(source(i, head, position));
  }
  if (meanwhile) meanwhile();
  if (next) request(head, *next);
  barrier();
}

}  // namespace anygpu::kernels
