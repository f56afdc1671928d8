#include "kernels/attention/pass.h"
#include "kernels/skeletons.h"
#include "math/elementary.h"

// The launches of a pass.
namespace anygpu::kernels {
namespace {

// Each split's output counts by its share of the softmax's denominator. They are few enough for a thread to
// go through.
void join_splits(Launcher& launcher, const Attention& attention, const Attention& parts, int64_t count) {
  constexpr uint32_t kAtOnce = 8;
  const Dims shape = {attention.batches, attention.heads, attention.queries, attention.features};
  const int64_t rows = product(shape) / attention.features;
  Operands operands;
  const auto join = [outputs = operands.table(parts.output), denominators = operands.table(parts.log_sums),
                     joint = operands.output_table(attention.log_sums),
                     place = operands.add(Operand::position(row_major_strides(shape))),
                     query = operands.add(
                         Operand::position({attention.heads * attention.queries, attention.queries, 1, 0})),
                     feature = operands.add(Operand::position({0, 0, 0, 1})),
                     splits = operands.add(Operand::word(count)), queries = operands.add(Operand::word(rows)),
                     places = operands.add(Operand::word(product(shape)))] {
    Variable maximum(constant(Type::F32, -FLT_MAX)), total(constant(Type::F32, 0)),
        sum(constant(Type::F32, 0));
    loop(0, splits, kAtOnce, [&](Value first) {
      Values scores, totals, terms;
      for (uint32_t i = 0; i < kAtOnce; ++i) {
        const Value split = min(first + i, splits - 1), pair = 2 * (split * queries + query);
        scores.push_back(denominators.load(pair));
        totals.push_back(select(first + i < splits, denominators.load(pair + 1), 0));
        terms.push_back(select(first + i < splits, outputs.load(split * places + place), 0));
      }
      const Value before = maximum, highest = std::accumulate(scores.begin(), scores.end(), before, max);
      const auto weight = [&](Value score) { return native_exp2((score - highest) * std::numbers::log2e); };
      total = total * weight(before);
      sum = sum * weight(before);
      for (uint32_t i = 0; i < kAtOnce; ++i) {
        const Value share = totals[i] * weight(scores[i]);
        total = total + share;
        sum = fma(terms[i], share, sum);
      }
      maximum = highest;
    });
    when(feature == 0, [&] { joint.store(query, log_sum(maximum, total)); });
    return select(math::is_zero(total), 0, sum / total);
  };
  map(launcher, shape, {attention.output}, {Function::looping(join, count), operands});
}

void attend_in_splits(Launcher& launcher, const Attention& attention, const AttentionSchedule& schedule) {
  const Dims shape = {attention.batches * schedule.splits, attention.heads, attention.queries,
                      attention.features};
  const Scratch outputs(launcher, DType::F32, product(shape), row_major_strides(shape)),
      denominators(launcher, DType::F32, 2 * product(shape) / attention.features, {});
  Attention parts = attention;
  parts.output = outputs.view;
  parts.log_sums = denominators.view;
  parts.keeps_totals = true;
  for (uint32_t feature = 0; feature < attention.features; feature += schedule.held)
    attend_forward(launcher, parts, schedule, {0, attention.keys, feature});
  join_splits(launcher, attention, parts, schedule.splits);
}

void launch_spans(Launcher& launcher, const Attention& attention, AttentionPass pass,
                  const AttentionSchedule& schedule, int64_t size) {
  const int64_t length = has_keys_as_rows(pass) ? attention.queries : attention.keys;
  for (int64_t begin = 0; begin < length; begin += size) {
    for (uint32_t feature = 0; feature < attention.features; feature += schedule.held) {
      const Span span = {begin, std::min(begin + size, length), feature};
      pass == AttentionPass::Output ? attend_forward(launcher, attention, schedule, span)
                                    : attend_backward(launcher, attention, pass, schedule, span);
    }
  }
}

}  // namespace

Value log_sum(Value maximum, Value total) {
  return select(math::is_zero(total), INFINITY, maximum + math::log(total));
}

void attend_in_spans(Launcher& launcher, const Attention& attention, AttentionPass pass,
                     const AttentionSchedule& schedule, int64_t size) {
  if (pass != AttentionPass::Output || size >= attention.keys)
    return launch_spans(launcher, attention, pass, schedule, size);
  const int64_t rows = attention.batches * attention.heads * attention.queries;
  const Scratch denominators(launcher, DType::F32, 2 * rows, {});
  Attention running = attention;
  running.log_sums = denominators.view;
  running.keeps_totals = true;
  launch_spans(launcher, running, pass, schedule, size);
  Operands operands;
  const auto join = [pairs = operands.table(denominators.view), pair = operands.add(Operand::position({2}))] {
    return log_sum(pairs.load(pair), pairs.load(pair + 1));
  };
  View log_sums = attention.log_sums;
  log_sums.strides = {1};
  map(launcher, {rows}, {log_sums}, {join, operands});
}

int64_t longest_span(const Attention& attention, AttentionPass pass, const AttentionSchedule& schedule) {
  const bool by_keys = has_keys_as_rows(pass);
  const int64_t length = by_keys ? attention.queries : attention.keys,
                visits = by_keys ? attention.heads / attention.key_heads : 1,
                most = (int64_t{schedule.has_matrices ? 8 : 2} << 20) /
                       (std::max<int64_t>(attention.features, 32) + 32) / visits;
  return ceil_div(ceil_div(length, ceil_div(length, most + 1)), schedule.columns) * schedule.columns;
}

void attend(Launcher& launcher, const Attention& attention, AttentionPass pass,
            const AttentionSchedule& schedule) {
  if (schedule.splits > 1) return attend_in_splits(launcher, attention, schedule);
  attend_in_spans(launcher, attention, pass, schedule, longest_span(attention, pass, schedule));
}

Value peak_word(Value score) {
  const Value bits = bitcast(score, Type::U32);
  return select(math::sign_bit(score), ~bits, bits | 0x80000000U);
}

Value peak_score(Value word) {
  return select(word == 0, -INFINITY,
                bitcast(select(word < 0x80000000U, ~word, word ^ 0x80000000U), Type::F32));
}

SmallVector<View*, 2> results_of(Attention& attention, AttentionPass pass) {
  using enum AttentionPass;
  if (pass == Output) return {&attention.output, &attention.log_sums};
  if (pass == KeyAndValueGradients) return {&attention.key_gradient, &attention.value_gradient};
  return {pass == QueryGradient ? &attention.query_gradient
          : pass == KeyGradient ? &attention.key_gradient
                                : &attention.value_gradient};
}

void attend(Launcher& launcher, const Attention& attention) {
  for (const auto& [pass, schedule] : launcher.schedule(attention, false))
    attend(launcher, attention, pass, schedule);
}

void attend_with_totals(Launcher& launcher, Attention attention) {
  constexpr AttentionPass kPass = AttentionPass::Output;
  attention.keeps_totals = true;
  AttentionSchedule schedule = choose(launcher.target(), attention, kPass);
  schedule.splits = 1;
  launch_spans(launcher, attention, kPass, schedule, longest_span(attention, kPass, schedule));
}

void attend_backward(Launcher& launcher, const Attention& attention) {
  // The launcher may try schedules out, and would then hand each gradient over again.
  Attention repeatable = attention;
  repeatable.functions.score_gradient.reset();
  for (const auto& [pass, schedule] : launcher.schedule(repeatable, true))
    attend(launcher, pass == AttentionPass::QueryGradient ? attention : repeatable, pass, schedule);
}

}  // namespace anygpu::kernels
