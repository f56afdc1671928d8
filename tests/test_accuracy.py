"""Errors in units of the last place, against a wider type."""

import numpy as np
import pytest
import torch
from parity import DEVICE, ROUNDS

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
NUMPY_NAMES = {"pow": "power"} | {
    f"a{f}": f"arc{f}" for f in ["cos", "cosh", "sin", "sinh", "tan", "tanh", "tan2"]
}
COUNT = 20_000 * ROUNDS


def samples(dtype, seed):
    """Random bit patterns, and as many numbers of moderate size, where most functions have their work."""
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(256, (COUNT * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
    sizes = torch.tensor([0.3, 1, 4, 40], dtype=dtype).repeat(COUNT // 4)
    return torch.cat([bits, torch.randn(COUNT, dtype=dtype, generator=generator) * sizes])


def worst_error(actual, exact):
    """Subnormal results may be flushed, so they are measured by the smallest normal number."""
    actual = actual.cpu().numpy()
    limits = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        assert np.array_equal(np.isnan(actual), np.isnan(rounded))
        unit = np.where(np.abs(rounded) < limits.tiny, limits.tiny, np.spacing(np.abs(rounded)))
        errors = np.where((actual == rounded) | np.isnan(rounded), 0, np.abs(actual - exact) / unit)
    return errors.max()


def error_of(name, inputs):
    wider = np.float64 if inputs[0].dtype == torch.float32 else np.longdouble
    if np.finfo(wider).bits == 8 * inputs[0].itemsize:
        pytest.skip("this platform has no type wider than float64")
    with np.errstate(all="ignore"):
        exact = getattr(np, NUMPY_NAMES.get(name, name))(*(x.numpy().astype(wider) for x in inputs))
    return worst_error(getattr(torch, name)(*(x.to(DEVICE) for x in inputs)), exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", [*UNARY, "atan2", "hypot", "pow", "fmod"])
def test_elementary_functions_are_within_4_ulp(name, dtype):
    assert error_of(name, [samples(dtype, seed) for seed in range(1 if name in UNARY else 2)]) <= 4


@pytest.mark.parametrize("name", ["erf", "erfc", "erfinv", "sigmoid", "rsqrt"])
def test_other_float32_functions_are_within_4_ulp(name):
    x, operation = samples(torch.float32, 0), getattr(torch, name)
    assert worst_error(operation(x.to(DEVICE)), operation(x.double()).numpy()) <= 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_division_and_square_root_round_to_nearest(dtype):
    a, b = samples(dtype, 0), samples(dtype, 1)
    with np.errstate(all="ignore"):
        exact = a.numpy() / b.numpy(), np.sqrt(a.numpy())
    for actual, expected in zip((a.to(DEVICE) / b.to(DEVICE), a.to(DEVICE).sqrt()), exact, strict=True):
        normal = np.abs(expected) >= np.finfo(expected.dtype).tiny
        assert np.array_equal(actual.cpu().numpy()[normal], expected[normal])


def test_results_that_a_float_can_hold_are_exact():
    n = torch.arange(1.0, 200.0, device=DEVICE)
    assert torch.equal(n / n, torch.ones_like(n))
    assert torch.equal((n * n).sqrt(), n)
    assert torch.equal(n ** torch.full_like(n, 3), n * n * n)
    assert (2 ** n[:100]).log2().tolist() == n[:100].tolist()
    assert (10 ** n[:10]).log10().tolist() == n[:10].tolist()
