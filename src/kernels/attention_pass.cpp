#include "kernels/attention_pass.h"

#include <bit>
#include <cmath>
#include <numbers>

#include "lang/trace.h"
#include "math/philox.h"

namespace anygpu::kernels {
namespace {

// The two threads of a row are this far apart, so that neighbouring threads meet different banks.
constexpr uint32_t kRowsPerBand = 16;

}  // namespace

std::optional<BlockPlan> plan_blocks(const Target& target, DType dtype, int64_t features, bool backward) {
  if (features > 256 || features * size_of(dtype) % 16 != 0 || !target.has(kVectors)) return {};
  const bool cooperative = has_matrices(target, dtype);
  const DType stored = cooperative ? dtype : DType::F32;
  const auto padded = static_cast<uint32_t>(ceil_div(features, 32) * 32);
  const uint32_t sets = backward ? 2 : 1, reserved = 1024;
  for (const auto& [rows, columns] : {std::pair(64U, 64U), {64, 32}, {32, 32}}) {
    const uint32_t bytes =
        sets * (SharedBlock::bytes(stored, rows, padded) + SharedBlock::bytes(DType::F32, rows, columns)) +
        2 * SharedBlock::bytes(stored, columns, padded);
    if (bytes + reserved <= target.shared_bytes) return BlockPlan{cooperative, stored, rows, columns, padded};
  }
  return {};
}

bool can_attend(const Target& target, DType dtype, int64_t features, bool backward) {
  return plan_blocks(target, dtype, features, backward).has_value();
}

Value decay(Value x) { return native_exp2(x * std::numbers::log2e); }

Sequence::Sequence(Launch& launch, const View& view, bool writes)
    : bound(launch.bind(view, writes)),
      batch_stride(launch.param(view.strides[0])),
      head_stride(launch.param(view.strides[1])),
      position_stride(launch.param(view.strides[2])) {}

Value Sequence::offset(Value batch, Value head, Value position) const {
  return bound.offset + batch * batch_stride + head * head_stride + position * position_stride;
}

AttentionPass::AttentionPass(Launch& launch, const Attention& attention, const BlockPlan& plan,
                             int64_t grouped_heads, int64_t length)
    : plan(plan),
      causal(launch.specialize(attention.causal)),
      heads(launch.count(attention.heads)),
      queries(launch.count(attention.queries)),
      keys(launch.count(attention.keys)),
      scale(launch.param(std::bit_cast<uint32_t>(attention.scale))),
      sharing(launch.divisor(attention.heads / attention.key_heads)),
      features_(launch.specialize(attention.features)),
      groups_(attention.batches * grouped_heads * ceil_div(length, plan.rows)),
      work_(attention.batches * attention.heads * std::max<int64_t>(attention.queries, plan.rows) *
            attention.keys * plan.features / (plan.cooperative ? 8 : 1)),
      grouped_heads_(launch.divisor(grouped_heads)),
      all_heads_(launch.divisor(attention.batches * grouped_heads)),
      blocks_(launch.count(ceil_div(length, plan.rows))),
      drops_(launch.specialize(attention.dropout > 0)) {
  launch.specialize(plan.columns);
  launch.specialize(attention.bias.has_value());
  if (attention.bias) {
    bias_.emplace(launch, *attention.bias, false);
    bias_stride_ = launch.param(attention.bias->strides[3]);
  }
  if (!drops_) return;
  drop_below_ = launch.param(std::min<int64_t>(std::llround(attention.dropout * 0x1p32), UINT32_MAX));
  keep_factor_ =
      launch.param(std::bit_cast<uint32_t>(attention.dropout < 1 ? 1 / (1 - attention.dropout) : 0.0F));
  generator_ = launch.param(static_cast<int64_t>(attention.offset));
  for (const uint64_t word : {attention.offset >> 32, attention.seed, attention.seed >> 32})
    launch.param(static_cast<int64_t>(word));
}

std::pair<AttentionPass::Head, Value> AttentionPass::place(Value group, bool longest_last) const {
  const auto [block, flat_head] = all_heads_.divide(group);
  const auto [batch, head] = grouped_heads_.divide(flat_head);
  return {{batch, head}, (longest_last ? blocks_ - 1 - block : block) * plan.rows};
}

Value AttentionPass::row() const {
  return thread_id() % kRowsPerBand + thread_id() / (2 * kRowsPerBand) * kRowsPerBand;
}
Value AttentionPass::half(uint32_t columns) const { return thread_id() / kRowsPerBand % 2 * (columns / 2); }

Value AttentionPass::of_partner(Value x, Value (*combine)(Value, Value)) const {
  Variables both({x});
  butterfly(both, kRowsPerBand, u32(2ULL * kRowsPerBand),
            [&](Value, const Values& theirs) { both[0] = combine(both[0], theirs[0]); });
  return both[0];
}

SharedBlock::Source AttentionPass::source(const Sequence& sequence, const Head& head, Value first,
                                          Value length) const {
  return {sequence.bound.buffer, sequence.offset(head.batch, head.head, first), sequence.position_stride,
          length - min(first, length), features_};
}

Values AttentionPass::scores(const SharedBlock& products, const Head& head, Value first_row,
                             Value first_column, bool transposed) const {
  const Value mine = first_row + row(), first = first_column + half(plan.columns);
  Values scores = products.read(row(), half(plan.columns), plan.columns / 2);
  for (uint32_t i = 0; i < scores.size(); ++i) {
    const Value query = transposed ? first + i : mine, key = transposed ? mine : first + i;
    scores[i] = scores[i] * bitcast(scale, Type::F32);
    if (bias_)
      scores[i] =
          scores[i] + bias_->bound.buffer.load(bias_->offset(head.batch, head.head, min(query, queries - 1)) +
                                               min(key, keys - 1) * bias_stride_);
  }
  const auto hide = [&] {
    Values shown = scores;
    for (uint32_t i = 0; i < shown.size(); ++i) {
      const Value query = transposed ? first + i : mine, key = transposed ? mine : first + i;
      const Value exists = transposed ? query < queries : key < keys;
      shown[i] = select(causal ? exists && key <= query : exists, shown[i], -INFINITY);
    }
    return shown;
  };
  // Most blocks lie wholly inside.
  Value inside = first_column + plan.columns <= (transposed ? queries : keys);
  if (causal)
    inside = inside && (transposed ? first_row + plan.rows <= first_column + 1
                                   : first_column + plan.columns <= first_row + 1);
  return branch(inside, [&] { return scores; }, hide);
}

// One draw of four words serves a square of two queries by two keys, so that rows of either kind use half of
// it.
Values AttentionPass::dropped(Values values, const Head& head, Value first_row, Value first_column,
                              bool transposed) const {
  if (!drops_) return values;
  const Value mine = first_row + row(), first = first_column + half(plan.columns), odd = (mine & 1) != 0;
  const auto word = [&](uint32_t i) { return parameter(generator_.slot + i); };
  for (uint32_t i = 0; i < values.size(); i += 2) {
    const Value query = transposed ? first + i : mine, key = transposed ? mine : first + i;
    const math::RandomBits bits =
        math::philox({word(0), word(1), flat_query(head, query & ~1U), key / 2}, word(2), word(3));
    for (uint32_t j = 0; j < 2; ++j) {
      const Value draw =
          transposed ? select(odd, bits[2 * j + 1], bits[2 * j]) : select(odd, bits[2 + j], bits[j]);
      values[i + j] = select(draw < drop_below_, 0, values[i + j] * bitcast(keep_factor_, Type::F32));
    }
  }
  return values;
}

void AttentionPass::write(BlockProduct& sums, const SharedBlock& stage, Value factor,
                          const Sequence& sequence, const Head& head, Value first_row, Value length) const {
  const Buffer& buffer = sequence.bound.buffer;
  const uint32_t width = 16 / size_of(buffer.dtype);
  for (uint32_t first = 0; first < plan.features; first += stage.columns()) {
    barrier();
    sums.store(stage, first);
    barrier();
    for (uint32_t i = 0; i < stage.columns() / 2; i += width) {
      const Value column = half(stage.columns()) + i;
      Values values = stage.read(row(), column, width);
      for (Value& x : values) x = x * factor;
      when(first_row + row() < length && first + column < features_, [&] {
        buffer.store_vector(sequence.offset(head.batch, head.head, first_row + row()) + first + column,
                            values);
      });
    }
  }
}

}  // namespace anygpu::kernels
