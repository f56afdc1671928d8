#include "kernels/matrix_attention.h"

#include "kernels/strip.h"
#include "lang/trace.h"
#include "math/elementary.h"

namespace anygpu::kernels {
namespace {

using Head = AttentionPass::Head;

// A thread does not know which row an element is of, so a row's highest score is costly to find. That is done
// only once a score passes the known one by this many powers of two, which float16 has room for.
constexpr int kHeadroom = 8;

class OnlineSoftmax {
 public:
  // Scores times `scale` are natural logarithms.
  OnlineSoftmax(const Strip& strip, Value scale)
      : sums(strip.new_sums()),
        strip_(strip),
        scale_(scale),
        unit_(scale * std::numbers::log2e),
        highest_(Values(kMatrixShare, constant(Type::F32, -FLT_MAX))),
        totals_(Values(kMatrixShare, constant(Type::F32, 0))) {}

  Values weights(Values scores) {
    Values tops = highest_;
    for (size_t n = 0; n < scores.size(); ++n)
      tops[n % kMatrixShare] = max(tops[n % kMatrixShare], scores[n]);
    Value rise = constant(Type::F32, 0);
    for (size_t n = 0; n < kMatrixShare; ++n) rise = max(rise, tops[n] - highest_[n]);
    when(subgroup_any(rise * unit_ > kHeadroom), [&] { raise(strip_.of_rows(tops, max)); });
    for (size_t n = 0; n < scores.size(); ++n) {
      scores[n] = native_exp2((scores[n] - highest_[n % kMatrixShare]) * unit_);
      totals_[n % kMatrixShare] = totals_[n % kMatrixShare] + scores[n];
    }
    return scores;
  }

  // Divides the sums, and returns the log-sums.
  Values finish() {
    Values shares = strip_.of_rows(totals_, lang::operator+), logs;
    for (size_t n = 0; n < kMatrixShare; ++n) {
      const Value total = shares[n], sees_none = math::is_zero(total);
      logs.push_back(select(sees_none, INFINITY, highest_[n] * scale_ + math::log(total)));
      shares[n] = select(sees_none, 0, 1 / total);
    }
    scale_sums(shares);
    return logs;
  }

  Variables sums;

 private:
  void raise(const Values& tops) {
    Values factors;
    for (size_t n = 0; n < kMatrixShare; ++n) {
      factors.push_back(native_exp2((highest_[n] - tops[n]) * unit_));
      totals_[n] = totals_[n] * factors[n];
    }
    highest_ = tops;
    scale_sums(factors);
  }

  void scale_sums(const Values& factors) {
    const Value matrix = matrix_of(Type::SumMatrix, factors);
    Values scaled = sums;
    for (Value& sum : scaled) sum = sum * matrix;
    sums = scaled;
  }

  const Strip& strip_;
  Value scale_, unit_;
  Variables highest_, totals_;
};

void forward_pass(Launcher& launcher, const Attention& attention, const StripPlan& plan, Span span) {
  Launch launch(launcher, "attention in registers");
  const AttentionPass pass(launch, attention, plan.blocks, attention.heads, attention.queries, span);
  const Sequence query(launch, attention.query, false), key(launch, attention.key, false),
      value(launch, attention.value, false), output(launch, attention.output, true);
  const Bound log_sums = launch.bind(attention.log_sums, true);
  // A positive scale keeps the order of the scores, so it can wait for the exponential.
  const bool scales_first = launch.specialize(attention.bias || !(attention.scale > 1e-20F));

  launch.run(pass.groups(), plan.threads, pass.work(), [&](Value group) {
    const auto place = pass.place(group, true);
    const Head head = place.first, key_head = {head.batch, pass.sharing.divide(head.head).whole};
    const Strip strip(pass, plan, place.second, false);
    BlockPair keys(pass, plan.blocks.columns, key, value, pass.keys, plan.prefetches);
    keys.request(key_head, pass.begin);
    const Values queries = strip.keep({&query}, head, keys.blocks)[0];
    const Value scale = bitcast(pass.scale, Type::F32);
    OnlineSoftmax softmax(strip, scales_first ? constant(Type::F32, 1) : scale);

    loop(pass.begin, pass.last_key(place.second), plan.blocks.columns, [&](Value first_key) {
      keys.advance(key_head, first_key, first_key + plan.blocks.columns);
      strip.for_columns(first_key, [&](Value within) {
        Values scores = strip.products(queries, keys.blocks[0], within);
        for (Value& score : scores) score = scales_first ? score * scale : score;
        const Values weights = softmax.weights(strip.masked(scores, head, first_key + within));
        strip.accumulate(softmax.sums, weights, keys.blocks[1], within);
      });
    });

    strip.for_rows(softmax.finish(),
                   [&](Value row, Value sum) { log_sums.store(pass.flat_query(head, row), sum); });
    strip.write(softmax.sums, 1, output, head);
  });
}

// The log-sums and the row terms of some queries, on their way to shared memory.
class Statistics {
 public:
  Statistics(const AttentionPass& pass, const Strip& strip, uint32_t count,
             const std::array<Bound, 2>& sources)
      : pass_(pass),
        strip_(strip),
        count_(count),
        sources_(sources),
        memory_(Type::F32, 2 * count),
        fetched_(Values(2 * ceil_div(count, program().group_size), constant(Type::F32, 0))),
        turns_(ceil_div(count, program().group_size)) {}

  void request(const Head& head, Value first_query) {
    for (uint32_t n = 0; n < 2 * turns_; ++n)
      fetched_[n] =
          sources_[n % 2].load(pass_.flat_query(head, min(first_query + query(n), pass_.queries - 1)));
  }
  void stash() {
    for (uint32_t n = 0; n < 2 * turns_; ++n)
      when(query(n) < count_, [&] { memory_.store(n % 2 * count_ + strip_.slot(query(n)), fetched_[n]); });
  }
  Values log_sums(Value within) const { return strip_.of_queries(memory_, 0, within); }
  Values row_terms(Value within) const { return strip_.of_queries(memory_, count_, within); }

 private:
  static Value query(uint32_t n) { return thread_id() + n / 2 * program().group_size; }

  const AttentionPass& pass_;
  const Strip& strip_;
  uint32_t count_;
  std::array<Bound, 2> sources_;
  Shared memory_;
  Variables fetched_;
  uint32_t turns_;
};

void backward_pass(Launcher& launcher, const Attention& attention, const AttentionGradients& gradients,
                   const StripPlan& plan, Span span, int wanted) {
  const bool by_keys = wanted != kOfQueries, needs_slopes = wanted != kOfValues,
             needs_weights = (wanted & kOfValues) != 0;
  Launch launch(launcher, "attention backward in registers");
  const BackwardPass pass(launch, attention, gradients, plan.blocks, span, wanted);

  launch.run(pass.groups(), plan.threads, 2 * pass.work(), [&](Value group) {
    const auto place = pass.place(group, !by_keys);
    const Head own = place.first;
    const Value first_row = place.second, scale = bitcast(pass.scale, Type::F32);
    const uint32_t columns = plan.blocks.columns;
    const Strip strip(pass, plan, first_row, by_keys);
    BlockPair passing =
        by_keys ? BlockPair(pass, columns, pass.query, pass.upstream, pass.queries, plan.prefetches)
                : BlockPair(pass, columns, pass.key, pass.value, pass.keys, plan.prefetches);
    Statistics statistics(pass, strip, by_keys ? columns : plan.blocks.rows, {pass.log_sums, pass.row_terms});
    if (!by_keys) statistics.request(own, first_row), statistics.stash();
    std::vector<const Sequence*> sequences = {by_keys ? &pass.key : &pass.query};
    if (needs_slopes) sequences.push_back(by_keys ? &pass.value : &pass.upstream);
    const std::vector<Values> kept = strip.keep(sequences, own, passing.blocks);
    Variables first_sums = strip.new_sums(), second_sums = strip.new_sums();

    const auto step = [&](const Head& head, Value first_column, Value within) {
      Values weights = strip.products(kept[0], passing.blocks[0], within);
      for (Value& score : weights) score = score * scale;
      weights = strip.masked(weights, head, first_column + within);
      const Values logs = statistics.log_sums(within);
      for (size_t n = 0; n < weights.size(); ++n) weights[n] = fast_exp(weights[n] - logs[n]);
      if (needs_weights) strip.accumulate(second_sums, weights, passing.blocks[1], within);
      if (!needs_slopes) return;
      Values changes = strip.products(kept[1], passing.blocks[1], within);
      const Values terms = statistics.row_terms(within);
      for (size_t n = 0; n < weights.size(); ++n) changes[n] = weights[n] * (changes[n] - terms[n]);
      strip.accumulate(first_sums, changes, passing.blocks[0], within);
    };
    pass.for_heads(own, first_row, [&](const Head& head, Value begin, Value end) {
      passing.request(pass.passing_head(head), begin);
      if (by_keys) statistics.request(head, begin);
      loop(begin, end, columns, [&](Value first_column) {
        passing.advance(pass.passing_head(head), first_column, first_column + columns, [&] {
          if (by_keys) statistics.stash(), statistics.request(head, first_column + columns);
        });
        strip.for_columns(first_column, [&](Value within) { step(head, first_column, within); });
      });
    });
    if (needs_weights) strip.write(second_sums, 1, pass.second_result, own);
    if (needs_slopes) strip.write(first_sums, scale, pass.first_result, own);
  });
}

}  // namespace

bool attend_in_registers(Launcher& launcher, const Attention& attention) {
  const std::optional<StripPlan> plan = plan_strips(launcher.target(), attention, 1, 1);
  if (!plan || spans(plan->blocks, attention.keys).size() > 1) return false;
  for (uint32_t slice = 0; slice < plan->result_slices(launcher.target()); ++slice)
    forward_pass(launcher, attention, *plan, {0, attention.keys, slice});
  return true;
}

bool attend_backward_in_registers(Launcher& launcher, const Attention& attention,
                                  const AttentionGradients& gradients) {
  const Target& target = launcher.target();
  const std::optional<StripPlan> of_both = plan_strips(target, attention, 2, 2),
                                 of_slopes = plan_strips(target, attention, 2, 1),
                                 of_values = plan_strips(target, attention, 1, 1);
  if (!of_slopes || !of_values) return false;
  const auto run = [&](const StripPlan& plan, int wanted) {
    for (Span span : wanted == kOfQueries
                         ? spans(plan.blocks, attention.keys)
                         : spans(plan.blocks, attention.queries, attention.heads / attention.key_heads)) {
      for (; span.first_slice < plan.result_slices(target); ++span.first_slice)
        backward_pass(launcher, attention, gradients, plan, span, wanted);
    }
  };
  if (of_both) {
    run(*of_both, kOfKeys | kOfValues);
  } else {
    run(*of_slopes, kOfKeys);
    run(*of_values, kOfValues);
  }
  run(*of_slopes, kOfQueries);
  return true;
}

}  // namespace anygpu::kernels
