"""Fake tensors must have the strides that the kernels give."""

import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, assert_same, significant_strides
from torch._subclasses import FakeTensorMode

SEQUENCE, IMAGE, VOLUME = (2, 4, 6), (2, 4, 5, 6), (2, 4, 3, 4, 3)


def ones(x, *shape):
    return x.new_ones(shape).requires_grad_()


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def swapped(x):
    return x.transpose(0, -2).contiguous().transpose(0, -2)


def against_plain(loss):
    return lambda x: loss(x, x.new_full(x.shape, 0.5), reduction="none")


OPERATIONS = {
    "conv1d": (SEQUENCE, lambda x: F.conv1d(x, channels_last(ones(x, 3, 4, 2)))),
    "conv2d": (IMAGE, lambda x: F.conv2d(x, ones(x, 3, 4, 2, 2), ones(x, 3))),
    "conv2d by its weight": (IMAGE, lambda x: F.conv2d(x, channels_last(ones(x, 3, 4, 2, 2)))),
    "conv_transpose2d": (IMAGE, lambda x: F.conv_transpose2d(x, ones(x, 4, 3, 2, 2))),
    "conv3d": (VOLUME, lambda x: F.conv3d(x, ones(x, 3, 4, 2, 2, 2))),
    "conv_transpose3d": (VOLUME, lambda x: F.conv_transpose3d(x, ones(x, 4, 3, 1, 1, 2))),
    "attention": (IMAGE, lambda x: F.scaled_dot_product_attention(x, x, x)),
    "attention in float64": (IMAGE, lambda x: F.scaled_dot_product_attention(*[x.double()] * 3)),
    "batch_norm": (IMAGE, lambda x: F.batch_norm(x, None, None, training=True)),
    "batch_norm in evaluation": (SEQUENCE, lambda x: F.batch_norm(x, x.new_ones(4), x.new_ones(4))),
    "group_norm": (IMAGE, lambda x: F.group_norm(x, 2)),
    "max_unpool2d": (IMAGE, lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)),
    "interpolate": (IMAGE, lambda x: F.interpolate(x, (7, 8), mode="bilinear")),
    "pixel_shuffle": (IMAGE, lambda x: F.pixel_shuffle(x, 1)),
    "pixel_unshuffle": (IMAGE, lambda x: F.pixel_unshuffle(x, 1)),
    "channel_shuffle": (IMAGE, lambda x: F.channel_shuffle(x, 2)),
    "reflect": (IMAGE, lambda x: F.pad(x, [1] * 4, "reflect")),
    "replicate": (VOLUME, lambda x: F.pad(x, [1] * 6, "replicate")),
    "roll": (IMAGE, lambda x: x.roll((1, 2), (2, 3))),
    "flat roll": (IMAGE, lambda x: x.roll(1)),
    "logsigmoid": (IMAGE, F.logsigmoid),
    "glu": (IMAGE, lambda x: F.glu(x, 1)),
    "elu": (IMAGE, F.elu),
    "hardtanh": (IMAGE, F.hardtanh),
    "mse_loss": (IMAGE, against_plain(F.mse_loss)),
    "smooth_l1_loss": (IMAGE, against_plain(F.smooth_l1_loss)),
    "huber_loss": (IMAGE, against_plain(F.huber_loss)),
    "binary_cross_entropy": (IMAGE, against_plain(F.binary_cross_entropy)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_results_and_gradients(name):
    shape, operation = OPERATIONS[name]

    def strides(layout):
        x = layout(torch.full(shape, 0.5, device=DEVICE)).requires_grad_()
        y = operation(x)
        (gradient,) = torch.autograd.grad(y, x, y.new_ones(y.shape))
        return significant_strides(y), significant_strides(gradient)

    for layout in (channels_last, swapped):
        with FakeTensorMode():
            traced = strides(layout)
        assert traced == strides(layout), layout.__name__


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_can_rely_on_the_strides_of_a_convolution(dynamic):
    def tokens(image, weight):
        y = F.conv2d(image.permute(0, 3, 1, 2), weight)
        every_other_row = y.as_strided((2, 4, 2, 4), (y.stride(0), y.stride(1), 2 * y.stride(2), y.stride(3)))
        return y.permute(0, 2, 3, 1).view(-1, 4), every_other_row + 0

    torch.compiler.reset()
    compiled, weight = torch.compile(tokens, dynamic=dynamic, fullgraph=True), torch.randn(4, 3, 2, 2)
    for image in torch.randn(2, 2, 5, 5, 3):
        assert_same(compiled(image.to(DEVICE), weight.to(DEVICE)), tokens(image, weight))
