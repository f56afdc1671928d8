"""float8 and the wide unsigned integers, in which the CPU does only some things."""

import pytest
import torch
from parity import DEVICE, check

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
EXACT = {"rtol": 0, "atol": 0}


def all_codes(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_float8_widens_exactly(dtype):
    for wide in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        check(lambda x, wide=wide: (x.to(wide), x.to(wide).nan_to_num().signbit()), all_codes(dtype), **EXACT)


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_float8_rounds_as_the_cpu_does(dtype):
    levels = all_codes(dtype).float().nan_to_num(0, 0, 0).unique()
    ties = (levels[1:] + levels[:-1]) / 2
    near = [ties.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    x = torch.cat([ties, *near, halves.float(), torch.tensor([1e30, -1e30, 1e-40])])
    for source in (x, halves, x.bfloat16(), x.double()):
        check(lambda x: (x.to(dtype).float(), x.nan_to_num().to(dtype).view(torch.uint8)), source, **EXACT)


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_float8_is_copied_and_indexed(dtype):
    def rearrange(x, rows):
        written = torch.zeros_like(x)
        written[rows] = x[:3]
        moved = x.t().contiguous(), torch.cat([x, x[2:]]), x[rows], x.index_select(1, rows), written
        return [y.float() for y in moved]

    check(rearrange, all_codes(dtype).view(16, 16), torch.tensor([15, 0, 7]), **EXACT)


@pytest.mark.parametrize("dtype", UNSIGNED, ids=str)
def test_wide_unsigned_values_are_not_signed(dtype):
    top = torch.iinfo(dtype).max
    a = torch.tensor([0, 1, top // 2, top // 2 + 1, top - 1, top], dtype=dtype)
    b = torch.tensor([3, top, 2, top // 2 + 1, 7, 1], dtype=dtype)
    check(lambda a, b: (a * b, a == b, a != b, a & b, a | b, a ^ b, a.sort(stable=True)), a, b)
    check(lambda a, b: (a / b, a.float(), a.double(), a.long(), a.bool(), torch.cat([a, b])[1::2]), a, b)
    assert (
        a.to(DEVICE)[-1].item() == top
        and torch.full((2,), top, dtype=dtype, device=DEVICE).tolist() == [top] * 2
    )
