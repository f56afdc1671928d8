#pragma once

#include "kernels/panels.h"

namespace anygpu::kernels {

// A group's share of the output, and how much depth it takes a step.
struct Tile {
  uint32_t rows, columns, depth, threads;
  double speed;  // multiply-adds per core and clock, on a large GPU
};

// What every tiled kernel needs to find its work. With several splits, each takes part of the depth and
// writes its own copy of the output, `split_stride` after the one before.
class TileGrid {
 public:
  struct Place {
    Value batch, row, column, first_depth, shift;
  };

  TileGrid(Launch& launch, const MatrixAxes& axes, const Tile& tile, int64_t splits, int64_t split_stride);

  int64_t groups() const { return groups_; }
  int64_t work() const { return work_; }
  Value steps() const { return steps_; }
  Place place(Value group) const;

 private:
  Tile tile_;
  int64_t groups_, work_;
  Divisor across_, down_, splits_;
  Param steps_, split_stride_;
};

// A contraction bound to a launch, with its factors and its output moving `width` elements at a time.
struct TiledContraction {
  TiledContraction(Launch& launch, const Contraction& contraction, const MatrixAxes& axes, const Tile& tile,
                   uint32_t width, int64_t splits, int64_t split_stride);

  TileGrid grid;
  PanelReader left, right;
  TileWriter writer;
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
