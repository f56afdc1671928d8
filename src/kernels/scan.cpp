#include "kernels/scan.h"

#include <bit>
#include <deque>

#include "kernels/fold.h"
#include "lang/group.h"

namespace anygpu::kernels {
namespace {

// `lanes` threads walk a segment of a line together, each taking `width` neighbours a step.
struct Plan {
  uint32_t width, lanes;
  int64_t segments, steps;
};

// A line of several segments takes two passes: one writes each segment's state to `totals`, and after those
// are scanned, the other starts each segment from the state before it.
enum class Pass : uint8_t { Whole, Totals, Continued };

// With `of_states`, the inputs and outputs are the reducer's states.
void run_pass(Launcher& launcher, const Scan& scan, bool of_states, const Plan& plan, Pass pass,
              const Views& totals) {
  Launch launch(launcher, "scan");
  Streams streams;
  const BoundOperands input(launch, scan.inputs, streams);
  const StreamRange output = bind_outputs(launch, scan.outputs, streams);
  const FoldAxes axes(scan.shape, AxisSet{1} << scan.axis, streams);
  const Walk lines(launch, axes.kept, streams, {});
  const Walk along(launch, axes.folded, streams,
                   {.width = plan.width, .across = &axes.kept, .lanes = Walk::Lanes::Neighbours});
  launch.specialize(pass);
  launch.specialize(of_states);
  SmallVector<Table, 4> states;
  for (const View& view : totals) states.push_back({launch.bind(view, pass == Pass::Totals)});
  const Param lane_bits = launch.param(std::countr_zero(plan.lanes)), steps = launch.count(plan.steps),
              segments = launch.count(plan.segments);
  const Divisor line_count = launch.divisor(lines.chunks());
  const Reducer& reducer = scan.reducer;
  reducer.specialize(launch);
  scan.finish.specialize(launch);
  const auto lift = [&](const Values& loaded) {
    return of_states ? loaded : reducer.lift(Function()(input.arguments(loaded)));
  };
  const auto finish = [&](const Values& state) {
    if (of_states) return state;
    std::vector<Argument> results;
    for (const Value x : reducer.result(state)) results.push_back({.value = x});
    return scan.finish(Arguments(results));
  };

  const int64_t groups = ceil_div(lines.chunks() * plan.segments, kThreads / plan.lanes);
  launch.run(groups, kThreads, product(scan.shape) * bytes_per_element(streams), [&](Value group) {
    const Value lanes = u32(1) << lane_bits, lane = thread_id() & (lanes - 1);
    const auto divided = line_count.divide(group * (u32(kThreads) >> lane_bits) + (thread_id() >> lane_bits));
    const Value segment = divided.first, line = divided.second;
    const Value exists = segment < segments, slot = line * segments + segment;
    const Values bases = lines.offsets(lines.locate(line, origins(streams)), 0);
    Variables carry(reducer.identity());
    if (pass == Pass::Continued) {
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
      Variables total(running.back()), before(Values{carry});
      butterfly(total, 1, lanes, [&](Value distance, const Values& theirs) {
        when((lane & distance) != 0, [&] { before = reducer.combine(before, theirs); });
        total = reducer.combine(total, theirs);
      });
      carry = reducer.combine(carry, total);
      if (pass == Pass::Totals) return;
      for (Values& state : running) state = finish(reducer.combine(before, state));
      when(exists && item < along.count(), [&] { along.store(chunk, output, running); });
    });
    if (pass != Pass::Totals) return;
    when(exists && lane == 0, [&] {
      for (size_t i = 0; i < states.size(); ++i) states[i].store(slot, carry[i]);
    });
  });
}

Plan make_plan(const Target& target, const Scan& scan) {
  const Streams streams = {{&scan.inputs[0].view, {}}, {&scan.outputs.back(), {}}};
  const int64_t length = scan.shape[scan.axis], lines = product(scan.shape) / length;
  if (scan.in_order) return {1, 1, 1, length};
  const uint32_t width = vector_width(target, streams);
  const int64_t chunks = ceil_div(length, width), wanted = std::max<int64_t>(32, kBusyThreads / lines);
  const bool inner = FoldAxes(scan.shape, AxisSet{1} << scan.axis, streams).is_inner();
  const uint32_t lanes =
      inner ? std::bit_ceil(static_cast<uint32_t>(std::min<int64_t>({chunks, wanted, kThreads}))) : 1;
  const int64_t steps = ceil_div(chunks, lanes);
  constexpr int64_t kShortest = 16, kLongest = 1024;
  const int64_t segments =
      std::max(ceil_div(steps, kLongest), std::min(kBusyThreads / 2 / (lines * lanes), steps / kShortest));
  const int64_t segment_steps = ceil_div(steps, segments);
  return {width, lanes, ceil_div(steps, segment_steps), segment_steps};
}

void run(Launcher& launcher, const Scan& scan, bool of_states) {
  const Plan plan = make_plan(launcher.target(), scan);
  if (plan.segments == 1) return run_pass(launcher, scan, of_states, plan, Pass::Whole, {});
  Scan totals = {.shape = {product(scan.shape) / scan.shape[scan.axis], plan.segments},
                 .axis = 1,
                 .reducer = scan.reducer};
  std::deque<Scratch> memory;
  for (const Type type : scan.reducer.state_types()) {
    memory.emplace_back(launcher, storage_type(type), product(totals.shape), row_major_strides(totals.shape));
    totals.inputs.push_back(Operand::element(totals.outputs.push_back(memory.back().view)));
  }
  run_pass(launcher, scan, of_states, plan, Pass::Totals, totals.outputs);
  run(launcher, totals, true);
  run_pass(launcher, scan, of_states, plan, Pass::Continued, totals.outputs);
}

}  // namespace

void scan(Launcher& launcher, const Scan& scan) {
  if (product(scan.shape) > 0) run(launcher, scan, false);
}

}  // namespace anygpu::kernels
