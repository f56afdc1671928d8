
#include "ops/resampling.h"
#include "torch/registry.h"

namespace anygpu::backend::detection {
namespace {

Tensor nms(T boxes, T scores, double threshold) {
  expect_dtype(kFloat, boxes);
  expect_valid(boxes.dim() == 2 && boxes.size(1) == 4 && scores.dim() == 1 &&
               scores.size(0) == boxes.size(0) && scores.dtype() == boxes.dtype());
  const Tensor order = std::get<1>(scores.sort(true, 0, true)),
               alive = at::ones(scores.sizes(), boxes.options().dtype(at::kInt));
  ops::suppress(alive, boxes.index_select(0, order), threshold);
  return order.masked_select(alive.ne(0));
}

// A bin of RoIAlign is a weighted sum of pixels, so it is a bag of an embedding whose rows are the pixels.
// embedding_bag then gives the result and the gradient, for bins of any size.
struct Taps {
  Taps(T rois, ops::Regions regions, ScalarType dtype)
      : padding(regions.images * regions.height * regions.width) {
    const int64_t ratio = regions.ratio;
    expect_dtype(kFloat, dtype);
    expect_valid(rois.scalar_type() == dtype && rois.dim() == 2 && rois.size(1) == 5);
    expect(std::min({regions.rows, regions.columns, regions.height, regions.width}) > 0 &&
               padding < INT32_MAX && ratio < 1 << 15,
           "an image or a result is empty, or too large");
    regions.boxes = ops::contiguous(rois);
    const at::TensorOptions whole = rois.options().dtype(at::kLong);
    const int64_t bins = rois.size(0) * regions.rows * regions.columns, usual = 4 * ratio * ratio;
    if (ratio > 0) {
      edges = at::arange(0, (bins + 1) * usual, usual, whole);
    } else {
      edges = at::zeros({bins + 1}, whole);
      ops::count_taps(edges.slice(0, 1), regions);
      edges = edges.cumsum(0);
    }
    const Tensor numbers = at::arange(ratio > 0 ? bins * usual : edges[-1].item<int64_t>(), whole);
    owners = ratio > 0 ? numbers.div(usual, "trunc") : at::bucketize(numbers, edges.slice(0, 1), false, true);
    const Tensor places = numbers.sub(edges.index_select(0, owners));
    pixels = empty(numbers.sizes(), whole.dtype(at::kInt));
    weights = empty(numbers.sizes(), whole.dtype(math_dtype(dtype)));
    ops::list_taps(pixels, weights, owners, places, regions);
  }

  int64_t padding;
  Tensor edges, owners, pixels, weights;
};

Tensor roi_align(T input, T rois, double scale, int64_t rows, int64_t columns, int64_t ratio, bool aligned) {
  expect_valid(input.dim() == 4);
  const int64_t channels = input.size(1);
  const Taps taps(rois,
                  {{}, scale, rows, columns, ratio, aligned, input.size(0), input.size(2), input.size(3)},
                  input.scalar_type());
  const Tensor pixels = empty({taps.padding + 1, channels}, taps.weights.options());
  pixels.narrow(0, 0, taps.padding)
      .view({input.size(0), input.size(2), input.size(3), channels})
      .copy_(input.permute({0, 2, 3, 1}));
  const Tensor sums = std::get<0>(at::_embedding_bag_forward_only(pixels, taps.pixels, taps.edges, false, 0,
                                                                  false, taps.weights, true, taps.padding));
  return empty({rois.size(0), channels, rows, columns}, input.options())
      .copy_(sums.view({rois.size(0), rows, columns, channels}).permute({0, 3, 1, 2}));
}

Tensor roi_align_backward(T grad, T rois, double scale, int64_t rows, int64_t columns, int64_t images,
                          int64_t channels, int64_t height, int64_t width, int64_t ratio, bool aligned) {
  const Taps taps(rois, {{}, scale, rows, columns, ratio, aligned, images, height, width},
                  grad.scalar_type());
  expect_valid(grad.sizes() == IntArrayRef{rois.size(0), channels, rows, columns});
  const Tensor upstream = grad.permute({0, 2, 3, 1}).flatten(0, 2).to(taps.weights.dtype());
  const Tensor sums =
      at::_embedding_bag_backward(upstream, taps.pixels, taps.edges, taps.owners, {}, {}, taps.padding + 1,
                                  false, 0, false, taps.weights, taps.padding);
  return empty({images, channels, height, width}, grad.options())
      .copy_(sums.narrow(0, 0, taps.padding).view({images, height, width, channels}).permute({0, 3, 1, 2}));
}

}  // namespace

ANYGPU_OPERATORS {
  implement_vision("nms", nms);
  implement_vision("roi_align", roi_align);
  implement_vision("_roi_align_backward", roi_align_backward);
}

}  // namespace anygpu::backend::detection
