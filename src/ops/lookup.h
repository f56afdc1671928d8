#pragma once

#include "ops/domain.h"

namespace anygpu::ops {

enum class Combine : uint8_t { Assign, Add, Multiply, Max, Min };

// The front end may set this.
inline bool (*is_deterministic)() = [] { return false; };

// Reads or writes `table` at offsets that come from data: at each place of `shape`, the offset is
// sum(place * strides) plus each index times its stride. An index out of range touches nothing, and makes the
// next synchronisation raise an error that names `op`.
class Lookup {
 public:
  Lookup(const char* op, Array table, Dims shape, Dims strides)
      : op_(op), table_(std::move(table)), shape_(std::move(shape)), strides_(std::move(strides)) {}
  // `table` along `axis`, by `index`.
  Lookup(const char* op, const Array& table, int64_t axis, Dims shape, const Operand& index,
         bool wraps = false);

  // `axis` is for the error. `wraps` lets negative indices count from the end.
  Lookup& by(const Operand& index, int64_t axis, int64_t size, int64_t stride, bool wraps = false);
  void gather(const View& output) const;
  // Of several assignments to one element the last holds, as on the CPU. Sums and products of float32 come in
  // any order, unless `is_deterministic`. No thread takes many steps, whatever the indices.
  void scatter(const Operand& values, Combine combine) const;

 private:
  struct Index {
    Operand operand, fault;
    int64_t size, stride;
    bool wraps;
  };
  class Locator;
  struct Slots;

  Domain places(AxisSet axes = kAllAxes) const { return {table_.launcher(), without_axes(shape_, ~axes)}; }
  Slots slots(AxisSet axes) const;
  // How many places can meet in one element, and the axes that they lie along.
  int64_t crowd() const { return product(without_axes(shape_, ~meeting_axes())); }
  AxisSet meeting_axes() const;
  // Those axes, and all others along which an index changes.
  AxisSet deciding_axes() const;

  bool gather_vectors(const View& output) const;
  // The ways to scatter where places may meet. One that gives false has launched nothing.
  bool assign_last(const Operand& values) const;
  bool scatter_by_tally(const Operand& values, Combine combine) const;
  void scatter_in_order(const Operand& values, Combine combine) const;

  const char* op_;
  Array table_;
  Dims shape_, strides_;
  SmallVector<Index, 2> indices_;
};

// A mask's true elements, numbered in row-major order: a bit for each element, and a running count for each
// word of those bits.
struct Numbered {
  explicit Numbered(const Array& mask);

  Dims shape;
  Array bits, counts;
};

// Writes the places of as many true elements as the column-major `out` has rows.
void list_places(const Output& out, const Numbered& mask);
// `out` and `source` are contiguous.
void masked_select(const Output& out, const Numbered& mask, const Array& source);
// Gives the true elements of `out` those of the contiguous `source`, in order.
void masked_scatter(const Output& out, const Numbered& mask, const Array& source);

// The arithmetic of scatters that meet in integers. Every GPU adds and raises a word in one atomic step,
// whereas a compare-and-swap starts again whenever another thread was faster.

// A word that adds as the integer `x` does, or whose maximum is the extreme that `combine` asks for. For a
// sum of floats, that is the largest magnitude: their peak. Zero stands for no term.
Value to_tally(Combine combine, Value x);
Value from_tally(Combine combine, Value word, Type type);

// Sums of float32, as 64-bit integers whose unit is `spare` bits below the last bit of the terms' peak.
int64_t spare_bits(int64_t terms);
Value to_fixed_point(Value x, Value peak, Value spare);
Value from_fixed_point(Value sum, Value peak, Value spare);

}  // namespace anygpu::ops
