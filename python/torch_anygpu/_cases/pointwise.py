"""Every pointwise operator, on special values and on ordinary ones."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .case import COMPOSED, ELEMENTARY, INF, NAN, Case, Tolerance, grid, name_of, noise, tolerance_for

_SPECIALS = torch.tensor([0.0, -0.0, 1, -1, 0.5, -0.5, 2, -3, INF, -INF, NAN])
_EXTREMES = torch.tensor([1e-30, 1e-7, 1 - 2**-24, 1 + 2**-23, 41, 88, 100, 1e6, 8388609, 1e30])

# (operands, tolerance, names). A name with * has no gradient worth checking.
_FLOAT_OPERATORS: list[tuple[int, Tolerance, str]] = [
    (
        1,
        ELEMENTARY,
        "abs acos acosh angle* asin asinh atan atanh ceil* clone* conj_physical* cos cosh deg2rad erf erfc "
        "erfinv exp exp2 expm1 floor* frac frexp* isfinite* isinf* isnan* isneginf* isposinf* log log10 "
        "log1p log2 logical_not* nan_to_num neg positive* rad2deg reciprocal round* rsqrt sgn* sigmoid "
        "sign* signbit* sin sinh sqrt square tan tanh trunc*",
    ),
    (
        1,
        COMPOSED,
        "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 "
        "rrelu selu silu softplus softshrink softsign tanhshrink threshold logit sinc* digamma lgamma "
        "polygamma* i0 i0e i1 i1e entr erfcx log_ndtr ndtr ndtri airy_ai* bessel_j0* bessel_j1* bessel_y0* "
        "bessel_y1* modified_bessel_i0* modified_bessel_i1* modified_bessel_k0* modified_bessel_k1* "
        "scaled_modified_bessel_k0* scaled_modified_bessel_k1* spherical_bessel_j0*",
    ),
    (
        2,
        ELEMENTARY,
        "add atan2 complex* copysign div eq* floor_divide* fmod ge* gt* heaviside* hypot isclose* le* "
        "logical_and* logical_or* logical_xor* lt* mul ne* nextafter* pow remainder rsub sub true_divide* "
        "xlog1py xlogy",
    ),
    (
        2,
        COMPOSED,
        "clamp_max clamp_min fmax fmin maximum minimum ldexp* logaddexp logaddexp2 polar* igamma* igammac* "
        "zeta* masked_fill mvlgamma*",
    ),
    (3, COMPOSED, "addcdiv addcmul clamp clip* lerp where"),
]
_POLYNOMIALS = (
    *(f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"),
    *("hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"),
)
_INTEGER_OPERATORS = "add mul floor_divide remainder lt maximum bitwise_xor"
_INT32_OPERATORS = (
    "sub fmod gcd lcm bitwise_and bitwise_or bitwise_left_shift bitwise_right_shift bitwise_not"
)
_ADAPTED: dict[str, Callable[..., Any]] = {
    "threshold": lambda x: functional.threshold(x, 0.5, -2),
    # C leaves the exponent of infinity and NaN open, and Microsoft's is -1.
    "frexp": lambda x: (x.frexp().mantissa, x.frexp().exponent.masked_fill(~x.isfinite(), 0)),
    "polygamma": lambda x: torch.polygamma(2, x),
    # For an infinite exponent the CPU's series overflows to NaN, and anygpu gives the limit.
    "zeta": lambda x, q: torch.special.zeta(x.clamp(max=9), q),
    "mvlgamma": lambda x, y: torch.mvlgamma(x.abs().nan_to_num() + y.abs().nan_to_num() + 1, 2),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, -INF) * y,
    "where": lambda x, y, z: torch.where(x > 0, y, z) * x,
    "bitwise_not": lambda x, y: ~x ^ y,
}


def _operator(name: str) -> Callable[..., Any]:
    homes = (functional, torch, torch.special)
    return _ADAPTED.get(name) or next(getattr(home, name) for home in homes if hasattr(home, name))


def _case(name: str, what: str, inputs: tuple[Tensor, ...], tolerance: Tolerance) -> Case:
    return Case("pointwise", f"{name} of {what}", _operator(name), inputs, tolerance, is_pointwise=True)


def _floats(name: str, count: int, tolerance: Tolerance, has_gradient: bool) -> Iterator[Case]:
    case = partial(_case, name, tolerance=tolerance)
    ordinary = [noise(100, seed=seed) for seed in range(count)]
    with_gradients = [
        case("special values", grid(_SPECIALS[:: 1 if count < 3 else 2], count)),
        case("numbers around zero", tuple(ordinary)),
        case("positive numbers", tuple(3 * x.abs() + 0.1 for x in ordinary)),
    ]
    yield from with_gradients
    if has_gradient:
        yield from (one.gradient() for one in with_gradients)
    if tolerance is ELEMENTARY and count == 1:
        yield case("very large and small numbers", (torch.cat([_EXTREMES, -_EXTREMES]),))


def _integers(dtype: torch.dtype) -> Iterator[Case]:
    limits, generator = torch.iinfo(dtype), torch.Generator().manual_seed(0)
    wide = torch.randint(limits.min + 1, limits.max, (2, 64), dtype=dtype, generator=generator)
    for name in _INTEGER_OPERATORS.split() + _INT32_OPERATORS.split() * (dtype == torch.int32):
        small = (noise(64, dtype=dtype), noise(64, seed=1, dtype=dtype) | 1)
        yield _case(name, f"small {name_of(dtype)}", small, ELEMENTARY)
        if name != "lcm":  # which overflows
            yield _case(name, f"large {name_of(dtype)}", (wide[0].clone(), wide[1] >> 3 | 2), ELEMENTARY)


def cases() -> Iterator[Case]:
    for count, tolerance, names in _FLOAT_OPERATORS:
        for name in names.split():
            yield from _floats(name.rstrip("*"), count, tolerance, not name.endswith("*"))
    for name in _POLYNOMIALS:
        degrees = torch.arange(40.0) // 10
        # For NaN, the CPU of PyTorch 2.11 returns an uninitialised variable.
        yield _case(name, "special values", (_SPECIALS[~_SPECIALS.isnan()].repeat(4), degrees), COMPOSED)
        yield _case(name, "numbers around zero", (noise(40) / 2, degrees), COMPOSED)
    for dtype in torch.uint8, torch.int32, torch.int64:
        yield from _integers(dtype)
    for dtype in torch.float16, torch.bfloat16:
        for name in "add", "mul", "div", "pow":
            pairs = (noise(99, dtype=dtype), noise(99, seed=1, dtype=dtype))
            yield _case(name, f"{name_of(dtype)} numbers", pairs, tolerance_for(dtype))
            yield _case(
                name, f"{name_of(dtype)} special values", grid(_SPECIALS.to(dtype), 2), tolerance_for(dtype)
            )
        ties = 1 + torch.arange(64) * torch.finfo(dtype).eps / 4
        values = torch.cat([_SPECIALS, _EXTREMES, ties])
        yield Case(
            "pointwise",
            f"rounding to {name_of(dtype)}",
            partial(Tensor.to, dtype=dtype),
            (values,),
            ELEMENTARY,
        )
    for name, count in ("mul", 2), ("div", 2), ("exp", 1), ("log", 1), ("sqrt", 1), ("tanh", 1), ("angle", 1):
        numbers = tuple(noise(50, seed=seed, dtype=torch.complex64) for seed in range(count))
        yield _case(name, "complex numbers", numbers, COMPOSED)
