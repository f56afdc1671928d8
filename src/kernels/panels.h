#pragma once

#include "kernels/contract.h"

// The two ends of a tiled contraction: reading panels of a factor, and writing tiles of the output.
namespace anygpu::kernels {

// The order in which a contraction's axes become a matrix product's four.
struct MatrixAxes {
  explicit MatrixAxes(const Contraction& contraction);

  AxisList batch, rows, columns, depth;
  int64_t batch_count, row_count, column_count, depth_count;
};

// What one group of a tiled contraction works on. `shift` is added to the output's offset.
struct TilePlace {
  // Whether a row or a column is its batch's.
  struct Range {
    Value has(Value index) const { return begin.is_literal() ? index < end : index >= begin && index < end; }
    Value begin, end;
  };

  Value batch, row, column, first_depth, depth_end, steps, shift;
  Range rows, columns;
};

// Reads a factor in panels of `lines` rows or columns by `depth`, shared out among a group's threads in
// pieces of `width` neighbours in memory.
class PanelReader {
 public:
  struct Shape {
    uint32_t lines, depth, width, threads;
    bool has_ragged_depth;
  };
  // A piece's place in the panel, and what is known of its elements before the depth is.
  struct Piece {
    Value line, depth;
    std::vector<Values> offsets;  // for each line that it touches
  };

  PanelReader(Launch& launch, const Dims& shape, const Factor& factor, const MatrixAxes& axes,
              const AxisList& lines, Shape panel);

  // Whether a piece runs along the depth, rather than along the lines.
  bool along_depth() const { return along_depth_; }
  std::vector<Piece> pieces(Value batch, Value first_line) const;
  // For each access: whether it is inside the factor, and then its words. Nothing waits for those until
  // `values` or `bits`. Beyond the depth a piece is zero, and beyond the lines junk that no result keeps.
  Values fetch(const Piece& piece, Value first_depth, Value depth_end) const;
  Values values(const Values& fetched) const;
  // A piece of 16-bit elements, two to a word.
  Values bits(const Values& fetched) const;

 private:
  Streams bind(Launch& launch, const Factor& factor);
  std::vector<Values> accesses(const Values& fetched) const;

  Shape panel_;
  SmallVector<View, 3> coordinates_;
  SmallVector<Param, 3> limits_;
  Streams streams_;
  Layout batch_layout_, line_layout_, depth_layout_;
  Indexer batches_, lines_, depths_;
  bool along_depth_ = false, vectors_ = false;
  Param line_count_;
};

// A thread's pieces of a panel. Where the GPU has the registers, they are fetched a step ahead.
struct PanelStream {
  PanelStream(const PanelReader& reader, const TilePlace& place, Value first_line);
  // Asks for the panel that the next step needs.
  void request(Value first_depth);
  // What PanelReader::fetch gives for a piece of the panel at `first_depth`, the last one requested.
  Values take(size_t piece, Value first_depth) const;

  const PanelReader& reader;
  std::vector<PanelReader::Piece> pieces;
  Value depth_end;
  std::vector<Variables> fetched;
};

// Finishes sums and stores them, `width` neighbouring columns at a time.
class TileWriter {
 public:
  TileWriter(Launch& launch, const Contraction& contraction, const MatrixAxes& axes, uint32_t width);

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

}  // namespace anygpu::kernels
