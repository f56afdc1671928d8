import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from parity import (
    DEVICE,
    DTYPES,
    FLOATS,
    ROUNDS,
    Sampler,
    assert_same,
    check,
    check_error,
    summed,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

OVER_MANY_AXES = [
    "sum",
    "nansum",
    "mean",
    "amax",
    "amin",
    "var",
    "std",
    "var_mean",
    "any",
    "all",
    "count_nonzero",
]
OVER_ONE_AXIS = [
    "prod",
    "max",
    "min",
    "argmax",
    "argmin",
    "aminmax",
    "cumsum",
    "cumprod",
    "softmax",
    "log_softmax",
]
EXACT = ["amax", "amin", "max", "min", "argmax", "argmin", "aminmax"]


@pytest.mark.parametrize("name", OVER_MANY_AXES + OVER_ONE_AXIS)
def test_random_dtypes_layouts_and_axes(name, check_dtypes):
    sampler, operation = Sampler(name), getattr(torch, name)
    for dtype in [torch.float32, *sampler.choices(DTYPES, k=7 * ROUNDS)]:
        if name == "nansum":
            dtype = dtype.to_real()  # the CPU refuses complex numbers, which test_cuda_dtypes.py covers
        shape = sampler.shape()
        x = sampler.tensor(shape, dtype, specials=name in [*EXACT, "nansum"] and sampler.random() < 0.5)
        if "prod" in name and (dtype.is_floating_point or dtype.is_complex):
            x = 1 + x / 16
        axes = sampler.sample(range(-len(shape), 0), sampler.randint(1, len(shape))) if shape else [0]
        options = {"dim": axes if name in OVER_MANY_AXES else axes[0]}
        if not name.startswith(("cum", "count")) and "softmax" not in name:
            options = sampler.choice([options, options | {"keepdim": True}, options, {}])
        terms = math.prod(shape)
        tolerance = (
            {"rtol": 0, "atol": 0} if name in EXACT else summed(dtype, 4 * terms if "sum" in name else 16)
        )
        folded = (
            [shape[i] for i in axes[: 1 if name in OVER_ONE_AXIS else None]] if options and shape else shape
        )
        if name in EXACT and 0 in folded:
            check_error(partial(operation, **options), x)
        else:
            check_dtypes(partial(operation, **options), x, **tolerance)


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "cumsum"])
def test_out_writes_only_its_view(name):
    sampler, operation = Sampler(name), getattr(torch, name)
    for _ in range(4 * ROUNDS):
        x = sampler.tensor([sampler.choice([3, 16, 37]) for _ in range(3)], torch.float32)
        dim = sampler.randrange(3)
        out = sampler.tensor(list(operation(x, dim).shape), torch.float32, writable=True)
        check(lambda x, out, dim=dim: operation(x, dim, out=out), x, out, **summed(torch.float32, 150))


# Between them, these reach the short, inner, outer and split forms of each skeleton.
SHAPES = [(20001, 4), (70, 5000), (3, 70001), (9000, 40), (300001, 2), (1, 300000)]


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("shape", SHAPES)
def test_large_shapes(shape, dim):
    # Small integers, so that sums are exact in any order.
    whole = torch.randint(
        -3, 4, (shape[0] + 1, shape[1] + 4), generator=torch.Generator().manual_seed(0)
    ).float()
    for x in (whole[1:, 4:].contiguous(), whole[1:, 1:-3]):
        check(lambda x: (x.sum(dim), x.sum(), x.max(dim), x.argmin(), x.cumsum(dim)), x, rtol=0, atol=0)
        for operation in (torch.var, torch.softmax):
            assert_same(operation(x.to(DEVICE), dim).double(), operation(x.double(), dim), rtol=1e-5, atol=0)


def test_long_sums_keep_their_precision():
    x = torch.full((3_000_000,), 0.1, device=DEVICE)
    assert x.sum().item() == pytest.approx(300_000, rel=1e-6)
    assert x.view(-1, 3).mean(0).tolist() == pytest.approx([0.1] * 3, rel=1e-6)
    assert x[:100_000].half().mean().item() == torch.tensor(0.1).half().item()


def test_variance_far_from_zero():
    x = torch.arange(100.0) + 1e6
    assert_same(x.to(DEVICE).var(), x.double().var().float())


@pytest.mark.parametrize("order", [0, 1, 2, 2.5, -1, math.inf, -math.inf])
def test_vector_norm(order):
    sampler = Sampler("norm")
    for dtype in (torch.float32, torch.complex64):
        check(
            lambda x: torch.linalg.vector_norm(x, order, 1),
            sampler.tensor([4, 21, 3], dtype),
            **summed(dtype),
        )


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_gradients(name):
    sampler = Sampler(name)
    for dim in [0, -1] * ROUNDS:
        x = sampler.tensor(sampler.shape(1), torch.float32)
        check(with_gradients(lambda x, dim=dim: getattr(x, name)(dim)), x, **summed(torch.float32, 400))


def test_softmax_of_infinite_rows():
    x = torch.tensor(
        [[120, -300, 118], [-math.inf, 4, 3], [-math.inf] * 3, [math.inf, 0, 0], [math.nan, 0, 0]]
    )
    check(lambda x: (x.softmax(1), x.log_softmax(1), torch._safe_softmax(x, 1)), x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_layer_norm(dtype):
    sampler = Sampler("layer norm")
    for length in [7, 64] * ROUNDS:
        shape = [*sampler.shape(1)[:2], length]
        last = shape[-sampler.randint(1, 2) :]
        x, parameters = (
            sampler.tensor(shape, dtype, writable=True),
            [sampler.tensor(last, dtype) for _ in range(2)],
        )

        def norm(x, *parameters, last=last):
            return F.layer_norm(x, last, *parameters)

        if 0 not in last:
            check(
                with_gradients(norm) if dtype.itemsize > 2 else norm,
                x,
                *parameters[: sampler.randint(0, 2)],
                strides=False,
                **summed(dtype, 4 * math.prod(shape)),
            )
