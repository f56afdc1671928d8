#pragma once

#include "ops/array.h"

// Pooling, padding, interpolation and unfolding, along the last axes. An operator's gradient is the same
// call, with the gradient as its source.
namespace anygpu::ops {

// Evenly spaced windows along one axis.
struct Sliding {
  int64_t size, stride, padding = 0, dilation = 1;
  bool length_counts_padding = true;
};

// Those for each axis. Where there are none, the windows of the last `axes` share the inputs out.
struct Windows {
  int64_t axes;
  SmallVector<Sliding, 3> sliding = {};
};

void average_pool(const Output& out, const Array& source, const Windows& windows,
                  std::optional<int64_t> divisor, bool is_gradient);
void max_pool(const Output& out, const Output& indices, const Array& input, const Windows& windows);
void max_pool_backward(const Output& out, const Array& grad, const Array& indices, const Windows& windows);
// Each axis has a window's size, and a sample in [0, 1) for each plane.
void fractional_max_pool(const Output& out, const Output& indices, const Array& input, const Dims& sizes,
                         const std::vector<Array>& samples);

// `columns` is over (leading axes, place within the window..., window...).
void im2col(const Output& columns, const Array& image, const Windows& windows);
// Adds them back, from (leading axes, window..., place within the window...).
void col2im(const Output& image, const Array& columns, const Windows& windows);

// By reflection or replication. `before` has each axis's first margin, which may be negative.
void pad(const Output& out, const Array& source, const Dims& before, bool reflects, bool is_gradient);

// The smooth filters widen when they shrink an image.
enum class Filter : uint8_t { Nearest, NearestExact, Linear, Cubic, SmoothLinear, SmoothCubic, Lanczos };

// An interpolation along one axis, which finds its places in the CPU's precision and by its formulas.
struct Resizing {
  Filter filter;
  int64_t inputs, outputs;
  DType precision;
  double ratio;  // inputs to an output, rounded to `precision`
  bool aligns_corners = false;
  // If not 0, each input is repeated 1 or 2 times, whatever the ratio.
  int64_t repeats = 0;
  // Whether NearestExact rounds the linear filter's place, rather than take the floor of the centre.
  bool rounds = false;
  bool fuses = true;  // whether an output's place is rounded once
};

void interpolate(const Output& out, const Array& source, const std::vector<Resizing>& axes, bool is_gradient);

// Images over (image, channel, place...), and their grid over (image, point..., coordinate).
struct GridSampling {
  enum class Interpolation : uint8_t { Bilinear, Nearest, Bicubic };
  enum class Padding : uint8_t { Zeros, Border, Reflection };
  // What coordinates count: from -1 to 1 between the outer edges or the outer centres, or pixels.
  enum class Units : uint8_t { Edges, Centres, Pixels };

  Array images, grid;
  Interpolation interpolation = Interpolation::Bilinear;
  Padding padding = Padding::Zeros;
  Units units = Units::Pixels;
};

// The outputs are contiguous, and either gradient may be absent.
void grid_sample(const Output& out, const GridSampling& sampling);
void grid_sample_backward(const Output& of_images, const Output& of_grid, const Array& grad,
                          const GridSampling& sampling);

// The kernels behind detection models.

// Non-maximum suppression of contiguous boxes, best first. It clears the losers' int32 flags.
void suppress(const Output& alive, const Array& boxes, double threshold);

// RoIAlign's contiguous regions, each an image's number and a box, with `rows` times `columns` bins.
struct Regions {
  Array boxes;
  double scale;
  int64_t rows, columns, ratio;
  bool aligned;
  int64_t images, height, width;
};

// How many weighted pixels make up each bin.
void count_taps(const Output& counts, const Regions& regions);
// For tap `places[i]` of bin `owners[i]`: its pixel, or the one after all pixels, and its weight.
void list_taps(const Output& pixels, const Output& weights, const Array& owners, const Array& places,
               const Regions& regions);

// Where a deformable convolution samples. `points` is over (image, tap's row, tap's column, row, column, x or
// y), and `shifts` has (y or x) after the tap.
void deformed_places(const Output& points, const Array& shifts, const Sliding& down, const Sliding& across);

}  // namespace anygpu::ops
