#include "kernels/skeletons.h"

#include "kernels/fold.h"
#include "lang/group.h"
#include "math/soft_double.h"

namespace anygpu::kernels {
namespace {

// `lanes` threads walk a segment of a line together, each taking `width` neighbours a step.
struct ScanSchedule {
  uint32_t width, lanes;
  int64_t segments, steps;
};

// A line of several segments takes two passes: one writes each segment's state to `totals`, and after those
// are scanned, the other starts each segment from the state before it.
enum class Pass : uint8_t { Whole, Totals, Continued };

// A running sum of floats must never move against its term, as it could if neighbours were rounded along
// different paths: searches and sampling rely on that. So wherever two runs are joined, the first one's last
// sum is added to each sum of the second.
bool is_monotonic(const Reducer& reducer) {
  return reducer.kind == Reducer::Kind::WideSum ||
         (reducer.kind == Reducer::Kind::Sum && is_float(real_type(reducer.type)));
}

Value sum_of(const Reducer& reducer, Value a, Value b) { return reducer.combine({a}, {b})[0]; }

// `start + local`, for a segment whose local sums end at `total`. The next segment starts from `end`, which
// was rounded along another path, so each sum is kept on the side of `end` that `local` is of `total`.
Value within_segment(const Reducer& reducer, Value local, Value start, Value end, Value total) {
  if (is_complex(local.type())) {
    return complex(within_segment(reducer, real(local), real(start), real(end), real(total)),
                   within_segment(reducer, imag(local), imag(start), imag(end), imag(total)));
  }
  const Value sum = sum_of(reducer, start, local),
              is_finite = is_float(end.type()) ? math::is_finite(end) : math::soft_double::is_finite(end);
  return select(!is_finite || (local < total && sum < end) || (local > total && sum > end), sum, end);
}

// Joins the running states of all lanes, after `carry`, and returns their total.
Values join_lanes(const Reducer& reducer, std::vector<Values>& running, const Values& carry, Value lane,
                  Value lanes) {
  Variables total(running.back()), before(carry);
  butterfly(total, 1, lanes, [&](Value distance, const Values& theirs) {
    when((lane & distance) != 0, [&] { before = reducer.combine(before, theirs); });
    total = reducer.combine(total, theirs);
  });
  for (Values& state : running) state = reducer.combine(before, state);
  return total;
}

// The same for a monotonic sum.
Values join_sums(const Reducer& reducer, std::vector<Values>& running, Value carry, Value lane, Value lanes) {
  Values own;
  for (const Values& state : running) own.push_back(state[0]);
  Variables total(running.back()), sums(own);
  butterfly(total, 1, lanes, [&](Value distance, const Values& theirs) {
    const Value earlier = select((lane & distance) != 0, theirs[0], 0);
    for (size_t i = 0; i < own.size(); ++i) sums[i] = sum_of(reducer, earlier, sums[i]);
    total[0] = sum_of(reducer, theirs[0], total[0]);
  });
  for (size_t i = 0; i < own.size(); ++i) running[i] = {sum_of(reducer, carry, sums[i])};
  return total;
}

// With `of_states`, the inputs and outputs are the reducer's states. To continue a monotonic sum, `totals`
// has the scanned totals and then the plain ones.
void run_pass(Launcher& launcher, const Scan& scan, bool of_states, const ScanSchedule& schedule, Pass pass,
              const Views& totals) {
  Launch launch(launcher, "scan");
  Streams streams;
  const BoundOperands input(launch, scan.inputs, streams);
  const StreamRange output = bind_outputs(launch, scan.outputs, streams);
  const FoldAxes axes(scan.shape, AxisSet{1} << scan.axis, streams);
  const Walk lines(launch, axes.kept, streams, {});
  const Walk along(launch, axes.folded, streams,
                   {.width = schedule.width, .across = &axes.kept, .lanes = Walk::Lanes::Neighbours});
  launch.specialize(pass);
  launch.specialize(of_states);
  SmallVector<Bound, 4> states;
  for (const View& view : totals) states.push_back(launch.bind(view, pass == Pass::Totals));
  const Param lane_bits = launch.param(std::countr_zero(schedule.lanes)),
              steps = launch.count(schedule.steps), segments = launch.count(schedule.segments);
  const Divisor line_count = launch.divisor(lines.chunks());
  const Reducer& reducer = scan.reducer;
  launch.specialize(reducer);
  scan.finish.specialize(launch);
  const auto lift = [&](const Values& loaded) {
    return of_states ? loaded : reducer.lift(Function().call(input.arguments(loaded)));
  };
  const auto finish = [&](const Values& state) {
    if (of_states) return state;
    return scan.finish.call({.handed = reducer.result(state)});
  };

  launch.repeat(schedule.steps);
  const int64_t groups = ceil_div(lines.chunks() * schedule.segments, kThreads / schedule.lanes);
  launch.run(groups, kThreads, product(scan.shape) * bytes_per_element(streams), [&](Value group) {
    const Value lanes = u32(1) << lane_bits, lane = thread_id() & (lanes - 1);
    const auto divided = line_count.divide(group * (u32(kThreads) >> lane_bits) + (thread_id() >> lane_bits));
    const Value segment = divided.whole, line = divided.rest;
    const Value exists = segment < segments, slot = line * segments + segment;
    const Values bases = lines.offsets(lines.locate(line, origins(streams)), 0);
    Variables carry(reducer.identity());
    const bool monotonic = is_monotonic(reducer), bounded = monotonic && pass == Pass::Continued;
    Value start, end, segment_total;
    if (bounded) {
      const Value own = select(exists, slot, 0), is_first = !exists || segment == 0;
      start = select(is_first, 0, states[0].load(select(is_first, 0, slot - 1)));
      end = states[0].load(own);
      segment_total = states[1].load(own);
    } else if (pass == Pass::Continued) {
      when(exists && segment > 0, [&] {
        for (size_t i = 0; i < states.size(); ++i) carry[i] = states[i].load(slot - 1);
      });
    }
    loop(steps, [&](Value step) {
      const Value item = ((segment * steps + step) << lane_bits) + lane;
      const Chunk chunk = along.locate(item, bases);
      // Elements beyond the line come after all real ones, so they reach no result that is kept.
      std::vector<Values> running = along.load({chunk}, input.range());
      for (size_t i = 0; i < running.size(); ++i)
        running[i] = i == 0 ? lift(running[i]) : reducer.combine(running[i - 1], lift(running[i]));
      const Values total = monotonic ? join_sums(reducer, running, carry[0], lane, lanes)
                                     : join_lanes(reducer, running, carry, lane, lanes);
      carry = reducer.combine(carry, total);
      if (pass == Pass::Totals) return;
      for (Values& state : running)
        state =
            finish(bounded ? Values{within_segment(reducer, state[0], start, end, segment_total)} : state);
      when(exists && item < along.count(), [&] { along.store(chunk, output, running); });
    });
    if (pass != Pass::Totals) return;
    when(exists && lane == 0, [&] {
      for (size_t i = 0; i < states.size(); ++i) states[i].store(slot, carry[i]);
    });
  });
}

ScanSchedule choose_schedule(const Target& target, const Scan& scan) {
  const Streams streams = {{&scan.inputs[0].view, {}}, {&scan.outputs.back(), {}}};
  const int64_t length = scan.shape[scan.axis], lines = product(scan.shape) / length;
  if (scan.in_order) return {1, 1, 1, length};
  const uint32_t width = vector_width(target, streams);
  const int64_t chunks = ceil_div(length, width), wanted = std::max<int64_t>(32, kBusyThreads / lines);
  const bool inner = FoldAxes(scan.shape, AxisSet{1} << scan.axis, streams).is_inner();
  const uint32_t lanes =
      inner ? std::bit_ceil(static_cast<uint32_t>(std::min<int64_t>({chunks, wanted, kThreads}))) : 1;
  const int64_t steps = ceil_div(chunks, lanes);
  // Segments take two launches more, which only many steps make up for.
  constexpr int64_t kFewestSteps = 32, kShortest = 4, kLongest = 1024;
  const int64_t most = steps < kFewestSteps ? 1 : steps / kShortest;
  const int64_t segments =
      std::max(ceil_div(steps, kLongest), std::min(kBusyThreads / (lines * lanes), most));
  const int64_t segment_steps = ceil_div(steps, segments);
  return {width, lanes, ceil_div(steps, segment_steps), segment_steps};
}

void run(Launcher& launcher, const Scan& scan, bool of_states) {
  const ScanSchedule schedule = choose_schedule(launcher.target(), scan);
  if (schedule.segments == 1) return run_pass(launcher, scan, of_states, schedule, Pass::Whole, {});
  Scan totals = {.shape = {product(scan.shape) / scan.shape[scan.axis], schedule.segments},
                 .axis = 1,
                 .reducer = scan.reducer};
  std::deque<Scratch> memory;
  const auto scratch = [&](Type type) {
    return memory
        .emplace_back(launcher, storage_type(type), product(totals.shape), row_major_strides(totals.shape))
        .view;
  };
  Views plain;
  for (const Type type : scan.reducer.state_types())
    totals.inputs.push_back(Operand::element(plain.push_back(scratch(type))));
  const bool monotonic = is_monotonic(scan.reducer);
  totals.outputs = monotonic ? Views{scratch(scan.reducer.type)} : plain;
  run_pass(launcher, scan, of_states, schedule, Pass::Totals, plain);
  run(launcher, totals, true);
  run_pass(launcher, scan, of_states, schedule, Pass::Continued,
           monotonic ? Views{totals.outputs[0], plain[0]} : plain);
}

}  // namespace

void scan(Launcher& launcher, const Scan& scan) {
  if (product(scan.shape) > 0) run(launcher, scan, false);
}

}  // namespace anygpu::kernels
