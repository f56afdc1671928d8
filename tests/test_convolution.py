import math

import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, ROUNDS, Sampler, assert_same, check, check_error, summed, with_gradients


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
    check_error(F.conv2d, torch.ones(1, 2, 4, 4), torch.ones(3, 2, 5, 5))
    check_error(F.conv2d, torch.ones(1, 2, 4, 4), torch.ones(3, 2, 1, 1).double())


def whole_numbers(sampler, shape):
    return sampler.values(math.prod(shape), torch.int8).view(shape).float()


def test_the_gradient_of_patches_is_one_contraction():
    sampler = Sampler("patches")

    def input_gradient(response, x, weight):
        before = torch.anygpu.stats()["launches"]
        grad, _, _ = torch.ops.aten.convolution_backward(
            response, x, weight, None, [32, 32], [0, 0], [1, 1], False, [0, 0], 1, [True, False, False]
        )
        assert torch.anygpu.stats()["launches"] - before <= 1
        return grad

    shapes = [2, 5, 2, 3], [2, 3, 64, 96], [5, 3, 32, 32]
    check(input_gradient, *(whole_numbers(sampler, shape) for shape in shapes), rtol=0, atol=0)


# name: (the kernel's sizes, the stride, the padding, the dilation)
STRIDED = {
    "ragged": ([7, 8], [5, 6], [1, 3], [1, 1]),
    "gaps": ([3, 5], [9, 8], [1, 2], [1, 1]),
    "dilated": ([7, 9], [6, 5], [4, 9], [4, 3]),
    "sound": ([40], [16], [12], [1]),
    "video": ([4, 7, 5], [3, 5, 4], [1, 2, 1], [1, 1, 1]),
}


@pytest.mark.parametrize("name", STRIDED)
def test_launches_do_not_grow_with_the_stride(name):
    sampler, (kernel, stride, padding, dilation) = Sampler(name), STRIDED[name]

    def transposed(*tensors):
        before = torch.anygpu.stats()["launches"]
        convolve = getattr(F, f"conv_transpose{len(kernel)}d")
        image = convolve(*tensors, stride, padding, output_padding=1, groups=2, dilation=dilation)
        assert torch.anygpu.stats()["launches"] - before <= 10
        return image

    response = whole_numbers(sampler, [1, 2, *[3] * len(kernel)])
    # It must reach no place beyond its own window.
    response.view(-1)[1] = math.inf
    weight, bias = whole_numbers(sampler, [2, 1, *kernel]).abs() + 1, whole_numbers(sampler, [2])
    expected = transposed(response.double(), weight.double(), bias.double()).float()
    assert_same(transposed(response.to(DEVICE), weight.to(DEVICE), bias.to(DEVICE)), expected, rtol=0, atol=0)


# name: (the input's shape, the weight's, the options)
THIN = {
    "depthwise": ([3, 5, 19, 13], [5, 1, 3, 3], {"padding": 1, "groups": 5}),
    "large window": ([2, 4, 14, 40], [4, 1, 7, 7], {"padding": 3, "groups": 4}),
    "huge window": ([1, 2, 17, 15], [2, 1, 13, 13], {"padding": 6, "groups": 2}),
    "strided": ([2, 3, 23, 18], [6, 1, 5, 5], {"padding": 2, "stride": 2, "groups": 3}),
    "dilated": ([2, 3, 21, 12], [3, 1, 3, 2], {"dilation": (3, 2), "stride": (2, 1), "groups": 3}),
    "small groups": ([2, 16, 9, 9], [12, 8, 3, 3], {"padding": 1, "groups": 2}),
    "stem": ([2, 3, 22, 20], [16, 3, 7, 7], {"padding": 3, "stride": 2}),
    "head": ([1, 200, 5, 6], [3, 200, 3, 3], {"padding": 1}),
    "sound": ([11, 3, 700], [3, 1, 4], {"padding": 3, "groups": 3}),
    "volume": ([2, 2, 5, 11, 6], [2, 1, 3, 3, 3], {"padding": 1, "groups": 2}),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", THIN)
def test_few_channels_to_a_group(name, channels_last):
    sampler, (*shapes, options) = Sampler(name), THIN[name]
    x, weight, bias = (whole_numbers(sampler, shape) for shape in (*shapes, shapes[1][:1]))
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    convolve = with_gradients(lambda *tensors: getattr(F, f"conv{x.dim() - 2}d")(*tensors, **options))
    check(convolve, x, weight, bias, strides=False, rtol=0, atol=0)


def test_an_infinity_where_strips_overlap_counts_once():
    x, weight = torch.ones(1, 2, 19, 4), torch.ones(2, 1, 3, 1)
    x[0, 0, 12:15, 0] = math.inf
    check(lambda x, w: torch.autograd.grad(F.conv2d(x, w.requires_grad_(), groups=2).sum(), w), x, weight)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("padding", [1, 2])
def test_a_transposed_convolution_cannot_be_cropped_to_nothing(rank, padding):
    x, weight = (torch.ones(1, 1, *[size] * rank, device=DEVICE) for size in (1, 2))
    with pytest.raises(RuntimeError, match="too small"):
        getattr(F, f"conv_transpose{rank}d")(x, weight, padding=padding)
