#include "kernels/layout.h"

namespace anygpu::kernels {

AxisList order_axes(const Dims& shape, AxisSet chosen, const Streams& streams) {
  const auto faster = [&](int a, int b) {
    for (const Stream& stream : streams) {
      const int64_t first = std::abs(stream.view->strides[a]), second = std::abs(stream.view->strides[b]);
      if (stream.in_memory() && first != 0 && second != 0 && first != second) return first < second;
    }
    return false;
  };
  // An insertion sort, which unlike std::sort tolerates streams that disagree.
  AxisList axes;
  for (int axis = static_cast<int>(shape.size()) - 1; axis >= 0; --axis) {
    if (shape[axis] == 1 || (chosen >> axis & 1) == 0) continue;
    axes.push_back(axis);
    for (size_t i = axes.size() - 1; i > 0 && faster(axes[i], axes[i - 1]); --i)
      std::swap(axes[i], axes[i - 1]);
  }
  return axes;
}

Layout::Layout(const Dims& shape, const AxisList& axes, const Streams& streams) {
  for (size_t i = 0; i < streams.size(); ++i) strides.push_back({});
  for (const int axis : axes) {
    bool merges = !sizes.empty();
    for (size_t i = 0; merges && i < streams.size(); ++i)
      merges = streams[i].view->strides[axis] == strides[i].back() * sizes.back();
    if (merges) {
      sizes.back() *= shape[axis];
      continue;
    }
    sizes.push_back(shape[axis]);
    for (size_t i = 0; i < streams.size(); ++i) strides[i].push_back(streams[i].view->strides[axis]);
  }
  if (!sizes.empty()) return;
  // Any stride would do; with 1, single elements share the kernels of dense tensors.
  sizes.push_back(1);
  for (Dims& stream : strides) stream.push_back(1);
}

bool Layout::steps_by(size_t i, int64_t width, size_t first_axis) const {
  for (size_t axis = first_axis; axis < rank(); ++axis) {
    if (sizes[axis] > 1 && strides[i][axis] % width != 0) return false;
  }
  return true;
}

Indexer::Indexer(Launch& launch, const Layout& layout, AxisSet skipped) {
  AxisList axes;
  for (size_t axis = 0; axis < layout.rank(); ++axis) {
    if ((skipped >> axis & 1) == 0) axes.push_back(static_cast<int>(axis));
  }
  rank_ = launch.specialize(axes.size());
  strides_ = {static_cast<uint32_t>(launch.parameters().size())};
  for (const int axis : axes) {
    count_ *= layout.sizes[axis];
    for (const Dims& stream : layout.strides) launch.param(stream[axis]);
  }
  for (size_t i = 0; i + 1 < rank_; ++i) sizes_.push_back(launch.divisor(layout.sizes[axes[i]]));
}

Values Indexer::advance(Values offsets, Value index) const {
  uint32_t slot = strides_.slot;
  for (size_t axis = 0; axis < rank_; ++axis) {
    const auto [outer, place] = axis + 1 < rank_ ? sizes_[axis].divide(index) : Quotient{.rest = index};
    index = outer;
    for (Value& offset : offsets) offset = offset + place * parameter(slot++);
  }
  return offsets;
}

Values origins(const Streams& streams) {
  Values offsets;
  for (const Stream& stream : streams) offsets.push_back(stream.bound.offset);
  return offsets;
}

Dims dense_strides(const Dims& shape, const AxisList& axes) {
  Dims strides(shape.size(), 0);
  int64_t stride = 1;
  for (const int axis : axes) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return strides;
}

}  // namespace anygpu::kernels
