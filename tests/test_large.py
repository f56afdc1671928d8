"""Sizes at which an operator takes another way than for the operator database's small samples."""

import pytest
import torch
from parity import Sampler, check


@pytest.mark.parametrize("length", [1, 2, 60, 127, 131, 2 * 257, 1009, 4096, 3 * 5 * 7 * 11])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fourier_transforms_of_any_length(length, dtype):
    x = Sampler("fft").tensor([3, length], dtype)
    tolerance = {"rtol": 0, "atol": 40 * torch.finfo(dtype).eps}
    check(lambda x: torch.fft.rfft(x, norm="ortho") + 0, x, strides=False, **tolerance)
    check(lambda x: torch.fft.ifft(torch.complex(x, x.flip(0)), norm="ortho"), x, strides=False, **tolerance)
    check(lambda x: torch.fft.irfft(torch.fft.rfft(x), length), x, strides=False, **tolerance)


@pytest.mark.parametrize("shape", [[300_001], [3, 70_000], [70_000, 3]])
def test_long_scans(shape):
    x, axis = Sampler("scans").tensor(shape, torch.float32), shape.index(max(shape))
    check(lambda x: (x.round().cummax(axis), x.round().cummin(axis)), x)
    check(lambda x: x.double().logcumsumexp(axis), x)


def test_running_extremes_keep_the_last_nan():
    check(lambda x: (x.cummax(0), x.cummin(0)), torch.tensor([1, 1, 0, torch.nan, 5, torch.nan, -1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8])
def test_sorting_and_grouping_many_elements(dtype):
    x = Sampler("sorting").tensor([1500, 3], dtype, specials=True)
    check(
        lambda x: (x.sort(dim=0, stable=True), x.sort(dim=0, descending=True, stable=True)), x, strides=False
    )
    check(lambda x: (x.median(0), x.nanmedian(0).values, x.nanmedian()), x)
    x = x.nan_to_num(0, 9, -9).round()
    for options in {}, {"dim": 0}:
        check(lambda x, o=options: x.unique(return_inverse=True, return_counts=True, **o), x)
        check(lambda x, o=options: x.unique_consecutive(return_inverse=True, return_counts=True, **o), x)
    check(lambda x: (x[:, 0].abs().long().bincount(), torch.isin(x, x[:5, 0] + 7)), x)
