#pragma once

#include "kernels/contract/halves.h"
#include "kernels/contract/kernels.h"

// How a contraction is cut into tiles, and how their sums reach memory.
namespace anygpu::kernels {

// What one group works on. `shift` is added to the output's offset.
struct TilePlace {
  // Whether a row or a column is its batch's.
  struct Range {
    Value has(Value index) const { return begin.is_literal() ? index < end : index >= begin && index < end; }
    Value begin, end;
  };

  Value batch, row, column, first_depth, depth_end, steps, shift;
  Range rows, columns;
  std::optional<Halves> halves;
};

// What a launch of tiles needs beside its schedule.
struct TilePass {
  const Contraction& contraction;
  const MatrixAxes& axes;
  int64_t split_stride;   // from one split's copy of the output to the next
  const View* exponents;  // if it is one of the two launches for bfloat16 as halves
};

// Whether stream `i` can move in vectors along the fastest axis of `along`.
bool takes_vectors(const Streams& streams, size_t i, uint32_t width, const Layout& along,
                   const Layout& across, const Layout& batch);

// Finishes sums and stores them, `width` neighbouring columns at a time.
class TileWriter {
 public:
  TileWriter(Launch& launch, const Contraction& contraction, const MatrixAxes& axes, uint32_t width);

  bool has_vectors() const { return vectors_[0]; }
  void write(const TilePlace& place, Value row, Value column, const Values& sums) const;

 private:
  const Function& finish_;
  Views views_;
  Streams streams_;
  StreamRange outputs_;
  BoundOperands operands_;
  Layout batch_layout_, row_layout_, column_layout_;
  Indexer batches_, rows_, columns_;
  SmallVector<bool, 6> vectors_;  // by stream, and none without the first
};

// Gives each group its tile. Each of several splits takes part of the depth, and writes a copy of the output.
class TileGrid {
 public:
  TileGrid(Launch& launch, const TilePass& pass, const ByTiles& schedule);

  // Calls `multiply` for each tile that lies inside its batch's range.
  void run(Launch& launch, const std::function<void(const TilePlace&)>& multiply) const;

 private:
  enum class Along : uint8_t { None, Rows, Columns, Depth };

  void at(Value group, const std::function<void(const TilePlace&)>& multiply) const;

  ProductTile tile_;
  int64_t groups_, work_;
  Divisor fewer_, more_, splits_;  // the tiles along the two sides of the output
  Param goes_down_, steps_, split_stride_, rows_, columns_, depth_;
  Along ragged_ = Along::None;
  Bound ends_;
  std::optional<Bound> exponents_;
  bool as_halves_;
};

void multiply_register_tiles(Launcher& launcher, const TilePass& pass, const ByTiles& schedule);
void multiply_matrix_tiles(Launcher& launcher, const TilePass& pass, const ByTiles& schedule);

}  // namespace anygpu::kernels
