#include "kernels/rows.h"

#include "kernels/fold.h"
#include "kernels/map.h"

namespace anygpu::kernels {
namespace {

// One launch for each stage, with the results in scratch memory. This suits any layout, and few long rows.
void run_apart(Launcher& launcher, const RowProgram& program, const AxisList& kept_order) {
  const Dims rows = without_axes(program.shape, program.axes);
  Operands operands = program.operands, row_operands = program.operands;
  for (Operand& operand : row_operands) {
    if (operand.is_walked()) operand = Operand::option(0);
  }
  std::vector<Scratch> results;
  for (const RowProgram::Stage& stage : program.stages) {
    Reduction reduction = {program.shape,
                           program.axes,
                           {stage.element, operands},
                           stage.reducer,
                           {stage.finish, row_operands},
                           {}};
    for (int i = 0; i < stage.reducer.count; ++i) {
      const View view = results
                            .emplace_back(launcher, storage_type(stage.reducer.type), product(rows),
                                          dense_strides(rows, kept_order))
                            .view;
      reduction.outputs.push_back(view);
      row_operands.push_back(operands.push_back(Operand::element(view)));
    }
    reduce(launcher, reduction);
  }
  if (!program.outputs.empty()) map(launcher, program.shape, program.outputs, {program.element, operands});
  for (const auto& [result, output] : program.statistics)
    map(launcher, rows, {output}, {{}, {Operand::element(results[result].view)}});
}

}  // namespace

void run_rows(Launcher& launcher, const RowProgram& program) {
  const int64_t rows = product(without_axes(program.shape, program.axes));
  if (rows == 0) return;
  Launch launch(launcher, "rows");
  Streams streams;
  const BoundOperands operands(launch, program.operands, streams);
  const StreamRange outputs = bind_outputs(launch, program.outputs, streams);
  const uint32_t width = vector_width(launcher.target(), streams);
  const int64_t work = product(program.shape) * bytes_per_element(streams),
                length = product(program.shape) / rows;
  Views statistic_views;
  for (const RowProgram::Statistic& statistic : program.statistics) {
    launch.specialize(statistic.result);
    statistic_views.push_back(statistic.output);
  }
  const StreamRange statistics = bind_outputs(launch, statistic_views, streams);

  // Each pass reads the row again, from the cache.
  const FoldAxes axes(program.shape, program.axes, streams);
  const bool too_long = length > (rows < 512 ? 1 << 14 : 1 << 20);
  if (!axes.is_inner() || too_long) return run_apart(launcher, program, axes.kept_order);

  const FoldPlan plan(launcher.target(), axes, width, false);
  const Fold fold(launch, axes, plan, streams);
  launch.specialize(program.stages.size());
  for (const RowProgram::Stage& stage : program.stages) {
    stage.element.specialize(launch);
    stage.reducer.specialize(launch);
    stage.finish.specialize(launch);
  }
  program.element.specialize(launch);

  launch.run(fold.groups(), kThreads, work, [&](Value group) {
    const Fold::Place place = fold.place(group);
    Values results;
    for (const RowProgram::Stage& stage : program.stages) {
      const auto lift = [&](const Values& walked) {
        return stage.reducer.lift(stage.element(operands.arguments(walked, results)));
      };
      Values known = results;
      for (const Value x : stage.reducer.result(fold.fold(place, stage.reducer, operands.range(), lift)[0]))
        known.push_back(x);
      for (const Value x : stage.finish(operands.arguments({}, known))) results.push_back(x);
    }
    if (outputs.count > 0) {
      fold.sweep(place, operands.range(), outputs,
                 [&](const Values& walked) { return program.element(operands.arguments(walked, results)); });
    }
    Values kept;
    for (const RowProgram::Statistic& statistic : program.statistics)
      kept.push_back(results[statistic.result]);
    when(place.exists && place.lane == 0, [&] { fold.kept().store(place.kept, statistics, {kept}); });
  });
}

}  // namespace anygpu::kernels
