#pragma once

#include "torch/operands.h"

namespace anygpu::backend {

// The order of a sort, in which NaN is the largest.
Value precedes(Value a, Value b);
// The first place in [begin, end) where `is_before` fails. It must hold for a prefix.
Value partition_point(Value begin, Value end, const std::function<Value(Value)>& is_before);

struct Sorted {
  Tensor values, indices;  // contiguous; the indices are int32
};

// A stable sort along the last axis.
Sorted sort_rows(const Tensor& self, bool descending = false);
// The int32 indices that put a contiguous matrix's rows in lexicographic order.
Tensor order_of_rows(const Tensor& matrix);
// The tensor with `dim` as its last axis.
inline Tensor along_last(const Tensor& tensor, int64_t dim) { return at_least_1d(tensor).movedim(dim, -1); }
// The offset of the current row in a contiguous tensor, for a map over the same rows.
inline Operand row_start(const Tensor& rows, size_t rank) {
  return leading_offset(rows, rows.dim() - 1, rank);
}

}  // namespace anygpu::backend
