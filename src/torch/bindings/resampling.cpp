#include <ATen/Version.h>
#include <ATen/ops/pixel_shuffle_native.h>
#include <ATen/ops/pixel_unshuffle_native.h>
#include <ATen/ops/upsample_linear1d_cpu_dispatch.h>

#include <ATen/native/GridSamplerUtils.h>
#include <ATen/native/UpSample.h>
#include "ops/resampling.h"
#include "torch/registry.h"

namespace anygpu::backend::resampling {
namespace {

using ops::Filter;
using ops::GridSampling;
using ops::Resizing;

// What follows the sizes among an interpolation's arguments.
struct Settings {
  void take(IntArrayRef) {}
  void take(bool flag) { align_corners = flag; }
  void take(std::optional<double> scale) { scales.push_back(scale); }

  bool align_corners = false;
  c10::SmallVector<std::optional<double>, 3> scales;
};

// The CPU has two kernels for nearest and linear filters, which differ slightly. This one is like the
// gradients.
bool suits_channels_kernel(T input, T output) {
  if (input.dim() == 3) return false;
  if (input.dim() == 4 && output.size(2) + output.size(3) <= 128) return true;
  return input.size(1) > 3 && input.is_contiguous(input.dim() == 4 ? at::MemoryFormat::ChannelsLast
                                                                   : at::MemoryFormat::ChannelsLast3d);
}

// PyTorch's plain kernels for x86 have none, which moves a few places by a rounding.
bool cpu_has_fma() {
#if defined(__x86_64__) || defined(_M_X64)
  static const bool kHasFma = at::get_cpu_capability().starts_with("AVX");
  return kHasFma;
#else
  return true;
#endif
}

// Its general kernel for linear filters has one in some builds only, so it is tried where that shows.
bool cpu_fuses_linear_places() {
  static const bool kFuses = [] {
    constexpr int64_t kInputs = 345, kOutputs = 270, kAbove = 256, kOutput = 200;
    const c10::impl::ExcludeDispatchKeyGuard unobserved(c10::python_ks);
    std::array<float, kInputs> impulse = {};
    impulse[kAbove] = 1;
    const Tensor weights = at::cpu::upsample_linear1d(
        at::from_blob(impulse.data(), {1, 1, kInputs}, at::kFloat), kOutputs, false);
    const float place = std::fma(float{kInputs} / kOutputs, kOutput + 0.5F, -0.5F);
    return weights.const_data_ptr<float>()[kOutput] == place - (kAbove - 1);
  }();
  return kFuses;
}

Resizing resizing_of(T input, T output, Filter filter, const Settings& settings, size_t axis,
                     bool is_gradient) {
  const int64_t inputs = input.sizes()[2 + axis], outputs = output.sizes()[2 + axis];
  const bool is_nearest = filter <= Filter::NearestExact,
             by_channels = is_nearest && (is_gradient || suits_channels_kernel(input, output)),
             is_wide = input.scalar_type() == at::kDouble && !by_channels;
  const auto ratio = [&]<class Real>(Real) -> double {
    return native::area_pixel_compute_scale<Real>(inputs, outputs, settings.align_corners,
                                                  settings.scales[axis]);
  };
  Resizing resizing = {filter, inputs, outputs, DType::F32, ratio(0.0F), settings.align_corners};
  if (is_wide) std::tie(resizing.precision, resizing.ratio) = std::pair(DType::F64, ratio(0.0));
  expect(resizing.ratio < 0x1p60, "the scale is under 2^-60");
  const bool skips_equal_sizes = filter == Filter::Linear || (filter >= Filter::SmoothLinear && !is_gradient);
  if (skips_equal_sizes && outputs == inputs) resizing.repeats = 1;
  if (filter == Filter::Nearest && by_channels && (outputs == inputs || outputs == 2 * inputs))
    resizing.repeats = outputs / inputs;
  // Below 2^23 places, rounding gives the same.
  resizing.rounds = !is_gradient && input.dim() == 3;
  const bool is_general_linear =
      filter == Filter::Linear && !is_gradient && !suits_channels_kernel(input, output);
  resizing.fuses = is_general_linear ? cpu_fuses_linear_places() : cpu_has_fma();
  return resizing;
}

void interpolate(T target, T source, Filter filter, const Settings& settings, bool is_gradient) {
  if (filter > Filter::NearestExact || source.scalar_type() != at::kByte) expect_dtype(kFloat, source);
  expect_valid(target.dtype() == source.dtype());
  if (target.numel() == 0) return;
  if (filter == Filter::Cubic && is_gradient && target.sizes() == source.sizes())
    return ops::copy(target, source);
  std::vector<Resizing> axes;
  for (size_t axis = 0; axis < settings.scales.size(); ++axis)
    axes.push_back(resizing_of(is_gradient ? target : source, is_gradient ? source : target, filter, settings,
                               axis, is_gradient));
  ops::interpolate(target, source, axes, is_gradient);
}

template <Filter filter, bool is_gradient>
constexpr auto kInterpolate = [](auto& op, T source, const auto&... arguments) {
  Settings settings;
  (settings.take(arguments), ...);
  interpolate(op.out(), source, filter, settings, is_gradient);
};

template <Filter filter, class Forward, class Backward>
void add_interpolation() {
  structured<Forward>(kInterpolate<filter, false>);
  structured<Backward>(kInterpolate<filter, true>);
}

// Padding by reflection or replication.

// The padded sizes, and each axis's first margin. `padding` lists the last axis first.
std::pair<at::DimVector, Dims> plan_padding(T self, IntArrayRef padding, size_t axes, bool reflects) {
  const size_t rank = self.dim();
  expect_dtype(kNumber, self);
  expect_valid(padding.size() == 2 * axes && (rank == axes + 1 || rank == axes + 2) &&
               std::ranges::min(self.sizes().slice(rank - axes - 1)) > 0);
  at::DimVector sizes(self.sizes());
  Dims margins(axes, 0);
  for (size_t i = 0; i < axes; ++i) {
    const int64_t before = margins[axes - 1 - i] = padding[2 * i], after = padding[2 * i + 1];
    int64_t& size = sizes[rank - 1 - i];
    expect_valid(std::min(before, after) > INT32_MIN &&
                 std::max(before, after) < (reflects ? size : INT32_MAX));
    expect_valid((size += before + after) > 0);
  }
  return {std::move(sizes), std::move(margins)};
}

template <size_t axes, bool reflects>
void add_padding(const std::string& name) {
  implement_with_out(name, [](T self, IntArrayRef padding) {
    const auto [sizes, margins] = plan_padding(self, padding, axes, reflects);
    const bool keeps_format = self.dim() == axes + 2 || axes == 3;
    const at::MemoryFormat format =
        keeps_format ? self.suggest_memory_format() : at::MemoryFormat::Contiguous;
    return computed(empty(sizes, self.options().memory_format(format)), ops::pad, self, margins, reflects,
                    false);
  });

  implement(name + "_backward", [](T grad, T self, IntArrayRef padding) {
    const auto [sizes, margins] = plan_padding(self, padding, axes, reflects);
    expect_valid(grad.sizes() == IntArrayRef(sizes) && grad.dtype() == self.dtype());
    return computed(at::empty_like(self), ops::pad, grad, margins, reflects, true);
  });
}

void check_volumes(T input, T grid, [[maybe_unused]] int64_t interpolation) {
#if TORCH_VERSION_MINOR < 15
  native::check_grid_sampler_3d(input, grid, interpolation);  // which refuses the cubic filter
#else
  native::check_grid_sampler_3d(input, grid);
#endif
}

// With the sizes of the result.
std::pair<GridSampling, at::DimVector> plan(T input, T grid, int64_t interpolation, int64_t padding,
                                            bool aligned) {
  native::check_grid_sampler_common(input, grid);
  input.dim() == 5 ? check_volumes(input, grid, interpolation) : native::check_grid_sampler_2d(input, grid);
  expect_dtype(kFloat, input);
  expect_valid(grid.dtype() == input.dtype() && interpolation >= 0 && interpolation < 3 && padding >= 0 &&
               padding < 3);
  at::DimVector sizes(input.sizes().slice(0, 2));
  sizes.append(grid.sizes().begin() + 1, grid.sizes().end() - 1);
  return {{input, grid, static_cast<GridSampling::Interpolation>(interpolation),
           static_cast<GridSampling::Padding>(padding),
           aligned ? GridSampling::Units::Centres : GridSampling::Units::Edges},
          sizes};
}

ANYGPU_OPERATORS {
  using enum Filter;
  add_interpolation<Nearest, structured_upsample_nearest1d, structured_upsample_nearest1d_backward>();
  add_interpolation<Nearest, structured_upsample_nearest2d, structured_upsample_nearest2d_backward>();
  add_interpolation<Nearest, structured_upsample_nearest3d, structured_upsample_nearest3d_backward>();
  add_interpolation<NearestExact, structured__upsample_nearest_exact1d,
                    structured__upsample_nearest_exact1d_backward>();
  add_interpolation<NearestExact, structured__upsample_nearest_exact2d,
                    structured__upsample_nearest_exact2d_backward>();
  add_interpolation<NearestExact, structured__upsample_nearest_exact3d,
                    structured__upsample_nearest_exact3d_backward>();
  add_interpolation<Linear, structured_upsample_linear1d, structured_upsample_linear1d_backward>();
  add_interpolation<Linear, structured_upsample_bilinear2d, structured_upsample_bilinear2d_backward>();
  add_interpolation<Linear, structured_upsample_trilinear3d, structured_upsample_trilinear3d_backward>();
  add_interpolation<Cubic, structured_upsample_bicubic2d, structured_upsample_bicubic2d_backward>();
  add_interpolation<SmoothLinear, structured__upsample_bilinear2d_aa,
                    structured__upsample_bilinear2d_aa_backward>();
  add_interpolation<SmoothCubic, structured__upsample_bicubic2d_aa,
                    structured__upsample_bicubic2d_aa_backward>();
#if __has_include(<ATen/ops/_upsample_lanczos2d_aa_meta.h>)
  add_interpolation<Lanczos, structured__upsample_lanczos2d_aa, structured__upsample_lanczos2d_aa_backward>();
#endif

  add_padding<1, true>("reflection_pad1d");
  add_padding<2, true>("reflection_pad2d");
  add_padding<3, true>("reflection_pad3d");
  add_padding<1, false>("replication_pad1d");
  add_padding<2, false>("replication_pad2d");
  add_padding<3, false>("replication_pad3d");

  // PyTorch's compositions do not keep channels last as the CPU's kernels do.
  implement("pixel_shuffle", [](T self, int64_t factor) {
    return native::math_pixel_shuffle(self, factor).contiguous(self.suggest_memory_format());
  });
  implement("pixel_unshuffle", [](T self, int64_t factor) {
    return native::math_pixel_unshuffle(self, factor).contiguous(self.suggest_memory_format());
  });

  for (const std::string name : {"grid_sampler_2d", "grid_sampler_3d"}) {
    implement(name, [](T input, T grid, int64_t interpolation, int64_t padding, bool aligned) {
      const auto [sampling, sizes] = plan(input, grid, interpolation, padding, aligned);
      return computed(empty(sizes, input.options()), ops::grid_sample, sampling);
    });
    implement(name + "_backward", [](T grad, T input, T grid, int64_t interpolation, int64_t padding,
                                     bool aligned, std::array<bool, 2> wanted) {
      const auto [sampling, sizes] = plan(input, grid, interpolation, padding, aligned);
      expect_valid(grad.sizes() == IntArrayRef(sizes) && grad.dtype() == input.dtype());
      const Tensor of_input = wanted[0] ? empty(input.sizes(), input.options()) : Tensor(),
                   of_grid = wanted[1] ? empty(grid.sizes(), grid.options()) : Tensor();
      ops::grid_sample_backward(of_input, of_grid, grad, sampling);
      return std::tuple(of_input, of_grid);
    });
  }
}

}  // namespace
}  // namespace anygpu::backend::resampling
