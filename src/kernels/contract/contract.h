#pragma once

#include "kernels/layout.h"
#include "kernels/loads.h"

// Matrix products and convolutions. A Contraction says what to compute, and a ProductSchedule how.
namespace anygpu::kernels {

// A coordinate offset + sum(place[axis] * strides[axis]) that must lie in [0, size).
struct Bounds {
  Dims strides;
  int64_t offset = 0, size = 0;
};

// Gives the elements of a matrix that is stored in some packed format.
struct Decoder {
  // It is handed (index, row, column), and returns a float32. Its operands are constants and Stored tables.
  Expression element;
  Dims rows, columns;  // the strides of those two numbers; the factor's view has those of the index
  // For a product with few rows: how many neighbours of a row a thread should take, and how many rows have
  // theirs side by side in memory. Both are powers of two.
  uint32_t run = 1, side_by_side = 1;
  // Whether the elements must be rounded to the factor's dtype. Otherwise they may be.
  bool rounds = false;
};

// A factor is zero outside any of its bounds: that is a convolution's padding. One with a decoder has no
// bounds, and its view has no storage.
struct Factor {
  View view;
  SmallVector<Bounds, 3> bounds;
  const Decoder* decoder = nullptr;
};

// Each batch has its own range of one axis, which ends at its element of `ends`, where the next batch's
// begins.
struct Ragged {
  size_t axis;
  View ends;  // contiguous words
};

// How the right factor of a convolution slides: a step along the axis `place` moves it as far as `step`
// elements of its image, and one along `tap`, as far as `dilation`. `across` is a further axis of taps.
struct Sliding {
  uint64_t place, tap, across;
  int64_t step, dilation;
};

// output = finish(sum over `depth` of left * right), with everything laid over one shape. The left factor
// does not move along `columns`, nor the right along `rows`. Axes in none of the sets are batches. `finish`
// is handed the sum.
struct Contraction {
  int64_t count_along(AxisSet axes) const;
  bool is_ragged_along(AxisSet axes) const { return ragged && has_axis(axes, ragged->axis); }

  Dims shape;
  AxisSet rows = 0, columns = 0, depth = 0;
  Factor left, right;
  Expression finish;
  View output;
  std::optional<Ragged> ragged;
  // For a convolution with too few rows for tiles. They must lie along one axis.
  std::optional<Sliding> sliding;
  // If given, these get the results of `finish`, and `output` only says in which order to work.
  std::optional<Views> results;
};

// For a single row or column, where no element is used twice.
struct ByReduction {
  bool operator==(const ByReduction&) const = default;
};

// For few rows times a weight. A thread loads or decodes a run of the depth in a few columns, and uses it for
// several rows. `lanes` threads share the depth, and `side_by_side` neighbouring ones take other columns.
struct ByRuns {
  uint32_t run, rows, columns;
  uint32_t lanes, side_by_side;
  uint32_t transposes;  // whether the weight is the left factor

  bool operator==(const ByRuns&) const = default;
};

// A group sums up a tile of the output, from panels of the factors that pass through shared memory. Several
// groups may split a tile's depth.
struct ByTiles {
  ProductTile tile;
  uint32_t splits;
  uint8_t padding;            // in entries, after each run of a panel
  uint8_t elements_per_word;  // of a panel
  bool has_matrices;          // cooperative ones, or else each thread has its own sums
  bool has_dots;              // which add two products at once
  bool as_halves;             // bfloat16 on float16 matrices, if that turns out to be exact
  bool transposes;            // the output, since a tile is written along its columns
  bool prefetches, unrolls;

  bool operator==(const ByTiles&) const = default;
};

// For a sliding factor. A thread keeps a strip of places in registers, so that an element is loaded once for
// all the taps that reach it. `lanes` neighbouring threads share the depth, which is cut into `splits`.
struct ByStrips {
  uint32_t places, taps, across, rows;
  uint32_t lanes, splits;

  bool operator==(const ByStrips&) const = default;
};

// Those that are legal on the target, each with the split that the family's estimate likes best.
std::vector<ProductSchedule> candidates(const Target& target, const Contraction& contraction);
// The candidate that the family's estimate likes best.
ProductSchedule choose(const Target& target, const Contraction& contraction);
void contract(Launcher& launcher, const Contraction& contraction, const ProductSchedule& schedule);

// The other tiles that give the very bits of this schedule.
std::vector<ProductSchedule> rivals(const Target& target, const Contraction& contraction,
                                    const ProductSchedule& schedule);
// Without its splits.
std::string describe(const ProductSchedule& schedule);

// Chooses and runs, or leaves both to the launcher.
void contract(Launcher& launcher, const Contraction& contraction);

// Whether more work in its `finish` leaves the order of every sum as it is.
bool takes_epilogue(const Contraction& contraction, const ProductSchedule& schedule);

}  // namespace anygpu::kernels
