#include <ATen/native/UpSample.h>
#include <ATen/ops/_upsample_bicubic2d_aa_backward_meta.h>
#include <ATen/ops/_upsample_bicubic2d_aa_meta.h>
#include <ATen/ops/_upsample_bilinear2d_aa_backward_meta.h>
#include <ATen/ops/_upsample_bilinear2d_aa_meta.h>
#include <ATen/ops/_upsample_nearest_exact1d_backward_meta.h>
#include <ATen/ops/_upsample_nearest_exact1d_meta.h>
#include <ATen/ops/_upsample_nearest_exact2d_backward_meta.h>
#include <ATen/ops/_upsample_nearest_exact2d_meta.h>
#include <ATen/ops/_upsample_nearest_exact3d_backward_meta.h>
#include <ATen/ops/_upsample_nearest_exact3d_meta.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/upsample_bicubic2d_backward_meta.h>
#include <ATen/ops/upsample_bicubic2d_meta.h>
#include <ATen/ops/upsample_bilinear2d_backward_meta.h>
#include <ATen/ops/upsample_bilinear2d_meta.h>
#include <ATen/ops/upsample_linear1d_backward_meta.h>
#include <ATen/ops/upsample_linear1d_meta.h>
#include <ATen/ops/upsample_nearest1d_backward_meta.h>
#include <ATen/ops/upsample_nearest1d_meta.h>
#include <ATen/ops/upsample_nearest2d_backward_meta.h>
#include <ATen/ops/upsample_nearest2d_meta.h>
#include <ATen/ops/upsample_nearest3d_backward_meta.h>
#include <ATen/ops/upsample_nearest3d_meta.h>
#include <ATen/ops/upsample_trilinear3d_backward_meta.h>
#include <ATen/ops/upsample_trilinear3d_meta.h>

#if __has_include(<ATen/ops/_upsample_lanczos2d_aa_meta.h>)
#include <ATen/ops/_upsample_lanczos2d_aa_backward_meta.h>
#include <ATen/ops/_upsample_lanczos2d_aa_meta.h>
#define ANYGPU_HAS_LANCZOS
#endif

#include <numbers>

#include "torch/ops/taps.h"
#include "torch/registry.h"

// Interpolation, and padding by reflection or replication.
namespace anygpu::backend {
namespace {

using namespace at::meta;
namespace native = at::native;

// The smooth modes widen their filter when they shrink an image.
enum class Mode : uint8_t { Nearest, NearestExact, Linear, Cubic, SmoothLinear, SmoothCubic, Lanczos };

// What follows the sizes among an interpolation's arguments.
struct Settings {
  void take(IntArrayRef) {}
  void take(bool flag) { align_corners = flag; }
  void take(std::optional<double> scale) { scales.push_back(scale); }

  bool align_corners = false;
  c10::SmallVector<std::optional<double>, 3> scales;
};

double filter(Mode mode, double x) {
  if (mode == Mode::SmoothLinear) return std::max(1 - x, 0.0);
  if (mode == Mode::SmoothCubic)
    return x < 1 ? native::cubic_convolution1(x, -0.5) : native::cubic_convolution2(std::min(x, 2.0), -0.5);
  const double angle = std::numbers::pi * std::min(x, 3.0);
  return x == 0 ? 1 : 3 * std::sin(angle) * std::sin(angle / 3) / (angle * angle);
}

template <class Real>
void add_smooth_taps(c10::SmallVector<Tap, 4>& taps, Mode mode, Real ratio, int64_t to, int64_t from_size) {
  const Real width = std::max<Real>(ratio, 1), centre = ratio * (to + 0.5);
  const Real reach = width * (1 + static_cast<int>(mode) - static_cast<int>(Mode::SmoothLinear));
  const int64_t end = std::min<int64_t>(std::lround(centre + reach), from_size);
  double total = 0;
  for (int64_t from = std::max<int64_t>(std::lround(centre - reach), 0); from < end; ++from)
    total += taps.emplace_back(Tap{from, filter(mode, std::abs((from - centre + 0.5) / width))}).weight;
  for (Tap& tap : taps) tap.weight /= total == 0 ? 1 : total;
}

// `Real` is the precision in which the CPU finds its places.
template <class Real>
void add_taps(c10::SmallVector<Tap, 4>& taps, Mode mode, bool align_corners, std::optional<double> scale,
              int64_t to, int64_t from_size, int64_t to_size) {
  if (mode == Mode::Nearest) return taps.push_back({native::nearest_idx(to, from_size, to_size, scale)});
  if (mode == Mode::NearestExact)
    return taps.push_back({native::nearest_exact_idx(to, from_size, to_size, scale)});
  const Real ratio = native::area_pixel_compute_scale<Real>(from_size, to_size, align_corners, scale);
  if (mode >= Mode::SmoothLinear)
    return from_size == to_size ? taps.push_back({to}) : add_smooth_taps(taps, mode, ratio, to, from_size);
  const Real source =
      native::area_pixel_compute_source_index<Real>(ratio, to, align_corners, mode == Mode::Cubic);
  int64_t whole = 0;
  Real fraction = 0;
  native::guard_index_and_lambda(source, from_size, whole, fraction);
  if (mode == Mode::Linear) {
    if (from_size == to_size) return taps.push_back({to});
    return taps.append({{whole, 1 - fraction}, {std::min(whole + 1, from_size - 1), fraction}});
  }
  std::array<Real, 4> weights = {};
  native::get_cubic_upsample_coefficients<Real>(weights.data(), fraction);
  for (int64_t i = 0; i < 4; ++i)
    taps.push_back({std::clamp<int64_t>(whole + i - 1, 0, from_size - 1), weights[i]});
}

Resampling interpolation(const Tensor& input, const Tensor& output, Mode mode, const auto&... arguments) {
  expect(is_in(kFloat, input.scalar_type()) ||
         (mode <= Mode::NearestExact && input.scalar_type() == at::kByte));
  Settings settings;
  (settings.take(arguments), ...);
  const auto add = input.scalar_type() == at::kDouble ? add_taps<double> : add_taps<float>;
  return {input, output, settings.scales.size(),
          [&](auto& taps, size_t axis, int64_t to, int64_t from_size, int64_t to_size) {
            add(taps, mode, settings.align_corners, settings.scales[axis], to, from_size, to_size);
          }};
}

template <Mode mode, class Forward, class Backward>
void add_interpolation(const std::string& name) {
  structured<Forward>(name.c_str(), [](auto& op, const Tensor& self, const auto&... arguments) {
    interpolation(self, op.out(), mode, arguments...).apply(op.out(), self);
  });
  structured<Backward>((name + "_backward").c_str(),
                       [](auto& op, const Tensor& grad, const auto&... arguments) {
                         interpolation(op.out(), grad, mode, arguments...).apply_transposed(op.out(), grad);
                       });
}

// `padding` lists the last axis first.
TapRule padding_rule(IntArrayRef padding, bool reflects) {
  return [=](auto& taps, size_t axis, int64_t to, int64_t from_size, int64_t) {
    const int64_t from = to - padding[padding.size() - 2 - 2 * axis], last = from_size - 1;
    taps.push_back({reflects ? last - std::abs(last - std::abs(from)) : std::clamp<int64_t>(from, 0, last)});
  };
}

template <size_t axes, bool reflects>
Tensor pad(const Tensor& self, IntArrayRef padding) {
  const size_t rank = self.dim();
  expect(padding.size() == 2 * axes && (rank == axes + 1 || rank == axes + 2) &&
         std::ranges::min(self.sizes().slice(rank - axes - 1)) > 0 && is_in(kNumber, self.scalar_type()));
  at::DimVector sizes(self.sizes());
  for (size_t i = 0; i < axes; ++i) {
    int64_t& size = sizes[rank - 1 - i];
    expect(!reflects || std::max(padding[2 * i], padding[2 * i + 1]) < size);
    expect((size += padding[2 * i] + padding[2 * i + 1]) > 0);
  }
  Tensor out = empty(
      sizes, self.options().memory_format(rank == axes + 2 || axes == 3 ? self.suggest_memory_format()
                                                                        : at::MemoryFormat::Contiguous));
  Resampling(self, out, axes, padding_rule(padding, reflects)).apply(out, self);
  return out;
}

template <size_t axes, bool reflects>
void add_padding(const std::string& name) {
  implement(name, pad<axes, reflects>);
  implement_out(name + ".out", name);
  implement(name + "_backward", [](const Tensor& grad, const Tensor& self, IntArrayRef padding) {
    expect(padding.size() == 2 * axes && self.dim() > static_cast<int64_t>(axes));
    Tensor out = at::empty_like(self);
    Resampling(self, grad, axes, padding_rule(padding, reflects)).apply_transposed(out, grad);
    return out;
  });
}

}  // namespace

ANYGPU_OPERATORS {
  using enum Mode;
  add_interpolation<Nearest, structured_upsample_nearest1d, structured_upsample_nearest1d_backward>(
      "upsample_nearest1d");
  add_interpolation<Nearest, structured_upsample_nearest2d, structured_upsample_nearest2d_backward>(
      "upsample_nearest2d");
  add_interpolation<Nearest, structured_upsample_nearest3d, structured_upsample_nearest3d_backward>(
      "upsample_nearest3d");
  add_interpolation<NearestExact, structured__upsample_nearest_exact1d,
                    structured__upsample_nearest_exact1d_backward>("_upsample_nearest_exact1d");
  add_interpolation<NearestExact, structured__upsample_nearest_exact2d,
                    structured__upsample_nearest_exact2d_backward>("_upsample_nearest_exact2d");
  add_interpolation<NearestExact, structured__upsample_nearest_exact3d,
                    structured__upsample_nearest_exact3d_backward>("_upsample_nearest_exact3d");
  add_interpolation<Linear, structured_upsample_linear1d, structured_upsample_linear1d_backward>(
      "upsample_linear1d");
  add_interpolation<Linear, structured_upsample_bilinear2d, structured_upsample_bilinear2d_backward>(
      "upsample_bilinear2d");
  add_interpolation<Linear, structured_upsample_trilinear3d, structured_upsample_trilinear3d_backward>(
      "upsample_trilinear3d");
  add_interpolation<Cubic, structured_upsample_bicubic2d, structured_upsample_bicubic2d_backward>(
      "upsample_bicubic2d");
  add_interpolation<SmoothLinear, structured__upsample_bilinear2d_aa,
                    structured__upsample_bilinear2d_aa_backward>("_upsample_bilinear2d_aa");
  add_interpolation<SmoothCubic, structured__upsample_bicubic2d_aa,
                    structured__upsample_bicubic2d_aa_backward>("_upsample_bicubic2d_aa");
#ifdef ANYGPU_HAS_LANCZOS
  add_interpolation<Lanczos, structured__upsample_lanczos2d_aa, structured__upsample_lanczos2d_aa_backward>(
      "_upsample_lanczos2d_aa");
#endif
  add_padding<1, true>("reflection_pad1d");
  add_padding<2, true>("reflection_pad2d");
  add_padding<3, true>("reflection_pad3d");
  add_padding<1, false>("replication_pad1d");
  add_padding<2, false>("replication_pad2d");
  add_padding<3, false>("replication_pad3d");
}

}  // namespace anygpu::backend
