#include "kernels/attention/tile.h"
#include "math/elementary.h"

// FlashAttention's forward pass.
namespace anygpu::kernels {
namespace {

constexpr double kLog2E = std::numbers::log2e;

// A softmax over rows that arrive a block at a time. Probabilities are relative to a running maximum, and
// whatever has been summed is rescaled when that rises.
class OnlineSoftmax {
 public:
  OnlineSoftmax(const BoundPass& pass, Tile& tile)
      : tile_(tile),
        scale_(pass.schedule.defers_scale ? bitcast(pass.scale, Type::F32) : constant(Type::F32, 1)),
        to_log2_(scale_ * kLog2E),
        maximum_(Values(tile.slots(), constant(Type::F32, -FLT_MAX))),
        total_(Values(tile.slots(), constant(Type::F32, 0))) {}

  Values probabilities(Values scores) {
    const size_t slots = tile_.slots();
    Values highest = maximum_;
    for (size_t n = 0; n < scores.size(); ++n) highest[n % slots] = max(highest[n % slots], scores[n]);
    Value rise = constant(Type::F32, 0);
    for (size_t n = 0; n < slots; ++n) rise = max(rise, highest[n] - maximum_[n]);
    tile_.if_needed(rise * to_log2_ > kHeadroom, [&] { raise(tile_.across_rows(highest, max)); });
    for (size_t n = 0; n < scores.size(); ++n) {
      scores[n] = native_exp2((scores[n] - maximum_[n % slots]) * to_log2_);
      total_[n % slots] = total_[n % slots] + scores[n];
    }
    return scores;
  }

  // A row's denominator is exp(maximum) * total.
  Values maximums() const {
    Values scaled = maximum_;
    for (Value& x : scaled) x = x * scale_;
    return scaled;
  }
  Values totals() const { return tile_.across_rows(total_, lang::operator+); }

 private:
  // Finding a row's maximum can be costly. So a score may pass the running one by this many powers of two,
  // which float16 has room for.
  static constexpr int kHeadroom = 8;

  void raise(const Values& highest) {
    Values factors;
    for (size_t n = 0; n < highest.size(); ++n) {
      factors.push_back(native_exp2((maximum_[n] - highest[n]) * to_log2_));
      total_[n] = total_[n] * factors[n];
    }
    maximum_ = highest;
    tile_.rescale(factors);
  }

  Tile& tile_;
  Value scale_, to_log2_;
  Variables maximum_, total_;
};

// Each row's highest score, which the running maximum may fall short of.
class Peaks {
 public:
  Peaks(const BoundPass& pass, const Tile& tile)
      : pass_(pass), tile_(tile), highest_(Values(tile.slots(), constant(Type::F32, -INFINITY))) {}

  void add(const Values& scores) {
    for (size_t n = 0; n < scores.size(); ++n)
      highest_[n % tile_.slots()] = max(highest_[n % tile_.slots()], scores[n]);
  }

  // A row's threads, splits and spans all meet in memory.
  void store(const Bound& words, const Head& head) const {
    const Values rows = tile_.rows(), highest = highest_;
    for (size_t n = 0; n < rows.size(); ++n) {
      const Value score =
          pass_.schedule.defers_scale ? highest[n] * bitcast(pass_.scale, Type::F32) : highest[n];
      when(rows[n] < pass_.row_count,
           [&] { words.buffer.raise(words.offset + pass_.flat_query(head, rows[n]), peak_word(score)); });
    }
  }

 private:
  const BoundPass& pass_;
  const Tile& tile_;
  Variables highest_;
};

// Divides O by the denominators, and stores it and their logarithms. A split or a span of the keys stores
// each as a maximum and a total instead, since a huge maximum, as from a mask of the lowest float, would
// swallow the total's logarithm.
void finish(const BoundPass& pass, Tile& tile, const OnlineSoftmax& softmax, const Head& head,
            bool is_partial) {
  const Values maximums = softmax.maximums(), totals = softmax.totals(), rows = tile.rows();
  Values factors, earlier_shares, log_sums, joint_totals;
  for (size_t n = 0; n < tile.slots(); ++n) {
    Value maximum = maximums[n], total = totals[n], own = constant(Type::F32, 1),
          earlier = constant(Type::F32, 0);
    if (pass.continues) {
      // The earlier spans' output counts by their share of the denominator.
      const Value pair = 2 * pass.flat_query(head, min(rows[n], pass.row_count - 1));
      const Value before = pass.log_sums.load(pair), so_far = max(maximum, -FLT_MAX);
      maximum = max(so_far, before);
      own = native_exp2((so_far - maximum) * kLog2E);
      earlier = pass.log_sums.load(pair + 1) * native_exp2((before - maximum) * kLog2E);
      total = fma(total, own, earlier);
    }
    const Value sees_none = math::is_zero(total), share = select(sees_none, 0, 1 / total);
    if (pass.functions.dropout) own = own * bitcast(pass.kept_scale, Type::F32);
    factors.push_back(share * own);
    earlier_shares.push_back(share * earlier);
    joint_totals.push_back(total);
    log_sums.push_back(is_partial ? select(sees_none, -FLT_MAX, maximum) : log_sum(maximum, total));
  }
  tile.store(kValueSide, head, factors, earlier_shares);
  // The launches for other features still need the earlier spans' log-sums.
  when(pass.first_feature + pass.schedule.held >= pass.features, [&] {
    const auto store = [&](const Values& slots, uint32_t word) {
      tile.for_rows(slots, [&](Value row, Value x) {
        pass.log_sums.store(pass.flat_query(head, row) * (is_partial ? 2 : 1) + word, x);
      });
    };
    store(log_sums, 0);
    if (is_partial) store(joint_totals, 1);
  });
}

}  // namespace

void attend_forward(Launcher& launcher, const Attention& attention, const AttentionSchedule& schedule,
                    Span span) {
  Launch launch(launcher, schedule.has_matrices ? "attention with matrices" : "attention");
  BoundPass pass(launch, attention, AttentionPass::Output, schedule, span);
  const int64_t keys_of_a_round = int64_t{schedule.splits} * schedule.columns;
  const Param share = launch.count(pass.functions.part
                                       ? keys_of_a_round
                                       : ceil_div(span.end - span.begin, keys_of_a_round) * schedule.columns),
              batches = launch.count(attention.batches);
  const bool is_partial = launch.specialize(attention.keeps_totals);
  std::optional<Bound> peak_words;
  if (launch.specialize(attention.peaks.storage != nullptr)) peak_words = launch.bind(attention.peaks, true);
  const bool skips_idle_groups = launch.specialize(attention.skips_idle_groups);

  const auto attend_to = [&](const BoundPass::Place& place, Value begin, Value end) {
    const Head head = place.head, key_head = pass.key_head(head);
    const Value first = pass.next_block(head, place.first_row, begin, end);
    Blocks blocks(pass, place);
    blocks.request(key_head, first);
    const std::unique_ptr<Tile> tile = Tile::make(pass, place, blocks);
    OnlineSoftmax softmax(pass, *tile);
    std::optional<Peaks> peaks;
    if (peak_words) peaks.emplace(pass, *tile);

    pass.for_blocks(head, place.first_row, first, end, [&](Value first_key, Value next) {
      blocks.advance(key_head, first_key, next);
      tile->for_steps(head, first_key, [&] {
        // P = exp(Q K^T - maximum)
        const Values scores = tile->scores().values;
        Values p = softmax.probabilities(scores);
        if (peaks) peaks->add(scores);
        // O += dropout(P) V
        const Values kept = tile->kept();
        for (size_t n = 0; n < kept.size(); ++n) p[n] = select(kept[n], p[n], 0);
        tile->accumulate(p, kValueSide);
      });
    });

    if (peaks) peaks->store(*peak_words, head);
    // Each split's results follow the last one's, as further batches.
    finish(pass, *tile, softmax, {head.batch + place.split * batches, head.number}, is_partial);
  };

  pass.run(launch, [&](const BoundPass::Place& place) {
    // Each of the sequences that lie end to end is split by its own length.
    const Value keys_of_a_split =
        pass.functions.part ? (pass.end - pass.begin + share - 1) / share * schedule.columns : Value(share);
    const Value start = pass.begin + place.split * keys_of_a_split;
    const std::array keys =
        pass.narrowed(place.head, place.first_row, start, min(pass.end, start + keys_of_a_split));
    const Block work = [&] { attend_to(place, keys[0], keys[1]); };
    skips_idle_groups ? when(keys[0] < keys[1], work) : work();
  });
}

}  // namespace anygpu::kernels
