"""Pooling, interpolation, padding and unfolding: the CPU's taps, at any size, with no memory of their own."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, ROUNDS, Sampler, assert_same, check, check_error, summed, with_gradients

EXACT = {"rtol": 0, "atol": 0}


def check_both_ways(operation, x, **tolerance):
    try:
        check(with_gradients(operation), x, strides=False, **tolerance)
    except AssertionError as error:
        raise AssertionError(f"{operation}\n{error}") from None


def image(sampler, sizes, dtype=torch.float32, specials=False):
    return sampler.tensor([2, sampler.choice([1, 4]), *sizes], dtype, specials)


def windows(sampler, rank):
    size = sampler.choices([1, 2, 3, 5], k=rank)
    return {
        "kernel_size": size,
        "stride": sampler.choices([1, 2, 3, 7], k=rank),
        "padding": [sampler.randint(0, side // 2) for side in size],
    }


def values_of(pool):
    return lambda x: pool(x, return_indices=True)[0]


@pytest.mark.parametrize("rank", [2, 3])
def test_maxima_with_ties_and_special_values(rank):
    sampler = Sampler(f"max {rank}")
    for _ in range(2 * ROUNDS):
        x = image(sampler, sampler.choices([7, 9, 14], k=rank), specials=True).round()
        sliding = partial(
            getattr(F, f"max_pool{rank}d"),
            **windows(sampler, rank),
            dilation=sampler.choices([1, 2, 3], k=rank),
            ceil_mode=sampler.random() < 0.5,
        )
        sizes = sampler.choices([1, 4, 7, 20], k=rank)
        for pool in (sliding, partial(getattr(F, f"adaptive_max_pool{rank}d"), output_size=sizes)):
            check(partial(pool, return_indices=True), x, strides=False, **EXACT)
            check_both_ways(values_of(pool), x, **EXACT)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_averages_have_the_cpus_bits(rank):
    sampler = Sampler(f"average {rank}")
    for _ in range(2 * ROUNDS):
        x = image(sampler, sampler.choices([5, 9, 14], k=rank)).contiguous()
        options = {"ceil_mode": sampler.random() < 0.5, "count_include_pad": sampler.random() < 0.5}
        if rank > 1:
            options["divisor_override"] = sampler.choice([None, None, -7])
        sliding = partial(getattr(F, f"avg_pool{rank}d"), **windows(sampler, rank), **options)
        sizes = sampler.choices([2, 4, 7, 20], k=rank)
        for pool in (sliding, partial(getattr(F, f"adaptive_avg_pool{rank}d"), output_size=sizes)):
            check_both_ways(pool, x, **EXACT)


@pytest.mark.parametrize("value", [1, 3e38, 1e-36, -math.inf])
def test_averages_of_equal_values(value):
    x = torch.full([1, 2, 23, 23], float(value))
    for size in (5, 7, 11):
        check(partial(F.avg_pool2d, kernel_size=size, stride=1), x, **EXACT)
        check(partial(F.adaptive_avg_pool2d, output_size=size), x, **EXACT)


def test_integers_pool_too():
    x = Sampler("integers").tensor([1, 2, 9, 9], torch.int64)
    check(partial(F.avg_pool2d, kernel_size=3, padding=1, count_include_pad=False), x, strides=False)
    lowest = torch.full([1, 1, 4, 4], -128, dtype=torch.int8)
    check(partial(F.max_pool2d, kernel_size=3, padding=1, return_indices=True), lowest)


# name: (the number of trailing axes, the options)
FILTERS = {
    "nearest": (2, {"mode": "nearest"}),
    "nearest 1d": (1, {"mode": "nearest"}),
    "nearest exact": (2, {"mode": "nearest-exact"}),
    "nearest exact 1d": (1, {"mode": "nearest-exact"}),
    "linear": (1, {"mode": "linear", "align_corners": True}),
    "bilinear": (2, {"mode": "bilinear"}),
    "trilinear": (3, {"mode": "trilinear"}),
    "bicubic": (2, {"mode": "bicubic"}),
    "bicubic corners": (2, {"mode": "bicubic", "align_corners": True}),
    "smooth bilinear": (2, {"mode": "bilinear", "antialias": True}),
    "smooth bicubic": (2, {"mode": "bicubic", "antialias": True}),
}


@pytest.mark.parametrize("name", FILTERS)
def test_interpolation_picks_the_cpus_places(name):
    sampler, (rank, options) = Sampler(name), FILTERS[name]
    for _ in range(3 * ROUNDS):
        x = image(sampler, sampler.choices([2, 3, 7, 14] + [1, 46] * (rank < 3), k=rank))
        if sampler.random() < 0.5:
            extent = {"size": sampler.choices([2, 7, 14, 21] + [82] * (rank < 3), k=rank)}
        else:
            extent = {"scale_factor": sampler.choices([0.6, 1, 1.05, 1.7, 2, 3], k=rank)}
        resize = partial(F.interpolate, **extent, **options)
        if any(
            size * scale < 1 for size, scale in zip(x.shape[2:], extent.get("scale_factor", ()), strict=False)
        ):
            check_error(resize, x)
        # Smoothing into a single column, the CPU wrongly repeats the first row.
        elif "antialias" not in options or resize(x).shape[-1] > 1:
            check_both_ways(resize, x, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["nearest 1d", "bicubic", "smooth bilinear"])
def test_interpolation_in_double_precision(name):
    rank, options = FILTERS[name]
    x = image(Sampler(name), [14] * rank, torch.float64)
    check_both_ways(partial(F.interpolate, size=[46, 5][:rank], **options), x, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", ["linear", "bilinear", "bicubic", "smooth bilinear"])
def test_a_zero_weight_times_infinity_is_nan(name):
    rank, options = FILTERS[name]

    def spread(x, grad):
        y = F.interpolate(x.requires_grad_(), size=grad.shape[2:], **options)
        return y, torch.autograd.grad(y, x, grad)

    def infinite_once(sizes):
        """A channel for each place."""
        count = math.prod(sizes)
        return torch.ones(count, count).fill_diagonal_(math.inf).view(1, count, *sizes)

    for sizes in ([4, 4], [4, 8], [7, 2]):
        x, grad = infinite_once([4] * rank), infinite_once(sizes[:rank])
        check(
            spread,
            x.repeat_interleave(grad.shape[1], 1),
            grad.repeat_interleave(x.shape[1], 1),
            strides=False,
        )


@pytest.mark.parametrize("scale", [0.01, 0.3, 40.0])
def test_a_scale_that_does_not_suit_the_sizes(scale):
    x = image(Sampler("scales"), [5, 6])
    for resize in (torch.ops.aten.upsample_bilinear2d, torch.ops.aten.upsample_bicubic2d):
        operation = partial(resize, output_size=[40, 9], align_corners=False, scales_h=scale, scales_w=scale)
        check_both_ways(operation, x, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_padding_with_margins_of_either_sign(rank, mode):
    sampler = Sampler(f"{rank} {mode}")
    for _ in range(3 * ROUNDS):
        x = image(sampler, sampler.choices([5, 6, 9], k=rank), specials=True)
        margins = sampler.choices([-2, 0, 1, 4], k=2 * rank)
        check_both_ways(partial(F.pad, pad=margins, mode=mode), x, **EXACT)


def test_unfolding_and_folding():
    sampler = Sampler("unfold")
    for _ in range(3 * ROUNDS):
        x = image(sampler, sampler.choices([13, 16], k=2), specials=True)
        options = windows(sampler, 2) | {"dilation": sampler.choices([1, 2, 3], k=2)}
        check_both_ways(partial(F.unfold, **options), x, **EXACT)
        size, step = sampler.choices([1, 2, 5], k=2)
        check_both_ways(
            partial(torch.Tensor.unfold, dimension=sampler.choice([2, 3]), size=size, step=step), x
        )


# Each has a place with more taps than one thread may visit.
LONG = {
    "average": ([1, 2, 300, 301], partial(F.avg_pool2d, kernel_size=300, stride=1)),
    "overlapping averages": ([1, 1, 1], partial(F.adaptive_avg_pool1d, output_size=70000)),
    "adaptive average": ([1, 1, 2, 300, 300], partial(F.adaptive_avg_pool3d, output_size=(2, 1, 1))),
    "maximum": ([1, 2, 300, 301], partial(F.max_pool2d, kernel_size=300, stride=1)),
    "overlapping maxima": ([1, 1, 1, 2], partial(F.adaptive_max_pool2d, output_size=(300, 500))),
    "nearest": ([1, 1, 1, 1], partial(F.interpolate, size=300)),
    "bilinear": ([1, 1, 1, 3], partial(F.interpolate, size=256, mode="bilinear")),
    "smooth": ([1, 1, 300, 300], partial(F.interpolate, size=2, mode="bilinear", antialias=True)),
    "replication": ([1, 1, 100000], partial(F.pad, pad=(100000, 70000), mode="replicate")),
    "corners": ([1, 1, 4, 5], partial(F.pad, pad=(300, 0, 300, 1), mode="replicate")),
}


@pytest.mark.parametrize("name", LONG)
def test_long_windows(name):
    shape, operation = LONG[name]
    x = Sampler(name).values(math.prod(shape), torch.float32).view(shape)
    # In float32 the CPU's own long sums drift.
    expected = with_gradients(operation)(x.double())
    result, (grad,) = with_gradients(operation)(x.to(DEVICE))
    assert_same((result, grad), (expected[0].float(), expected[1][0].float()), rtol=1e-4, atol=1e-4)


def test_long_windows_of_equal_and_special_values():
    x = torch.ones(1, 4, 270, 270)
    check(partial(F.avg_pool2d, kernel_size=270), x, **EXACT)
    x[0, 1], x[0, 2, 5::100, 7], x[0, 3, 9::100, 3] = -math.inf, math.nan, 2
    check(partial(F.adaptive_max_pool2d, output_size=(1, 2), return_indices=True), x, **EXACT)
    samples = torch.full([1, 4, 2], 0.4)
    fractional = partial(F.fractional_max_pool2d, kernel_size=260, output_size=2, return_indices=True)
    check(lambda x, samples: fractional(x, _random_samples=samples), x, samples, **EXACT)


def test_places_whose_products_pass_32_bits():
    x = Sampler("wide").values(100003, torch.float32).view(1, 1, -1)
    check_both_ways(partial(F.adaptive_avg_pool1d, output_size=70001), x, **EXACT)


@pytest.mark.parametrize("name", ["nearest exact 1d", "linear"])
def test_places_that_floats_resolve_coarsely(name):
    x = Sampler(name).values(700001, torch.float32).view(1, 1, -1)
    check_both_ways(partial(F.interpolate, size=1100003, **FILTERS[name][1]), x, **summed(torch.float32, 100))


@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="other CPUs fuse otherwise")
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("inputs", "outputs"), [(345, 270), (1100, 2001), (2500, 1703)])
def test_places_round_as_on_the_cpu_beside_powers_of_two(mode, inputs, outputs):
    """Only there does it matter whether the product is rounded before the half is taken off."""
    resize = partial(F.interpolate, size=(outputs, 2), mode=mode)
    x = Sampler(mode).values(4 * inputs, torch.float32).view(1, 2, inputs, 2)
    check_both_ways(resize, x, rtol=0, atol=8e-6)
    check(resize, x.repeat(1, 2, 1, 1).contiguous(memory_format=torch.channels_last), rtol=0, atol=8e-6)


def test_a_cubic_filter_of_volumes_is_the_cpus_or_refused_as_there():
    volume, grid = torch.randn(2, 3, 4, 5, 6), torch.rand(2, 3, 2, 4, 3) * 2.4 - 1.2
    for padding in range(3):
        sample = with_gradients(lambda x, at, padding=padding: torch.grid_sampler(x, at, 2, padding, False))
        if torch.__version__ >= (2, 15):
            check(sample, volume, grid, strides=False, rtol=1e-4, atol=1e-4)
        else:
            check_error(sample, volume, grid)


ROWS = {
    "average": partial(F.avg_pool1d, kernel_size=40, stride=1),
    "adaptive average": partial(F.adaptive_avg_pool1d, output_size=30000),
    "nearest": partial(F.interpolate, scale_factor=1.5),
    "linear": partial(F.interpolate, scale_factor=1.5, mode="linear", align_corners=True),
    "reflect": partial(F.pad, pad=(200, 200), mode="reflect"),
    "replicate": partial(F.pad, pad=(200, 200), mode="replicate"),
    "columns": lambda x: F.unfold(x[None], (1, 3)),
    "unfold": lambda x: x.unfold(2, 3, 2),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_pass_is_one_launch_that_allocates_only_its_result(name):
    def measured(work):
        torch.anygpu.synchronize()
        torch.anygpu.reset_peak_memory_stats()
        memory, launches = torch.anygpu.memory_allocated(), torch.anygpu.stats()["launches"]
        result = work()
        assert torch.anygpu.stats()["launches"] - launches <= 1
        assert torch.anygpu.max_memory_allocated() - memory <= 1.1 * result.nbytes
        return result

    x = torch.ones(1, 1, 1 << 16, device=DEVICE, requires_grad=True)
    y = measured(lambda: ROWS[name](x))
    grad = torch.ones(y.shape, device=DEVICE)
    measured(lambda: torch.autograd.grad(y, x, grad)[0])


def test_other_sizes_need_no_other_kernel():
    def step(side, size):
        x = torch.randn(2, 3, side, side + 1).to(DEVICE).requires_grad_()
        for y in (F.max_pool2d(x, size, 2), F.interpolate(x, side + size - 2, mode="bilinear")):
            torch.autograd.grad(y, x, torch.ones(y.shape).to(DEVICE))
        return torch.anygpu.stats()["compiles"]

    assert step(9, 2) == step(14, 5)


def test_places_follow_the_kernels_that_the_cpu_has(run_python):
    code = """
import torch, torch_anygpu
torch_anygpu.enable()
torch.manual_seed(0)
x = torch.randn(1, 1, 345, 8) * 3
for mode in "bilinear", "bicubic":
    resized = (torch.nn.functional.interpolate(y, (270, 8), mode=mode).cpu() for y in (x.to("anygpu"), x))
    torch.testing.assert_close(*resized)
"""
    for capability in "default", "avx2":
        run_python("-c", code, ATEN_CPU_CAPABILITY=capability)
