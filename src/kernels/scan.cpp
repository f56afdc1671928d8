#include "kernels/scan.h"

#include <bit>

#include "kernels/fold.h"
#include "lang/group.h"

namespace anygpu::kernels {
namespace {

// `lanes` threads walk a segment of a line together, each taking `width` neighbours a step.
struct Plan {
  uint32_t width, lanes;
  int64_t segments, steps;
};

struct Scan {
  const Dims& shape;
  int axis;
  const Operand& input;
  const Reducer& reducer;
  const View& output;
};

// A line of several segments takes two passes: one writes each segment's total to `totals`, and after those
// are scanned, the other starts each segment from the total before it.
enum class Pass : uint8_t { Whole, Totals, Continued };

void run_pass(Launcher& launcher, const Scan& scan, const Plan& plan, Pass pass, const View& totals) {
  Launch launch(launcher, "scan");
  Streams streams;
  const Operands operands = {scan.input};
  const Views views = {scan.output};
  const BoundOperands input(launch, operands, streams);
  const StreamRange output = bind_outputs(launch, views, streams);
  const FoldAxes axes(scan.shape, AxisSet{1} << scan.axis, streams);
  const Walk lines(launch, axes.kept, streams, {});
  const Walk along(launch, axes.folded, streams,
                   {.width = plan.width, .across = &axes.kept, .neighbours = true});
  const Table segment_totals = {
      launch.specialize(pass) == Pass::Whole ? Bound{} : launch.bind(totals, pass == Pass::Totals)};
  const Param lane_bits = launch.param(std::countr_zero(plan.lanes)), steps = launch.count(plan.steps),
              segments = launch.count(plan.segments);
  const Divisor line_count = launch.divisor(lines.chunks());
  const Reducer& reducer = scan.reducer;
  reducer.specialize(launch);
  const auto combine = [&](Value a, Value b) { return reducer.combine({a}, {b})[0]; };

  const int64_t groups = ceil_div(lines.chunks() * plan.segments, kThreads / plan.lanes);
  launch.run(groups, kThreads, product(scan.shape) * bytes_per_element(streams), [&](Value group) {
    const Value lanes = u32(1) << lane_bits, lane = thread_id() & (lanes - 1),
                identity = reducer.identity()[0];
    const auto divided = line_count.divide(group * (u32(kThreads) >> lane_bits) + (thread_id() >> lane_bits));
    const Value segment = divided.first, line = divided.second;
    const Value exists = segment < segments, slot = line * segments + segment;
    const Values bases = lines.offsets(lines.locate(line, origins(streams)), 0);
    Variable carry(identity);
    if (pass == Pass::Continued) when(exists && segment > 0, [&] { carry = segment_totals.load(slot - 1); });
    loop(steps, [&](Value step) {
      const Value item = ((segment * steps + step) << lane_bits) + lane;
      const Chunk chunk = along.locate(item, bases);
      // Elements beyond the line come after all real ones, so they reach no result that is kept.
      std::vector<Values> running = along.load({chunk}, input.range());
      for (size_t i = 0; i < running.size(); ++i) {
        const Value x = input.arguments(running[i])[0];
        running[i] = {i == 0 ? x : combine(running[i - 1][0], x)};
      }
      Variables total(running.back());
      Variable before(Value{carry});
      butterfly(total, 1, lanes, [&](Value distance, const Values& theirs) {
        before = select((lane & distance) != 0, combine(before, theirs[0]), before);
        total[0] = combine(total[0], theirs[0]);
      });
      carry = combine(carry, total[0]);
      if (pass == Pass::Totals) return;
      for (Values& x : running) x = {combine(before, x[0])};
      when(exists && item < along.count(), [&] { along.store(chunk, output, running); });
    });
    if (pass == Pass::Totals) when(exists && lane == 0, [&] { segment_totals.store(slot, carry); });
  });
}

Plan make_plan(const Scan& scan) {
  const Streams streams = {{&scan.input.view, {}}, {&scan.output, {}}};
  const int64_t length = scan.shape[scan.axis], lines = product(scan.shape) / length;
  const uint32_t width = vector_width(streams);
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

}  // namespace

void scan(Launcher& launcher, const Dims& shape, int axis, const Operand& input, const Reducer& reducer,
          const View& output) {
  if (product(shape) == 0) return;
  const Scan whole = {shape, axis, input, reducer, output};
  const Plan plan = make_plan(whole);
  if (plan.segments == 1) return run_pass(launcher, whole, plan, Pass::Whole, {});
  const Dims totals_shape = {product(shape) / shape[axis], plan.segments};
  const Scratch totals(launcher, storage_type(reducer.type), product(totals_shape),
                       row_major_strides(totals_shape));
  run_pass(launcher, whole, plan, Pass::Totals, totals.view);
  scan(launcher, totals_shape, 1, Operand::element(totals.view), reducer, totals.view);
  run_pass(launcher, whole, plan, Pass::Continued, totals.view);
}

}  // namespace anygpu::kernels
