#include "kernels/contract/kernels.h"
#include "kernels/skeletons.h"
#include "kernels/walk.h"
#include "math/bits.h"

// Convolutions with too few rows for tiles, such as depthwise ones.
namespace anygpu::kernels {
namespace {

// The axes that are written out in a thread's code, and a place among them.
enum Unrolled : uint8_t { kPlace, kTap, kAcross, kRow };
using Step = std::array<uint32_t, 4>;

// What one thread has of the axes.
struct Strip {
  Strip(const Contraction& contraction, const ByStrips& schedule)
      : sliding(contraction.sliding.value()),
        axes{sliding.place, sliding.tap, sliding.across,
             static_cast<uint64_t>(std::countr_zero(contraction.rows))},
        sums_places(has_axis(contraction.depth, sliding.place)),
        shape(contraction.shape),
        extents{schedule.places, schedule.taps, schedule.across, schedule.rows},
        overlap(ceil_div(shape[sliding.place], schedule.places) * schedule.places - shape[sliding.place]) {
    for (size_t i = 0; i < axes.size(); ++i) shape[axes[i]] = ceil_div(shape[axes[i]], extents[i]);
  }

  // Every step, with the rows fastest and the axis across slowest.
  std::vector<Step> steps() const {
    std::vector<Step> all;
    for (uint32_t across = 0; across < extents[kAcross]; ++across) {
      for (uint32_t place = 0; place < extents[kPlace]; ++place) {
        for (uint32_t tap = 0; tap < extents[kTap]; ++tap) {
          for (uint32_t row = 0; row < extents[kRow]; ++row) all.push_back({place, tap, across, row});
        }
      }
    }
    return all;
  }
  // The step of the sum that a step adds to.
  Step sum_of(Step step) const {
    if (sums_places) return {0, step[kTap], step[kAcross], step[kRow]};
    return {step[kPlace], 0, 0, step[kRow]};
  }

  Sliding sliding;
  std::array<uint64_t, 4> axes;
  bool sums_places;  // as a weight's gradient does
  Dims shape;        // of what is left to threads and loops
  Step extents;
  uint32_t overlap;  // the last strip starts this many places early, so that it stays inside
};

// A contraction's views as streams over the strips' shape, with their strides along the unrolled axes.
class StripOperands {
 public:
  StripOperands(Launch& launch, const Contraction& contraction, const Strip& strip)
      : strip_(strip), finish_(contraction.finish.operands) {
    const auto add = [&](const View& view, const Bound& bound) {
      streams.push_back({&views_.emplace_back(view), bound});
    };
    add(contraction.right.view, launch.bind(contraction.right.view, false));
    add(contraction.left.view, launch.bind(contraction.left.view, false));
    add(contraction.output, launch.bind(contraction.output, true));
    Dims places(strip.shape.size(), 0);
    places[strip.axes[kPlace]] = 1;
    add({.strides = places}, {.offset = launch.param(strip.extents[kPlace])});
    place_count_ = launch.count(contraction.shape[strip.axes[kPlace]]);
    launch.specialize(contraction.right.bounds.size());
    for (const Bounds& bounds : contraction.right.bounds) {
      add({.strides = bounds.strides}, {.offset = launch.param(bounds.offset)});
      limits_.push_back(launch.count(bounds.size));
    }
    operands_.emplace(launch, finish_, streams);
    std::vector<View*> all;
    for (View& view : views_) all.push_back(&view);
    for (Operand& operand : finish_) {
      if (operand.is_walked()) all.push_back(&operand.view);
    }
    for (View* view : all) {
      auto& strides = strides_.emplace_back();
      for (size_t i = 0; i < strip.axes.size(); ++i) {
        int64_t& stride = view->strides[strip.axes[i]];
        if (launch.specialize(stride != 0 && strip.extents[i] > 1)) strides[i] = launch.param(stride);
        stride *= strip.extents[i];
      }
    }
  }

  // Moves the last strip back, and returns by how many places.
  Value keep_inside(Values& offsets) const {
    if (strip_.overlap == 0) return u32(0);
    const Value back = max(offsets[kStripEnd], place_count_) - place_count_;
    for (size_t i = 0; i < offsets.size(); ++i) {
      if (const std::optional<Param>& stride = strides_[i][kPlace]) offsets[i] = offsets[i] - back * *stride;
    }
    return back;
  }

  Value left(const Values& offsets, const Step& step) const {
    return streams[kLeft].bound.buffer.load(at(offsets, kLeft, step));
  }

  Value right(const Values& offsets, const Step& step) const {
    Value valid = constant(Type::Bool, 1);
    for (size_t i = 0; i < limits_.size(); ++i)
      valid = valid && at(offsets, kFirstBounds + i, step) < limits_[i];
    return select(valid, streams[kRight].bound.buffer.load(select(valid, at(offsets, kRight, step), 0)), 0);
  }

  void store(const Values& offsets, const Step& step, const Function& finish, Value sum, Value shift) const {
    Values walked;
    for (size_t i = operands_.value().range().first; i < streams.size(); ++i)
      walked.push_back(streams[i].bound.buffer.load(at(offsets, i, step)));
    const Buffer& output = streams[kOutput].bound.buffer;
    output.store(at(offsets, kOutput, step) + shift,
                 math::cast(finish.call(operands_.value().arguments(walked, {sum}))[0], output.dtype));
  }

  Streams streams;

 private:
  enum : uint8_t { kRight, kLeft, kOutput, kStripEnd, kFirstBounds };

  Value at(const Values& offsets, size_t stream, const Step& step) const {
    Value offset = offsets[stream];
    for (const Unrolled which : {kPlace, kTap, kRow, kAcross}) {
      if (const std::optional<Param>& stride = strides_[stream][which])
        offset = offset + *stride * step[which];
    }
    return offset;
  }

  const Strip& strip_;
  std::deque<View> views_;
  Operands finish_;
  std::optional<BoundOperands> operands_;
  std::vector<std::array<std::optional<Param>, 4>> strides_;
  SmallVector<Param, 3> limits_;
  Param place_count_;
};

AxisList ordered(const Contraction& contraction, const Strip& strip, AxisSet axes) {
  return order_axes(strip.shape, axes, {{&contraction.right.view, {}}, {&contraction.left.view, {}}});
}

// Each lane and each split has its own output, and those of splits are `stride_of_splits` apart.
void multiply_strips(Launcher& launcher, const Contraction& contraction, const ByStrips& schedule,
                     const Strip& strip, int64_t stride_of_splits) {
  const Sliding& sliding = strip.sliding;
  Launch launch(launcher, "contract by strips");
  launch.specialize(strip.extents);
  launch.specialize(strip.sums_places);
  launch.specialize(strip.overlap);
  launch.specialize(sliding.step);
  launch.specialize(sliding.dilation);
  const StripOperands operands(launch, contraction, strip);
  contraction.finish.function.specialize(launch);
  const Indexer kept(launch,
                     {strip.shape, ordered(contraction, strip, ~contraction.depth), operands.streams}),
      depth(launch, {strip.shape, ordered(contraction, strip, contraction.depth), operands.streams});
  const int64_t threads = kept.count() * schedule.lanes * schedule.splits,
                trips = ceil_div(depth.count(), int64_t{schedule.lanes} * schedule.splits);
  const Divisor kept_count = launch.divisor(kept.count());
  const Param thread_count = launch.count(threads), depth_count = launch.count(depth.count()),
              lane_bits = launch.param(std::countr_zero<uint64_t>(schedule.lanes)),
              span = launch.count(trips * schedule.lanes), split_stride = launch.param(stride_of_splits);
  launch.repeat(trips);

  launch.run(ceil_div(threads, kThreads), kThreads, product(contraction.shape), [&](Value group) {
    const Value thread = group * kThreads + thread_id(), lanes = u32(1) << lane_bits,
                lane = thread & (lanes - 1);
    const Quotient own = kept_count.divide(thread >> lane_bits);
    when(thread < thread_count, [&] {
      Values bases = kept.advance(origins(operands.streams), own.rest);
      const Value repeated = strip.sums_places ? u32(0) : operands.keep_inside(bases);
      std::map<Step, Variable> sums;
      for (const Step& step : strip.steps())
        sums.try_emplace(strip.sum_of(step), constant(value_type(contraction.left.view.dtype), 0));
      loop(own.whole * span + lane, min(own.whole * span + span, depth_count), lanes, [&](Value item) {
        Values offsets = depth.advance(bases, item);
        const Value counted = strip.sums_places ? operands.keep_inside(offsets) : u32(0);
        std::map<Step, Value> of_left, running;
        std::map<std::pair<int64_t, uint32_t>, Value> of_right;
        for (const Step& step : strip.steps()) {
          const Step in_left = strip.sums_places ? Step{step[kPlace], 0, 0, step[kRow]}
                                                 : Step{0, step[kTap], step[kAcross], step[kRow]};
          Value &a = of_left[in_left], &sum = running[strip.sum_of(step)],
                &b = of_right[{step[kPlace] * sliding.step + step[kTap] * sliding.dilation, step[kAcross]}];
          if (a.is_literal()) a = operands.left(offsets, step);
          if (b.is_literal()) b = operands.right(offsets, step);
          if (sum.is_literal()) sum = sums.at(strip.sum_of(step));
          const bool may_repeat = strip.sums_places && step[kPlace] < strip.overlap;
          sum = may_repeat ? select(step[kPlace] < counted, sum, fma(a, b, sum)) : fma(a, b, sum);
        }
        for (const auto& [step, sum] : running) sums.at(step) = sum;
      });
      for (const auto& entry : sums) {
        const auto store = [&] {
          operands.store(bases, entry.first, contraction.finish.function, entry.second,
                         own.whole * split_stride + lane);
        };
        const bool may_repeat = !strip.sums_places && entry.first[kPlace] < strip.overlap;
        may_repeat ? when(entry.first[kPlace] >= repeated, store) : store();
      }
    });
  });
}

}  // namespace

Dims shape_in_strips(const Contraction& contraction, const ByStrips& schedule) {
  return Strip(contraction, schedule).shape;
}

void run_schedule(Launcher& launcher, const Contraction& contraction, const ByStrips& schedule) {
  const Strip strip(contraction, schedule);
  if (schedule.lanes * schedule.splits == 1)
    return multiply_strips(launcher, contraction, schedule, strip, 0);

  // Two of the summed axes stand for the lanes and the splits.
  const Type type = value_type(contraction.left.view.dtype);
  const int lane_axis = std::countr_zero(contraction.depth),
            split_axis = std::countr_zero(contraction.depth - only_axis(lane_axis));
  Reduction sum = {without_axes(contraction.shape, contraction.depth),
                   contraction.depth,
                   {},
                   {.type = type},
                   contraction.finish,
                   {contraction.output}};
  sum.shape[lane_axis] = schedule.lanes;
  sum.shape[split_axis] = schedule.splits;
  AxisList order = {lane_axis};
  for (const int axis : ordered(contraction, strip, ~contraction.depth)) order.push_back(axis);
  for (int axis = 0; axis < std::ssize(sum.shape); ++axis) {
    if (strip.shape[axis] == 1 && !has_axis(contraction.depth, axis)) order.push_back(axis);
  }
  order.push_back(split_axis);
  const Scratch partial(launcher, storage_type(type), product(sum.shape), dense_strides(sum.shape, order));
  Contraction parts = contraction;
  parts.finish = {};
  parts.output = partial.view;
  const int64_t split_stride = std::exchange(parts.output.strides[split_axis], 0);
  parts.output.strides[lane_axis] = 0;
  multiply_strips(launcher, parts, schedule, strip, split_stride);
  sum.element.operands.push_back(Operand::element(partial.view));
  reduce(launcher, sum);
}

}  // namespace anygpu::kernels
