#pragma once

#include "torch/operands.h"

namespace anygpu::backend {

// Reads or writes `table` at offsets that come from data: at each place of `shape`, the offset is
// sum(place * strides) plus each index times its stride. An index out of range touches nothing, and makes the
// next synchronisation raise an error that names `op`.
class Lookup {
 public:
  enum class Combine : uint8_t { Assign, Add, Multiply, Max, Min };

  Lookup(const char* op, Tensor table, Dims shape, Dims strides);
  // `table` along `dim`, by `index`, over the shape of `shaped`.
  Lookup(const char* op, const Tensor& table, int64_t dim, const Tensor& shaped, const Operand& index);

  // `dim` is for the error. `wraps` lets negative indices count from the end.
  Lookup& by(const Operand& index, int64_t dim, int64_t size, int64_t stride, bool wraps = false);
  void gather(const View& output) const;
  // Of several assignments to one element the last holds, as on the CPU. Sums and products of float32 come in
  // any order, unless PyTorch is in its deterministic mode.
  void scatter(const Operand& values, Combine combine) const;

 private:
  struct Index {
    Operand operand, fault;
    int64_t size, stride;
    bool wraps;
  };

  Operands located() const;
  // The same for an array with one slot for each offset that the places along `axes` can reach.
  Operands located_densely(AxisSet axes, int64_t& slots) const;
  bool assign_last(const Operand& values, AxisSet axes) const;
  void scatter_in_order(const Operand& values, Combine combine, AxisSet axes) const;

  const char* op_;
  Tensor table_;
  Dims shape_, strides_;
  c10::SmallVector<Index, 2> indices_;
};

// A vector's view, laid along one of `rank` axes.
Operand along_axis(const Tensor& vector, size_t rank, size_t axis);
// The strides, with that of `axis` made zero.
Dims strides_without(const Tensor& tensor, int64_t axis);

}  // namespace anygpu::backend
