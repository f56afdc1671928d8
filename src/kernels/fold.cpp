#include "kernels/fold.h"

#include "lang/group.h"

namespace anygpu::kernels {
namespace {

int64_t chunk_count(const Layout& layout, uint32_t width) {
  return layout.sizes[0] == 0 ? 0
                              : product(layout.sizes) / layout.sizes[0] * ceil_div(layout.sizes[0], width);
}

uint32_t power_of_two_above(int64_t n, uint32_t limit) {
  return std::bit_ceil(static_cast<uint32_t>(std::clamp<int64_t>(n, 1, limit)));
}

}  // namespace

FoldAxes::FoldAxes(const Dims& shape, AxisSet folded, const Streams& streams)
    : kept_order(order_axes(shape, ~folded, streams)),
      folded_order(order_axes(shape, folded, streams)),
      kept(shape, kept_order, streams),
      folded(shape, folded_order, streams) {}

FoldAxes::FoldAxes(const Dims& shape, const FoldAxes& model, const Streams& streams)
    : kept_order(model.kept_order),
      folded_order(model.folded_order),
      kept(shape, kept_order, streams),
      folded(shape, folded_order, streams) {}

bool FoldAxes::is_inner() const {
  if (kept.sizes[0] == 1 || folded.sizes[0] == 1) return kept.sizes[0] == 1;
  for (size_t i = 0; i < kept.strides.size(); ++i) {
    const int64_t along = std::abs(folded.strides[i][0]), across = std::abs(kept.strides[i][0]);
    if (along != 0 && across != 0) return along <= across;
  }
  return true;
}

FoldSchedule::FoldSchedule(const Target& target, const FoldAxes& axes, uint32_t width, bool may_split,
                           int64_t trips)
    : inner(axes.is_inner()), width(width) {
  const int64_t kept = chunk_count(axes.kept, inner ? 1 : width),
                folded = chunk_count(axes.folded, inner ? width : 1);
  const bool short_rows = inner && folded <= 2 && kept >= kBusyThreads / 16;
  const uint32_t in_flight = target.tuning.has_spare_registers ? 4 : 2;
  // An element that takes many loads has enough on their way.
  unroll = short_rows || trips >= 8 || target.is_web || !target.has(kVectors) ? 1 : in_flight;
  const uint32_t useful = power_of_two_above(ceil_div(folded, unroll), kThreads);
  if (inner) {
    // Fewer lanes spend less on combining, but under 32 they read short runs of memory.
    lanes = short_rows
                ? 1
                : std::min(useful, std::max(32U, power_of_two_above(kBusyThreads * 8 / kept, kThreads)));
  } else {
    lanes = std::min(
        {useful, power_of_two_above(kBusyThreads / kept, kThreads), kThreads / power_of_two_above(kept, 32)});
  }
  const int64_t kept_groups = ceil_div(kept, kThreads / lanes),
                steps = ceil_div(folded, int64_t{lanes} * unroll);
  if (!may_split || steps == 0) return;
  // A long chain of additions loses precision, and a short one is not worth a second pass.
  constexpr int64_t kLongestChain = 256;
  constexpr int64_t kShortestChain = 4;
  const int64_t wanted = kBusyThreads * 2 / (kept_groups * kThreads);
  splits = std::max(ceil_div(steps, kLongestChain), std::min(wanted, steps / kShortestChain));
  splits = ceil_div(steps, ceil_div(steps, splits));
}

Fold::Fold(Launch& launch, const FoldAxes& axes, const FoldSchedule& schedule, const Streams& streams)
    : schedule_(schedule),
      streams_(streams),
      kept_(launch, axes.kept, streams,
            {.width = schedule.inner ? 1 : schedule.width, .across = &axes.folded}),
      folded_(launch, axes.folded, streams,
              {.width = schedule.inner ? schedule.width : 1,
               .across = &axes.kept,
               .lanes = schedule.folded_lanes}),
      lane_bits_(launch.param(std::countr_zero(schedule.lanes))),
      steps_(launch.count(ceil_div(folded_.chunks(), schedule.splits * schedule.lanes * schedule.unroll))) {
  const int64_t kept_groups = ceil_div(kept_.chunks(), kThreads / schedule.lanes);
  kept_groups_ = launch.divisor(kept_groups);
  groups_ = kept_groups * schedule.splits;
  launch.repeat(ceil_div(folded_.chunks(), schedule.splits * schedule.lanes * schedule.unroll));
  launch.specialize(schedule.inner);
  launch.specialize(schedule.unroll);
}

Fold::Place Fold::place(Value group) const {
  const Value slot_bits = std::countr_zero(kThreads) - lane_bits_,
              fast_bits = schedule_.inner ? lane_bits_ : slot_bits;
  const Value fast = thread_id() & ((u32(1) << fast_bits) - 1), slow = thread_id() >> fast_bits;
  const auto [split, kept_group] = kept_groups_.divide(group);
  const Value item = (kept_group << slot_bits) + (schedule_.inner ? slow : fast);
  return {schedule_.inner ? fast : slow, split, item < kept_.count(), kept_.locate(item, origins(streams_))};
}

void Fold::for_each_step(const Place& place, StreamRange inputs,
                         const std::function<void(const Step&)>& visit) const {
  const Values bases = schedule_.inner ? kept_.offsets(place.kept, 0) : place.kept.bases;
  loop(place.split * steps_, (place.split + 1) * steps_, 1, [&](Value index) {
    Step step;
    for (uint32_t i = 0; i < schedule_.unroll; ++i) {
      const Value item = ((index * schedule_.unroll + i) << lane_bits_) + place.lane;
      const Chunk chunk = folded_.locate(item, bases);
      step.chunks.push_back(schedule_.inner ? chunk : Chunk{folded_.offsets(chunk, 0), place.kept.index});
      step.exist.push_back(item < folded_.count());
    }
    step.loaded = (schedule_.inner ? folded_ : kept_).load(step.chunks, inputs);
    visit(step);
  });
}

std::vector<Values> Fold::fold(const Place& place, const Reducer& reducer, StreamRange inputs,
                               const Element& lift) const {
  const size_t size = reducer.state_types().size();
  Values identities;
  for (uint32_t lane = 0; lane < kept_.width(); ++lane) {
    for (const Value x : reducer.identity()) identities.push_back(x);
  }
  Variables totals(identities);
  const auto state_of = [&](const Values& flat, size_t lane) {
    return Values(&flat[lane * size], &flat[lane * size] + size);
  };
  const auto absorb = [&](size_t lane, const Values& state) {
    const Values total = reducer.combine(state_of(totals, lane), state);
    for (size_t i = 0; i < size; ++i) totals[lane * size + i] = total[i];
  };

  for_each_step(place, inputs, [&](const Step& step) {
    // A step's elements are combined among themselves first, which shortens the chain of roundings.
    std::vector<Values> partial(kept_.width());
    for (size_t i = 0; i < step.loaded.size(); ++i) {
      const size_t chunk = i / schedule_.width, lane = i % schedule_.width;
      Values state = lift(step.loaded[i]);
      if (!reducer.is_idempotent()) {
        const Value counts = schedule_.inner ? step.exist[chunk] && folded_.inside(step.chunks[chunk], lane)
                                             : step.exist[chunk];
        for (size_t j = 0; j < size; ++j) state[j] = select(counts, state[j], identities[j]);
      }
      Values& sum = partial[schedule_.inner ? 0 : lane];
      sum = sum.empty() ? state : reducer.combine(sum, state);
    }
    for (size_t lane = 0; lane < partial.size(); ++lane) absorb(lane, partial[lane]);
  });

  const Value first = schedule_.inner ? u32(1) : u32(kThreads) >> lane_bits_;
  butterfly(totals, first, first << lane_bits_, [&](Value, const Values& theirs) {
    for (uint32_t lane = 0; lane < kept_.width(); ++lane) absorb(lane, state_of(theirs, lane));
  });
  std::vector<Values> states;
  for (uint32_t lane = 0; lane < kept_.width(); ++lane) states.push_back(state_of(totals, lane));
  return states;
}

void Fold::sweep(const Place& place, StreamRange inputs, StreamRange outputs, const Element& element) const {
  for_each_step(place, inputs, [&](const Step& step) {
    for (size_t chunk = 0; chunk < step.chunks.size(); ++chunk) {
      when(place.exists && step.exist[chunk], [&] {
        std::vector<Values> results;
        for (uint32_t lane = 0; lane < schedule_.width; ++lane)
          results.push_back(element(step.loaded[chunk * schedule_.width + lane]));
        folded_.store(step.chunks[chunk], outputs, results);
      });
    }
  });
}

}  // namespace anygpu::kernels
