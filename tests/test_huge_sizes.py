"""Sizes and arguments past 32 bits, which expanded views have at no cost in memory."""

import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, assert_same

LONG = 2**32 + 2


def both(function):
    assert_same(function(DEVICE), function("cpu"))


def table(device):
    return torch.arange(3.0, device=device).unsqueeze(1).expand(3, LONG)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda x, index: x[:, index - 2],
        lambda x, index: x.index_select(1, index) if x.is_anygpu else x[:, index],  # the CPU would copy x
        lambda x, index: x.gather(1, index.expand(3, -1)),
        lambda x, index: x.take(index * 3 - 1),
        lambda x, index: x.T[index],
        lambda x, index: x[:, :: 2**40].sort(1).values,
    ],
)
def test_lookups_in_a_long_axis(look_up):
    both(lambda device: look_up(table(device), torch.tensor([1, 5, 2**31 + 7, LONG - 1], device=device)))


def test_an_index_beyond_a_long_axis_names_its_size():
    with pytest.raises(IndexError, match=f"index {LONG} .* size {LONG}"):
        table(DEVICE)[:, torch.tensor([LONG], device=DEVICE)].cpu()


def test_an_argument_that_a_kernel_would_cut_is_refused(monkeypatch):
    def convolve(device):
        x = torch.arange(1.0, 10, dtype=torch.float64, device=device).view(1, 1, 9)
        return F.conv1d(x, x.new_ones(1, 1, 1), stride=LONG, padding=LONG)

    with pytest.raises(NotImplementedError, match="does not fit in 32 bits"):
        convolve(DEVICE)
    monkeypatch.setenv("ANYGPU_STRICT", "0")
    both(convolve)
