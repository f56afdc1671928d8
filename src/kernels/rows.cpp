#include "kernels/fold.h"
#include "kernels/skeletons.h"

namespace anygpu::kernels {
namespace {

// One launch for each stage, with the results in scratch memory. This suits any layout, and few long rows.
void run_apart(Launcher& launcher, const RowProgram& program, const AxisList& kept_order) {
  const Dims rows = without_axes(program.shape, program.axes);
  Operands operands = program.operands, row_operands = program.operands;
  SmallVector<size_t, 6> placeholders;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].kind == Operand::Kind::Placeholder) placeholders.push_back(i);
    if (operands[i].is_walked()) row_operands[i] = {};
  }
  std::vector<Scratch> memory;
  Views results;
  // A statistic that needs no cast is its own scratch memory.
  const auto place_for = [&](size_t result, DType dtype) {
    for (const RowStatistic& statistic : program.statistics) {
      if (statistic.result == result && statistic.output.dtype == dtype) return statistic.output;
    }
    return memory.emplace_back(launcher, dtype, product(rows), dense_strides(rows, kept_order)).view;
  };
  for (const RowStage& stage : program.stages) {
    Reduction reduction = {program.shape, program.axes, {stage.element, operands}, stage.reducer};
    reduction.finish = {stage.finish, row_operands};
    for (size_t i = 0; i < stage.results; ++i) {
      const size_t slot = placeholders[results.size()];
      const View view = results.push_back(place_for(results.size(), storage_type(stage.reducer.type)));
      reduction.outputs.push_back(view);
      row_operands[slot] = operands[slot] = Operand::element(view);
    }
    reduce(launcher, reduction);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if ((program.unread >> i & 1) != 0) operands[placeholders[i]] = {};
  }
  if (!program.outputs.empty()) map(launcher, program.shape, program.outputs, {program.element, operands});
  for (const auto& [result, output] : program.statistics) {
    if (output.storage != results[result].storage)
      map(launcher, rows, {output}, {{}, {Operand::element(results[result])}});
  }
}

Streams streams_of(const Operands& operands, const RowProgram& program) {
  Streams streams;
  for (const Operand& operand : operands) {
    if (operand.is_walked()) streams.push_back({&operand.view, {}});
  }
  for (const View& output : program.outputs) streams.push_back({&output, {}});
  return streams;
}

// Everything that decides which elements meet when.
struct Order {
  Order(const Target& target, const RowProgram& program)
      : streams(streams_of(program.model != nullptr ? *program.model : program.operands, program)),
        width(vector_width(target, streams)),
        axes(program.shape, program.axes, with_statistics(streams, program)) {}

  static Streams& with_statistics(Streams& streams, const RowProgram& program) {
    for (const RowStatistic& statistic : program.statistics) streams.push_back({&statistic.output, {}});
    return streams;
  }
  bool is_aligned() const {
    return Walk::is_aligned(axes.folded, streams, {.width = width, .across = &axes.kept});
  }
  // Each pass reads the row again, from the cache.
  bool is_one_launch() const {
    return axes.is_inner() &&
           product(axes.folded.sizes) <= (product(axes.kept.sizes) < 512 ? 1 << 14 : 1 << 20);
  }

  Streams streams;
  uint32_t width;
  FoldAxes axes;
};

void run_together(Launcher& launcher, const RowProgram& program, const Order& order) {
  Launch launch(launcher, "rows");
  Streams streams;
  const BoundOperands operands(launch, program.operands, streams);
  const StreamRange outputs = bind_outputs(launch, program.outputs, streams);
  const int64_t work = product(program.shape) * bytes_per_element(streams);
  Views statistic_views;
  for (const RowStatistic& statistic : program.statistics) {
    launch.specialize(statistic.result);
    statistic_views.push_back(statistic.output);
  }
  const StreamRange statistics = bind_outputs(launch, statistic_views, streams);
  FoldSchedule schedule(launcher.target(), order.axes, order.width, false);
  if (program.model != nullptr)
    schedule.folded_lanes = order.is_aligned() ? Walk::Lanes::Neighbours : Walk::Lanes::Spread;
  const Fold fold(launch, FoldAxes(program.shape, order.axes, streams), schedule, streams);
  launch.specialize(program.stages.size());
  for (const RowStage& stage : program.stages) {
    stage.element.specialize(launch);
    launch.specialize(stage.reducer);
    stage.finish.specialize(launch);
    launch.specialize(stage.results);
  }
  program.element.specialize(launch);

  launch.run(fold.groups(), kThreads, work, [&](Value group) {
    const Fold::Place place = fold.place(group);
    Values results;
    for (const RowStage& stage : program.stages) {
      const auto lift = [&](const Values& walked) {
        return stage.reducer.lift(stage.element.call(operands.arguments(walked, {}, results)));
      };
      const Values totals = stage.reducer.result(fold.fold(place, stage.reducer, operands.range(), lift)[0]);
      const Values made = stage.finish.call(operands.arguments({}, totals, results));
      results.insert(results.end(), made.begin(), made.begin() + stage.results);
    }
    if (outputs.count > 0) {
      fold.sweep(place, operands.range(), outputs, [&](const Values& walked) {
        return program.element.call(operands.arguments(walked, {}, results));
      });
    }
    Values kept;
    for (const RowStatistic& statistic : program.statistics) kept.push_back(results[statistic.result]);
    when(place.exists && place.lane == 0, [&] { fold.kept().store(place.kept, statistics, {kept}); });
  });
}

}  // namespace

bool is_one_launch(const Target& target, const RowProgram& program) {
  const Order order(target, program);
  if (!order.is_one_launch()) return false;
  Streams own = streams_of(program.operands, program);
  const int64_t line =
      FoldAxes(program.shape, order.axes, Order::with_statistics(own, program)).folded.sizes[0];
  return line == order.axes.folded.sizes[0] || (order.is_aligned() && line % order.width == 0);
}

void run_rows(Launcher& launcher, const RowProgram& program) {
  if (product(without_axes(program.shape, program.axes)) == 0 || launcher.defer(program)) return;
  const Order order(launcher.target(), program);
  if (!order.is_one_launch()) return run_apart(launcher, program, order.axes.kept_order);
  planned(launcher, Signature("rows", program), [&](Launcher& to) { run_together(to, program, order); });
}

}  // namespace anygpu::kernels
