#include "kernels/attention_pass.h"
#include "kernels/expression.h"
#include "kernels/matrix_attention.h"
#include "lang/trace.h"
#include "math/elementary.h"

namespace anygpu::kernels {
namespace {

using Head = AttentionPass::Head;

void between_barriers(const Block& action) { barrier(), action(), barrier(); }

// With several slices, `load` puts each in the two blocks in turn.
void store_products(const AttentionPass& pass, const SharedBlock& left, const SharedBlock& right,
                    const SharedBlock& products, const std::function<void(Value slice)>& load = {}) {
  const BlockPlan& plan = pass.plan;
  BlockProduct product(plan.rows, plan.columns, true, plan.cooperative);
  if (plan.slices == 1) {
    product.add(left, right);
  } else {
    loop(pass.slices, [&](Value slice) {
      between_barriers([&] { load(slice); });
      product.add(left, right);
    });
  }
  product.store(products);
}

// The sums of the results, a slice each.
std::vector<BlockProduct> new_sums(const BlockPlan& plan) {
  std::vector<BlockProduct> sums;
  for (uint32_t i = 0; i < plan.held; ++i)
    sums.emplace_back(plan.rows, plan.features, false, plan.cooperative);
  return sums;
}

BlockPlan plan_for(const Target& target, const Attention& attention, bool backward) {
  const std::optional<BlockPlan> plan =
      plan_blocks(target, attention.query.dtype, attention.features, backward);
  if (!plan) throw Unsupported("the heads are too large for fused attention on this GPU");
  return *plan;
}

bool narrows_in_place(const BlockPlan& plan) {
  return !plan.cooperative || plan.columns / plan.parts >= target().matrix_depth;
}

// Where a float32 block's parts go once they are narrowed. A matrix cannot be read across the gaps between
// short parts, so those close up, after a barrier.
SharedBlock narrowed(const BlockPlan& plan, const SharedBlock& block) {
  return block.narrowed(plan.dtype, narrows_in_place(plan) ? plan.columns / plan.parts : plan.columns);
}

void backward_pass(Launcher& launcher, const Attention& attention, const AttentionGradients& gradients,
                   const BlockPlan& plan, Span span, int wanted) {
  const bool by_keys = wanted != kOfQueries, needs_slopes = wanted != kOfValues,
             needs_weights = (wanted & kOfValues) != 0;
  Launch launch(launcher, "attention backward");
  const BackwardPass pass(launch, attention, gradients, plan, span, wanted);

  launch.run(pass.groups(), plan.threads(), 2 * pass.work(), [&](Value group) {
    if (plan.cooperative) use_matrices(plan.dtype);
    const auto place = pass.place(group, !by_keys);
    const Head own = place.first;
    const Value first_row = place.second, length = by_keys ? pass.keys : pass.queries;
    BlockPair queries(pass, by_keys ? plan.columns : plan.rows, pass.query, pass.upstream, pass.queries),
        keys(pass, by_keys ? plan.rows : plan.columns, pass.key, pass.value, pass.keys);
    BlockPair &kept = by_keys ? keys : queries, &passing = by_keys ? queries : keys;
    const SharedBlock products(DType::F32, plan.rows, plan.columns),
        slopes(DType::F32, plan.rows, plan.columns);
    const uint32_t statistic_count = 2 * (by_keys ? plan.columns : plan.rows);
    const Shared statistics(Type::F32, statistic_count);
    std::vector<BlockProduct> first_sums = new_sums(plan), second_sums = new_sums(plan);
    const auto fill_statistics = [&](const Head& head, Value first_query) {
      when(thread_id() < statistic_count, [&] {
        const Value index = pass.flat_query(head, min(first_query + thread_id() / 2, pass.queries - 1));
        statistics.store(thread_id(),
                         select(thread_id() % 2 == 0, pass.log_sums.load(index), pass.row_terms.load(index)));
      });
    };
    const auto step = [&](const Head& head, Value first_column) {
      if (by_keys) fill_statistics(head, first_column);
      if (plan.slices == 1) {
        passing.advance(pass.passing_head(head), first_column, first_column + plan.columns);
        store_products(pass, kept.blocks[0], passing.blocks[0], products);
        if (needs_slopes) store_products(pass, kept.blocks[1], passing.blocks[1], slopes);
      }
      for (size_t i = 0; plan.slices > 1 && i < (needs_slopes ? 2 : 1); ++i) {
        store_products(pass, kept.blocks[i], passing.blocks[i], i == 0 ? products : slopes, [&](Value slice) {
          kept.load(i, own, first_row, slice);
          passing.load(i, pass.passing_head(head), first_column, slice);
        });
      }
      barrier();
      const Value part = pass.part(plan.columns);
      Values weights = pass.scores(products, head, first_row, first_column, by_keys),
             changes = slopes.read(pass.row(), part, plan.columns / plan.parts);
      const Values factors = pass.dropped(Values(weights.size(), constant(Type::F32, 1)), head, first_row,
                                          first_column, by_keys);
      for (uint32_t i = 0; i < weights.size(); ++i) {
        const Value entry = 2 * (by_keys ? part + i : pass.row()),
                    probability = fast_exp(weights[i] - statistics.load(entry));
        changes[i] = probability * (changes[i] * factors[i] - statistics.load(entry + 1));
        weights[i] = probability * factors[i];
      }
      if (!narrows_in_place(plan)) barrier();
      if (needs_slopes) narrowed(plan, slopes).write(pass.row(), part, changes);
      if (needs_weights) narrowed(plan, products).write(pass.row(), part, weights);
      barrier();
      for (uint32_t i = 0; i < plan.held; ++i) {
        if (plan.slices > 1) {
          between_barriers([&] {
            if (needs_slopes) passing.load(0, pass.passing_head(head), first_column, pass.first_slice + i);
            if (needs_weights) passing.load(1, pass.passing_head(head), first_column, pass.first_slice + i);
          });
        }
        if (needs_slopes) first_sums[i].add(narrowed(plan, slopes), passing.blocks[0]);
        if (needs_weights) second_sums[i].add(narrowed(plan, products), passing.blocks[1]);
      }
    };

    if (!by_keys) fill_statistics(own, first_row);
    kept.request(own, first_row);
    if (plan.slices == 1) kept.advance(own, first_row);
    pass.for_heads(own, first_row, [&](const Head& head, Value begin, Value end) {
      passing.request(pass.passing_head(head), begin);
      loop(begin, end, plan.columns, [&](Value first_column) { step(head, first_column); });
    });
    if (needs_weights) pass.write(second_sums, products, 1, 1, pass.second_result, own, first_row, length);
    if (needs_slopes)
      pass.write(first_sums, products, bitcast(pass.scale, Type::F32), 1, pass.first_result, own, first_row,
                 length);
  });
}

// The online softmax: sums so far are rescaled whenever a row's highest score rises.
void forward_pass(Launcher& launcher, const Attention& attention, const BlockPlan& plan, Span span,
                  int64_t splits) {
  Launch launch(launcher, "attention");
  const AttentionPass pass(launch, attention, plan, attention.heads, attention.queries, span);
  const Sequence query(launch, attention.query, false), key(launch, attention.key, false),
      value(launch, attention.value, false), output(launch, attention.output, true);
  const Bound log_sums = launch.bind(attention.log_sums, true);
  const Divisor per_split = launch.divisor(pass.groups());
  const Param batches = launch.count(attention.batches),
              split_keys =
                  launch.count(ceil_div(span.end - span.begin, splits * plan.columns) * plan.columns);

  launch.run(pass.groups() * splits, plan.threads(), pass.work(), [&](Value group) {
    if (plan.cooperative) use_matrices(plan.dtype);
    const Quotient split = per_split.divide(group);
    const auto place = pass.place(split.rest, true);
    const Head head = place.first, key_head = {head.batch, pass.sharing.divide(head.head).whole};
    const Head written = {head.batch + split.whole * batches, head.head};
    const Value first_query = place.second, begin = pass.begin + split.whole * split_keys;
    const SharedBlock queries(plan.dtype, plan.rows, plan.features),
        products(DType::F32, plan.rows, plan.columns), weights = narrowed(plan, products);
    BlockPair keys(pass, plan.columns, key, value, pass.keys);
    const Shared rescales(Type::F32, plan.rows);
    std::vector<BlockProduct> sums = new_sums(plan);
    Variable highest(constant(Type::F32, -FLT_MAX)), total(constant(Type::F32, 0));

    const auto load_queries = [&](Value slice) {
      queries.load(pass.source(query, head, first_query, pass.queries, slice));
    };
    if (plan.slices == 1) load_queries(u32(0));
    keys.request(key_head, begin);
    loop(begin, min(pass.last_key(first_query), begin + split_keys), plan.columns, [&](Value first_key) {
      if (plan.slices == 1) keys.advance(key_head, first_key, first_key + plan.columns);
      store_products(pass, queries, keys.blocks[0], products, [&](Value slice) {
        load_queries(slice);
        keys.load(0, key_head, first_key, slice);
      });
      barrier();
      Values scores = pass.scores(products, head, first_query, first_key, false);
      Value top = highest;
      for (const Value score : scores) top = max(top, score);
      top = pass.of_row(top, max);
      const Value rescale = fast_exp(highest - top);
      Value sum = total * rescale;
      for (Value& score : scores) sum = sum + (score = fast_exp(score - top));
      highest = top;
      total = sum;
      if (!narrows_in_place(plan)) barrier();
      weights.write(pass.row(), pass.part(plan.columns),
                    pass.dropped(scores, head, first_query, first_key, false));
      when(pass.part(plan.columns) == 0, [&] { rescales.store(pass.row(), rescale); });
      barrier();
      for (uint32_t i = 0; i < plan.held; ++i) {
        if (plan.slices > 1)
          between_barriers([&] { keys.load(1, key_head, first_key, pass.first_slice + i); });
        sums[i].scale_rows(rescales);
        sums[i].add(weights, keys.blocks[1]);
      }
    });

    const Value own = first_query + pass.row();
    Value top = highest, whole = pass.of_row(total, lang::operator+), added = 1, kept = 0;
    if (pass.continues) {
      // The earlier spans count as one key, whose score is their log-sum and whose value is their result.
      const Value stored = log_sums.load(pass.flat_query(head, min(own, pass.queries - 1)));
      const Value earlier = select(math::is_inf(stored), -stored, stored);
      top = max(top, earlier);
      added = fast_exp(highest - top);
      kept = fast_exp(earlier - top);
      whole = fma(whole, added, kept);
    }
    const Value sees_none = math::is_zero(whole), share = select(sees_none, 0, 1 / whole);
    pass.write(sums, products, share * added, share * kept, output, written, first_query, pass.queries);
    // With an infinite sum, the backward pass finds every probability zero. Earlier slices leave the last
    // span's.
    when(own < pass.queries && pass.part(plan.columns) == 0 && pass.first_slice + plan.held >= plan.slices,
         [&] {
           log_sums.store(pass.flat_query(written, own), select(sees_none, INFINITY, top + math::log(whole)));
         });
  });
}

}  // namespace

int64_t key_splits(const Target& target, const Attention& attention) {
  constexpr int64_t kFewestKeys = 128, kGroupsPerCore = 3, kMostSplits = 64;
  const BlockPlan plan = plan_for(target, attention, false);
  const int64_t groups = attention.batches * attention.heads * ceil_div(attention.queries, plan.rows);
  const int64_t splits =
      std::min({kGroupsPerCore * target.cores / groups, attention.keys / kFewestKeys, kMostSplits});
  if (splits < 3 || attention.causal) return 1;
  return std::max(splits, ceil_div(attention.keys, spans(plan, attention.keys)[0].end));
}

void attend(Launcher& launcher, const Attention& attention, int64_t splits) {
  if (splits == 1 && attend_in_registers(launcher, attention)) return;
  const BlockPlan plan = plan_for(launcher.target(), attention, false);
  for (const Span span : spans(plan, attention.keys)) {
    if (splits == 1) forward_pass(launcher, attention, plan, span, 1);
    if (splits > 1 && span.begin == 0)
      forward_pass(launcher, attention, plan, {0, attention.keys, span.first_slice}, splits);
  }
}

void attend_backward(Launcher& launcher, const Attention& attention, const AttentionGradients& gradients) {
  if (attend_backward_in_registers(launcher, attention, gradients)) return;
  const BlockPlan plan = plan_for(launcher.target(), attention, true);
  // The sums for both keys and values may be too many for the registers.
  const uint32_t sums = 2 * plan.held * plan.features + (plan.slices > 1 ? plan.columns : 0);
  const bool apart = sums / plan.parts > launcher.target().tuning.attention_sums;
  for (const Span span : spans(plan, attention.queries, attention.heads / attention.key_heads)) {
    backward_pass(launcher, attention, gradients, plan, span, apart ? kOfKeys : kOfKeys | kOfValues);
    if (apart) backward_pass(launcher, attention, gradients, plan, span, kOfValues);
  }
  for (const Span span : spans(plan, attention.keys))
    backward_pass(launcher, attention, gradients, plan, span, kOfQueries);
}

}  // namespace anygpu::kernels
