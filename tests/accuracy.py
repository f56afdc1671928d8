"""Errors in units of the last place, against a wider type. Run as a script, it prints the manual's table."""

import sys

import mpmath
import numpy as np
import torch

UNARY = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "cos",
    "cosh",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log10",
    "log1p",
    "log2",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
]
BINARY = ["atan2", "div", "fmod", "hypot", "pow"]
OTHERS = {
    "erf": mpmath.erf,
    "erfc": lambda x: mpmath.erfc(max(min(x, 99), -99)),
    "erfinv": lambda x: mpmath.erfinv(x) if abs(x) <= 1 else mpmath.nan,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x) if x > 0 else mpmath.nan,
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-max(min(x, 999), -999))),
}
NAMES = sorted([*UNARY, *BINARY, *OTHERS])
NUMPY_NAMES = {"pow": "power", "div": "divide"} | {
    f"a{f}": f"arc{f}" for f in ["cos", "cosh", "sin", "sinh", "tan", "tanh", "tan2"]
}
SPECIALS = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]


def samples(dtype, seed, count):
    """Random bit patterns, and as many numbers of moderate size, where most functions have their work."""
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
    sizes = torch.tensor([0.3, 1, 4, 40], dtype=dtype).repeat(count // 4)
    return torch.cat([bits, torch.randn(count, dtype=dtype, generator=generator) * sizes])


def exact_values(name, inputs):
    if inputs[0].dtype == torch.float32:
        return getattr(torch, name)(*(x.double() for x in inputs)).numpy()
    if name not in OTHERS:
        return getattr(np, NUMPY_NAMES.get(name, name))(*(x.numpy().astype(np.longdouble) for x in inputs))
    with mpmath.workdps(30):
        values = (mpmath.nan if np.isnan(x) else OTHERS[name](mpmath.mpf(x)) for x in inputs[0].tolist())
        return np.array([np.longdouble(str(value)) for value in values])


def worst_error(name, dtype, count, device="anygpu"):
    """Subnormal results may be flushed, so they are measured by the smallest normal number."""
    count = count // 100 // 4 * 4 if dtype == torch.float64 and name in OTHERS else count  # mpmath is slow
    inputs = [samples(dtype, seed, count) for seed in range(2 if name in BINARY else 1)]
    actual = getattr(torch, name)(*(x.to(device) for x in inputs)).cpu().numpy()
    limits = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        exact = exact_values(name, inputs)
        rounded = exact.astype(actual.dtype)
        assert np.array_equal(np.isnan(actual), np.isnan(rounded)), name
        unit = np.where(np.abs(rounded) < limits.tiny, limits.tiny, np.spacing(np.abs(rounded)))
        errors = np.where((actual == rounded) | np.isnan(rounded), 0, np.abs(actual - exact) / unit)
    return float(errors.max())


def check_specials(name, dtype, device="anygpu"):
    """Zeros, infinities and NaN come out as on the CPU, with their signs."""
    values = torch.tensor(SPECIALS, dtype=dtype)
    inputs = torch.meshgrid(values, values, indexing="ij") if name in BINARY else [values]
    got, want = getattr(torch, name)(*(x.to(device) for x in inputs)).cpu(), getattr(torch, name)(*inputs)
    torch.testing.assert_close(got, want, equal_nan=True, atol=0, rtol=4 * torch.finfo(dtype).eps)
    assert torch.equal(got.signbit() | want.isnan(), want.signbit() | want.isnan()), name


if __name__ == "__main__":
    import torch_anygpu

    torch_anygpu.enable()
    for name in NAMES:
        errors = []
        for dtype in torch.float32, torch.float64:
            check_specials(name, dtype)
            errors.append(f"{worst_error(name, dtype, int(sys.argv[1])):.2f}")
        print(f"| `{name}` | {' | '.join(errors)} |")
