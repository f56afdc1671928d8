import math

import pytest
import torch
import torch.nn.functional as F
from parity import ROUNDS, Sampler, check, summed, with_gradients


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_geometry_with_gradients(rank, transposed):
    sampler = Sampler(f"{rank} {transposed}")
    operation = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    for _ in range(2 * ROUNDS):
        groups, inputs, outputs = sampler.choice([1, 1, 3]), *sampler.choices([1, 3, 8], k=2)
        kernel = sampler.choices([1, 2, 3], k=rank)
        options = {
            name: sampler.choices(choices, k=rank)
            for name, choices in {"stride": [1, 2, 3], "padding": [0, 1], "dilation": [1, 1, 2]}.items()
        }
        if transposed:
            options["output_padding"] = [sampler.randrange(stride) for stride in options["stride"]]
        x = sampler.tensor([2, groups * inputs, *sampler.choices([5, 6, 8], k=rank)], torch.float32)
        weight = sampler.tensor(
            [groups * inputs, outputs, *kernel] if transposed else [groups * outputs, inputs, *kernel],
            torch.float32,
        )
        convolve = with_gradients(
            lambda *tensors, groups=groups, options=options: operation(*tensors, groups=groups, **options)
        )
        check(
            convolve,
            x,
            weight,
            sampler.tensor([groups * outputs], torch.float32),
            strides=False,
            **summed(torch.float32, 16 * math.prod(x.shape)),
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1, 3])
def test_layers_as_networks_have_them(dtype, size):
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        torch.randint(-1, 2, shape, generator=generator).to(dtype)
        for shape in ([2, 16, 4, 6], [24, 16, size, size])
    )
    convolve = with_gradients(lambda x, weight: F.conv2d(x, weight, padding=size // 2))
    check(convolve, x, weight, strides=False)
    check(lambda x, weight: F.conv2d(x, weight), x.contiguous(memory_format=torch.channels_last), weight)


def test_complex_and_bad_arguments():
    sampler = Sampler("complex")
    check(
        F.conv1d,
        sampler.tensor([1, 2, 9], torch.complex64),
        sampler.tensor([3, 2, 3], torch.complex64),
        strides=False,
        **summed(torch.float32, 400),
    )
    check(F.conv2d, torch.ones(1, 2, 4, 4), torch.ones(3, 2, 5, 5))
    check(F.conv2d, torch.ones(1, 2, 4, 4), torch.ones(3, 2, 1, 1).double())
