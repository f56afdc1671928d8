#include "kernels/attention/tile.h"
#include "lang/trace.h"

// FlashAttention's backward pass. With keys as rows, all its matrices are transposed.
namespace anygpu::kernels {
namespace {

// The log-sums L and the output's dots D of a block's queries, on their way through shared memory.
class QueryNumbers {
 public:
  QueryNumbers(const BoundPass& pass, const Tile& tile, const Bound& output_dots)
      : pass_(pass),
        tile_(tile),
        count_(pass.by_keys ? pass.schedule.columns : pass.schedule.rows),
        turns_(ceil_div(count_, pass.schedule.threads)),
        sources_{pass.log_sums, output_dots},
        memory_(Type::F32, 2 * count_),
        fetched_(Values(size_t{2} * turns_, constant(Type::F32, 0))) {}

  void request(const Head& head, Value first_query) {
    const Value last = (pass_.by_keys ? pass_.column_count : pass_.row_count) - 1;
    for (uint32_t n = 0; n < 2 * turns_; ++n)
      fetched_[n] = sources_[n % 2].load(pass_.flat_query(head, min(first_query + query(n), last)));
  }

  // Shows those that were requested.
  void fill() {
    for (uint32_t n = 0; n < 2 * turns_; ++n)
      when(query(n) < count_,
           [&] { memory_.store(n % 2 * count_ + tile_.place_of_query(query(n)), fetched_[n]); });
  }

  Values log_sums() const { return tile_.of_queries(memory_, 0); }
  Values output_dots() const { return tile_.of_queries(memory_, count_); }

 private:
  static Value query(uint32_t n) { return thread_id() + n / 2 * program().group_size; }

  const BoundPass& pass_;
  const Tile& tile_;
  uint32_t count_, turns_;
  std::array<Bound, 2> sources_;
  Shared memory_;
  Variables fetched_;
};

void step(const BoundPass& pass, Tile& tile, const QueryNumbers& numbers) {
  // P = exp(Q K^T - L)
  const Tile::Scores scores = tile.scores();
  Values p = scores.values;
  const Values log_sums = numbers.log_sums(), kept = tile.kept();
  for (size_t n = 0; n < p.size(); ++n) p[n] = native_exp2((p[n] - log_sums[n]) * std::numbers::log2e);

  // dV += dropout(P)^T dO
  if (has_result(pass.kind, kValueSide)) {
    Values dropped = p;
    for (size_t n = 0; n < kept.size(); ++n) dropped[n] = select(kept[n], p[n], 0);
    tile.accumulate(dropped, kValueSide);
  }
  if (!has_result(pass.kind, kKeySide)) return;

  // dP = dropout(dO V^T)
  Values dp = tile.product(kValueSide);
  for (size_t n = 0; n < kept.size(); ++n)
    dp[n] = select(kept[n], dp[n] * bitcast(pass.kept_scale, Type::F32), 0);

  // dS = P (dP - D)
  const Values dots = numbers.output_dots();
  Values ds;
  for (size_t n = 0; n < p.size(); ++n) ds.push_back(p[n] * (dp[n] - dots[n]));
  tile.hand_over(scores, p, ds);
  // Where the mask hides a place, its slope may be anything.
  for (size_t n = 0; n < scores.slopes.size(); ++n) ds[n] = select(p[n] == 0, 0, ds[n] * scores.slopes[n]);

  // dQ += dS K, or dK += dS^T Q
  tile.accumulate(ds, kKeySide);
}

}  // namespace

void attend_backward(Launcher& launcher, const Attention& attention, AttentionPass kind,
                     const AttentionSchedule& schedule, Span span) {
  Launch launch(launcher, schedule.has_matrices ? "attention backward with matrices" : "attention backward");
  BoundPass pass(launch, attention, kind, schedule, span);
  const Bound output_dots = launch.bind(attention.output_dots, false);

  pass.run(launch, [&](const BoundPass::Place& place) {
    Blocks blocks(pass, place);
    const std::unique_ptr<Tile> tile = Tile::make(pass, place, blocks);
    QueryNumbers numbers(pass, *tile, output_dots);

    const auto go_through = [&](const Head& head, const Head& streamed) {
      const auto [begin, end] = pass.narrowed(head, place.first_row, pass.begin, pass.end);
      const Value first = pass.next_block(head, place.first_row, begin, end);
      blocks.request(streamed, first);
      numbers.request(head, pass.by_keys ? first : place.first_row);
      if (!pass.by_keys) numbers.fill();
      pass.for_blocks(head, place.first_row, first, end, [&](Value first_column, Value next) {
        blocks.advance(streamed, first_column, next, [&] {
          if (pass.by_keys) numbers.fill(), numbers.request(head, next);
        });
        tile->for_steps(head, first_column, [&] { step(pass, *tile, numbers); });
      });
    };
    if (pass.by_keys) {
      // Several query heads may share these keys. Lavapipe would load from the tables for one head too many.
      loop(pass.sharing.size, [&](Value n) {
        const Head head = {place.head.batch,
                           place.head.number * pass.sharing.size + min(n, pass.sharing.size - 1)};
        go_through(head, head);
      });
    } else {
      go_through(place.head, pass.key_head(place.head));
    }

    const auto store = [&](Side side, Value factor) {
      if (has_result(kind, side))
        tile->store(side, place.head, Values(tile->slots(), factor),
                    Values(tile->slots(), constant(Type::F32, 1)));
    };
    store(kValueSide, pass.functions.dropout ? bitcast(pass.kept_scale, Type::F32) : constant(Type::F32, 1));
    store(kKeySide, bitcast(pass.scale, Type::F32));
  });
}

}  // namespace anygpu::kernels
