#include "ops/reductions.h"

#include "ops/ranges.h"
#include "ops/sorting.h"

namespace anygpu::ops {
namespace {

bool is_extreme(Pooling pooling) { return pooling == Pooling::Max || pooling == Pooling::Min; }
Value is_winner(Value x, Value extreme) { return is_nan(x) || equal(x, extreme); }

// One line of the data. For the gradient, a state also holds a count: of the extreme's ties, or of a
// product's zeros. That product leaves them out, and is followed by the same pair for NaN.
struct Line {
  Values item(Value i) const {
    const Value x = data.load(base + i * stride), zero = is_zero(x), nan = is_nan(x);
    if (!for_gradient) return {x};
    if (is_extreme(pooling)) return {x, u32(1)};
    return {select(zero, 1, x), convert(zero, Type::U32), select(nan, 1, x), convert(nan, Type::U32)};
  }

  Values merge(const Values& a, const Values& b) const {
    if (!is_extreme(pooling)) {
      if (for_gradient) return {a[0] * b[0], a[1] + b[1], a[2] * b[2], a[3] + b[3]};
      return {pooling == Pooling::Product ? a[0] * b[0] : a[0] + b[0]};
    }
    const Value extreme = pooling == Pooling::Max ? maximum(a[0], b[0]) : minimum(a[0], b[0]);
    if (!for_gradient) return {extreme};
    return {extreme, select(is_winner(a[0], extreme), a[1], 0) + select(is_winner(b[0], extreme), b[1], 0)};
  }

  Values absorb(const Values& state, Value i) const { return merge(state, item(i)); }
  Value is_in_long_range(Value begin, Value end) const { return edges.is_in_long_range(begin, end); }

  Pooling pooling;
  bool for_gradient;
  Table data;
  Input base, stride;
  Edges edges;
};

// For the gradient, the outputs are how many share a segment's. For a product they are how many zeros it has,
// and what the others of a lone zero and of a NaN come to.
void fold_segments(Arrays outputs, const Segments& segments, bool for_gradient) {
  const auto& [pooling, data, edges, axis, given] = segments;
  Domain each(*outputs.begin());
  const Line line = {pooling,
                     for_gradient,
                     each.table(data),
                     each.position(data.strides_without(axis)),
                     each.word(data.stride(axis)),
                     {each, edges}};
  const bool folds = !for_gradient || is_extreme(pooling) || pooling == Pooling::Product;
  const int64_t longest = folds ? data.size(axis) : 1, words = size_of(data.type()) / 4;
  const Pieces pieces(each, line, {axis, data.size(axis), longest, for_gradient ? 2 * words + 2 : words});
  double neutral = pooling == Pooling::Product ? 1 : 0;
  if (is_extreme(pooling)) neutral = pooling == Pooling::Max ? -INFINITY : INFINITY;
  const Input initial = each.add(given.value_or(Number(neutral).as(data.dtype))),
              has_initial = each.flag(given.has_value()), own = each.coordinate(axis),
              size = each.word(data.size(axis));
  const auto fold = [=, check = each.check("segment_reduce: an offset is out of bounds", true)]() -> Values {
    const auto [begin, end] = line.edges.checked(own, size, check);
    const Value length = convert(end - begin, initial.type());
    if (!line.for_gradient) {
      const Value total = pieces.fold(line, {initial}, begin, end)[0];
      return {line.pooling == Pooling::Mean
                  ? select(begin == end && has_initial, total, divide(total, length))
                  : total};
    }
    if (line.pooling == Pooling::Sum) return {like(initial, 1)};
    if (line.pooling == Pooling::Mean) return {length};
    const Values start =
        is_extreme(line.pooling) ? Values{initial, u32(0)} : Values{initial, u32(0), initial, u32(0)};
    const Values state = pieces.fold(line, start, begin, end);
    const Value count = convert(state[1], initial.type());
    if (is_extreme(line.pooling)) return {count};
    return {count, state[0], select(state[3] > 1, nan_like(initial), state[2])};
  };
  each.map(outputs, Function::looping(fold, trips_per_range(longest, each.shape[axis])));
}

// The segment of each place along the axis, or -1.
Array owners_of(const Segments& segments) {
  Array owners = empty(segments.data.launcher(),
                       without_axes(segments.data.shape, axes_from(segments.axis + 1)), DType::I32);
  Domain each(owners);
  const auto find = [edges = Edges(each, segments.edges), place = each.coordinate(segments.axis)] {
    return edges.owner(place);
  };
  each.map({owners}, Function::looping(find, kSearchTrips));
  return owners;
}

// One feature of the bags' members. A state is a value and a number of members; for the maximum, which here
// passes over NaN, also the member that was largest and the one that came first.
struct Members {
  Value feature(Value member) const { return weight.load(member * row_stride + column); }
  Values none() const {
    Values state(pooling == Pooling::Max ? 4 : 2, u32(0));
    state[0] = constant(weight.type(), 0);
    return state;
  }

  Values item(Value i) const { return absorb(none(), i); }

  Values absorb(const Values& state, Value i) const {
    const Value index = convert(indices.load(i), Type::I64), in_range = index >= 0 && index < rows;
    check.fail_if(!in_range);
    const auto with_member = [&]() -> Values {
      const Value member = low(index), x = feature(member);
      if (pooling == Pooling::Max) return merge(state, {x, u32(1), member, member});
      return {factors.exists() ? fma(x, factors.load(i), state[0]) : x + state[0], state[1] + 1};
    };
    return branch(in_range && index != padding, with_member, [&] { return state; });
  }

  Values merge(const Values& a, const Values& b) const {
    if (pooling != Pooling::Max) return {a[0] + b[0], a[1] + b[1]};
    const Value wins = b[1] != 0 && (a[1] == 0 || is_nan(a[0]) || less(a[0], b[0]));
    return {select(wins, b[0], a[0]), a[1] + b[1], select(wins, b[2], a[2]), select(a[1] == 0, b[3], a[3])};
  }

  Value is_in_long_range(Value begin, Value end) const { return edges.is_in_long_range(begin, end); }

  Pooling pooling;
  Table weight, indices, factors;
  Input column, row_stride, rows, padding;
  Check check;
  Edges edges;
};

}  // namespace

void reduce_segments(const Output& out, const Segments& segments) { fold_segments({out}, segments, false); }

void reduce_segments_backward(const Output& out, const Array& grad, const Array& result,
                              const Segments& segments) {
  const Pooling pooling = segments.pooling;
  const Array planes =
      empty(out.launcher(), {pooling == Pooling::Product ? 3 : 1, result.count()}, math_dtype(out.dtype));
  const auto plane = [&](int64_t i) {
    return i < planes.size(0) ? planes.select(0, i).reshape(result.shape) : Array();
  };
  fold_segments({plane(0), plane(1), plane(2)}, segments, true);
  Domain each(out);
  const Input x = each.element(segments.data), owner = each.element(owners_of(segments)),
              base = each.position(result.strides_without(segments.axis)),
              stride = each.word(result.stride(segments.axis)), plane_size = each.word(result.count());
  const Table grads = each.table(grad), results = each.table(result), surveys = each.table(planes);
  each.map({out}, [=] {
    const auto owned = [&] {
      const Value place = base + bitcast(owner, Type::U32) * stride;
      const Value upstream = grads.load(place), count = surveys.load(place), total = results.load(place);
      if (pooling == Pooling::Sum) return upstream;
      if (pooling == Pooling::Mean) return divide(upstream, count);
      // The CPU shares only a positive gradient among tied extremes.
      if (is_extreme(pooling))
        return select(is_winner(x, total), select(upstream > 0, divide(upstream, count), upstream), 0);
      const auto by_others = [&] {
        const Value beside_zero =
            select(count > 1, negate_if(sign_bit(x), total), surveys.load(place + plane_size));
        return upstream * select(is_nan(x), surveys.load(place + 2 * plane_size), beside_zero);
      };
      return choose(is_nan(x) || is_zero(x), by_others, [&] { return divide(upstream * total, x); });
    };
    return choose(owner >= 0, owned, [&] { return like(x, 0); });
  });
}

void embedding_bag(const Output& out, const Output& sizes, const Output& winners, const Bags& bags) {
  const int64_t total = bags.indices.count();
  if (out.size(1) == 0) fill(sizes);
  Domain each(out);
  const Members members = {.pooling = bags.pooling,
                           .weight = each.table(bags.weight),
                           .indices = each.table(bags.indices),
                           .factors = bags.factors.exists() ? each.table(bags.factors) : Table(),
                           .column = each.position({0, bags.weight.stride(1)}),
                           .row_stride = each.word(bags.weight.stride(0)),
                           .rows = each.number(bags.weight.size(0), DType::I64),
                           .padding = each.number(bags.padding, DType::I64),
                           .check = each.check("embedding_bag: an index or an offset is out of bounds", true),
                           .edges = {each, bags.edges}};
  const Pieces pieces(each, members,
                      {0, total, total, size_of(out.type()) / 4 + (bags.pooling == Pooling::Max ? 3 : 1)});
  const Input bag = each.coordinate(0), feature = each.coordinate(1), count = each.word(total);
  const auto fold = [=, counts = each.output_table(sizes)]() -> Values {
    const auto [begin, end] = members.edges.checked(bag, count, members.check);
    const Values state = pieces.fold(members, members.none(), begin, end);
    when(feature == 0, [&] { counts.store(bag, convert(state[1], counts.type())); });
    if (members.pooling == Pooling::Sum) return {state[0]};
    if (members.pooling == Pooling::Mean)
      return {divide(state[0], convert(max(state[1], 1), state[0].type()))};
    // On the CPU, nothing displaces a NaN that comes first.
    const Value first =
        choose(state[1] != 0, [&] { return members.feature(state[3]); }, [&] { return state[0]; });
    return {select(is_nan(first), first, state[0]), select(is_nan(first), state[3], state[2])};
  };
  each.map({out, winners}, Function::looping(fold, trips_per_range(total, out.size(0))));
}

}  // namespace anygpu::ops
