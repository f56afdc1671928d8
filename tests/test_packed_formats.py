"""Every use of a packed weight, against that weight unpacked. tests/libraries has the formats' own code."""

import pytest
import torch
from parity import DEVICE, ROUNDS, Sampler
from test_packed import assert_product, draw

ops = torch.ops.anygpu
ROWS, DEPTH = 48, 256
# A block's elements and bytes, and where its float16 scales lie.
GGUF = {
    "Q4_0": (32, 18, [0]),
    "Q4_1": (32, 20, [0, 2]),
    "Q5_0": (32, 22, [0]),
    "Q5_1": (32, 24, [0, 2]),
    "Q8_0": (32, 34, [0]),
    "Q2_K": (256, 84, [80, 82]),
    "Q3_K": (256, 110, [108]),
    "Q4_K": (256, 144, [0, 2]),
    "Q5_K": (256, 176, [0, 2]),
    "Q6_K": (256, 210, [208]),
    "IQ4_NL": (32, 18, [0]),
    "IQ4_XS": (256, 136, [0]),
    "MXFP4": (32, 17, []),
}


def random_bytes(sampler, *shape):
    return draw(sampler, 256, *shape).to(torch.uint8)


def random_scales(sampler, *shape):
    return ((draw(sampler, 2001, *shape) - 1000) / 2**15).half()


def gguf_blocks(sampler, kind, rows, depth):
    elements, size, scales = GGUF[kind]
    blocks = random_bytes(sampler, rows * depth // elements, size)
    for place in scales:
        blocks[:, place : place + 2] = random_scales(sampler, len(blocks), 1).view(torch.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = blocks[:, 0] % 16 + 116
    return blocks.view(rows, -1)


def packed_along(codes, dim, bits, order=None):
    runs = codes.movedim(dim, -1).unflatten(-1, (-1, 32 // bits))
    words = (runs[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1)
    return words.to(torch.int32).movedim(-1, dim).contiguous()


def grouped_integers(sampler, name, group, shuffles=False):
    bits, groups = int(name[-1]), -(-DEPTH // group)
    codes, zeros = draw(sampler, 2**bits, ROWS, DEPTH), draw(sampler, 2**bits, ROWS, groups)
    scales, listed = random_scales(sampler, ROWS, groups), torch.arange(DEPTH) // group
    listed = listed[torch.randperm(DEPTH, generator=sampler.generator)] if shuffles else listed
    if name.startswith("COMPRESSED"):
        parts = [packed_along(codes, 1, bits), scales, packed_along(zeros, 0, bits) if bits == 4 else None]
        zeros = zeros if bits == 4 else torch.full_like(zeros, 128)
    else:
        order = [0, 2, 4, 6, 1, 3, 5, 7] if name == "AWQ4" else None
        words = packed_along(codes.T, 1, 4, order) if order else packed_along(codes.T, 0, bits)
        parts = [words, scales.T.contiguous(), packed_along(zeros.T, 1, bits, order)]
        if "V1" in name:
            parts[2] -= packed_along(torch.ones_like(zeros.T), 1, bits)
    parts.append(listed.int() if shuffles else None)
    return parts, [1, group], scales.float()[:, listed] * (codes - zeros[:, listed])


def stored(sampler, name):
    """The parts, the group, and the weight if it can be told without the format's library."""
    if name.startswith("GGUF_"):
        return [gguf_blocks(sampler, name[5:], ROWS, DEPTH)], [], None
    if name == "BYTES":
        elements = sampler.values(ROWS * DEPTH, torch.float32).view(ROWS, DEPTH).to(torch.float8_e4m3fn)
        scales = random_scales(sampler, 2, 2).float()
        spread = scales.repeat_interleave(32, 0)[:ROWS].repeat_interleave(128, 1)
        return [elements, scales], [32, 128], elements.float() * spread
    if name == "CODES":
        pairs, code = random_bytes(sampler, ROWS * DEPTH // 2), sampler.values(16, torch.float32)
        scales, nibbles = (
            random_scales(sampler, ROWS * DEPTH // 64).float(),
            torch.stack([pairs >> 4, pairs & 15], 1),
        )
        return (
            [pairs, code, scales],
            [1, 64],
            (code[nibbles.long()].view(-1, 64) * scales[:, None]).view(ROWS, -1),
        )
    if name == "INT4":
        pairs, nibbles = (
            ((draw(sampler, 15, DEPTH // 64, ROWS, 2) - 7) / 32).half(),
            draw(sampler, 16, ROWS, DEPTH),
        )
        scale, zero = pairs.float().repeat_interleave(64, 0).permute(2, 1, 0)
        paired = (nibbles[:, ::2] << 4 | nibbles[:, 1::2]).to(DEVICE, torch.uint8)
        return (
            [torch._convert_weight_to_int4pack(paired, 4).cpu(), pairs],
            [1, 64],
            (nibbles - 8) * scale + zero,
        )
    if name == "MXFP4":
        pairs, exponents = (
            random_bytes(sampler, ROWS, DEPTH // 32, 16),
            draw(sampler, 16, ROWS, DEPTH // 32) + 116,
        )
        levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        codes = torch.cat([levels, -levels])[torch.stack([pairs & 15, pairs >> 4], -1).long()].flatten(2)
        return (
            [pairs, exponents.to(torch.uint8)],
            [],
            torch.ldexp(codes, exponents[..., None] - 127).flatten(1),
        )
    group = {"GPTQ2": DEPTH, "GPTQ8": 96}.get(name, 64)
    return grouped_integers(sampler, name, group, shuffles=name == "GPTQ4")


def on_device(parts):
    return [part if part is None else part.to(DEVICE) for part in parts]


def assert_rounded_product(got, x, weight, bias=0):
    """Each weight may be rounded to the input's dtype."""
    exact, terms = x.double() @ weight.double().T + bias, x.double().abs() @ weight.double().abs().T
    spread = (x.double().square() @ weight.double().square().T).sqrt()
    assert got.shape == exact.shape and got.dtype == x.dtype
    assert (
        (got.cpu() - exact).abs() <= torch.finfo(x.dtype).eps * (exact.abs() + 2 * spread) + 2**-20 * terms
    ).all()


@pytest.mark.parametrize("name", ops.packed_formats())
def test_a_format_unpacks_and_multiplies(name):
    sampler = Sampler(name)
    parts, group, expected = stored(sampler, name)
    weight = name, on_device(parts), [ROWS, DEPTH], group
    unpacked = ops.unpack(*weight, torch.float32).cpu()
    assert unpacked.isfinite().all() and (expected is None or torch.equal(unpacked, expected))
    for rows in 2, 19:
        x, bias = sampler.tensor([rows, DEPTH], torch.float32), sampler.values(ROWS, torch.float32)
        assert_product(ops.packed_linear(x.to(DEVICE), *weight, bias.to(DEVICE)), x, unpacked, bias)


@pytest.mark.parametrize("name", ops.packed_formats() if ROUNDS > 1 else ["GGUF_Q4_K", "AWQ4"])
def test_gradients_experts_and_embeddings(name):
    sampler = Sampler(name)
    parts, group, _ = stored(sampler, name)
    parts = on_device(parts)
    weight, experts = (name, parts, [ROWS, DEPTH], group), (name, parts, [3, ROWS // 3, DEPTH], group)
    unpacked, ends = ops.unpack(*weight, torch.float32).cpu(), torch.tensor([5, 5, 24], dtype=torch.int32)
    chosen = torch.tensor([[47, 0], [3, 3]])
    assert torch.equal(
        ops.unpack(*weight, torch.bfloat16, chosen.to(DEVICE)).cpu(), unpacked[chosen].bfloat16()
    )
    for dtype in [torch.bfloat16] + [torch.float16, torch.float32] * (ROUNDS > 1):
        for rows in 3, 26:
            upstream = sampler.tensor([rows, ROWS], dtype)
            got = ops.packed_linear(upstream.to(DEVICE), *weight, sums_rows=True)
            assert_rounded_product(got, upstream, unpacked.T)
        for sums_rows in False, True:
            x = sampler.tensor([26, ROWS // 3 if sums_rows else DEPTH], dtype)
            got = ops.packed_linear(x.to(DEVICE), *experts, ends=ends.to(DEVICE), sums_rows=sums_rows)
            for taken, own in (slice(5), unpacked[:16]), (slice(5, 24), unpacked[32:]):
                assert_rounded_product(got[taken], x[taken], own.T if sums_rows else own)
            assert not got[24:].any()


@pytest.mark.parametrize("name", ops.packed_formats())
def test_truncated_and_misshapen_parts_are_refused(name):
    parts, group, _ = stored(Sampler(name), name)
    parts, x = on_device(parts), torch.ones(1, DEPTH, device=DEVICE)
    for number, part in enumerate(parts):
        for damaged in (
            ()
            if part is None
            else (part[:-1], part.new_empty(0), part.new_empty(part.shape, dtype=torch.int64))
        ):
            with pytest.raises(RuntimeError, match=f"format {name} must"):
                ops.packed_linear(
                    x, name, [*parts[:number], damaged, *parts[number + 1 :]], [ROWS, DEPTH], group
                )
    for sizes in [ROWS + 32, DEPTH], [ROWS, DEPTH + 256], [1 << 30, 1 << 30]:
        with pytest.raises(RuntimeError, match=f"format {name} must"):
            ops.unpack(name, parts, sizes, group, torch.float32)
    with pytest.raises(RuntimeError, match="lacks its"):
        ops.packed_linear(x, name, [], [ROWS, DEPTH], group)


def test_data_cannot_lead_outside_a_weight():
    parts, group, expected = stored(Sampler("outside"), "GPTQ4")
    weight = "GPTQ4", on_device(parts), [ROWS, DEPTH], group
    with pytest.raises(IndexError, match="index 48 is out of range for a weight of 48 rows"):
        ops.unpack(*weight, torch.float32, torch.tensor([48], device=DEVICE)).cpu()
    assert torch.equal(ops.unpack(*weight, torch.float32).cpu(), expected)
    weight[1][3].fill_(-1)
    last = ops.unpack(*weight, torch.float32)
    weight[1][3].fill_(3)
    assert torch.equal(last, ops.unpack(*weight, torch.float32))
