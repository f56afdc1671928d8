#include "kernels/fold.h"
#include "kernels/skeletons.h"

namespace anygpu::kernels {
namespace {

// Whether a pass starts from elements or states, and ends with results or states.
struct Ends {
  bool lifts, finishes;
};

Streams walked(const Operands& operands, Streams streams = {}) {
  for (const Operand& operand : operands) {
    if (operand.is_walked()) streams.push_back({&operand.view, {}});
  }
  return streams;
}

Streams streams_of(const Operands& element, const Reduction& reduction) {
  Streams streams = walked(reduction.finish.operands, walked(element));
  for (const View& output : reduction.outputs) streams.push_back({&output, {}});
  return streams;
}

uint32_t width_for(const Target& target, const Operands& operands) {
  const bool has_tables =
      std::ranges::any_of(operands, [](const Operand& one) { return one.kind == Operand::Kind::Table; });
  return has_tables ? 1 : vector_width(target, walked(operands));
}

// Everything that decides which elements meet when.
struct Order {
  Order(const Target& target, const Reduction& reduction)
      : deciding(reduction.model != nullptr ? *reduction.model : reduction.element.operands),
        streams(streams_of(deciding, reduction)),
        axes(reduction.shape, reduction.axes, streams),
        schedule(target, axes, width_for(target, deciding), true, reduction.element.function.trips()) {
    if (reduction.model == nullptr) return;
    const bool aligned =
        Walk::is_aligned(axes.folded, streams, {.width = schedule.width, .across = &axes.kept});
    schedule.folded_lanes = aligned ? Walk::Lanes::Neighbours : Walk::Lanes::Spread;
  }

  const Operands& deciding;
  Streams streams;
  FoldAxes axes;
  FoldSchedule schedule;
};

// With several splits, the outputs are arrays of states, `split_stride` apart.
void run_pass(Launcher& launcher, const Reduction& reduction, const Order& order, Ends ends,
              int64_t split_stride) {
  Launch launch(launcher, "reduce");
  Streams streams;
  const BoundOperands inputs(launch, reduction.element.operands, streams);
  const int64_t work =
      product(reduction.shape) * bytes_per_element(streams, reduction.element.function.trips());
  const BoundOperands finish(launch, reduction.finish.operands, streams);
  const StreamRange outputs = bind_outputs(launch, reduction.outputs, streams);
  const Fold fold(launch, FoldAxes(reduction.shape, order.axes, streams), order.schedule, streams);
  const Reducer& reducer = reduction.reducer;
  launch.specialize(reducer);
  reduction.element.function.specialize(launch);
  reduction.finish.function.specialize(launch);
  launch.specialize(ends.lifts);
  launch.specialize(ends.finishes);
  const Param stride = launch.param(split_stride);

  launch.run(fold.groups(), kThreads, work, [&](Value group) {
    Fold::Place place = fold.place(group);
    std::vector<Values> lanes = fold.fold(place, reducer, inputs.range(), [&](const Values& walked) {
      const Values element = reduction.element.function.call(inputs.arguments(walked));
      return ends.lifts ? reducer.lift(element) : element;
    });
    when(place.exists && place.lane == 0, [&] {
      if (ends.finishes) {
        const std::vector<Values> walked = fold.kept().load({place.kept}, finish.range());
        for (size_t i = 0; i < lanes.size(); ++i)
          lanes[i] = reduction.finish.function.call(finish.arguments(walked[i], reducer.result(lanes[i])));
      }
      for (size_t i = outputs.first; i < streams.size(); ++i)
        place.kept.bases[i] = place.kept.bases[i] + place.split * stride;
      fold.kept().store(place.kept, outputs, lanes);
    });
  });
}

void reduce_from(Launcher& launcher, const Reduction& reduction, bool lifts) {
  const Order order(launcher.target(), reduction);
  const FoldAxes& axes = order.axes;
  const FoldSchedule& schedule = order.schedule;
  if (schedule.splits == 1) return run_pass(launcher, reduction, order, {lifts, true}, 0);

  // Each split leaves its states in scratch memory, and a second reduction folds those.
  const int64_t kept = product(axes.kept.sizes), stride = kept == 1 ? 1 : ceil_div(kept, 8) * 8;
  const int split_axis = std::countr_zero(reduction.axes);
  Reduction first = {reduction.shape, reduction.axes, reduction.element, reduction.reducer, {}, {}};
  Reduction second = reduction;
  second.shape = without_axes(reduction.shape, reduction.axes);
  second.element = {}, second.model = nullptr;
  second.shape[split_axis] = schedule.splits;
  std::vector<Scratch> states;
  for (const Type type : reduction.reducer.state_types()) {
    states.emplace_back(launcher, storage_type(type), stride * schedule.splits,
                        dense_strides(reduction.shape, axes.kept_order));
    View view = states.back().view;
    first.outputs.push_back(view);
    view.strides[split_axis] = stride;
    second.element.operands.push_back(Operand::element(view));
  }
  run_pass(launcher, first, order, {lifts, false}, stride);
  reduce_from(launcher, second, false);
}

}  // namespace

Dims without_axes(Dims shape, AxisSet axes) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (has_axis(axes, axis)) shape[axis] = 1;
  }
  return shape;
}

bool follows_model(const Target& target, const Reduction& reduction) {
  const Order order(target, reduction);
  if (!order.schedule.inner) return true;
  // Chunks must hold the same elements, though the lines that they are cut from may differ.
  const int64_t line =
      FoldAxes(reduction.shape, order.axes, streams_of(reduction.element.operands, reduction))
          .folded.sizes[0];
  const int64_t model_line = order.axes.folded.sizes[0];
  return line == model_line || (order.schedule.folded_lanes == Walk::Lanes::Neighbours &&
                                line % order.schedule.width == 0 && model_line % order.schedule.width == 0);
}

void reduce(Launcher& launcher, const Reduction& reduction) {
  if (product(without_axes(reduction.shape, reduction.axes)) == 0 || launcher.defer(reduction)) return;
  planned(launcher, Signature("reduce", reduction), [&](Launcher& to) { reduce_from(to, reduction, true); });
}

}  // namespace anygpu::kernels
