"""Runs, bags, segments and degrees too long for one thread, and memory that must follow the job.

Lavapipe ends a thread's loops after 65,535 steps, so a loop that is not split gives a wrong answer here.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, SPECIALS, Sampler, check, summed, with_gradients

LONG = 71_000
EXACT = {"rtol": 0, "atol": 0}


def draw(sampler, low, high, *shape):
    return torch.randint(low, high, shape, generator=sampler.generator)


def terms(sampler, reduction, dtype, *shape):
    """Values whose sums and products are exact in any order."""
    if reduction == "prod":
        return (draw(sampler, 0, 2, *shape) * 2 - 1).to(dtype)
    return draw(sampler, -3, 4, *shape).to(dtype)


def mostly_equal(sampler, size, *shape):
    return torch.where(draw(sampler, 0, 50, *shape) == 0, draw(sampler, 0, size, *shape), 3)


@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [
        *((torch.float32, name) for name in ("sum", "prod", "amax", "amin")),
        *((torch.int8, name) for name in ("sum", "amin")),
        (torch.bool, "sum"),
        (torch.int32, "amax"),
        (torch.int64, "amax"),
        (torch.float64, "sum"),
        (torch.complex64, "sum"),
    ],
)
def test_a_long_run(dtype, reduction):
    sampler = Sampler(f"run {dtype} {reduction}")
    values = terms(sampler, reduction, dtype, LONG)
    if reduction in ("amax", "amin"):
        values[-7] = 9 if reduction == "amax" else -9
    check(
        lambda x, i, v: x.scatter_reduce_(0, i, v, reduction),
        *(terms(sampler, reduction, dtype, 40), mostly_equal(sampler, 30, LONG), values),
        **EXACT,
    )


def test_a_long_run_of_16_bit_floats_rounds_once():
    index, ones = torch.zeros(LONG, dtype=torch.long), torch.ones(LONG, dtype=torch.bfloat16)
    total = torch.zeros(1, dtype=torch.bfloat16, device=DEVICE).index_add_(
        0, index.to(DEVICE), ones.to(DEVICE)
    )
    assert total.item() == ones.sum().item()


def test_runs_in_rows_slices_and_large_tables():
    sampler = Sampler("runs")
    values, index = terms(sampler, "sum", torch.float32, 3, 2500, 17), mostly_equal(sampler, 9, 3, 2500, 1)
    for dtype in (torch.float32, torch.float64):
        x, v = torch.ones(3, 9, 17, dtype=dtype), values.to(dtype)
        check(lambda x, i, v: x.scatter_add_(1, i.expand(v.shape), v), x, index, v, **EXACT)
        check(lambda x, i, v: x.index_add_(1, i[0, :, 0], v), x, index, v, **EXACT)
    check(lambda x, i, v: x.put_(i * 9000, v[..., :1], True), torch.ones(90000), index, values, **EXACT)


@pytest.mark.parametrize("reduction", ["sum", "amax", "amin"])
def test_runs_of_special_values(reduction):
    pairs = torch.cartesian_prod(*[torch.tensor([*SPECIALS, 1e-30, 3e35])] * 2)
    values, index = pairs.repeat(1, 40), torch.zeros(len(pairs), 80, dtype=torch.long)
    x = torch.full((len(pairs), 2), -0.0)
    check(lambda x, i, v: x.scatter_reduce(1, i, v, reduction), x, index, values, rtol=1e-5, atol=0)
    if reduction == "sum":
        zeros = torch.tensor([[-0.0, -0.0], [0.0, -0.0], [1.0, -1.0]]).repeat(1, 40)
        check(lambda x, i, v: x.scatter_add(1, i, v).signbit(), x[:3], index[:3], zeros)


def test_runs_without_float_atomics(run_python):
    selection = "(long_run and sum and (dtype0 or dtype10)) or runs_in_rows or (runs_of_special and sum)"
    done = run_python(
        "-m",
        "pytest",
        "-q",
        "-k",
        selection,
        __file__,
        ANYGPU_DISABLE="float_atomics,int64,storage8,storage16",
    )
    assert "4 passed" in done.stdout


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_long_bag(mode):
    sampler = Sampler(f"bag {mode}")
    weight, indices = terms(sampler, "sum", torch.float32, 30, 2), draw(sampler, 0, 29, LONG + 3000)
    weight[29], indices[67_000] = 7, 29
    # Without the padding, each bag's size is a power of two, so a mean's gradient is exact in any order too.
    sizes = torch.tensor([4, 0, 256, 2**16, 2048])
    ends = torch.searchsorted((indices != 4).cumsum(0), sizes.cumsum(0), right=True)
    indices, offsets = indices[: ends[-1]], F.pad(ends[:-1], (1, 0))
    factors = terms(sampler, "sum", torch.float32, len(indices))

    def bags(weight, indices, offsets, factors=None):
        return F.embedding_bag(indices, weight, offsets, mode=mode, per_sample_weights=factors, padding_idx=4)

    arguments = (weight, indices, offsets, factors)[: 4 if mode == "sum" else 3]
    check(with_gradients(bags), *arguments, **EXACT)


def test_only_a_first_nan_is_the_maximum_of_a_bag():
    weight, indices = torch.tensor([[math.nan], [1.0], [2.0]]), torch.ones(4096, dtype=torch.long)
    indices[[0, 2560, 2561]] = torch.tensor([0, 0, 2])
    check(lambda w, i: F.embedding_bag(i.view(2, -1), w, mode="max"), weight, indices)


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "prod"])
def test_a_long_segment(reduction):
    sampler = Sampler(f"segment {reduction}")
    lengths = torch.tensor([[3, 0, 300_000, 1500], [LONG, 700, 1, 300_802 - LONG]])
    data = terms(sampler, reduction, torch.float32, 2, 301_503)
    data[0, 200_000] = data[1, 9] = data[1, 60_000] = 0
    fold = with_gradients(lambda x, n: torch.segment_reduce(x, reduction, lengths=n, axis=1))
    check(fold, data, lengths, rtol=1e-6, atol=0)


@pytest.mark.parametrize("reduction", ["min", "prod"])
def test_gradients_of_segments_with_zeros_and_nan(reduction):
    data = torch.cartesian_prod(*[torch.tensor([0.0, -0.0, 2.0, -3.0, math.inf, math.nan])] * 3).flatten()
    fold = with_gradients(lambda x, o: torch.segment_reduce(x, reduction, offsets=o, initial=2))
    check(fold, torch.stack([data, data.flip(0)], 1), torch.arange(0, len(data) + 1, 3))


def test_unique_rows_that_differ_late():
    rows = torch.zeros(5, LONG, dtype=torch.int8)
    rows[0, -1], rows[2, -2], rows[3, -1] = 2, 1, 2
    check(lambda x: x.unique(dim=0, return_inverse=True, return_counts=True), rows, strides=False)


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("legendre_polynomial_p", [0, 0.3, -0.9, 1 - 1e-6, 1, -1, 1 + 1e-6, -1 - 1e-6, 2, math.nan]),
        ("laguerre_polynomial_l", [0, 1e-300, 1e-3, 2, 300, -1e-3, -0.5, -9, 5000, math.nan]),
        *((f"chebyshev_polynomial_{kind}", [0.3, 1 + 1e-6, -1 - 1e-6, 2, math.nan]) for kind in "tuvw"),
    ],
)
def test_a_high_degree(name, points):
    degrees = torch.tensor([[LONG], [LONG + 1]], dtype=torch.float64)
    check(
        getattr(torch.special, name),
        torch.tensor(points, dtype=torch.float64),
        degrees,
        rtol=1e-6,
        atol=1e-12,
    )


def long_folds(weight, indices, values):
    offsets, column = torch.arange(2, device=weight.device) * 1500, weight[:, 0]
    return (
        F.embedding_bag(indices, weight, offsets, mode="sum", per_sample_weights=values),
        F.embedding_bag(indices, weight, offsets, mode="max"),
        weight.index_add(0, indices, values[:, None].expand(-1, 16)),
        column.index_add(0, indices, values),
        column.scatter_reduce(0, indices, values, "amin"),
    )


@pytest.mark.slow
def test_long_folds_in_a_browser(page, tmp_path):
    from test_export import LOAD, call, close, export  # slow to import

    sampler = Sampler("web")
    inputs = (
        draw(sampler, 0, 9, 2, 16).float(),
        draw(sampler, 0, 2, 3000),
        draw(sampler, -4, 5, 3000).float(),
    )
    export(long_folds, inputs, tmp_path)
    with page.showing(tmp_path):
        page.run(LOAD)
        for actual, expected in zip(call(page, *inputs), long_folds(*inputs), strict=True):
            close(actual, expected)


def test_multilabel_margins():
    sampler = Sampler("labels")
    labels = draw(sampler, -1, 9, 6, 70)
    loss = with_gradients(lambda x, y: F.multilabel_margin_loss(x, y, reduction="none"))
    check(loss, sampler.tensor([6, 70], torch.float32), labels, strides=False, **summed(torch.float32, 100))


def test_pair_distances_in_several_strips():
    rows = Sampler("pairs").values(4200, torch.float32).view(-1, 2)
    check(with_gradients(F.pdist), rows, rtol=1e-4, atol=1e-3)


def peak_bytes(work):
    torch.anygpu.synchronize()
    torch.anygpu.reset_peak_memory_stats()
    before = torch.anygpu.memory_allocated()
    work()
    torch.anygpu.synchronize()
    return torch.anygpu.max_memory_allocated() - before


WRITES = {
    "index_put_": lambda x, i, v: x.index_put_((i,), v),
    "scatter_": lambda x, i, v: x.scatter_(0, i, v),
    "index_copy_": lambda x, i, v: x.index_copy_(0, i, v),
    "put_": lambda x, i, v: x.put_(i, v),
    "index_add_": lambda x, i, v: x.index_add_(0, i, v),
    "scatter_reduce_": lambda x, i, v: x.scatter_reduce_(0, i, v, "amax"),
    "put_ with gaps": lambda x, i, v: x.view(1024, -1)[:, :1000].put_(i, v),
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("name", WRITES)
def test_scratch_follows_the_writes(name, dtype):
    x, index = torch.zeros(1 << 20, dtype=dtype, device=DEVICE), torch.arange(100, device=DEVICE)
    values = torch.ones(100, dtype=dtype, device=DEVICE)
    assert peak_bytes(lambda: WRITES[name](x, index, values)) < 1 << 14
    assert x.sum().item() == 100


@pytest.mark.parametrize(("length", "tokens", "most"), [(64, 1, 1), (64, 5, 3), (70000, 5, 4)])
def test_a_cache_is_updated_in_few_launches(length, tokens, most):
    cache = torch.zeros(1, 2, length, 4, dtype=torch.float16, device=DEVICE)
    places, keys = torch.arange(tokens, device=DEVICE), torch.ones_like(cache[:, :, :tokens])
    before = torch.anygpu.stats()["launches"]
    cache.index_copy_(2, places, keys)
    assert torch.anygpu.stats()["launches"] - before <= most


def test_margins_need_no_memory_for_pairs_of_classes():
    x = torch.ones(2, 500, device=DEVICE, requires_grad=True)
    labels = F.pad(torch.tensor([[1, 5]] * 2), (0, 498), value=-1).to(DEVICE)
    assert peak_bytes(lambda: F.multilabel_margin_loss(x, labels).backward()) < 20 * x.nbytes


@pytest.mark.parametrize("length", [1025, 1026, LONG])
def test_a_long_complex_logcumsumexp(length):
    sampler = Sampler(f"logcumsumexp {length}")
    parts = torch.rand(2, length, 2, generator=sampler.generator, dtype=torch.float64)
    check(lambda x: x.logcumsumexp(1), torch.view_as_complex(parts))
