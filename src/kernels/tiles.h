#pragma once

#include "kernels/panels.h"

namespace anygpu::kernels {

// A group's share of the output, and how much depth it takes a step.
struct Tile {
  uint32_t rows, columns, depth, threads;
  double speed;  // multiply-adds per core and clock, on a large GPU
};

// A contraction bound to a launch, with its factors and its output moving `width` elements at a time. Each of
// several splits takes part of the depth, and writes a copy of the output, `split_stride` after the last.
struct Tiling {
  Tiling(Launch& launch, const Contraction& contraction, const MatrixAxes& axes, const Tile& tile,
         uint32_t width, int64_t splits, int64_t split_stride);

  // Calls `work` unless the group's tile lies outside its batch's range.
  void at(Value group, const std::function<void(const TilePlace&)>& work) const;

  Tile tile;
  PanelReader left, right;
  TileWriter writer;
  int64_t groups, work;
  Divisor across, down, parts;
  Param steps, part_stride, rows, columns, depth;
  enum class Along : uint8_t { None, Rows, Columns, Depth } ragged = Along::None;
  Bound ends;
};

// Tiles of ordinary multiply-adds, for any dtype and any GPU.
SmallVector<Tile, 4> plain_tiles(const Target& target, Type type);
void multiply_plain(Launcher& launcher, const Contraction& contraction, const MatrixAxes& axes,
                    const Tile& tile, int64_t splits, int64_t split_stride);

// Tiles of cooperative matrices, for the 16-bit floats that has_matrices allows.
SmallVector<Tile, 4> matrix_tiles(const Target& target);
void multiply_matrices(Launcher& launcher, const Contraction& contraction, const MatrixAxes& axes,
                       const Tile& tile, int64_t splits, int64_t split_stride);

}  // namespace anygpu::kernels
