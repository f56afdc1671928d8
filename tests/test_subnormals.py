"""Results that depend on the subnormal numbers that GPUs flush, and running sums in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, Sampler, assert_same, check

F32, BF16 = torch.float32, torch.bfloat16


def within_a_step(dtype, ulps=8):
    """The absolute part is only the gap between subnormals."""
    limits = torch.finfo(dtype)
    return {"rtol": limits.eps * (1 if dtype == BF16 else ulps), "atol": limits.tiny * limits.eps}


def tiny_numbers(name, *shape, size):
    return (Sampler(name).values(math.prod(shape), torch.float64).view(shape) * size).float()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_exponentials_end_in_subnormals(dtype):
    x = torch.linspace(-106, -80, 105).to(dtype)
    check(lambda x: (x.exp(), x.sigmoid(), (x * 1.5).exp2()), x, **within_a_step(dtype))
    rows = torch.stack([torch.zeros_like(x), x, torch.full_like(x, -1), torch.full_like(x, -math.inf)], 1)
    expected = rows.double().softmax(1).to(dtype)
    assert_same(rows.to(DEVICE).softmax(1), expected, **within_a_step(dtype))
    assert_same(rows.T.contiguous().to(DEVICE).softmax(0), expected.T, **within_a_step(dtype))
    check(lambda x: x.softmax(0).log(), torch.tensor([0, -88, -90], dtype=dtype), rtol=0, atol=1e-3)


def test_quotients_and_remainders_end_in_subnormals():
    for size in (1e-37, 1e-39, 1e-43):
        a, b = tiny_numbers("a", 200, size=3 * size), tiny_numbers("b", 200, size=size)
        check(lambda a, b: (a.floor_divide(b), a.remainder(b), a.fmod(b)), a, b, rtol=0, atol=0)
        check(lambda a, b: (a / 300, a.hypot(b), a.abs().pow(1.01)), a, b, **within_a_step(F32))


@pytest.mark.parametrize(
    ("order", "size"), [(2, 3e-20), (2, 1e-21), (2, 1e-25), (1, 1e-40), (3, 1e-13), (-2, 1e20)]
)
def test_norms_of_tiny_vectors(order, size):
    for shape, dim in (((3, 5), 1), ((40, 4), 0), ((20000,), 0)):
        x = tiny_numbers("norms", *shape, size=size)
        check(lambda x, dim=dim: torch.linalg.vector_norm(x, order, dim), x, rtol=1e-3, atol=0)


def test_what_is_built_on_norms():
    x, y = (tiny_numbers(name, 30, 6, size=3e-20) for name in "xy")
    close = {"rtol": 1e-4, "atol": 0}
    check(lambda x: (F.normalize(x, eps=0), x.std(1), x.var(1), torch.linalg.matrix_norm(x)), x, **close)
    check(lambda x, y: (torch.complex(x, y).norm(dim=1), x.bfloat16().norm(dtype=F32)), x, y, **close)
    check(lambda x, y: (torch.cdist(x, y), torch.cdist(x[:4], y[:5]), F.pdist(x)), x, y, **close)
    check(lambda x, y: F.cosine_similarity(x, y, eps=0), x, y, rtol=0, atol=1e-5)
    check(lambda x: x.norm(dim=1), x.double() * 1e-136, **close)


def test_norms_of_equal_numbers_whose_sum_overflows():
    x = torch.full((2, 4, 24), 3e38)
    assert_same([F.layer_norm(x.to(DEVICE), [24]), F.group_norm(x.to(DEVICE), 2)], [torch.zeros_like(x)] * 2)


def check_running_sums():
    """Each sum is exact in float64 whatever the order, so the results must have the CPU's bits."""
    exact, draw = {"rtol": 0, "atol": 0}, Sampler("running sums")
    rows = [
        [3e38, 3e38, -3e38, -3e38, 0],
        [-3e38, 3e38, 3e38, 0, -1e38],
        [1e8, 1, -1e8, 0.5, -1.5],
        [1e-45, 3e-39, -1e-40, 2e-38, -2e-38],
        [1, math.inf, 2, -math.inf, 3],
        [-1, -math.inf, 2, math.nan, 3],
    ]
    check(lambda x: (x.cumsum(1), x.T.contiguous().cumsum(0)), torch.tensor(rows), **exact)
    check(lambda x: torch.complex(x, -x).cumsum(1), torch.tensor(rows[:4]), **exact)
    for shape, dim in (((3, 700), 1), ((40000,), 0), ((900, 3), 0)):
        whole = (draw.values(math.prod(shape), F32) * 2**20).round().view(shape)
        for unit in (2.0**-149, 1, 2.0**103):
            check(lambda x, dim=dim: x.cumsum(dim), (whole.double() * unit).float(), **exact)
    x = draw.values(3000, F32)
    check(lambda x: x.cumsum(0), x * (x.flip(0) * 6).exp(), rtol=2e-7, atol=0)


def test_float32_is_summed_in_float64():
    check_running_sums()


@pytest.mark.parametrize("lacking", ["float64", "float64,int64"])
def test_so_it_is_on_a_gpu_without_float64(lacking, run_python):
    run_python(__file__, ANYGPU_DISABLE=lacking)


if __name__ == "__main__":
    import torch_anygpu

    torch_anygpu.enable()
    check_running_sums()
