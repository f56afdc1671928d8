import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, DTYPES, ROUNDS, Sampler, assert_same, check, check_error, summed, with_gradients
from torch import nn

TOLERANCE = summed(torch.float32, 400)

# name: (the number of trailing axes, the operation)
RESAMPLINGS = {
    "max 1d": (1, partial(F.max_pool1d, kernel_size=3, stride=2)),
    "max 2d": (
        2,
        partial(F.max_pool2d, kernel_size=(3, 2), stride=2, padding=1, dilation=(2, 1), ceil_mode=True),
    ),
    "max 3d": (3, partial(F.max_pool3d, kernel_size=2, stride=(1, 2, 2), padding=1)),
    "average 2d": (2, partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True)),
    "average inside": (2, partial(F.avg_pool2d, kernel_size=3, padding=1, count_include_pad=False)),
    "average 3d": (3, partial(F.avg_pool3d, kernel_size=2, divisor_override=5)),
    "adaptive average 2d": (2, partial(F.adaptive_avg_pool2d, output_size=(3, 9))),
    "adaptive average 3d": (3, partial(F.adaptive_avg_pool3d, output_size=(2, 3, 4))),
    "adaptive max 2d": (2, partial(F.adaptive_max_pool2d, output_size=(4, 3))),
    "nearest": (2, partial(F.interpolate, scale_factor=1.7)),
    "nearest exact": (3, partial(F.interpolate, size=(3, 9, 6), mode="nearest-exact")),
    "linear": (1, partial(F.interpolate, size=11, mode="linear", align_corners=True)),
    "bilinear": (2, partial(F.interpolate, scale_factor=(2, 0.6), mode="bilinear")),
    "trilinear": (3, partial(F.interpolate, size=4, mode="trilinear")),
    "bicubic": (2, partial(F.interpolate, size=(12, 3), mode="bicubic")),
    "reflect": (2, partial(F.pad, pad=(2, 3, -1, 4), mode="reflect")),
    "replicate": (3, partial(F.pad, pad=(1, 0, 2, -2, 0, 3), mode="replicate")),
    "circular": (1, partial(F.pad, pad=(2, 1), mode="circular")),
    "constant": (2, partial(F.pad, pad=(2, -1, 0, 3), value=7)),
}


@pytest.mark.parametrize("name", RESAMPLINGS)
def test_pooling_interpolation_and_padding(name):
    sampler, (axes, operation) = Sampler(name), RESAMPLINGS[name]
    for _ in range(ROUNDS):
        x = sampler.tensor([2, 3, *sampler.choices([5, 6, 9], k=axes)], torch.float32)
        check(with_gradients(operation), x, strides=False, **TOLERANCE)


def test_max_pooling_reports_the_cpus_indices():
    x = Sampler("ties").tensor([2, 3, 8, 8], torch.float32, specials=True).round()
    check(
        partial(F.max_pool2d, kernel_size=3, return_indices=True),
        x.contiguous(memory_format=torch.channels_last),
    )


LAYERS = {
    "batch norm": (lambda: nn.BatchNorm2d(6), [4, 6, 5, 3]),
    "batch norm of vectors": (lambda: nn.BatchNorm1d(6, affine=False, momentum=None), [9, 6]),
    "instance norm": (lambda: nn.InstanceNorm2d(6, track_running_stats=True), [2, 6, 4, 4]),
    "group norm": (lambda: nn.GroupNorm(2, 6), [3, 6, 4, 5]),
    "RMS norm": (lambda: nn.RMSNorm(12), [3, 4, 12]),
    "LSTM": (lambda: nn.LSTM(6, 8, 2, bidirectional=True), [4, 3, 6]),
    "GRU": (lambda: nn.GRU(6, 8), [4, 3, 6]),
    "encoder layer": (lambda: nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True), [2, 5, 16]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_train_and_evaluate(name):
    make, shape = LAYERS[name]
    layer, x = make(), torch.randn(shape) + 2
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -0.5, 0.5)

    def run(layer, x):
        forward = with_gradients(lambda x, *_: out[0] if isinstance(out := layer(x), tuple) else out)
        seen = [forward(x, *layer.parameters())]
        layer.eval()
        seen.append(forward(x, *layer.parameters()))
        with torch.no_grad():
            return seen, layer(x), layer.state_dict()

    for x in [x, x.contiguous(memory_format=torch.channels_last)] if x.dim() == 4 else [x]:  # noqa: B020
        assert_same(
            run(copy.deepcopy(layer).to(DEVICE), x.to(DEVICE)),
            run(copy.deepcopy(layer), x.clone()),
            **TOLERANCE,
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_sorting_is_stable(dtype):
    sampler = Sampler(str(dtype))
    for _ in range(2 * ROUNDS):
        x = sampler.tensor(sampler.shape(), dtype, specials=True)
        dim, descending = sampler.randrange(max(x.dim(), 1)), sampler.random() < 0.5
        (check_error if dtype.is_complex else check)(
            partial(torch.sort, dim=dim, descending=descending, stable=True), x
        )


def test_what_text_generation_needs():
    x = torch.randperm(3000, generator=torch.Generator().manual_seed(0)).float().view(2, 1500)
    check(
        lambda x: (
            x.topk(50),
            x.topk(3, largest=False),
            torch.isin(x, x[0, :7]),
            torch.isin(x, 5, invert=True),
        ),
        x,
    )
    check(lambda x, n: x.repeat_interleave(n, 0), x, torch.tensor([3, 1]))


def test_sampling_follows_the_weights():
    weights = torch.tensor([0.0, 1, 0, 3, 0], device=DEVICE)
    for draws in (
        weights.multinomial(4000, replacement=True),
        weights.expand(4000, 5).multinomial(1).flatten(),
    ):
        assert (draws.cpu().bincount(minlength=5) / 4000).tolist() == [
            0,
            pytest.approx(0.25, abs=0.03),
            0,
            pytest.approx(0.75, abs=0.03),
            0,
        ]
    order = torch.randperm(100, device=DEVICE).tolist()
    assert order != sorted(order) == list(range(100))
    with pytest.raises(RuntimeError, match="probability"):
        (-weights).multinomial(1).item()
