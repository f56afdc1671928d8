#include <ATen/native/SegmentReduce.h>
#include <ATen/ops/_segment_reduce_backward_native.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/segment_reduce_native.h>
#include <ATen/ops/zeros_like.h>

#include "kernels/map.h"
#include "math/arithmetic.h"
#include "torch/registry.h"

// torch.segment_reduce: one thread folds each segment.
namespace anygpu::backend {
namespace {

using at::native::ReductionType;
using Initial = const std::optional<Scalar>&;

// The operands that `segment_operands` gives.
struct Segment {
  explicit Segment(Arguments& arguments)
      : type(static_cast<ReductionType>(arguments.next().option)),
        data(arguments.next().table),
        base(arguments.next()),
        stride(arguments.next()),
        initial(arguments.next()) {
    const Value first = arguments.next(), last = arguments.next(), size = arguments.next();
    const Value sound = first >= 0 && first <= last && last <= size;
    arguments.next().fail_if(!sound);
    begin = low(first);
    count = select(sound, low(last - first), 0);
  }

  void for_each(const std::function<void(Value offset, Value x)>& visit) const {
    loop(count, [&](Value i) { visit(base + (begin + i) * stride, data.load(base + (begin + i) * stride)); });
  }

  ReductionType type;
  Table data;
  Value base, stride, initial, begin, count;
};

Value fold_segment(Arguments& arguments) {
  const Segment segment(arguments);
  const Value has_initial = arguments.next();
  Variable total(segment.initial);
  segment.for_each([&](Value, Value x) {
    switch (segment.type) {
      case ReductionType::MAX: return total = math::maximum(total, x), void();
      case ReductionType::MIN: return total = math::minimum(total, x), void();
      default: total = segment.type == ReductionType::PROD ? total * x : total + x;
    }
  });
  if (segment.type != ReductionType::MEAN) return total;
  return select(segment.count == 0 && has_initial, total,
                math::divide(total, convert(segment.count, segment.initial.type())));
}

void spread_gradient(Arguments& arguments) {
  const Segment segment(arguments);
  const Table& out = arguments.next().table;
  const Value grad = arguments.next(), result = arguments.next();
  const bool is_extreme = segment.type == ReductionType::MAX || segment.type == ReductionType::MIN;
  const auto is_winner = [&](Value x) { return math::is_nan(x) || math::equal(x, result); };
  Variable sharers(segment.type == ReductionType::MEAN ? segment.count : u32(is_extreme ? 0 : 1));
  if (is_extreme)
    segment.for_each([&](Value, Value x) { sharers = sharers + convert(is_winner(x), Type::U32); });
  const Value share = math::divide(grad, convert(sharers, grad.type()));
  segment.for_each([&](Value own, Value x) {
    // The CPU shares only a positive gradient among tied extremes.
    if (is_extreme) return out.store(own, select(is_winner(x), select(grad > 0, share, grad), 0));
    if (segment.type != ReductionType::PROD) return out.store(own, share);
    const auto without_own = [&] {
      Variable others(segment.initial);
      segment.for_each([&](Value offset, Value y) { others = others * select(offset == own, 1, y); });
      return grad * others;
    };
    out.store(own, choose(math::is_nan(x) || math::is_zero(x), without_own,
                          [&] { return math::divide(grad * result, x); }));
  });
}

Operands segment_operands(ReductionType type, const Tensor& data, const Tensor& offsets, int64_t axis,
                          Initial initial) {
  expect(is_in(kFloat, data.scalar_type()) && offsets.sizes().slice(0, axis) == data.sizes().slice(0, axis));
  Dims strides = to_dims(data.strides());
  strides[axis] = 0;
  const auto edge = [&](int64_t first) {
    Operand operand = element(offsets.narrow(axis, first, offsets.size(axis) - 1), axis + 1, at::kLong);
    while (operand.view.strides.size() < strides.size()) operand.view.strides.push_back(0);
    return operand;
  };
  double neutral = type == ReductionType::PROD ? 1 : 0;
  if (type == ReductionType::MAX || type == ReductionType::MIN)
    neutral = type == ReductionType::MAX ? -INFINITY : INFINITY;
  return {Operand::option(static_cast<int>(type)),
          table(data),
          Operand::position(strides),
          Operand::word(data.stride(axis)),
          scalar(initial.value_or(neutral), data.scalar_type()),
          edge(0),
          edge(1),
          scalar(data.size(axis), at::kLong),
          queue_of(data).fault("segment_reduce: an offset is out of bounds", true)};
}

// PyTorch passes contiguous tensors to these.
Tensor reduce_segments(ReductionType type, const Tensor& data, const Tensor& offsets, int64_t axis,
                       Initial initial) {
  at::DimVector sizes(data.sizes());
  sizes[axis] = offsets.size(axis) - 1;
  Tensor out = empty(sizes, data.options());
  map_into(out, fold_segment,
           segment_operands(type, data, offsets, axis, initial) +
               Operands{scalar(initial.has_value(), at::kBool)});
  return out;
}

Tensor reduce_segments_backward(const Tensor& grad, const Tensor& result, const Tensor& data,
                                ReductionType type, const Tensor& offsets, int64_t axis, Initial initial) {
  expect(grad.sizes() == result.sizes() && result.size(axis) == offsets.size(axis) - 1);
  Tensor out = at::zeros_like(data);
  map(queue_of(data), to_dims(result.sizes()), {},
      {spread_gradient, segment_operands(type, data, offsets, axis, initial) +
                            Operands{output_table(out), element(grad), element(result)}});
  return out;
}

Tensor offsets_from(const Tensor& lengths) { return at::constant_pad_nd(lengths.cumsum(-1), {1, 0}); }

}  // namespace

ANYGPU_OPERATORS {
  namespace native = at::native;
  using T = const Tensor&;
  implement_stub(native::_segment_reduce_offsets_stub, reduce_segments);
  implement_stub(native::_segment_reduce_offsets_backward_stub, reduce_segments_backward);
  implement_stub(native::_segment_reduce_lengths_stub,
                 [](ReductionType type, T data, T lengths, int64_t axis, Initial initial) {
                   return reduce_segments(type, data, offsets_from(lengths), axis, initial);
                 });
  implement_stub(native::_segment_reduce_lengths_backward_stub,
                 [](T grad, T result, T data, ReductionType type, T lengths, int64_t axis, Initial initial) {
                   return reduce_segments_backward(grad, result, data, type, offsets_from(lengths), axis,
                                                   initial);
                 });
  implement("segment_reduce", native::segment_reduce_kernel);
  implement("_segment_reduce_backward", native::_segment_reduce_backward_kernel);
}

}  // namespace anygpu::backend
