"""Products with quantized weights, against the same weights expanded in float64."""

import itertools

import pytest
import torch
from parity import DEVICE, ROUNDS, Sampler, assert_same, check_error, twin

# One row, a full and a partial set of those that share a word, and enough for strips.
ROWS = [1, 4, 7, 19]
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16] + [torch.float16] * (ROUNDS > 1), ids=str
)


def assert_product(got, x, weight, bias=0):
    assert (got.device.type, got.dtype) == (DEVICE, x.dtype)
    exact, terms = x.double() @ weight.double().T + bias, x.double().abs() @ weight.double().abs().T
    allowed = torch.finfo(x.dtype).eps * exact.abs() + 2**-20 * (terms + 1)
    assert got.shape == exact.shape and ((got.cpu() - exact).abs() <= allowed).all()


def draw(sampler, end, *shape):
    return torch.randint(end, shape, generator=sampler.generator)


def paired(nibbles):
    return (nibbles[..., ::2] << 4 | nibbles[..., 1::2]).to(torch.uint8)


@every_dtype
def test_int8(dtype):
    sampler = Sampler(f"int8 {dtype}")
    for rows, (outputs, depth) in itertools.product(ROWS, [(5, 64), (33, 100), (8, 7)]):
        x, scales = sampler.tensor([rows, depth], dtype), sampler.tensor([outputs], dtype).abs() / 64
        weight = (draw(sampler, 256, outputs, depth) - 128).to(torch.int8)
        weight = weight.T.contiguous().T if outputs == 8 else weight
        got = torch._weight_int8pack_mm(*(twin(t, DEVICE) for t in (x, weight, scales)))
        assert_product(got, x, weight * scales.double()[:, None])


@every_dtype
def test_int4(dtype):
    sampler = Sampler(f"int4 {dtype}")
    for rows, (inner_tiles, group) in zip(ROWS, [(8, 128), (2, 32), (4, 256), (8, 64)], strict=True):
        nibbles, x = draw(sampler, 16, 24, 512), sampler.tensor([rows, 512], dtype)
        # Few digits, so that every dtype holds the weights exactly.
        pairs = ((draw(sampler, 15, 512 // group, 24, 2) - 7) / 32).to(dtype)
        scale, zero = pairs.double().repeat_interleave(group, 0).permute(2, 1, 0)
        tiles = torch._convert_weight_to_int4pack(paired(nibbles).to(DEVICE), inner_tiles)
        got = torch._weight_int4pack_mm(twin(x, DEVICE), tiles, group, pairs.to(DEVICE))
        assert_product(got, x, (nibbles - 8) * scale + zero)


def test_int4_tiles_are_laid_out_as_cudas():
    nibbles = draw(Sampler("tiles"), 16, 13, 128)
    tiles = torch._convert_weight_to_int4pack(paired(nibbles).to(DEVICE), 4).cpu()
    assert (tiles.dtype, tiles.shape) == (torch.int32, (2, 2, 32, 2))
    for place in itertools.product(*map(range, tiles.shape)):
        tile, span, lane, word = place
        row, first = 8 * tile + lane // 4, 64 * span + 32 * word + 2 * (lane % 4)
        stored = [tiles[place].item() >> 4 * i & 15 for i in range(8)]
        assert stored == [nibbles[row, first + i] if row < 13 else 0 for i in (0, 8, 16, 24, 1, 9, 17, 25)]


@every_dtype
def test_4_bit_codes(dtype):
    sampler = Sampler(f"codes {dtype}")
    # Groups may straddle rows, and rows may end inside a word.
    for rows, (outputs, depth) in itertools.product(ROWS, [(9, 128), (5, 40), (6, 21)]):
        nibbles, code = draw(sampler, 16, outputs * depth), sampler.values(16, torch.float32)
        scales, bias = sampler.values(-(-len(nibbles) // 64), torch.float32), sampler.values(outputs, dtype)
        weight = (code[nibbles] * scales.repeat_interleave(64)[: len(nibbles)]).view(outputs, depth).to(dtype)
        x = sampler.tensor([1, rows, depth], dtype)
        parts = [t.to(DEVICE) for t in (paired(nibbles), code, scales)]
        assert_same(
            torch.ops.anygpu.decode_blocks(*parts, 64, weight.shape, dtype, None), weight, rtol=0, atol=0
        )
        got = torch.ops.anygpu.coded_linear(twin(x, DEVICE), *parts, 64, weight.shape, bias.to(DEVICE))
        assert_product(got, x, weight, bias)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8(dtype):
    sampler = Sampler(f"float8 {dtype}")
    for rows, by_rows in itertools.product([1, 19], [False, True]):
        x, weight = (sampler.values(n * 48, torch.float32).view(n, 48).to(dtype) for n in (rows, 32))
        left, right = (torch.rand(shape if by_rows else ()) for shape in ((rows, 1), (1, 32)))
        bias = sampler.values(32, torch.float32)
        moved = [t.to(DEVICE) for t in (x, weight.T, left, right, bias)]
        got = torch._scaled_mm(*moved, out_dtype=torch.float32)
        assert_product(got, x.float() * left, weight.float() * right.reshape(-1, 1), bias)
        assert torch.equal(torch._scaled_mm(*moved).cpu().float(), got.cpu().to(dtype).float())


def test_a_weight_is_never_expanded_whole():
    tiles = torch.full((1024, 24, 32, 4), 0x19191919, dtype=torch.int32, device=DEVICE)
    pairs = torch.ones(24, 8192, 2, dtype=torch.bfloat16, device=DEVICE)
    for rows, most in (1, 2**20), (17, 20 * 2**20):  # of 48 MiB
        x = torch.ones(rows, 3072, dtype=torch.bfloat16, device=DEVICE)
        torch.anygpu.synchronize()
        torch.anygpu.reset_peak_memory_stats()
        before = torch.anygpu.memory_allocated()
        # Half the weights are 9 - 8 + 1, and half 1 - 8 + 1.
        assert torch._weight_int4pack_mm(x, tiles, 128, pairs).eq(-2 * 3072).all()
        assert torch.anygpu.max_memory_allocated() - before < most


def test_empty_products():
    for rows, outputs, depth in (0, 4, 8), (3, 0, 8), (3, 4, 0), (20, 4, 0):
        x, weight = torch.ones(rows, depth), torch.ones(outputs, depth, dtype=torch.int8)
        got = torch._weight_int8pack_mm(x.to(DEVICE), weight.to(DEVICE), torch.ones(outputs, device=DEVICE))
        assert_same(got, torch.zeros(rows, outputs))


def test_parts_that_do_not_fit_are_errors():
    check_error(
        torch._weight_int8pack_mm, torch.ones(2, 8), torch.ones(4, 12, dtype=torch.int8), torch.ones(4)
    )
    x, ones = torch.ones(2, 64, device=DEVICE), torch.ones(16, device=DEVICE)
    packed = torch.zeros(8, 32, dtype=torch.uint8, device=DEVICE)
    tiles = torch._convert_weight_to_int4pack(packed, 2)
    for message, call in {
        "innerKTiles": lambda: torch._convert_weight_to_int4pack(packed, 3),
        "multiple of 64": lambda: torch._convert_weight_to_int4pack(packed, 8),
        "power of two": lambda: torch._weight_int4pack_mm(x, tiles, 48, ones),
        "64 columns": lambda: torch._weight_int4pack_mm(x[:, :32], tiles, 32, ones),
        r"shape \[2, 8, 2\]": lambda: torch._weight_int4pack_mm(x, tiles, 32, ones.view(1, 8, 2)),
        "same device": lambda: torch._weight_int4pack_mm(x, tiles.cpu(), 64, ones.view(1, 8, 2)),
        "too few": lambda: torch.ops.anygpu.coded_linear(x, packed, ones, ones[:7], 64, [8, 64], None),
        "does not fit": lambda: torch.ops.anygpu.coded_linear(x, packed, ones, ones, 64, [16, 32], None),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()
