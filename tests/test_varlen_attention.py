"""Sequences that lie end to end: varlen_attn, jagged tensors, and dense masks that hide whole blocks."""

import inspect
import itertools
import math
import os

import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, assert_equal, assert_same
from torch.nn.attention import varlen

QUERIES, KEYS = [70, 0, 3, 130, 9], [70, 5, 40, 100, 0]
needs_caches = pytest.mark.skipif(
    "block_table" not in inspect.signature(varlen.varlen_attn).parameters, reason="this PyTorch has no caches"
)


def offsets_of(lengths, device=DEVICE):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def one_by_one(query, key, value, queries=QUERIES, keys=KEYS, window=(-1, -1), aligns_ends=True):
    before, after = (math.inf if side < 0 else side for side in window)
    outputs = []
    for q, k, v in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - aligns_ends * (len(k) - len(q))
        q, k, v = (x.transpose(0, 1).repeat_interleave(q.size(1) // x.size(1), 0) for x in (q, k, v))
        scores = (q @ k.mT / math.sqrt(q.size(2))).where((ahead >= -before) & (ahead <= after), -math.inf)
        outputs.append((torch._safe_softmax(scores, 2) @ v).transpose(0, 1))
    return torch.cat(outputs)


def tokens(query_heads=2):
    return torch.randn(sum(QUERIES), query_heads, 16), *torch.randn(2, sum(KEYS), 2, 16)


def compare(ours, theirs, tensors):
    def run(attend, device):
        leaves = [x.to(device, copy=True).requires_grad_() for x in tensors]
        out = attend(*leaves)
        return out, torch.autograd.grad(out.sin().sum(), leaves)

    assert_same(run(ours, DEVICE), run(theirs, "cpu"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (20, 0), (3, 70), (0, -1)])
def test_varlen_attn(window):
    def ours(*sequences):
        return varlen.varlen_attn(
            *sequences, offsets_of(QUERIES), offsets_of(KEYS), 130, 100, window_size=window
        )

    compare(ours, lambda *sequences: one_by_one(*sequences, window=window), tokens())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_stays_in_its_sequence(dtype):
    # The first and the last tokens are in no sequence.
    offsets = [offsets_of(lengths) + 2 for lengths in (QUERIES, KEYS)]
    of_queries, of_keys = (
        torch.arange(7).repeat_interleave(torch.tensor([2, *lengths, 3])) for lengths in (QUERIES, KEYS)
    )
    owners = [of_queries, of_keys, of_keys, of_queries]
    tensors = [torch.randn(len(owner), 2, 16, dtype=dtype) for owner in owners]

    def run(tensors):
        *leaves, upstream = (x.to(DEVICE).requires_grad_() for x in tensors)
        out = varlen.varlen_attn(*leaves, *offsets, 130, 100)
        return [x.cpu() for x in (*torch.autograd.grad(out, leaves, upstream), out)]

    clean = run(tensors)
    for sequence, bad in [(1, math.nan), (3, math.inf), (4, math.nan)]:
        is_kept = [owner == sequence for owner in owners]
        spoilt = run(x.where(kept.view(-1, 1, 1), bad) for x, kept in zip(tensors, is_kept, strict=True))
        for got, want, kept in zip(spoilt, clean, is_kept, strict=True):
            assert_equal(got[kept], want[kept])
    assert not any(x[:2].any() or x[-3:].any() for x in clean)


def test_decoding_splits_each_sequence_by_its_own_length():
    queries, keys = [1, 1, 2], [1500, 3, 700]
    sequences = torch.randn(4, 1, 16), *torch.randn(2, sum(keys), 1, 16)
    ours = *(x.to(DEVICE) for x in sequences), offsets_of(queries), offsets_of(keys)
    out = varlen.varlen_attn(*ours, 2, 1500, window_size=(900, 0))
    assert_same(out, one_by_one(*sequences, queries, keys, (900, 0)), rtol=1e-4, atol=1e-4)


def test_its_log_sums():
    query, key = torch.randn(2, 9, 2, 16)
    q, k, offsets = query.to(DEVICE), key.to(DEVICE), offsets_of([4, 5])
    _, log_sums = varlen.varlen_attn(q, k, k, offsets, offsets, 5, 5, return_aux=varlen.AuxRequest(lse=True))
    scores = torch.einsum("qhf,khf->hqk", query, key) / 4
    assert_same(log_sums, torch.cat([scores[:, :4, :4].logsumexp(2), scores[:, 4:, 4:].logsumexp(2)], 1))


@needs_caches
@pytest.mark.parametrize("is_paged", [False, True])
def test_the_unused_part_of_a_cache_may_hold_anything(is_paged):
    queries, used, query, cache = [1, 2], [5, 11], torch.randn(3, 4, 16), torch.randn(2, 12, 2, 16)
    cache[0, 5:] = cache[1, 11:] = math.nan
    kept = torch.cat([cache[0, :5], cache[1, :11]])
    options = {"seqused_k": torch.tensor(used, dtype=torch.int32, device=DEVICE), "enable_gqa": True}
    if is_paged:
        options["block_table"] = torch.tensor([[5, 4, -9], [2, 1, 0]], dtype=torch.int32, device=DEVICE)
    cache = (cache.view(6, 4, 2, 16).flip(0) if is_paged else cache.flatten(0, 1)).to(DEVICE)
    inputs = (
        query.to(DEVICE),
        cache,
        cache,
        offsets_of(queries),
        None if is_paged else offsets_of([12, 12]),
        2,
        12,
    )
    out = torch.empty_like(inputs[0])
    varlen.varlen_attn_out(out, *inputs, window_size=(-1, 0), **options)
    want = one_by_one(query, kept, kept, queries, used, (-1, 0))
    assert_same([out, varlen.varlen_attn(*inputs, window_size=(-1, 0), **options)], [want, want])


def test_flash_attention_of_a_plain_batch():
    def ours(*sequences):
        return torch.ops.aten._flash_attention_forward(*sequences, None, None, 20, 20, 0.0, True, False)[0]

    def theirs(*sequences):
        heads = (x.transpose(1, 2) for x in sequences)
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)

    compare(ours, theirs, torch.randn(3, 3, 20, 2, 16))


@pytest.mark.parametrize("offsets", [[0, 7, 3], [0, 3, 99], [-1, 2, 9]])
def test_bad_offsets_are_an_error(offsets):
    x, bad = torch.randn(9, 2, 16, device=DEVICE), torch.tensor(offsets, dtype=torch.int32, device=DEVICE)
    with pytest.raises(RuntimeError, match="offsets must rise"):
        varlen.varlen_attn(x, x, x, offsets_of([4, 5]), bad, 5, 5).cpu()


@pytest.mark.parametrize("compiles", [False, True])
def test_causal_jagged_attention_with_shared_heads(compiles):
    def attend(*jagged):
        heads = (x.transpose(1, 2) for x in jagged)
        return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2)

    def ours(*sequences):
        offsets = [offsets_of(QUERIES), *[offsets_of(KEYS)] * 2]
        jagged = map(torch.nested.nested_tensor_from_jagged, sequences, offsets)
        return (torch.compile(attend, fullgraph=True) if compiles else attend)(*jagged).values()

    compare(ours, lambda *sequences: one_by_one(*sequences, window=(-1, 0), aligns_ends=False), tokens(4))


def heads_for_long_work():
    """Only that looks for hidden blocks."""
    return 4 * os.cpu_count() if "llvmpipe" in torch.anygpu.get_device_name() else 640


def test_a_dense_mask_skips_the_blocks_that_it_hides_and_changes_no_bit():
    heads = heads_for_long_work()
    sequences, documents = torch.randn(3, 1, heads, 1024, 32), torch.arange(1024) // 100
    is_shown = documents[:, None] == documents

    def attend(sequences, hiding=-math.inf):
        mask = torch.where(is_shown, 0.0, hiding).to(sequences.device)
        return F.scaled_dot_product_attention(*sequences, attn_mask=mask)

    compare(attend, attend, [sequences])
    sequences = sequences.to(DEVICE)
    assert_equal(attend(sequences), attend(sequences, -1e30))
    sequences[2, 0, 0, -1] = math.nan
    assert attend(sequences)[0, 0, 0].isnan().all()


def test_the_blocks_that_a_dense_mask_hides_are_not_read():
    """Every hidden score would overflow, and make a NaN with the mask."""
    heads = heads_for_long_work()
    documents = torch.arange(1024, device=DEVICE) // 256
    own = F.one_hot(documents, 32).float().expand(1, heads, -1, -1)
    leaves = [x.requires_grad_() for x in (own * 2.0**40, (1 - own) * 2.0**40, own.clone())]
    mask = torch.where(documents[:, None] == documents, 0.0, -math.inf)
    out = F.scaled_dot_product_attention(*leaves, attn_mask=mask, scale=2.0**60)
    assert_same(out, own.cpu())
    assert all(x.isfinite().all() for x in torch.autograd.grad(out.sum(), leaves))


@pytest.mark.parametrize("lowest", [torch.finfo(torch.float32).min, -1e9])
@pytest.mark.parametrize(("queries", "keys"), [(1, 2900), (300, 40_000)], ids=["in splits", "in spans"])
def test_a_mask_that_lowers_every_key_gives_their_mean(lowest, queries, keys):
    query, key = torch.randn(1, 2, queries, 32), torch.randn(1, 2, keys, 32)
    tensors = query, key, key + torch.linspace(0, 9, keys)[:, None], torch.full((1, keys), lowest)
    out = F.scaled_dot_product_attention(*(x.to(DEVICE) for x in tensors))
    assert_same(out, F.scaled_dot_product_attention(*tensors), rtol=1e-4, atol=1e-4)


def test_decoding_does_not_look_for_hidden_blocks():
    query, key, mask = torch.randn(1, 2, 1, 32), torch.randn(1, 2, 300, 32), torch.zeros(1, 300)
    query, key, mask = (x.to(DEVICE) for x in (query, key, mask))

    def launches(**options):
        before = torch.anygpu.stats()["launches"]
        F.scaled_dot_product_attention(query, key, key, **options).cpu()
        return torch.anygpu.stats()["launches"] - before

    assert launches(attn_mask=mask) == launches()
