#include "kernels/attention/blocks.h"

namespace anygpu::kernels {
namespace {

using Home = AttentionSchedule::Home;

// The blocks of a schedule. Those of a register tile take two shapes in turn.
struct Shapes {
  Shapes(const AttentionSchedule& schedule, DType stored) {
    const DType dtype = schedule.has_matrices ? stored : DType::F32;
    const uint32_t band = schedule.has_matrices ? 1 : 4;
    exchange = kept = {dtype, schedule.rows, schedule.slice, band};
    panel = streamed = {dtype, schedule.columns, schedule.slice, band};
    if (schedule.has_matrices) return;
    exchange.columns = 4 * schedule.threads_across;
    panel.columns = schedule.held;
    panel.rows =
        std::clamp(std::bit_floor(streamed.rows * streamed.columns / panel.columns), 8U, exchange.columns);
  }

  uint32_t kept_entries() const { return std::max(kept.entries(), exchange.entries()); }
  uint32_t streamed_entries() const { return std::max(streamed.entries(), panel.entries()); }

  SharedBlock::Shape kept, streamed, exchange, panel;
};

// Passes the numbered parts of a sequence through a block, in order. A part beyond the sequence is empty.
class Feed {
 public:
  Feed(const SharedBlock& block, const AttentionSchedule& schedule,
       std::function<SharedBlock::Source(Value)> part)
      : block_(block), unrolls_(schedule.unrolls), part_(std::move(part)) {
    if (schedule.prefetches) ahead_.emplace(block.fetch(part_(u32(0))));
  }

  // The block may still be in use, so that the loads are on their way while the slower threads finish.
  void start(Value number) {
    if (unrolls_) fetched_ = ahead_ ? Values(*ahead_) : block_.fetch(part_(number));
  }

  void finish(Value number) {
    unrolls_ ? block_.fill(part_(number), fetched_) : block_.load(part_(number), false);
    if (ahead_) *ahead_ = block_.fetch(part_(number + 1));
  }

 private:
  const SharedBlock& block_;
  bool unrolls_;
  std::function<SharedBlock::Source(Value)> part_;
  std::optional<Variables> ahead_;
  Values fetched_;
};

uint32_t count_kept(const AttentionSchedule& schedule, AttentionPass pass) {
  return schedule.home == Home::Registers ? 0 : schedule.home == Home::Slices ? 1 : count_products(pass);
}

uint32_t count_streamed(const AttentionSchedule& schedule) { return schedule.home == Home::Slices ? 1 : 2; }

}  // namespace

uint32_t Blocks::bytes(const AttentionSchedule& schedule, DType dtype, AttentionPass pass) {
  const Shapes shapes(schedule, dtype);
  return 16 * (count_kept(schedule, pass) * shapes.kept_entries() +
               count_streamed(schedule) * shapes.streamed_entries());
}

Blocks::Blocks(const BoundPass& pass, const BoundPass::Place& place)
    : pass_(pass), place_(place), is_sliced_(pass.schedule.home == Home::Slices) {
  const AttentionSchedule& schedule = pass.schedule;
  const Shapes shapes(schedule, pass.streamed[kKeySide].bound.buffer.dtype);
  while (kept_.size() < count_kept(schedule, pass.kind))
    kept_.emplace_back(shapes.kept, Shared(Type::U32, shapes.kept_entries(), 4));
  while (streamed_.size() < count_streamed(schedule))
    streamed_.emplace_back(shapes.streamed, Shared(Type::U32, shapes.streamed_entries(), 4));
  for (uint8_t side = 0; side < kept_.size() && !is_sliced_; ++side)
    load(kept_[side], kept_source(Side{side}, u32(0), u32(0)));
}

SharedBlock::Source Blocks::source(const Sequence& sequence, const Head& head, Value first, Value length,
                                   Value feature) const {
  const Value skipped = min(feature, pass_.features);
  return {sequence.bound.buffer, sequence.offset(head, first) + skipped, sequence.position_stride,
          length - min(first, length), pass_.features - skipped};
}

SharedBlock::Source Blocks::kept_source(Side side, Value row, Value feature) const {
  return source(pass_.kept[side], place_.head, place_.first_row + row, pass_.row_count, feature);
}

SharedBlock::Source Blocks::streamed_source(Side side, const Head& head, Value column, Value feature) const {
  return source(pass_.streamed[side], head, column, pass_.column_count, feature);
}

void Blocks::request(const Head& head, Value first_column) {
  if (!pass_.schedule.prefetches || is_sliced_) return;
  Values words;
  for (const Side side : {kKeySide, kValueSide}) {
    for (const Value word : streamed_[side].fetch(streamed_source(side, head, first_column, u32(0))))
      words.push_back(word);
  }
  fetched_ ? * fetched_ = words : fetched_.emplace(words);
}

void Blocks::advance(const Head& head, Value first_column, Value next, const Block& meanwhile) {
  head_ = head, first_column_ = first_column;
  // Slices have barriers of their own.
  if (is_sliced_) return meanwhile ? meanwhile() : void();
  const Values words = fetched_ ? Values(*fetched_) : Values();
  const int64_t half = std::ssize(words) / 2;
  barrier();
  for (const Side side : {kKeySide, kValueSide}) {
    const SharedBlock::Source from = streamed_source(side, head, first_column, u32(0));
    const auto first = words.begin() + side * half;
    fetched_ ? streamed_[side].fill(from, {first, first + half}) : load(streamed_[side], from);
  }
  if (meanwhile) meanwhile();
  request(head, next);
  barrier();
}

void Blocks::for_slices(Side side,
                        const std::function<void(const SharedBlock&, const SharedBlock&)>& multiply) const {
  if (!is_sliced_) return multiply(kept_.empty() ? streamed_[side] : kept_[side], streamed_[side]);
  const uint32_t width = pass_.schedule.slice;
  Feed rows(kept_[0], pass_.schedule, [&](Value slice) { return kept_source(side, u32(0), slice * width); }),
      columns(streamed_[0], pass_.schedule,
              [&](Value slice) { return streamed_source(side, head_, first_column_, slice * width); });
  loop(pass_.slices, [&](Value slice) {
    rows.start(slice), columns.start(slice);
    barrier();
    rows.finish(slice), columns.finish(slice);
    barrier();
    multiply(kept_[0], streamed_[0]);
  });
}

void Blocks::for_held_slices(Side side,
                             const std::function<void(uint32_t, const SharedBlock&)>& multiply) const {
  if (!is_sliced_) return multiply(0, streamed_[side]);
  Feed columns(streamed_[0], pass_.schedule, [&](Value slice) {
    return streamed_source(side, head_, first_column_, pass_.first_feature + slice * pass_.schedule.slice);
  });
  for (uint32_t i = 0; i < pass_.schedule.held / pass_.schedule.slice; ++i) {
    barrier();
    columns.start(u32(i)), columns.finish(u32(i));
    barrier();
    multiply(i, streamed_[0]);
  }
}

SharedBlock Blocks::exchange() const {
  return kept_[0].reshaped(Shapes(pass_.schedule, DType::F32).exchange);
}

void Blocks::for_panels(Side side, uint32_t first,
                        const std::function<void(Value, const SharedBlock&)>& multiply) const {
  const Shapes shapes(pass_.schedule, DType::F32);
  const SharedBlock panel = streamed_[0].reshaped(shapes.panel);
  const Value feature = pass_.schedule.held < pass_.features ? pass_.first_feature : u32(0);
  const uint32_t count = shapes.exchange.columns / panel.rows();
  Feed panels(panel, pass_.schedule, [&](Value number) {
    return streamed_source(side, head_, first_column_ + first + number * panel.rows(), feature);
  });
  loop(count, [&](Value number) {
    panels.start(number), panels.finish(number);
    barrier();
    multiply(number * panel.rows(), panel);
    barrier();
  });
}

const std::vector<SharedBlock>& Blocks::show_kept(Value row) const {
  barrier();
  for (uint32_t side = 0; side < count_products(pass_.kind); ++side)
    load(streamed_[side], kept_source(static_cast<Side>(side), row, u32(0)));
  barrier();
  return streamed_;
}

}  // namespace anygpu::kernels
