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

  // `wraps` lets negative indices count from the end.
  Lookup& by(const Operand& index, int64_t size, int64_t stride, bool wraps = false);
  void gather(const View& output) const;
  void scatter(const Operand& values, Combine combine) const;

 private:
  Operands operands(Operands first) const;

  const char* op_;
  Tensor table_;
  Dims shape_, strides_;
  Operands indices_;
};

// A vector's view, laid along one of `rank` axes.
Operand along_axis(const Tensor& vector, size_t rank, size_t axis);
// The strides, with that of `axis` made zero.
Dims strides_without(const Tensor& tensor, int64_t axis);

}  // namespace anygpu::backend
