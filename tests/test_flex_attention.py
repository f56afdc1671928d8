"""flex_attention against attention that holds all its scores, on the CPU."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, ROUNDS, Sampler, assert_same, significant_strides, twin, whole
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torch_anygpu

pytestmark = pytest.mark.filterwarnings("error:flex_attention holds all its scores")
TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def unfused(query, key, value, score_mod=None, mask_mod=None):
    """The output, the log-sums and the highest scores."""
    key, value = (x.float().repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    scores = query.float() @ key.mT / math.sqrt(query.size(3))
    place = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *place) if score_mod else scores
    scores = scores.where(mask_mod(*place), -math.inf) if mask_mod else scores
    is_blind = scores.isneginf().all(3)
    log_sums = scores.masked_fill(is_blind[..., None], 0).logsumexp(3).masked_fill(is_blind, -math.inf)
    return (torch._safe_softmax(scores, 3) @ value).to(query.dtype), log_sums, scores.detach().amax(3)


def fused(query, key, value, score_mod=None, mask_mod=None, block=32, call=flex_attention, maxima=False):
    sizes = *query.shape[:3], key.size(2)
    mask = mask_mod and create_block_mask(mask_mod, *sizes, device=DEVICE, BLOCK_SIZE=block)
    wanted = AuxRequest(lse=True, max_scores=maxima)
    out, aux = call(query, key, value, score_mod, mask, enable_gqa=True, return_aux=wanted)
    return (out, *aux) if maxima else (out, aux.lse)


def compare(sequences, functions, captured=(), context="", **options):
    """`functions` makes a score_mod and a mask_mod from the captured tensors."""

    def run(device, attend):
        tensors = [twin(x.detach(), device).requires_grad_(x.requires_grad) for x in (*sequences, *captured)]
        results = attend(*tensors[:3], *functions(*tensors[3:]))[: 2 + options.get("maxima", False)]
        leaves = [x for x in tensors if x.requires_grad]
        if not leaves:
            return results, []
        seeded = torch.Generator().manual_seed(0)
        upstream = [torch.randn(x.shape, generator=seeded).to(x) for x in results[:2]]
        return results, torch.autograd.grad(results[:2], leaves, upstream, materialize_grads=True)

    (results, gradients), expected = run(DEVICE, lambda *all: fused(*all, **options)), run("cpu", unfused)
    tolerance = TOLERANCES[sequences[0].dtype]
    assert_same(results, expected[0], context, rtol=tolerance, atol=tolerance)
    for got, want in zip(gradients, expected[1], strict=True):
        assert_same(got, want, context, rtol=tolerance, atol=tolerance * max(1, want.abs().max().item()))
    return results


def heads(queries=70, keys=70, dtype=torch.float32, learns=True):
    return [
        torch.randn(2, 2, length, 16, dtype=dtype, requires_grad=learns) for length in (queries, keys, keys)
    ]


def test_gradients_where_a_score_function_lowers_all_of_a_querys_keys():
    *sequences, upstream = *heads(), torch.randn(2, 2, 70, 16)
    shifts = torch.zeros(70).index_fill(0, torch.tensor([3, 69]), -1e9)

    def gradients(device, attend):
        *inputs, shift = leaves = [x.detach().to(device).requires_grad_() for x in (*sequences, shifts)]
        out = attend(*inputs, lambda score, b, h, i, j: score + shift[i], window)[0]
        return torch.autograd.grad(out, leaves, upstream.to(device))

    assert_same(gradients(DEVICE, fused), gradients("cpu", unfused), rtol=2e-4, atol=2e-4)


def window(b, h, i, j):
    return (i >= j) & (i - j < 40)


def test_a_window_over_documents_with_alibi_a_soft_cap_and_a_learned_bias():
    def functions(documents, slopes, bias):
        def score_mod(score, b, h, i, j):
            return 5 * torch.tanh(score / 5) - slopes[h] * (i - j).abs() + bias[h, i - j]

        return score_mod, flex.and_masks(window, lambda b, h, i, j: documents[b, i] == documents[b, j])

    documents = (torch.rand(2, 150) < 0.03).cumsum(1)
    slopes, bias = torch.tensor([0.1, 0.02], requires_grad=True), torch.randn(2, 150, requires_grad=True)
    compare(
        heads(150, 150), functions, [documents, slopes, bias], block=64, call=torch.compile(flex_attention)
    )


def test_shared_heads_and_batches_narrow_values_and_queries_that_see_nothing():
    query = torch.randn(2, 70, 4, 16).bfloat16().transpose(1, 2)
    key, value = torch.randn(1, 2, 90, 16).bfloat16(), torch.randn(1, 2, 90, 5).bfloat16()
    out, log_sums, _ = compare(
        [x.requires_grad_() for x in (query, key, value)],
        lambda: (lambda score, b, h, i, j: 3 * torch.tanh(score / 3), lambda b, h, i, j: j + 9 * (b + h) < i),
        block=(24, 10),
        maxima=True,
    )
    assert out.transpose(1, 2).is_contiguous()
    assert log_sums[:, :, 0].isneginf().all()


def test_results_are_those_of_pytorchs_own_unfused_way():
    def attend(query, key, value, bias, offset):
        def score_mod(score, b, h, i, j):
            return score + bias[b][0][i][j] + torch.tensor(0.5, device=score.device) * (i + offset > j)

        return flex_attention(query, key, value, score_mod, scale=0.3, return_aux=AuxRequest(lse=True))

    tensors = [*heads(3, 700, learns=False), torch.randn(2, 1, 3, 700).half(), torch.tensor(300)]
    tensors[0] = tensors[0].mT.contiguous().mT
    (out, aux), (want, theirs) = attend(*(x.to(DEVICE) for x in tensors)), attend(*tensors)
    assert_same((out, aux.lse), (want, theirs.lse), rtol=1e-4, atol=1e-4)
    assert significant_strides(out) == significant_strides(want)


class Functions:
    """Draws the source of a score function and a mask. They capture `ids`, `table` and `gain`."""

    def __init__(self, sampler):
        self.sampler = sampler

    def fill(self, depth, leaves, forms):
        form = self.sampler.choice(forms if depth > 0 else leaves)
        for mark, draw in {"I": self.integer, "X": self.real, "S": self.score, "C": self.condition}.items():
            while f"<{mark}>" in form:
                form = form.replace(f"<{mark}>", f"({draw(depth - 1)})", 1)
        return form

    def integer(self, depth):
        leaves = ["i", "j", "i - j", "j - i + h", "b + j", "ids[i]", "ids[j].long()", "ids[-1 - j] + i"]
        forms = [
            *("<I> + <I>", "<I> - 7", "3 - <I>", "<I> * <I> % 23", "-<I>", "<I>.abs()", "<I> ** 2 % 11"),
            *(
                "<I> // 5",
                "<I> // -3",
                "<I> % -7",
                "torch.fmod(<I>, 6)",
                "<I> // (h + 1)",
                "<I> >> 1",
                "<I> << 2",
            ),
            *(
                "torch.div(<I>, 4, rounding_mode='trunc')",
                "<I> & 13",
                "<I> ^ <I>",
                "~<I>",
                "<I>.clamp(-4, 9)",
            ),
            *(
                "torch.minimum(<I>, <I>)",
                "torch.where(<C>, <I>, 2)",
                "<I>.long() * 3000000019 % 17",
                "<C>.long()",
            ),
            *("(<I> * 9).to(torch.int8).int()", "ids[<I> % 8]", "torch.log2(<I>.abs() + 1.5).long()"),
        ]
        return self.fill(depth, leaves, forms)

    def condition(self, depth):
        leaves = [
            "i >= j",
            "ids[i] == ids[j]",
            "(i - j).abs() < 20",
            "j < 30 + 9 * h + b",
            "i // 16 != j // 16",
        ]
        forms = [
            *("<I> < <I>", "<I> != <I>", "<I> <= 4.5", "<C> & <C>", "<C> | <C>", "<C> ^ <C>", "~<C>"),
            *("torch.logical_or(<C>, <I>)", "torch.logical_not(<I>)", "table[h, j] > 0", "<I>.bool()"),
        ]
        return self.fill(depth, leaves, forms)

    def real(self, depth):
        leaves = ["table[h, j]", "table[0, i - j]", "table[-1, (i + j) % 5]", "gain", "(i - j) / 32"]
        forms = [
            *(
                "<X> * <X>",
                "<X> + <X>",
                "torch.sin(<I>)",
                "<X>.cos()",
                "torch.log1p(<I>.abs())",
                "<X>.atan()",
            ),
            *("torch.exp2(-(h + 1) * 0.5)", "2.0 ** -h", "(<X>.abs() + 1).sqrt()", "(<X> ** 2 + 1).rsqrt()"),
            *(
                "torch.where(<C>, <X>, 0.5)",
                "<X>.erf()",
                "(<I> / 7).bfloat16().float()",
                "(<I> / 4).floor().sin()",
            ),
        ]
        forms += [
            f"(<I> % 9 / 4 - 1).{name}()" for name in ("ceil", "round", "trunc", "sign", "expm1", "exp")
        ]
        forms += ["(<X>.abs() + 1).log10()", "1 / (<X>.abs() + 1)", "(<X>.abs() + 1) ** 0.3", "<I> / 4 % 1.5"]
        return self.fill(depth, leaves, forms)

    def score(self, depth):
        forms = [
            *(
                "<S> + <X>",
                "<S> - <X>",
                "<S> * <X>.sin()",
                "<S> / (<X>.abs() + 1)",
                "4 * torch.tanh(<S> / 4)",
            ),
            *(
                "<S>.sigmoid()",
                "F.relu(<S>)",
                "F.silu(<S>)",
                "F.softplus(<S>)",
                "F.gelu(<S>)",
                "<S>.clamp(-1, 2)",
            ),
            *(
                "torch.maximum(<S>, <X>)",
                "torch.where(<C>, <S>, -<S>)",
                "(-<S>.abs()).exp()",
                "F.leaky_relu(<S>)",
            ),
            *("<S>.masked_fill(<C>, 0.25)", "torch.add(<S>, <X>, alpha=0.5)", "(<S> ** 2 + 1).log()"),
        ]
        return self.fill(depth, ["score"], forms)


@pytest.mark.parametrize("number", range(2 * ROUNDS))
def test_random_functions_shapes_and_layouts(number):
    sampler = Sampler(f"flex {number}")
    draw, dtype = Functions(sampler), sampler.choice([torch.float32] * 3 + [torch.float16, torch.bfloat16])
    score = draw.score(3)
    score = sampler.choice([score, f"torch.where({draw.condition(0)}, {score}, -math.inf)"])
    mask = sampler.choice([f"lambda b, h, i, j: {draw.condition(3)}"] * 3 + ["None"])
    source = f"lambda ids, table, gain: (lambda score, b, h, i, j: {score}, {mask})"
    batches, key_heads, sharing = (sampler.randint(1, 2) for _ in range(3))
    queries, keys = sampler.choice([1, 7, 64, 100]), sampler.choice([1, 33, 128, 150])
    features, values = sampler.choice([(16, 16), (8, 24), (20, 3)])
    shapes = [
        (key_heads * sharing, queries, features),
        (key_heads, keys, features),
        (key_heads, keys, values),
    ]
    learns = number % 2 == 0
    sequences = [sampler.tensor([batches, *shape], dtype) for shape in shapes]
    for x in sequences[:2]:
        whole(x).mul_(0.5)
    ids = sampler.tensor([150], sampler.choice([torch.int32, torch.int64]))
    table, gain = sampler.tensor([4, 150], torch.float32), sampler.tensor([], torch.float32)
    for x in [*sequences, gain] + [table] * ("table" not in mask):
        x.requires_grad_(learns)
    block = sampler.choice([128, 64, 16, (32, 128), (7, 50)])
    context = f"{source}, {dtype}, {shapes}, blocks of {block}"
    functions = eval(source, {"torch": torch, "F": F, "math": math})
    compare(sequences, functions, [ids, table, gain], context, block=block, maxima=not learns)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fused", "unfused"])
def test_the_lists_of_a_block_mask_overrule_its_function(dtype):
    def lists(*rows):
        indices = [[*row, *[0] * (3 - len(row))] for row in rows]
        return (
            torch.tensor([[x]], dtype=torch.int32, device=DEVICE) for x in (list(map(len, rows)), indices)
        )

    mask = BlockMask.from_kv_blocks(*lists([0], [], [2, 0]), *lists([2], [], [1]), 64, window, (192, 192))
    kinds = torch.tensor([[1, 0, 2], [0, 0, 0], [1, 2, 1]])

    def shown(b, h, i, j):
        return (kinds[i // 64, j // 64] == 2) | (kinds[i // 64, j // 64] == 1) & window(b, h, i, j)

    sequences = heads(192, 192, dtype, learns=False)
    out = flex_attention(*(x.to(DEVICE) for x in sequences), block_mask=mask)
    assert_same(out, unfused(*sequences, None, shown)[0], rtol=1e-4, atol=1e-4)


def test_pytorchs_own_backward_pass_heeds_the_lists():
    counts, indices = torch.ones(1, 1, 2), torch.tensor([[[[0, 1], [1, 0]]]])
    mask = BlockMask.from_kv_blocks(*(x.to(DEVICE, torch.int32) for x in (counts, indices)), BLOCK_SIZE=16)
    theirs = heads(32, 32)
    ours = [x.detach().to(DEVICE).requires_grad_() for x in theirs]
    out = torch.compile(flex_attention, backend="aot_eager")(*ours, block_mask=mask)
    want = unfused(*theirs, None, lambda b, h, i, j: i // 16 == j // 16)[0]
    gradients = torch.autograd.grad(out.sum(), ours), torch.autograd.grad(want.sum(), theirs)
    assert_same(*gradients, rtol=1e-4, atol=1e-4)


def test_empty_blocks_are_not_read():
    query, key, value = heads(512, 512, learns=False)
    expected = unfused(query, key, value, None, window)[0]
    value[:, :, 255] = math.nan
    out = fused(*(x.to(DEVICE) for x in (query, key, value)), None, window, 64)[0]
    assert_same(out[:, :, :128], expected[:, :, :128], rtol=1e-4, atol=1e-4)
    assert_same(out[:, :, 384:], expected[:, :, 384:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("create", [create_block_mask, torch.compile(create_block_mask, fullgraph=True)])
def test_a_large_block_mask_is_made_in_strips(create, monkeypatch):
    monkeypatch.setattr("torch_anygpu._attention.block_masks._PLACES_OF_A_STRIP", 1 << 15)
    ours, theirs = (
        make(window, 2, None, 150, 200, device, (32, 16))
        for make, device in [(create, DEVICE), (create_block_mask, "cpu")]
    )
    assert_same(ours.as_tuple()[:-1], theirs.as_tuple()[:-1])
    assert ours.mask_mod is window


def test_memory_is_linear_in_the_length():
    length = 4096
    query, key, value = (torch.randn(1, 1, length, 16, device=DEVICE, requires_grad=True) for _ in range(3))
    mask = create_block_mask(window, None, None, length, length, DEVICE, 64)
    torch.anygpu.synchronize()
    torch.anygpu.reset_peak_memory_stats()
    before = torch.anygpu.memory_allocated()
    flex_attention(query, key, value, block_mask=mask).sum().backward()
    torch.anygpu.synchronize()
    assert torch.anygpu.max_memory_allocated() - before < 10 * query.nbytes


def test_autocast_checkpoints_and_numbers_that_change():
    @torch.compile
    def attend(x, shift):
        return checkpoint(
            lambda y: flex_attention(y, y, y, lambda s, b, h, i, j: s + (j > shift)), x, use_reentrant=False
        )

    x = heads()[0]
    for shift in (3, 20, 50):
        ours = x.detach().to(DEVICE).requires_grad_()
        with torch.autocast(DEVICE, torch.bfloat16):
            out = attend(ours, shift)
        want = unfused(*[x.bfloat16()] * 3, lambda s, b, h, i, j, shift=shift: s + (j > shift))[0]
        gradients = torch.autograd.grad(out.sum(), ours), torch.autograd.grad(want.sum(), x)
        assert_same((out, gradients[0]), (want, gradients[1]), rtol=0.06, atol=0.06)


def biased_window(bias):
    return lambda score, b, h, i, j: score + bias[i - j], window


@pytest.mark.filterwarnings("ignore:verify.. has no CPU result")
def test_verify_and_the_flop_counter_see_its_operators():
    sequences, bias = heads(20, 20), torch.randn(20, requires_grad=True)
    with torch_anygpu.verify():
        compare(sequences, biased_window, [bias])
    with FlopCounterMode(display=False) as counter:
        fused(*(x.to(DEVICE) for x in sequences), call=torch.compile(flex_attention))
    assert counter.get_total_flops() == 2 * 2 * sequences[0].numel() * 20


def test_selective_checkpoints_keep_it_fused():
    seen = set()

    def policy(context, operator, *arguments, **options):
        seen.add(operator)
        return False

    def call(*arguments, **options):
        return checkpoint(
            lambda: flex_attention(*arguments, **options),
            use_reentrant=False,
            context_fn=lambda: create_selective_checkpoint_contexts(policy),
        )

    compare(heads(20, 20), biased_window, [torch.randn(20, requires_grad=True)], call=call)
    assert torch.ops.anygpu.flex_attention.default in seen


def test_a_bad_index_is_an_error_only_where_the_mask_shows_it():
    sequences, bias = heads(learns=False), torch.randn(40)
    ours, table = [x.to(DEVICE) for x in sequences], bias.to(DEVICE)

    def score_mod(score, b, h, i, j):
        return score + table[i - j]

    want = unfused(*sequences, lambda score, b, h, i, j: score + bias[(i - j) % 40], window)[0]
    assert_same(fused(*ours, score_mod, window)[0], want, rtol=1e-4, atol=1e-4)
    table = table[:39]
    with pytest.raises(IndexError, match="out of bounds"):
        fused(*ours, score_mod, window)[0].cpu()
    mask = create_block_mask(window, None, None, 70, 70, DEVICE)
    mask.mask_mod = lambda b, h, i, j: i // j > 0
    with pytest.raises(IndexError, match="divided by zero"):
        flex_attention(*ours, block_mask=mask).cpu()


def test_what_cannot_be_traced_takes_the_unfused_way():
    def functions(bias):
        return lambda score, b, h, i, j: score + torch.lgamma(bias[j].abs() + 1), window

    with pytest.warns(UserWarning, match="holds all its scores in memory.*lgamma"):
        compare(heads(), functions, [torch.randn(70, requires_grad=True)])


def test_deterministic_gradients_of_captured_tensors_are_unfused():
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.warns(UserWarning, match="not deterministic"):
            bias = torch.randn(70, requires_grad=True)
            compare(heads(), lambda bias: (lambda score, b, h, i, j: score + bias[j], window), [bias])
    finally:
        torch.use_deterministic_algorithms(False)


def test_an_uncompiled_call_does_not_warn_of_being_unfused():
    flex._WARNINGS_SHOWN.clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "flex_attention")
        fused(*(x.to(DEVICE) for x in heads(learns=False)), None, window, 64)


class Biased(torch.nn.Module):
    def forward(self, x, bias):
        return flex_attention(x, x, x, lambda score, b, h, i, j: score + bias[j])


def test_exported_programs_are_fused():
    x, bias = heads(learns=False)[0], torch.randn(70)
    ours = x.to(DEVICE), bias.to(DEVICE)
    assert_same(torch.export.export(Biased(), ours).module()(*ours), Biased()(x, bias), rtol=1e-4, atol=1e-4)


def test_pytorchs_own_backward_pass_takes_our_results():
    call = torch.compile(flex_attention, backend="aot_eager")
    bias = torch.randn(70, requires_grad=True)
    compare(heads(), lambda bias: (lambda score, b, h, i, j: score + bias[j], window), [bias], call=call)
