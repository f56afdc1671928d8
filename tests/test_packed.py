"""Products with quantized weights, against the same weights expanded in float64."""

import io
import itertools
from unittest import mock

import pytest
import safetensors.torch
import torch
from parity import DEVICE, ROUNDS, Sampler, assert_same, check_error, twin

# One row, a full and a partial set of those that share a word, and enough for tiles.
ROWS = [1, 4, 7, 19]
linear = torch.ops.anygpu.packed_linear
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


def packed_by(packer, nibbles):
    """What `_convert_weight_to_int4pack` gives there, with 8 inner tiles."""
    rows, depth = nibbles.shape
    if packer == "CUDA":
        return torch._convert_weight_to_int4pack(paired(nibbles).to(DEVICE), 8).cpu()
    if packer == "ROCm":  # 64 lanes hold 16 rows, and a lane holds two runs of four columns in a word
        nibbles = nibbles.view(-1, 16, depth // 128, 4, 2, 4, 2, 2).permute(0, 2, 5, 1, 3, 7, 4, 6)
    words = (nibbles.reshape(-1, 8) << torch.arange(0, 32, 4)).sum(1)
    return words.to(torch.int32).view(rows // 8, depth // 128, 32, 4)


def saved_on(location, content, **options):
    file = io.BytesIO()
    with mock.patch.object(torch.serialization, "location_tag", lambda storage: location):
        torch.save(content, file, **options)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("group", [32, 64, 128, 256])
def test_int4_checkpoints_are_right_or_refused(group):
    sampler = Sampler(f"checkpoints {group}")
    weights = torch.randn(48, 1024 // group, group, generator=sampler.generator)
    least, greatest = weights.aminmax(dim=2, keepdim=True)
    scale = (greatest - least) / 15
    nibbles, x = (
        ((weights - least) / scale).round().long().view(48, 1024),
        sampler.tensor([1, 1024], torch.float32),
    )
    pairs = torch.cat([scale, least + 8 * scale], 2).transpose(0, 1).contiguous()
    loaders = [
        lambda content: torch.load(saved_on("cuda:0", content), DEVICE),
        lambda content: torch.load(saved_on("anygpu:0", content)),
        lambda content: torch.load(saved_on("cpu", content, _use_new_zipfile_serialization=False)),
        lambda content: safetensors.torch.load(safetensors.torch.save(content)),
    ]
    for load in loaders:
        for codes in (nibbles, draw(sampler, 16, 48, 1024), nibbles.clamp(2, 12), nibbles * 0):
            expanded = ((codes.view_as(weights) - 8) * scale + (least + 8 * scale)).flatten(1)
            tiles = load({"weight": packed_by("CUDA", codes), "scales": pairs})["weight"].to(DEVICE)
            assert_product(
                torch._weight_int4pack_mm(x.to(DEVICE), tiles, group, pairs.to(DEVICE)), x, expanded
            )
        for packer in ("MPS", "ROCm"):
            with pytest.raises(RuntimeError, match=f"int4 weights that {packer} packed"):
                load({"weight": packed_by(packer, nibbles), "scales": pairs})


def test_the_device_in_a_checkpoint_tells_where_the_codes_do_not():
    tiles, pairs = packed_by("MPS", draw(Sampler("mps"), 9, 8, 128)), torch.ones(4, 8, 2)
    for location, is_zip in itertools.product(("cpu", DEVICE, lambda storage, _: storage), (True, False)):
        with pytest.raises(RuntimeError, match="int4 weights that MPS packed"):
            torch.load(saved_on("mps", [pairs, tiles], _use_new_zipfile_serialization=is_zip), location)
    # Without scales that fit, it is just a tensor of integers.
    assert torch.equal(torch.load(saved_on("mps", [tiles, pairs[:, :7]]), "cpu")[0], tiles)
    for other_layout in (torch.zeros(8, 16, dtype=torch.int32), torch.zeros(8, 64, dtype=torch.uint8)):
        with pytest.raises(RuntimeError, match="must come from _convert_weight_to_int4pack"):
            torch._weight_int4pack_mm(
                torch.ones(1, 128).to(DEVICE), other_layout.to(DEVICE), 32, pairs.to(DEVICE)
            )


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
        got = linear(twin(x, DEVICE), "CODES", parts, weight.shape, [1, 64], bias.to(DEVICE))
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
    for rows in 1, 17:
        x = torch.ones(rows, 3072, dtype=torch.bfloat16, device=DEVICE)
        torch.anygpu.synchronize()
        torch.anygpu.reset_peak_memory_stats()
        before = torch.anygpu.memory_allocated()
        # Half the weights are 9 - 8 + 1, and half 1 - 8 + 1.
        assert torch._weight_int4pack_mm(x, tiles, 128, pairs).eq(-2 * 3072).all()
        assert torch.anygpu.max_memory_allocated() - before < 2**20  # of 48 MiB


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
        "must have 8 scales, but has 7": lambda: linear(
            x, "CODES", [packed, ones, ones[:7]], [8, 64], [1, 64]
        ),
        "does not fit": lambda: linear(x, "CODES", [packed, ones, ones[:8]], [16, 32], [1, 64]),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()
