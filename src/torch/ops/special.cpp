#include <ATen/native/UnaryOps.h>
#include <ATen/ops/digamma_meta.h>
#include <ATen/ops/i0_meta.h>
#include <ATen/ops/igamma_meta.h>
#include <ATen/ops/igammac_meta.h>
#include <ATen/ops/lgamma_meta.h>
#include <ATen/ops/mvlgamma_native.h>
#include <ATen/ops/polygamma_meta.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/special_airy_ai_meta.h>
#include <ATen/ops/special_bessel_j0_meta.h>
#include <ATen/ops/special_bessel_j1_meta.h>
#include <ATen/ops/special_bessel_y0_meta.h>
#include <ATen/ops/special_bessel_y1_meta.h>
#include <ATen/ops/special_chebyshev_polynomial_t_meta.h>
#include <ATen/ops/special_chebyshev_polynomial_u_meta.h>
#include <ATen/ops/special_chebyshev_polynomial_v_meta.h>
#include <ATen/ops/special_chebyshev_polynomial_w_meta.h>
#include <ATen/ops/special_entr_meta.h>
#include <ATen/ops/special_erfcx_meta.h>
#include <ATen/ops/special_hermite_polynomial_h_meta.h>
#include <ATen/ops/special_hermite_polynomial_he_meta.h>
#include <ATen/ops/special_i0e_meta.h>
#include <ATen/ops/special_i1_meta.h>
#include <ATen/ops/special_i1e_meta.h>
#include <ATen/ops/special_laguerre_polynomial_l_meta.h>
#include <ATen/ops/special_legendre_polynomial_p_meta.h>
#include <ATen/ops/special_log_ndtr_meta.h>
#include <ATen/ops/special_modified_bessel_i0_meta.h>
#include <ATen/ops/special_modified_bessel_i1_meta.h>
#include <ATen/ops/special_modified_bessel_k0_meta.h>
#include <ATen/ops/special_modified_bessel_k1_meta.h>
#include <ATen/ops/special_ndtri_meta.h>
#include <ATen/ops/special_scaled_modified_bessel_k0_meta.h>
#include <ATen/ops/special_scaled_modified_bessel_k1_meta.h>
#include <ATen/ops/special_shifted_chebyshev_polynomial_t_meta.h>
#include <ATen/ops/special_shifted_chebyshev_polynomial_u_meta.h>
#include <ATen/ops/special_shifted_chebyshev_polynomial_v_meta.h>
#include <ATen/ops/special_shifted_chebyshev_polynomial_w_meta.h>
#include <ATen/ops/special_spherical_bessel_j0_meta.h>
#include <ATen/ops/special_zeta_meta.h>

#include "math/arithmetic.h"
#include "math/bessel.h"
#include "math/error_function.h"
#include "math/exponential.h"
#include "math/gamma.h"
#include "math/orthogonal.h"
#include "math/trigonometric.h"
#include "torch/registry.h"

// torch.special
namespace anygpu::backend {
namespace {

using namespace at::meta;
using Iter = at::TensorIteratorBase;
using math::Chebyshev;

template <class Meta>
void special(const std::string& name, Function function) {
  pointwise<Meta>(name.c_str(), kFloat, Function::lengthy(function));
}

template <Chebyshev kind, class Plain, class Shifted>
void add_chebyshev(const std::string& letter) {
  special<Plain>("special_chebyshev_polynomial_" + letter,
                 [](Value x, Value n) { return math::chebyshev(kind, false, x, n); });
  special<Shifted>("special_shifted_chebyshev_polynomial_" + letter,
                   [](Value x, Value n) { return math::chebyshev(kind, true, x, n); });
}

template <int order, bool scaled>
Value bessel_i(Value x) {
  return math::bessel_i(order, x, scaled);
}

template <int order, bool scaled>
Value bessel_k(Value x) {
  return math::bessel_k(order, x, scaled);
}

void polygamma(const Iter& iter, int64_t n) {
  if (n < 2) return pointwise(iter, kFloat, Function::lengthy(n == 0 ? math::digamma : math::trigamma));
  const auto order = static_cast<double>(n + 1), factor = (n % 2 == 1 ? 1 : -1) * std::tgamma(order);
  const auto constant = [&](double value) {
    return element(at::scalar_tensor(value, at::kDouble), 0, math_dtype(iter.common_dtype()));
  };
  pointwise(iter, kFloat,
            Function::lengthy([](Value x, Value s, Value scale) { return scale * math::zeta(s, x); }),
            {constant(order), constant(factor)});
}

Value entropy(Value x) {
  return select(math::is_zero(x), 0, select(math::less(x, 0), -math::infinity_like(x), -x * math::log(x)));
}

Value spherical_j0(Value x) {
  return select(math::is_inf(x), 0, select(math::magnitude_below(x, -30), 1, math::divide(math::sin(x), x)));
}

void kaiser_window(Iter& iter, int64_t length, double beta) {
  const auto window = [](Value n, Value middle, Value shape) {
    const Value t = math::divide(n - middle, middle), height = shape * math::sqrt(math::abs(1 - t * t));
    return math::divide(math::bessel_i(0, height, false), math::bessel_i(0, shape, false));
  };
  pointwise(
      iter, kFloat, Function::lengthy(window),
      {math_scalar(static_cast<double>(length - 1) / 2, iter.dtype()), math_scalar(beta, iter.dtype())});
}

}  // namespace

ANYGPU_OPERATORS {
  special<structured_lgamma>("lgamma", math::lgamma);
  special<structured_digamma>("digamma", math::digamma);
  structured<structured_polygamma>("polygamma",
                                   [](const Iter& iter, int64_t n, const Tensor&) { polygamma(iter, n); });
  implement("mvlgamma.out", at::native::mvlgamma_out);
  special<structured_special_zeta>("special_zeta", math::zeta);
  special<structured_igamma>("igamma", math::igamma);
  special<structured_igammac>("igammac", math::igammac);
  special<structured_special_entr>("special_entr", entropy);
  special<structured_special_erfcx>("special_erfcx", math::erfcx);
  special<structured_special_ndtri>("special_ndtri", math::ndtri);
  special<structured_special_log_ndtr>("special_log_ndtr", math::log_ndtr);

  special<structured_special_airy_ai>("special_airy_ai", math::airy_ai);
  special<structured_special_spherical_bessel_j0>("special_spherical_bessel_j0", spherical_j0);
  special<structured_special_bessel_j0>("special_bessel_j0", [](Value x) { return math::bessel_j(0, x); });
  special<structured_special_bessel_j1>("special_bessel_j1", [](Value x) { return math::bessel_j(1, x); });
  special<structured_special_bessel_y0>("special_bessel_y0", [](Value x) { return math::bessel_y(0, x); });
  special<structured_special_bessel_y1>("special_bessel_y1", [](Value x) { return math::bessel_y(1, x); });
  special<structured_i0>("i0", bessel_i<0, false>);
  special<structured_special_i0e>("special_i0e", bessel_i<0, true>);
  special<structured_special_i1>("special_i1", bessel_i<1, false>);
  special<structured_special_i1e>("special_i1e", bessel_i<1, true>);
  special<structured_special_modified_bessel_i0>("special_modified_bessel_i0", bessel_i<0, false>);
  special<structured_special_modified_bessel_i1>("special_modified_bessel_i1", bessel_i<1, false>);
  special<structured_special_modified_bessel_k0>("special_modified_bessel_k0", bessel_k<0, false>);
  special<structured_special_modified_bessel_k1>("special_modified_bessel_k1", bessel_k<1, false>);
  special<structured_special_scaled_modified_bessel_k0>("special_scaled_modified_bessel_k0",
                                                        bessel_k<0, true>);
  special<structured_special_scaled_modified_bessel_k1>("special_scaled_modified_bessel_k1",
                                                        bessel_k<1, true>);
  implement_stub(at::native::kaiser_window_stub, kaiser_window);

  add_chebyshev<Chebyshev::T, structured_special_chebyshev_polynomial_t,
                structured_special_shifted_chebyshev_polynomial_t>("t");
  add_chebyshev<Chebyshev::U, structured_special_chebyshev_polynomial_u,
                structured_special_shifted_chebyshev_polynomial_u>("u");
  add_chebyshev<Chebyshev::V, structured_special_chebyshev_polynomial_v,
                structured_special_shifted_chebyshev_polynomial_v>("v");
  add_chebyshev<Chebyshev::W, structured_special_chebyshev_polynomial_w,
                structured_special_shifted_chebyshev_polynomial_w>("w");
  special<structured_special_hermite_polynomial_h>(
      "special_hermite_polynomial_h", [](Value x, Value n) { return math::hermite(true, x, n); });
  special<structured_special_hermite_polynomial_he>(
      "special_hermite_polynomial_he", [](Value x, Value n) { return math::hermite(false, x, n); });
  special<structured_special_laguerre_polynomial_l>("special_laguerre_polynomial_l", math::laguerre);
  special<structured_special_legendre_polynomial_p>("special_legendre_polynomial_p", math::legendre);
}

}  // namespace anygpu::backend
