#include <ATen/native/UnaryOps.h>

#include "ops/formulas.h"
#include "torch/registry.h"

// torch.special
namespace anygpu::backend::special {
namespace {

using math::Chebyshev;

// The longest series or recurrence that data can ask for, in trips that cost as much as an access.
constexpr int64_t kSeries = kMostTrips;

template <class Meta>
void special(Function function, int64_t trips = 1) {
  pointwise<Meta>(kFloat, Function::looping(function, trips));
}

// For functions whose gradient, by PyTorch's formula, cancels away in 16 bits. The CPU and CUDA refuse those.
template <class Meta, Value (*function)(Value)>
void special_in_32_bits() {
  structured<Meta>([](const Iter& iter, T) {
    expect(c10::elementSize(iter.common_dtype()) > 2, "its gradient would cancel away in 16 bits");
    pointwise(iter, kFloat, Function::lengthy(function));
  });
}

template <Chebyshev kind, class Plain, class Shifted>
void add_chebyshev() {
  special<Plain>(ops::polynomial<math::chebyshev, kind, false>, kSeries);
  special<Shifted>(ops::polynomial<math::chebyshev, kind, true>, kSeries);
}

void polygamma(const Iter& iter, int64_t n) {
  if (n < 2) return pointwise(iter, kFloat, Function::lengthy(n == 0 ? math::digamma : math::trigamma));
  const auto order = static_cast<double>(n + 1), factor = (n % 2 == 1 ? 1 : -1) * std::tgamma(order);
  const auto constant = [&](double x) { return ops::Number(x).as(to_dtype(iter.common_dtype())); };
  pointwise(iter, kFloat, Function::lengthy(ops::polygamma), {constant(order), constant(factor)});
}

void kaiser_window(Iter& iter, int64_t length, double beta) {
  pointwise(
      iter, kFloat, Function::lengthy(ops::kaiser_window),
      {math_scalar(static_cast<double>(length - 1) / 2, iter.dtype()), math_scalar(beta, iter.dtype())});
}

ANYGPU_OPERATORS {
  special<structured_lgamma>(math::lgamma);
  special<structured_digamma>(math::digamma);
  structured<structured_polygamma>([](const Iter& iter, int64_t n, T) { polygamma(iter, n); });
  implement("mvlgamma.out", native::mvlgamma_out);
  special<structured_special_zeta>(math::zeta);
  special<structured_igamma>(math::igamma, kSeries);
  special<structured_igammac>(math::igammac, kSeries);
  special<structured_special_entr>(ops::entropy);
  special_in_32_bits<structured_special_erfcx, math::erfcx>();
  special<structured_special_ndtri>(math::ndtri);
  special_in_32_bits<structured_special_log_ndtr, math::log_ndtr>();

  special<structured_special_airy_ai>(math::airy_ai);
  special<structured_special_spherical_bessel_j0>(ops::spherical_j0);
  special<structured_special_bessel_j0>(ops::of_order<math::bessel_j, 0>);
  special<structured_special_bessel_j1>(ops::of_order<math::bessel_j, 1>);
  special<structured_special_bessel_y0>(ops::of_order<math::bessel_y, 0>);
  special<structured_special_bessel_y1>(ops::of_order<math::bessel_y, 1>);
  special<structured_i0>(ops::of_order<math::bessel_i, 0, false>);
  special<structured_special_i0e>(ops::of_order<math::bessel_i, 0, true>);
  special<structured_special_i1>(ops::of_order<math::bessel_i, 1, false>);
  special<structured_special_i1e>(ops::of_order<math::bessel_i, 1, true>);
  special<structured_special_modified_bessel_i0>(ops::of_order<math::bessel_i, 0, false>);
  special<structured_special_modified_bessel_i1>(ops::of_order<math::bessel_i, 1, false>);
  special<structured_special_modified_bessel_k0>(ops::of_order<math::bessel_k, 0, false>);
  special<structured_special_modified_bessel_k1>(ops::of_order<math::bessel_k, 1, false>);
  special<structured_special_scaled_modified_bessel_k0>(ops::of_order<math::bessel_k, 0, true>);
  special<structured_special_scaled_modified_bessel_k1>(ops::of_order<math::bessel_k, 1, true>);
  implement_stub(native::kaiser_window_stub, kaiser_window);

  add_chebyshev<Chebyshev::T, structured_special_chebyshev_polynomial_t,
                structured_special_shifted_chebyshev_polynomial_t>();
  add_chebyshev<Chebyshev::U, structured_special_chebyshev_polynomial_u,
                structured_special_shifted_chebyshev_polynomial_u>();
  add_chebyshev<Chebyshev::V, structured_special_chebyshev_polynomial_v,
                structured_special_shifted_chebyshev_polynomial_v>();
  add_chebyshev<Chebyshev::W, structured_special_chebyshev_polynomial_w,
                structured_special_shifted_chebyshev_polynomial_w>();
  special<structured_special_hermite_polynomial_h>(ops::polynomial<math::hermite, true>);
  special<structured_special_hermite_polynomial_he>(ops::polynomial<math::hermite, false>);
  special<structured_special_laguerre_polynomial_l>(math::laguerre, kSeries);
  special<structured_special_legendre_polynomial_p>(math::legendre, kSeries);
}

}  // namespace
}  // namespace anygpu::backend::special
