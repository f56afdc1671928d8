import copy
import math

import pytest
import torch
from parity import DEVICE, FLOATS, ROUNDS, Sampler, assert_same, check, summed, with_gradients
from torch.ao import quantization

pytestmark = pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated")
RANGES = [(0, 255), (-128, 127), (-8, 7), (0, 3)]
EXACT = {"rtol": 0, "atol": 0}


def scales(draw, count):
    """Powers of two make ties."""
    return torch.tensor([draw.choice([0.25, 0.5, draw.uniform(0.01, 0.3)]) for _ in range(count)])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_per_tensor(dtype):
    draw = Sampler(f"per tensor {dtype}")
    for _ in range(4 * ROUNDS):
        x, (lowest, highest) = draw.tensor(draw.shape(), dtype, specials=True), draw.choice(RANGES)
        scale, zero = scales(draw, 1), torch.tensor([draw.randint(lowest, highest)], dtype=torch.int32)
        operation = with_gradients(torch.fake_quantize_per_tensor_affine)
        tolerance = {"rtol": 1e-7, "atol": 0} if dtype == torch.float64 else EXACT
        check(operation, x, scale.item(), zero.item(), lowest, highest, strides=False, **tolerance)
        check(torch.fake_quantize_per_tensor_affine, x, scale, zero, lowest, highest, **tolerance)


@pytest.mark.parametrize("zero_dtype", [torch.int32, torch.float32], ids=str)
def test_per_channel(zero_dtype):
    draw = Sampler(f"per channel {zero_dtype}")
    for _ in range(8 * ROUNDS):
        shape, (lowest, highest) = (
            [draw.randint(1, 6) for _ in range(draw.randint(1, 3))],
            draw.choice(RANGES),
        )
        axis = draw.randrange(len(shape))
        x = draw.tensor(shape, draw.choice([torch.float32, torch.float16]))
        zeros = torch.tensor([draw.uniform(lowest, highest) for _ in range(shape[axis])]).to(zero_dtype)
        operation = torch.ops.aten.fake_quantize_per_channel_affine_cachemask
        # The CPU subtracts a fractional zero point in float64.
        rounding = torch.finfo(x.dtype).eps if zeros.is_floating_point() else 0
        check(operation, x, scales(draw, shape[axis]), zeros, axis, lowest, highest, rtol=rounding, atol=0)


def test_learnable_scales_and_zero_points():
    draw = Sampler("learnable")
    for _ in range(4 * ROUNDS):
        x, (lowest, highest) = draw.tensor([4, 3, 5], torch.float32, writable=True), draw.choice(RANGES)
        scale, zero = scales(draw, 3), torch.tensor([draw.uniform(lowest - 1, highest + 1) for _ in range(3)])
        options = {"strides": False, **summed(torch.float32, 60 * highest**2)}
        per_tensor = with_gradients(torch._fake_quantize_learnable_per_tensor_affine)
        check(per_tensor, x, scale[:1], zero[:1], lowest, highest, 0.5, **options)
        per_channel = with_gradients(torch._fake_quantize_learnable_per_channel_affine)
        check(per_channel, x, scale, zero, 1, lowest, highest, 0.5, **options)


@pytest.mark.parametrize(
    "scheme",
    [
        torch.per_tensor_affine,
        torch.per_tensor_symmetric,
        torch.per_channel_affine,
        torch.per_channel_symmetric,
    ],
    ids=str,
)
def test_the_fused_observer_over_forty_steps(scheme):
    draw = Sampler(str(scheme))
    per_channel = scheme in (torch.per_channel_affine, torch.per_channel_symmetric)
    kind = (
        quantization.MovingAveragePerChannelMinMaxObserver
        if per_channel
        else quantization.MovingAverageMinMaxObserver
    )
    on_cpu = quantization.FusedMovingAvgObsFakeQuantize(kind, -128, 127, dtype=torch.qint8, qscheme=scheme)
    on_device = copy.deepcopy(on_cpu).to(DEVICE)
    for step in range(40):
        x, observes, quantizes = draw.values(24, torch.float32).view(3, 2, 4), step % 7 != 3, step % 5 != 2
        results = []
        for module, device in ((on_device, DEVICE), (on_cpu, "cpu")):
            module.enable_observer(observes)
            module.enable_fake_quant(quantizes)
            results.append([with_gradients(module)(x.to(device, copy=True)), module.state_dict()])
        assert_same(*results, f"step {step}")


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_observer_chooses_the_same_levels_for_any_range(symmetric):
    draw = Sampler("ranges")
    ends = [[0, 0], [0, 3], [-3, 0], [1, 2], [-2, -1], [-1e-4, 2e-4], [0, 1e-5], [-1e-5, 0], [0, 1e-41]]
    ends += [[-size, size] for size in (draw.uniform(0.1, 9) for _ in range(60))]
    ends += [[-draw.uniform(0, 9), draw.uniform(0, 9)] for _ in range(60)]

    def observe(x, lowest, highest):
        on, count = torch.ones(1, dtype=torch.long, device=x.device), len(x)
        state = (
            x.new_full([count], math.inf),
            x.new_full([count], -math.inf),
            x.new_ones(count),
            on.new_zeros(count).int(),
        )
        return torch.fused_moving_avg_obs_fake_quant(
            x, on, on, *state, 0.1, lowest, highest, 0, True, symmetric
        ), state

    for lowest, highest in RANGES:
        check(observe, torch.tensor(ends), lowest, highest, **EXACT)


def test_bad_arguments_raise():
    x, scale = torch.ones(2, 3, device=DEVICE), torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="`zero_point` must be between"):
        torch.fake_quantize_per_tensor_affine(x, 0.1, 9, 0, 3)
    with pytest.raises(RuntimeError, match="not consistent"):
        torch.fake_quantize_per_channel_affine(x, scale, scale.int(), 0, 0, 3)
