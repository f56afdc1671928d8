"""Write src/math/polynomials.h: the shortest Chebyshev fits that reach float32 and float64 accuracy.

Run it from the repository's root, then `make format`.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mpmath as mp

Real = Any  # mpmath has no type annotations
mp.mp.dps = 40


def tail(
    function: Callable[[Real], Real], leading: Callable[[Real], Real], power: int
) -> Callable[[Real], Real]:
    """What is left of a series after its leading terms, over the next power of x."""

    def remainder(x: Real) -> Real:
        with mp.workdps(150):  # the difference cancels almost entirely near zero
            x = x if abs(x) > 1e-20 else mp.mpf(1e-20)
            return (function(x) - leading(x)) / x**power

    return remainder


def of_square(function: Callable[[Real], Real]) -> Callable[[Real], Real]:
    return lambda square: function(mp.sqrt(square))


def scaled_erfc(t: Real) -> Real:
    x = 3 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)


def erfinv_ratio(w: Real) -> Real:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def stirling_rest(x: Real) -> Real:
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


def far(function: Callable[[Real], Real], edge: float, power: float = 1) -> Callable[[Real], Real]:
    """A function of x >= edge, in 2 (edge / x)^power - 1."""

    def mapped(t: Real) -> Real:
        with mp.workdps(120):
            return function(edge / max((t + 1) / 2, mp.mpf(1e-22)) ** (1 / mp.mpf(power)))

    return mapped


def near(function: Callable[[Real], Real], edge: float) -> Callable[[Real], Real]:
    """An even function of |x| <= edge, in 2 (x / edge)^2 - 1."""

    def mapped(t: Real) -> Real:
        with mp.workdps(80):
            return function(edge * mp.sqrt(max((t + 1) / 2, mp.mpf(1e-30))))

    return mapped


def bessel_wave(order: int, x: Real) -> Real:
    """The slowly varying P + iQ in J + iY = sqrt(2 / pi x) (P + iQ) exp(i (x - (2 order + 1) pi / 4))."""
    return mp.hankel1(order, x) * mp.sqrt(mp.pi * x / 2) * mp.expj((2 * order + 1) * mp.pi / 4 - x)


def airy_wave(x: Real) -> Real:
    return (mp.airybi(-x) + 1j * mp.airyai(-x)) * mp.root(x, 4) * mp.expj(-2 * x**1.5 / 3 - mp.pi / 4)


Fit = tuple[str, Callable[[Real], Real], tuple[float, float], float]
WHOLE = (-1.0, 1.0)


def bessel_fits(n: int) -> dict[str, Fit]:
    def y_rest(x: Real) -> Real:
        return (mp.bessely(n, x) - 2 / mp.pi * (mp.log(x) * mp.besselj(n, x) - n / x)) / x**n

    def k_rest(x: Real) -> Real:
        return (mp.besselk(n, x) + (-1) ** n * mp.log(x / 2) * mp.besseli(n, x)) * x**n

    def i_far(x: Real) -> Real:
        return mp.sqrt(x) * mp.exp(-x) * mp.besseli(n, x)

    def k_far(x: Real) -> Real:
        return mp.sqrt(x) * mp.exp(x) * mp.besselk(n, x)

    fits = {
        "J": (f"J(x) / x^{n}, in x^2 / 8 - 1", near(lambda x: mp.besselj(n, x) / x**n, 4)),
        "Y": (f"(Y(x) - 2 (log(x) J(x) - {n} / x) / pi) / x^{n}, in x^2 / 8 - 1", near(y_rest, 4)),
        "P": ("the part of J + iY in phase, in 8 / x - 1", far(lambda x: bessel_wave(n, x).real, 4)),
        "Q": ("x times the part out of phase, in 8 / x - 1", far(lambda x: x * bessel_wave(n, x).imag, 4)),
        "FarI": ("sqrt(x) exp(-x) I(x), in 16 / x - 1", far(i_far, 8)),
        "K": (f"(K(x) + (-1)^{n} log(x / 2) I(x)) x^{n}, in x^2 / 2 - 1", near(k_rest, 2)),
        "FarK": ("sqrt(x) exp(x) K(x), in 4 / x - 1", far(k_far, 2)),
    }
    return {f"Bessel{name}{n}": (*fit, WHOLE, 1) for name, fit in fits.items()} | {
        f"BesselI{n}": (
            f"I(x) / x^{n}, in x^2 / 64",
            of_square(tail(lambda u: mp.besseli(n, 8 * u) / 8**n, lambda u: 0, n)),
            (0, 1),
            1,
        )
    }


# name: (what it approximates, function, interval, how much of its error reaches the result)
FITS: dict[str, Fit] = {
    "Exp": ("(exp(x) - 1 - x) / x^2", tail(mp.exp, lambda x: 1 + x, 2), (-0.3467, 0.3467), 0.5),
    "Log": (
        "(log(1 + x) - x + x^2 / 2) / x^3",
        tail(mp.log1p, lambda x: x - x * x / 2, 3),
        (-0.293, 0.4143),
        0.2,
    ),
    "Atanh": (
        "(2 atanh(x) - 2 x - 2 x^3 / 3) / x^5, in x^2",
        of_square(tail(lambda x: 2 * mp.atanh(x), lambda x: 2 * x + 2 * x**3 / 3, 5)),
        (0, 0.02944),
        0.1,
    ),
    "Sin": ("(sin(x) - x) / x^3, in x^2", of_square(tail(mp.sin, lambda x: x, 3)), (0, 0.6171), 0.7),
    "Cos": (
        "(cos(x) - 1 + x^2 / 2) / x^4, in x^2",
        of_square(tail(mp.cos, lambda x: 1 - x * x / 2, 4)),
        (0, 0.6171),
        0.5,
    ),
    "Asin": ("(asin(x) - x) / x^3, in x^2", of_square(tail(mp.asin, lambda x: x, 3)), (0, 0.25), 0.5),
    "Atan": ("(atan(x) - x) / x^3, in x^2", of_square(tail(mp.atan, lambda x: x, 3)), (0, 1), 1),
    "Erf": ("erf(x) / x - 1, in x^2", of_square(tail(mp.erf, lambda x: x, 1)), (0, 1), 1),
    "Erfc": (
        "(1 + 2 x) exp(x^2) erfc(x) - 1, in (x - 3) / (x + 3)",
        lambda t: scaled_erfc(t) - 1,
        (-1, 0.81),
        1,
    ),
    "NormalTail": (
        "exp(x^2 / 2) cdf(-x) / u, in u = 1 / (1 + x / 4)",
        lambda u: mp.exp((4 / u - 4) ** 2 / 2) * mp.ncdf(4 - 4 / u) / u,
        (0.21, 1),
        0.05,
    ),
    "ErfinvCentre": (
        "erfinv(x) / x, in w - 3 for w = -log(1 - x^2)",
        lambda t: erfinv_ratio(t + 3),
        (-3, 3.25),
        1,
    ),
    "ErfinvTail": (
        "the same, in sqrt(w) - 3.25",
        lambda t: erfinv_ratio((t + 3.25) ** 2),
        (-0.75, 0.75),
        0.3,
    ),
    "ErfinvFarTail": ("the same, in sqrt(w) - 5", lambda t: erfinv_ratio((t + 5) ** 2), (-1, 1.01), 0.2),
    "LogGamma": ("lgamma(2 + x) / x", tail(lambda x: mp.loggamma(2 + x), lambda x: 0, 1), (-0.5, 0.5), 2),
    "Stirling": (
        "x (lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2), in 128 / x^2 - 1",
        far(lambda x: x * stirling_rest(x), 8, 2),
        WHOLE,
        0.2,
    ),
    "Digamma": (
        "x^2 (log(x) - 1 / 2x - digamma(x)), in 128 / x^2 - 1",
        far(lambda x: x * x * (mp.log(x) - 0.5 / x - mp.digamma(x)), 8, 2),
        WHOLE,
        0.02,
    ),
    **bessel_fits(0),
    **bessel_fits(1),
    "AiryLeft": ("Ai(x), in x / 2 + 1", lambda t: mp.airyai(2 * (t - 1)), WHOLE, 1),
    "AiryRight": ("Ai(x), in x - 1", lambda t: mp.airyai(t + 1), WHOLE, 4),
    "AiryDecay": (
        "x^(1/4) exp(2 x^(3/2) / 3) Ai(x), in 2 (2 / x)^(3/2) - 1",
        far(lambda x: mp.root(x, 4) * mp.exp(2 * x**1.5 / 3) * mp.airyai(x), 2, 1.5),
        WHOLE,
        2,
    ),
    "AiryP": (
        "the part of x^(1/4) (Bi + iAi)(-x) in phase, in 2 (4 / x)^(3/2) - 1",
        far(lambda x: airy_wave(x).real, 4, 1.5),
        WHOLE,
        1,
    ),
    "AiryQ": ("the part out of phase", far(lambda x: airy_wave(x).imag, 4, 1.5), WHOLE, 1),
}


def shortest_fit(
    function: Callable[[Real], Real], interval: tuple[float, float], tolerance: float
) -> list[float]:
    for terms in range(2, 40):
        coefficients, error = mp.chebyfit(function, interval, terms, error=True, asc=False)
        if error < tolerance:
            return [float(c) for c in coefficients]
    raise ValueError("no fit is close enough")


def main() -> None:
    lines = [
        "// Generated by tools/fit_polynomials.py. Coefficients run from the highest power down.",
        '#pragma once\n\n#include "standard.h"\n\nnamespace anygpu::math {\n',
        "struct Polynomial {\n  std::vector<double> float32, float64;\n};\n",
    ]
    for name, (description, function, interval, weight) in FITS.items():
        remembered = functools.cache(function)  # every length of fit is checked at the same points
        fits = (shortest_fit(remembered, interval, 2.0**-bits / weight) for bits in (26, 55))
        rows = ", ".join("{" + ", ".join(map(repr, fit)) + "}" for fit in fits)
        lines += [
            f"// {description}, on {list(interval)}",
            f"inline const Polynomial k{name} = {{{rows}}};\n",
        ]
    Path("src/math/polynomials.h").write_text("\n".join([*lines, "}  // namespace anygpu::math\n"]))


if __name__ == "__main__":
    main()
