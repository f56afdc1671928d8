"""The five faults of other GPU backends that this project exists to rule out, with their right values."""

import math

import pytest
import torch
from parity import DEVICE, check, with_gradients


def test_the_mean_of_a_slice_reads_its_own_rows():
    x = torch.arange(30.0, device=DEVICE).view(3, 5, 2)
    assert [x[i][:2].mean(0).tolist() for i in range(3)] == [[1, 2], [11, 12], [21, 22]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("size", "place"), [(3, 1), (1000, 0), (70001, 70000)])
def test_every_form_of_min_and_max_finds_a_nan(dtype, size, place):
    x = (torch.arange(size) % 100).to(dtype)
    x[place] = math.nan
    x = x.to(DEVICE)
    assert (
        torch.stack([x.max(), x.min(), x.amax(), x.amin(), x.max(0)[0], x.min(0)[0], *x.aminmax()])
        .isnan()
        .all()
    )
    assert torch.stack([x.argmax(), x.argmin(), x.max(0)[1], x.min(0)[1]]).tolist() == [place] * 4


def test_unary_operators_follow_strides():
    x = torch.arange(6.0, device=DEVICE).view(2, 3)
    assert x[:, 1].neg().tolist() == [-1, -4]
    x.t()[::2].neg_()
    assert x.tolist() == [[0, 1, -2], [-3, 4, -5]]


def test_complex_abs_is_real_and_neither_overflows_nor_vanishes():
    z = torch.tensor([3 - 4j, 3e30 + 4e30j, 3e-30 + 4e-30j, complex(math.inf, math.nan), 0], device=DEVICE)
    assert z.abs().dtype == torch.float32
    assert z.abs().tolist() == pytest.approx([5, 5e30, 5e-30, math.inf, 0], rel=1e-6, abs=0)


def test_pow_of_a_negative_base():
    base, exponent = torch.tensor([[-0.5, -2, 0], [-0.5, 3, 0]], device=DEVICE)
    assert (base**exponent).tolist() == pytest.approx([math.nan, -8, 1], nan_ok=True, rel=0, abs=0)
    assert base[0].to(torch.complex64).pow(-0.5).item() == pytest.approx(-math.sqrt(2) * 1j, rel=1e-6)


@pytest.mark.parametrize("operation", [torch.pow, torch.xlogy])
def test_gradients_at_singular_points(operation):
    values = torch.tensor([-2, -0.5, 0, 0.3, 1, 3, math.inf, math.nan])
    check(
        with_gradients(operation),
        *(x.clone() for x in torch.meshgrid(values, values, indexing="ij")),
        strides=False,
    )
