#include "kernels/sliding.h"

#include "kernels/skeletons.h"
#include "kernels/walk.h"
#include "math/bits.h"

namespace anygpu::kernels {
namespace {

// The axes that are written out in a thread's code, and a place among them.
enum Unrolled : uint8_t { kPlace, kTap, kAcross, kRow };
using Step = std::array<uint32_t, 4>;

struct Plan {
  Plan(const Target& target, const Contraction& contraction, const Sliding& sliding)
      : axes{sliding.place, sliding.tap, sliding.across,
             static_cast<size_t>(std::countr_zero(contraction.rows))},
        sums_places(has_axis(contraction.depth, sliding.place)),
        shape(contraction.shape) {
    constexpr int64_t kMostTaps = 11, kMostRows = 4;
    const int64_t sums =
        target.tuning.plain_sums / (is_wide(value_type(contraction.left.view.dtype)) ? 2 : 1);
    const auto size = [&](Unrolled which) { return shape[axes[which]]; };
    extents[kPlace] = ceil_div(size(kPlace), ceil_div(size(kPlace), target.tuning.prefetches ? 8 : 4));
    if (size(kTap) <= kMostTaps) extents[kTap] = size(kTap);
    if (sliding.across != sliding.tap && extents[kTap] * size(kAcross) <= (sums_places ? sums : kMostTaps))
      extents[kAcross] = size(kAcross);
    const int64_t kept = sums_places ? extents[kTap] * extents[kAcross] : 2 * extents[kPlace];
    extents[kRow] = std::clamp<int64_t>(sums / kept, 1, kMostRows);
    while (size(kRow) % extents[kRow] != 0) --extents[kRow];
    overlap = ceil_div(size(kPlace), extents[kPlace]) * extents[kPlace] - size(kPlace);
    for (size_t i = 0; i < axes.size(); ++i) shape[axes[i]] = ceil_div(shape[axes[i]], extents[i]);
  }

  // Every step, with the rows fastest and the axis across slowest.
  std::vector<Step> steps() const {
    std::vector<Step> all;
    for (uint32_t i = 0; i < extents[kPlace] * extents[kTap] * extents[kAcross] * extents[kRow]; ++i) {
      Step& step = all.emplace_back();
      uint32_t rest = i;
      for (const Unrolled which : {kRow, kTap, kPlace, kAcross})
        step[which] = std::exchange(rest, rest / extents[which]) % extents[which];
    }
    return all;
  }
  // The step of the sum that a step adds to.
  Step sum_of(Step step) const {
    if (sums_places) return {0, step[kTap], step[kAcross], step[kRow]};
    return {step[kPlace], 0, 0, step[kRow]};
  }

  std::array<size_t, 4> axes;
  bool sums_places;  // as a weight's gradient does
  Dims shape;        // of what is left to threads and loops
  Step extents = {1, 1, 1, 1};
  uint32_t overlap;  // the last strip starts this many places early, so that it stays inside
};

// The depth is shared among `lanes` neighbouring threads, and cut into `splits`. Each has its own output.
struct Shares {
  int64_t lanes = 1, splits = 1, split_stride = 0;
};

// A contraction's views as streams over the plan's shape, with their strides along the unrolled axes.
class Strips {
 public:
  Strips(Launch& launch, const Contraction& contraction, const Plan& plan)
      : plan_(plan), finish_(contraction.finish.operands) {
    const auto add = [&](const View& view, const Bound& bound) {
      streams.push_back({&views_.emplace_back(view), bound});
    };
    add(contraction.right.view, launch.bind(contraction.right.view, false));
    add(contraction.left.view, launch.bind(contraction.left.view, false));
    add(contraction.output, launch.bind(contraction.output, true));
    Dims places(plan.shape.size(), 0);
    places[plan.axes[kPlace]] = 1;
    add({.strides = places}, {.offset = launch.param(plan.extents[kPlace])});
    place_count_ = launch.count(contraction.shape[plan.axes[kPlace]]);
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
      for (size_t i = 0; i < plan.axes.size(); ++i) {
        int64_t& stride = view->strides[plan.axes[i]];
        if (launch.specialize(stride != 0 && plan.extents[i] > 1)) strides[i] = launch.param(stride);
        stride *= plan.extents[i];
      }
    }
  }

  // Moves the last strip back, and returns by how many places.
  Value keep_inside(Values& offsets) const {
    if (plan_.overlap == 0) return u32(0);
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

  const Plan& plan_;
  std::deque<View> views_;
  Operands finish_;
  std::optional<BoundOperands> operands_;
  std::vector<std::array<std::optional<Param>, 4>> strides_;
  SmallVector<Param, 3> limits_;
  Param place_count_;
};

AxisList ordered(const Contraction& contraction, const Plan& plan, AxisSet axes) {
  return order_axes(plan.shape, axes, {{&contraction.right.view, {}}, {&contraction.left.view, {}}});
}

void run(Launcher& launcher, const Contraction& contraction, const Sliding& sliding, const Plan& plan,
         const Shares& shares) {
  Launch launch(launcher, "contract by strips");
  for (const uint32_t extent : plan.extents) launch.specialize(extent);
  launch.specialize(plan.sums_places);
  launch.specialize(plan.overlap);
  launch.specialize(sliding.step);
  launch.specialize(sliding.dilation);
  const Strips strips(launch, contraction, plan);
  contraction.finish.function.specialize(launch);
  const Indexer kept(launch, {plan.shape, ordered(contraction, plan, ~contraction.depth), strips.streams}),
      depth(launch, {plan.shape, ordered(contraction, plan, contraction.depth), strips.streams});
  const int64_t threads = shares.lanes * kept.count() * shares.splits,
                trips = ceil_div(depth.count(), shares.lanes * shares.splits);
  const Divisor kept_count = launch.divisor(kept.count());
  const Param thread_count = launch.count(threads), depth_count = launch.count(depth.count()),
              lane_bits = launch.param(std::countr_zero<uint64_t>(shares.lanes)),
              span = launch.count(trips * shares.lanes), split_stride = launch.param(shares.split_stride);
  launch.repeat(trips);

  launch.run(ceil_div(threads, kThreads), kThreads, product(contraction.shape), [&](Value group) {
    const Value thread = group * kThreads + thread_id(), lanes = u32(1) << lane_bits,
                lane = thread & (lanes - 1);
    const Quotient own = kept_count.divide(thread >> lane_bits);
    when(thread < thread_count, [&] {
      Values bases = kept.advance(origins(strips.streams), own.rest);
      const Value repeated = plan.sums_places ? u32(0) : strips.keep_inside(bases);
      std::map<Step, Variable> sums;
      for (const Step& step : plan.steps())
        sums.try_emplace(plan.sum_of(step), constant(value_type(contraction.left.view.dtype), 0));
      loop(own.whole * span + lane, min(own.whole * span + span, depth_count), lanes, [&](Value item) {
        Values offsets = depth.advance(bases, item);
        const Value counted = plan.sums_places ? strips.keep_inside(offsets) : u32(0);
        std::map<Step, Value> of_left, running;
        std::map<std::pair<int64_t, uint32_t>, Value> of_right;
        for (const Step& step : plan.steps()) {
          const Step in_left = plan.sums_places ? Step{step[kPlace], 0, 0, step[kRow]}
                                                : Step{0, step[kTap], step[kAcross], step[kRow]};
          Value &a = of_left[in_left], &sum = running[plan.sum_of(step)],
                &b = of_right[{step[kPlace] * sliding.step + step[kTap] * sliding.dilation, step[kAcross]}];
          if (a.is_literal()) a = strips.left(offsets, step);
          if (b.is_literal()) b = strips.right(offsets, step);
          if (sum.is_literal()) sum = sums.at(plan.sum_of(step));
          const bool may_repeat = plan.sums_places && step[kPlace] < plan.overlap;
          sum = may_repeat ? select(step[kPlace] < counted, sum, fma(a, b, sum)) : fma(a, b, sum);
        }
        for (const auto& [step, sum] : running) sums.at(step) = sum;
      });
      for (const auto& entry : sums) {
        const auto store = [&] {
          strips.store(bases, entry.first, contraction.finish.function, entry.second,
                       own.whole * split_stride + lane);
        };
        !plan.sums_places&& entry.first[kPlace] < plan.overlap ? when(entry.first[kPlace] >= repeated, store)
                                                               : store();
      }
    });
  });
}

Shares share_depth(const Target& target, const Contraction& contraction, const Plan& plan) {
  constexpr int64_t kThreadsPerCore = 1024, kLanes = 32, kFewestTrips = 4, kMostTripsOfSums = 512;
  const int64_t kept = product(without_axes(plan.shape, contraction.depth)),
                depth = product(plan.shape) / kept;
  // The left factor does not slide, so its strides say which axis is fastest.
  const AxisList fastest =
      order_axes(plan.shape, contraction.depth | ~contraction.columns, {{&contraction.left.view, {}}});
  const bool is_inner =
      plan.sums_places && depth >= kLanes * kFewestTrips && has_axis(contraction.depth, fastest[0]);
  const int64_t lanes = is_inner ? kLanes : 1, trips = ceil_div(depth, lanes);
  const int64_t fewest = plan.sums_places ? kFewestTrips : 8 * kFewestTrips;
  return {lanes, std::max(ceil_div(trips, kMostTripsOfSums),
                          std::min(kThreadsPerCore * target.cores / (kept * lanes), trips / fewest))};
}

}  // namespace

void contract_by_strips(Launcher& launcher, const Contraction& contraction, const Sliding& sliding) {
  if (product(contraction.shape) == 0) return contract(launcher, contraction);
  const Plan plan(launcher.target(), contraction, sliding);
  Shares shares = share_depth(launcher.target(), contraction, plan);
  if (shares.lanes * shares.splits == 1) return run(launcher, contraction, sliding, plan, shares);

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
  sum.shape[lane_axis] = shares.lanes;
  sum.shape[split_axis] = shares.splits;
  AxisList order = {lane_axis};
  for (const int axis : ordered(contraction, plan, ~contraction.depth)) order.push_back(axis);
  for (int axis = 0; axis < std::ssize(sum.shape); ++axis) {
    if (plan.shape[axis] == 1 && !has_axis(contraction.depth, axis)) order.push_back(axis);
  }
  order.push_back(split_axis);
  const Scratch partial(launcher, storage_type(type), product(sum.shape), dense_strides(sum.shape, order));
  Contraction parts = contraction;
  parts.finish = {};
  parts.output = partial.view;
  shares.split_stride = std::exchange(parts.output.strides[split_axis], 0);
  parts.output.strides[lane_axis] = 0;
  run(launcher, parts, sliding, plan, shares);
  sum.element.operands.push_back(Operand::element(partial.view));
  reduce(launcher, sum);
}

}  // namespace anygpu::kernels
