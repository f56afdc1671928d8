import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, ROUNDS, Sampler, assert_same, check

TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def results(device, dtype, tensors, mask, **options):
    *inputs, upstream = (x.detach().to(device, dtype) for x in tensors)
    leaves = [x.requires_grad_() for x in inputs]
    if mask is not None:
        mask = mask.to(device, dtype if mask.is_floating_point() else None)
    out = F.scaled_dot_product_attention(*leaves, mask, **options)
    return out, *torch.autograd.grad(out, leaves, upstream)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("kind", ["plain", "causal", "mask", "bias"])
def test_fused_attention_and_its_gradients(kind, dtype):
    sampler = Sampler(f"{kind} {dtype}")
    for _ in range(ROUNDS):
        queries, keys = sampler.choices([1, 7, 64, 70, 130], k=2)
        features, sharing = sampler.choice([8, 24, 32]), sampler.choice([1, 2])
        shapes = [2, 2 * sharing, queries, features], [2, 2, keys, features]
        tensors = [sampler.tensor(shapes[i], dtype) / 2 for i in (0, 1, 1, 0)]
        mask = {
            "mask": sampler.tensor([2, 1, queries, keys], torch.bool).clone(),
            "bias": sampler.tensor([queries, keys], dtype),
        }.get(kind)
        if kind == "mask":
            mask[1, :, 0] = False  # a query that sees nothing
        options = {"is_causal": kind == "causal", "enable_gqa": sharing > 1}
        actual = results(DEVICE, dtype, tensors, mask, **options)
        assert "Overrideable" in actual[0].grad_fn.name()
        expected = results("cpu", torch.float64, tensors, mask, **options)
        assert_same(
            [x.double() for x in actual],
            list(expected),
            f"{shapes}",
            rtol=TOLERANCES[dtype],
            atol=TOLERANCES[dtype],
        )


@pytest.mark.parametrize(
    ("dtype", "features"), [(torch.float64, 8), (torch.float32, 5), (torch.float32, 64), (torch.float16, 128)]
)
def test_other_head_sizes_and_dtypes(dtype, features):
    tensors = [Sampler(str(i)).tensor([1, 2, 40, features], dtype) / 2 for i in range(4)]
    tolerance = TOLERANCES.get(dtype, 1e-12)
    actual, expected = (
        results(*where, tensors, None, is_causal=True) for where in ((DEVICE, dtype), ("cpu", torch.float64))
    )
    assert_same([x.double() for x in actual], list(expected), rtol=tolerance, atol=tolerance)


def test_dropout_is_the_same_in_all_passes():
    query, key, upstream = (torch.randn(1, 2, size, 32, device=DEVICE) for size in (45, 32, 45))
    # With the identity as values, the output is the matrix of dropped probabilities.
    leaves = [x.requires_grad_() for x in (query, key, torch.eye(32, device=DEVICE).repeat(1, 2, 1, 1))]
    out = F.scaled_dot_product_attention(*leaves, dropout_p=0.25)
    kept = out.detach() != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.03)
    expected = ((query @ key.mT / 32**0.5).softmax(-1) * kept / 0.75) @ leaves[2]
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, upstream) for y in (out, expected)))


def test_dropout_is_independent_between_places_heads_and_calls():
    zeros, identity = (
        torch.zeros(2, 2, 64, 64, device=DEVICE),
        torch.eye(64, device=DEVICE).repeat(2, 2, 1, 1),
    )
    outputs = [F.scaled_dot_product_attention(zeros, zeros, identity, dropout_p=0.5) for _ in range(4)]
    signs = torch.stack(outputs).cpu().ne(0) * 2.0 - 1
    correlations = torch.fft.ifftn(torch.fft.fftn(signs).abs().square()).real.flatten()[1:] / signs.numel()
    assert (
        correlations.abs().max() < 7 / signs.numel() ** 0.5 and signs.mean().abs() < 4 / signs.numel() ** 0.5
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_wide_head_takes_no_memory_for_scores(dtype):
    query = torch.randn(1, 1, 640, 512, device=DEVICE).to(dtype)
    torch.anygpu.synchronize()
    torch.anygpu.reset_peak_memory_stats()
    before = torch.anygpu.memory_allocated()
    out = F.scaled_dot_product_attention(query, query, query, is_causal=True)
    assert torch.anygpu.max_memory_allocated() - before < 1.05 * out.nbytes
    expected = F.scaled_dot_product_attention(*[query.cpu().double()] * 3, is_causal=True)
    assert_same(out.double(), expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


def test_memory_is_linear_in_the_length():
    query = torch.randn(1, 1, 1024, 8, device=DEVICE, requires_grad=True)
    torch.anygpu.reset_peak_memory_stats()
    before = torch.anygpu.memory_allocated()
    F.scaled_dot_product_attention(query, query, query, is_causal=True).sum().backward()
    assert torch.anygpu.max_memory_allocated() - before < 12 * query.nbytes


@pytest.mark.parametrize(("queries", "keys", "causal"), [(3, 70_000, False), (1100, 1100, True)])
def test_sequences_that_take_several_launches(queries, keys, causal):
    heads = 32 if causal else 2
    shapes = [1, heads, queries, 8], [1, 1, keys, 8]
    tensors = [Sampler(str(i)).tensor(shapes[j], torch.float32) / 2 for i, j in enumerate((0, 1, 1, 0))]
    mask = None
    if not causal:  # a query that sees only the first keys, and one that sees only the last
        mask = torch.ones(queries, keys, dtype=torch.bool)
        mask[0, 9:] = mask[1, :-9] = False
    with torch.anygpu.profile() as profile:
        actual = results(DEVICE, torch.float32, tensors, mask, is_causal=causal, enable_gqa=True)
    assert sum(launch.kernel.startswith("attention") for launch in profile.launches) > 3
    expected = results("cpu", torch.float64, tensors, mask, is_causal=causal, enable_gqa=True)
    assert_same([x.double() for x in actual], list(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("queries", "key_heads"), [(1, 1), (3, 1), (1, 2)])
def test_few_queries_against_many_keys(queries, key_heads, dtype):
    query = torch.randn(1, 2 * key_heads // queries + 1, queries, 32).repeat(1, key_heads, 1, 1).to(dtype)
    key, value = torch.randn(2, 1, key_heads, 1500, 32).to(dtype)
    mask = torch.rand(query.shape[1], queries, 1500) < 0.8
    mask[0, :, 200:] = mask[-1, -1] = False

    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    for shown in None, mask, mask[:1]:
        check(
            attend,
            query,
            key,
            value,
            shown,
            strides=False,
            rtol=0,
            atol=16 * torch.finfo(dtype).eps * 0.2 + 2e-6,
        )


@pytest.mark.parametrize(
    ("dtype", "features"),
    [
        (torch.float32, 256),
        (torch.float32, 515),
        (torch.float16, 200),
        (torch.bfloat16, 20),
        (torch.float32, 3),
    ],
)
def test_heads_of_any_size_are_fused(dtype, features):
    tensors = [Sampler(str(i)).tensor([1, 2, 45, features], dtype) / 2 for i in range(4)]
    with torch.anygpu.profile() as profile:
        actual = results(DEVICE, dtype, tensors, None, is_causal=True)
    kernels = {launch.kernel.removesuffix(" with matrices") for launch in profile.launches}
    assert {"attention", "attention backward"} <= kernels
    expected = results("cpu", torch.float64, tensors, None, is_causal=True)
    assert_same([x.double() for x in actual], list(expected), rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


@pytest.mark.parametrize("kind", ["rising", "falling", "lowest bias", "negative scale", "NaN"])
def test_scores_far_from_the_highest_so_far(kind):
    """In registers, a row's highest score is only looked for again once another passes it by far."""
    length = 300
    query, key, value, upstream = torch.randn(4, 1, 1, length, 16).half().float()
    query[..., 0], mask, scale = torch.linspace(0, 8, length).half(), None, None
    if kind in ("rising", "falling"):
        key[..., 0] = torch.linspace(-40, 40, length).half() * (1 if kind == "rising" else -1)
    elif kind == "lowest bias":
        mask = torch.zeros(length, length)
        mask[:, :100] = mask[5, 101:] = torch.finfo(torch.float16).min
    elif kind == "negative scale":
        scale = -1.5
    else:
        query[..., 7, 3] = torch.nan
    actual, expected = (
        results(*where, (query, key, value, upstream), mask, scale=scale)
        for where in ((DEVICE, torch.float16), ("cpu", torch.float64))
    )
    for got, want in zip(actual, expected, strict=True):
        assert_same(got.double(), want, rtol=1e-2, atol=1e-2 * want.nan_to_num().abs().max().item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_where_a_huge_number_lowers_all_of_a_querys_keys(dtype):
    sampler = Sampler(f"lowered {dtype}")
    for lowest in -1e9, -1e12, torch.finfo(dtype).min:
        queries, keys = sampler.choices([7, 70, 130], k=2)
        shapes = [2, 2, queries, 24], [2, 2, keys, 24]
        tensors = [sampler.tensor(shapes[i], dtype) / 2 for i in (0, 1, 1, 0)]
        mask = torch.zeros(2, 1, queries, keys, dtype=dtype)
        mask[1, :, -1] = mask[0, :, 2] = lowest
        mask[0, :, 2, :3] = -torch.inf
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            expected = results("cpu", torch.float32, tensors, mask)
        actual = results(DEVICE, dtype, tensors, mask)
        assert "Overrideable" in actual[0].grad_fn.name()
        assert_same(
            [x.float() for x in actual], list(expected), rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype]
        )


@pytest.mark.parametrize(("dtype", "features"), [(torch.float32, 320), (torch.float64, 8)], ids=str)
def test_wide_and_float64_heads_stay_interleaved(dtype, features):
    def attend(q, k, v, mask):
        causal = mask is None
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)
        return out, torch.autograd.grad(out, (q, k, v), q.detach())

    q, k, v = (
        torch.randn(2, 5, heads, features, dtype=dtype).transpose(1, 2).requires_grad_()
        for heads in (4, 2, 2)
    )
    hides_a_row = (torch.rand(5, 5) < 0.7).index_fill_(0, torch.tensor(1), False)
    for mask in (None, hides_a_row):
        check(attend, q, k, v, mask, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("create_graph", [False, True])
def test_dropout_survives_hooks_that_move_saved_tensors(create_graph):
    q = torch.randn(1, 2, 9, 8, device=DEVICE, requires_grad=True)

    def gradient(pack=torch.Tensor.detach, unpack=torch.Tensor.detach):
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            out = F.scaled_dot_product_attention(q, q, q, dropout_p=0.4)
        return torch.autograd.grad(out, q, q.detach(), create_graph=create_graph)[0]

    def after_seeding(work):
        torch.manual_seed(1)
        return [work().cpu(), work().cpu()]

    expected = after_seeding(gradient)
    assert not torch.equal(*expected)
    offloaded = after_seeding(lambda: gradient(torch.Tensor.cpu, lambda x: x.to(DEVICE)))
    torch.testing.assert_close(offloaded, expected, rtol=0, atol=0)
    graph = torch.anygpu.Graph()
    with torch.anygpu.graph(graph):
        result = gradient(torch.Tensor.clone, lambda x: x.to(DEVICE))
    torch.testing.assert_close(after_seeding(lambda: graph.replay() or result), expected, rtol=0, atol=0)
