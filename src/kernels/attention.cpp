#include <cfloat>
#include <cmath>

#include "kernels/attention_pass.h"
#include "kernels/expression.h"
#include "math/exponential.h"

namespace anygpu::kernels {
namespace {

using Head = AttentionPass::Head;

// Two sequences whose blocks move through shared memory together.
class BlockPair {
 public:
  BlockPair(const AttentionPass& pass, uint32_t rows, const Sequence& first, const Sequence& second,
            Value length)
      : blocks{SharedBlock(pass.plan.dtype, rows, pass.plan.features),
               SharedBlock(pass.plan.dtype, rows, pass.plan.features)},
        pass_(pass),
        sequences_{&first, &second},
        length_(length) {}

  // Starts to load the blocks that the next `advance` shows.
  void request(const Head& head, Value position) {
    Values words;
    for (size_t i = 0; i < blocks.size(); ++i) {
      for (const Value word : blocks[i].fetch(pass_.source(*sequences_[i], head, position, length_)))
        words.push_back(word);
    }
    if (fetched_) {
      *fetched_ = words;
    } else {
      fetched_.emplace(words);
    }
  }

  // Shows the requested blocks, which were at `position`, and requests those at `next`, unless that is a
  // literal.
  void advance(const Head& head, Value position, Value next = 0) {
    const Values words = fetched_.value();
    const auto middle = words.begin() + static_cast<int64_t>(words.size() / 2);
    barrier();
    blocks[0].stash(pass_.source(*sequences_[0], head, position, length_), {words.begin(), middle});
    blocks[1].stash(pass_.source(*sequences_[1], head, position, length_), {middle, words.end()});
    if (!next.is_literal()) request(head, next);
    barrier();
  }

  const std::array<SharedBlock, 2> blocks;

 private:
  const AttentionPass& pass_;
  std::array<const Sequence*, 2> sequences_;
  Value length_;
  std::optional<Variables> fetched_;
};

void store_products(const BlockPlan& plan, const SharedBlock& left, const SharedBlock& right,
                    const SharedBlock& products) {
  BlockProduct product(plan.rows, plan.columns, true, plan.cooperative);
  product.add(left, right);
  product.store(products);
}

BlockPlan plan_for(const Launcher& launcher, const Attention& attention, bool backward) {
  const std::optional<BlockPlan> plan =
      plan_blocks(launcher.target(), attention.query.dtype, attention.features, backward);
  if (!plan) throw Unsupported("the heads are too large for fused attention on this GPU");
  return *plan;
}

Value last_key(const AttentionPass& pass, Value first_query) {
  return pass.causal ? min(pass.keys, first_query + pass.plan.rows) : pass.keys;
}

// With keys as rows, a pass gives the gradients of the keys and the values; with queries, that of the
// queries. Each recomputes the probabilities, and neither needs atomics.
void backward_pass(Launcher& launcher, const Attention& attention, const AttentionGradients& gradients,
                   bool by_keys) {
  const BlockPlan plan = plan_for(launcher, attention, true);
  Launch launch(launcher, "attention backward");
  const AttentionPass pass(launch, attention, plan,
                           launch.specialize(by_keys) ? attention.key_heads : attention.heads,
                           by_keys ? attention.keys : attention.queries);
  const Sequence query(launch, attention.query, false), key(launch, attention.key, false),
      value(launch, attention.value, false), upstream(launch, gradients.of_output, false);
  const Sequence first_result(launch, by_keys ? gradients.of_key : gradients.of_query, true),
      second_result = by_keys ? Sequence(launch, gradients.of_value, true) : first_result;
  const Table log_sums = {launch.bind(attention.log_sums, false)},
              row_terms = {launch.bind(gradients.row_terms, false)};

  launch.run(pass.groups(), 2 * plan.rows, 2 * pass.work(), [&](Value group) {
    if (plan.cooperative) use_matrices(plan.dtype);
    const auto place = pass.place(group, !by_keys);
    const Head own = place.first;
    const Value first_row = place.second, length = by_keys ? pass.keys : pass.queries;
    BlockPair queries(pass, by_keys ? plan.columns : plan.rows, query, upstream, pass.queries),
        keys(pass, by_keys ? plan.rows : plan.columns, key, value, pass.keys);
    BlockPair &kept = by_keys ? keys : queries, &passing = by_keys ? queries : keys;
    const SharedBlock products(DType::F32, plan.rows, plan.columns),
        slopes(DType::F32, plan.rows, plan.columns);
    const Shared statistics(Type::F32, 2 * plan.rows);
    BlockProduct first_sums(plan.rows, plan.features, false, plan.cooperative),
        second_sums(plan.rows, plan.features, false, plan.cooperative);
    const auto fill_statistics = [&](const Head& head, Value first_query) {
      const Value index = pass.flat_query(head, min(first_query + thread_id() / 2, pass.queries - 1));
      statistics.store(thread_id(),
                       select(thread_id() % 2 == 0, log_sums.load(index), row_terms.load(index)));
    };
    const auto passing_head = [&](const Head& head) {
      return by_keys ? head : Head{head.batch, pass.sharing.divide(head.head).first};
    };
    const auto step = [&](const Head& head, Value first_column) {
      if (by_keys) fill_statistics(head, first_column);
      passing.advance(passing_head(head), first_column, first_column + plan.columns);
      store_products(plan, kept.blocks[0], passing.blocks[0], products);
      store_products(plan, kept.blocks[1], passing.blocks[1], slopes);
      barrier();
      const Value half = pass.half(plan.columns);
      Values weights = pass.scores(products, head, first_row, first_column, by_keys),
             changes = slopes.read(pass.row(), half, plan.columns / 2);
      const Values factors = pass.dropped(Values(weights.size(), constant(Type::F32, 1)), head, first_row,
                                          first_column, by_keys);
      for (uint32_t i = 0; i < weights.size(); ++i) {
        const Value entry = 2 * (by_keys ? half + i : pass.row()),
                    probability = decay(weights[i] - statistics.load(entry));
        changes[i] = probability * (changes[i] * factors[i] - statistics.load(entry + 1));
        weights[i] = probability * factors[i];
      }
      slopes.narrowed(plan.dtype).write(pass.row(), half, changes);
      if (by_keys) products.narrowed(plan.dtype).write(pass.row(), half, weights);
      barrier();
      first_sums.add(slopes.narrowed(plan.dtype), passing.blocks[0]);
      if (by_keys) second_sums.add(products.narrowed(plan.dtype), passing.blocks[1]);
    };

    const auto sweep = [&](const Head& head, Value begin, Value end) {
      passing.request(passing_head(head), begin);
      loop(begin, end, plan.columns, [&](Value first_column) { step(head, first_column); });
    };

    if (!by_keys) fill_statistics(own, first_row);
    kept.request(own, first_row);
    kept.advance(own, first_row);
    if (by_keys) {
      loop(own.head * pass.sharing.size, (own.head + 1) * pass.sharing.size, 1,
           [&](Value head) { sweep({own.batch, head}, pass.causal ? first_row : u32(0), pass.queries); });
      pass.write(second_sums, products, 1, second_result, own, first_row, length);
    } else {
      sweep(own, u32(0), last_key(pass, first_row));
    }
    pass.write(first_sums, products, bitcast(pass.scale, Type::F32), first_result, own, first_row, length);
  });
}

}  // namespace

// The online softmax: sums so far are rescaled whenever a row's highest score rises.
void attend(Launcher& launcher, const Attention& attention) {
  const BlockPlan plan = plan_for(launcher, attention, false);
  Launch launch(launcher, "attention");
  const AttentionPass pass(launch, attention, plan, attention.heads, attention.queries);
  const Sequence query(launch, attention.query, false), key(launch, attention.key, false),
      value(launch, attention.value, false), output(launch, attention.output, true);
  const Table log_sums = {launch.bind(attention.log_sums, true)};

  launch.run(pass.groups(), 2 * plan.rows, pass.work(), [&](Value group) {
    if (plan.cooperative) use_matrices(plan.dtype);
    const auto place = pass.place(group, true);
    const Head head = place.first, key_head = {head.batch, pass.sharing.divide(head.head).first};
    const Value first_query = place.second;
    const SharedBlock queries(plan.dtype, plan.rows, plan.features),
        products(DType::F32, plan.rows, plan.columns), weights = products.narrowed(plan.dtype);
    BlockPair keys(pass, plan.columns, key, value, pass.keys);
    const Shared rescales(Type::F32, plan.rows);
    BlockProduct sums(plan.rows, plan.features, false, plan.cooperative);
    Variable highest(constant(Type::F32, -FLT_MAX)), total(constant(Type::F32, 0));

    const SharedBlock::Source source = pass.source(query, head, first_query, pass.queries);
    queries.stash(source, queries.fetch(source));
    keys.request(key_head, u32(0));
    loop(0, last_key(pass, first_query), plan.columns, [&](Value first_key) {
      keys.advance(key_head, first_key, first_key + plan.columns);
      store_products(plan, queries, keys.blocks[0], products);
      barrier();
      Values scores = pass.scores(products, head, first_query, first_key, false);
      Value top = highest;
      for (const Value score : scores) top = max(top, score);
      top = pass.of_partner(top, max);
      const Value rescale = decay(highest - top);
      Value sum = total * rescale;
      for (Value& score : scores) sum = sum + (score = decay(score - top));
      highest = top;
      total = sum;
      weights.write(pass.row(), pass.half(plan.columns),
                    pass.dropped(scores, head, first_query, first_key, false));
      rescales.store(pass.row(), rescale);
      barrier();
      sums.scale_rows(rescales);
      sums.add(weights, keys.blocks[1]);
    });

    const Value whole = pass.of_partner(total, lang::operator+), sees_none = math::is_zero(whole),
                own = first_query + pass.row();
    pass.write(sums, products, select(sees_none, 0, 1 / whole), output, head, first_query, pass.queries);
    // With an infinite sum, the backward pass finds every probability zero.
    when(own < pass.queries, [&] {
      log_sums.store(pass.flat_query(head, own), select(sees_none, INFINITY, highest + math::log(whole)));
    });
  });
}

void attend_backward(Launcher& launcher, const Attention& attention, const AttentionGradients& gradients) {
  backward_pass(launcher, attention, gradients, true);
  backward_pass(launcher, attention, gradients, false);
}

}  // namespace anygpu::kernels
