"""Compiled functions compute cheap values again instead of saving them, and still do what eager mode does."""

import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, ROUNDS
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from training_programs import check_program, recomputing_small_tensors

EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture
def small_tensors_count():
    with recomputing_small_tensors():
        yield


@pytest.fixture
def unfused(monkeypatch):
    """For tests of many different chains, each of which would wait for its own kernel."""
    monkeypatch.setenv("ANYGPU_FUSION", "0")
    torch.ops.anygpu.forget_history()


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).to(DEVICE).requires_grad_()


def is_recomputed(y):
    return y.grad_fn.name() == "_RecomputationBackward"


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def capped_cross_entropy(scores, labels):
    return F.cross_entropy(30 * torch.tanh(scores.float() / 30).view(-1, scores.size(-1)), labels)


def quartic(x, weight):
    return ((x * 2).square() * weight).square()


def two_branches(first, second, shift):
    return (first.sin().sin().sin() + second.cos().cos().cos()) + shift


def with_gradients(function, *inputs):
    y = function(*inputs)
    learning = [x for x in inputs if x.requires_grad]
    upstream = torch.linspace(-1, 2, y.numel()).view(y.shape).to(y.dtype).to(DEVICE)
    return y, *torch.autograd.grad(y, learning, upstream)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(7, 7 + 4 * ROUNDS))
def test_random_training_programs(seed, unfused):
    check_program(seed, recomputes=True)


def measured(function, *inputs):
    """The results, and the most memory that they took beside the inputs, in sizes of the first input."""
    gc.collect()
    torch.anygpu.reset_peak_memory_stats()
    before = torch.anygpu.memory_allocated()
    results = with_gradients(function, *inputs)
    return results, (torch.anygpu.max_memory_allocated() - before) / inputs[0].nbytes


def test_a_norm_takes_memory_only_for_its_result_and_its_gradients():
    inputs = leaf(512, 4096, dtype=torch.bfloat16), leaf(4096, dtype=torch.bfloat16)
    (expected, eager), (actual, compiled) = (
        measured(f, *inputs) for f in (rms_norm, torch.compile(rms_norm))
    )
    torch.testing.assert_close(actual, expected, **EXACT)
    assert compiled < 3.1 < 10 < eager


def test_a_cross_entropy_takes_memory_only_for_its_gradient(small_tensors_count):
    inputs = leaf(2, 32, 4097, dtype=torch.bfloat16), torch.randint(4097, (64,)).to(DEVICE)
    expected, eager = measured(capped_cross_entropy, *inputs)
    actual, compiled = measured(torch.compile(capped_cross_entropy), *inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-12)
    assert compiled < 1.1 < 6 < eager


def test_the_gradient_of_scores_takes_their_memory(small_tensors_count):
    def loss(weight, h):
        return F.cross_entropy(F.linear(h, weight), labels)

    inputs, labels = (leaf(1024, 4), leaf(256, 4)), torch.randint(1024, (256,)).to(DEVICE)
    (expected, eager), (actual, compiled) = (measured(f, *inputs) for f in (loss, torch.compile(loss)))
    torch.testing.assert_close(actual, expected)
    scores = 256 / 4
    assert compiled < 1.5 * scores < 3 * scores <= eager


def test_small_tensors_are_left_alone():
    assert not is_recomputed(torch.compile(quartic)(leaf(64, 128), leaf(128)))
    assert not is_recomputed(torch.compile(quartic, dynamic=True)(leaf(32, 128), leaf(128)))


@pytest.mark.usefixtures("small_tensors_count")
class TestRegions:
    def test_shapes_and_strides_may_change(self, unfused):
        compiled, weight = torch.compile(quartic, dynamic=True), leaf(6)
        for x in leaf(3, 6), leaf(5, 6), leaf(6, 4).t(), leaf(4, 1).expand(4, 6):
            actual, expected = (with_gradients(f, x, weight) for f in (compiled, quartic))
            assert is_recomputed(actual[0]) and actual[0].stride() == expected[0].stride()
            torch.testing.assert_close(actual, expected)

    def test_a_number_may_change(self):
        def scaled(x, weight, factor):
            return quartic(x * factor, weight)

        compiled, inputs = torch.compile(scaled, dynamic=True), (leaf(3, 6), leaf(6))
        for factor in 0.5, 0.25:
            actual, expected = (
                with_gradients(partial(f, factor=factor), *inputs) for f in (compiled, scaled)
            )
            assert is_recomputed(actual[0])
            torch.testing.assert_close(actual, expected, **EXACT)

    @pytest.mark.parametrize(
        "options",
        [
            {"reduction": "none", "ignore_index": 3},
            {"reduction": "sum", "weight": True},
            {"label_smoothing": 0.1, "weight": True, "ignore_index": 3},
        ],
    )
    def test_cross_entropys_options(self, options, unfused):
        if "weight" in options:
            options = options | {"weight": torch.rand(17).to(DEVICE)}
        scores, labels = leaf(4, 17), torch.tensor([0, 3, 16, 2], device=DEVICE)
        with torch.no_grad():
            scores[0] += 1e4
            scores[2, 1] = -1e30

        def loss(scores):
            return F.cross_entropy(scores, labels, **options)

        actual, expected = (with_gradients(f, scores) for f in (torch.compile(loss), loss))
        assert is_recomputed(actual[0])
        torch.testing.assert_close(actual, expected)

    @pytest.mark.parametrize(
        "middle",
        [
            lambda h, w: F.layer_norm(h, [8], w, w),
            lambda h, w: F.group_norm(h.view(1, 2, 2, 8).permute(0, 3, 1, 2), 4, w),
            lambda h, w: F.normalize(h * w),  # its derivative works in place
            lambda h, w: (h + w).softmax(0),
        ],
        ids=["layer_norm", "group_norm", "normalize", "softmax"],
    )
    def test_norms_and_softmax(self, middle, unfused):
        def function(x, weight):
            return middle(x * 2, weight).square().square()

        inputs = leaf(4, 8), leaf(8)
        actual, expected = (with_gradients(f, *inputs) for f in (torch.compile(function), function))
        assert is_recomputed(actual[0]) and actual[0].stride() == expected[0].stride()
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)

    def test_a_label_out_of_range_is_an_error(self):
        with pytest.raises(IndexError, match="out of bounds"):
            loss = torch.compile(lambda *both: F.cross_entropy(*both))(
                leaf(2, 7), torch.tensor([1, 7], device=DEVICE)
            )
            assert is_recomputed(loss)
            loss.item()

    def test_autocast_saves_less_and_gives_eagers_bits(self):
        def layer(x, first, second):
            h = x @ first
            return (0.5 * h * (1 + h.pow(3))) @ second

        def run(function):
            saved = []
            hooks = torch.autograd.graph.saved_tensors_hooks(
                lambda x: saved.append(x) or x.detach(), lambda x: x
            )
            with hooks, torch.autocast(DEVICE, torch.bfloat16):
                y = function(*inputs)
            return (y, *torch.autograd.grad(y.sum(), inputs)), {x.dtype for x in saved}

        inputs = leaf(4, 8), leaf(8, 16), leaf(16, 8)
        (expected, eager), (actual, compiled) = run(layer), run(torch.compile(layer))
        torch.testing.assert_close(actual, expected, **EXACT)
        assert (eager, compiled) == ({torch.bfloat16, torch.float32}, {torch.bfloat16})

    def test_only_what_eager_mode_saves_must_stay_unchanged(self):
        compiled, x, weight = torch.compile(quartic), leaf(3, 6), leaf(6)
        expected = torch.autograd.grad(quartic(x, weight).sum(), [x, weight])
        y = compiled(x, weight)
        assert is_recomputed(y)
        x.detach().zero_()
        for keeps_graph in True, False:
            actual = torch.autograd.grad(y.sum(), [x, weight], retain_graph=keeps_graph)
            torch.testing.assert_close(actual, expected)
        with pytest.raises(RuntimeError, match="second time"):
            y.sum().backward()
        y = compiled(x, weight)
        weight.detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()

    @pytest.mark.parametrize("create_graph", [False, True])
    def test_a_write_through_data_reaches_a_view_of_a_slice(self, create_graph, unfused):
        def layer(x, gain):
            return ((x + gain).sin().sin().sin() * gain.view(1, -1)).sin()

        def run(function):
            x, wide = (one.detach().clone().requires_grad_() for one in originals)
            y = function(x, wide[::2])
            wide.data.div_(2)
            return y, *torch.autograd.grad(y.sum(), [x, wide], create_graph=create_graph)

        originals = leaf(5, 6), leaf(12)
        torch.testing.assert_close(run(torch.compile(layer)), run(layer))

    @pytest.mark.parametrize("create_graph", [False, True])
    @pytest.mark.parametrize("is_replaced", [False, True])
    def test_a_write_through_data_reaches_only_what_eager_mode_saves(
        self, is_replaced, create_graph, unfused
    ):
        def layer(x, weight, shift, gain):
            return ((x * weight + shift).sin().sin().sin() * gain.view(1, -1)).sin()

        def run(function):
            inputs = [x.detach().clone().requires_grad_() for x in originals]
            y = function(*inputs)
            for x in inputs:
                x.data = x.data / 2 if is_replaced else x.data.div_(2)
            if not create_graph:
                return y, *torch.autograd.grad(y.sum(), inputs)
            (slope,) = torch.autograd.grad(y.sum(), inputs[-1], create_graph=True)
            return y, slope, *torch.autograd.grad(slope.square().sum(), inputs)

        originals = leaf(5, 6), leaf(6), leaf(6), leaf(6)
        actual, expected = run(torch.compile(layer)), run(layer)
        assert is_recomputed(actual[0])
        torch.testing.assert_close(actual, expected)

    def test_a_partial_pass_frees_only_what_eager_mode_frees(self, unfused):
        compiled, inputs = torch.compile(two_branches), (leaf(3, 6), leaf(3, 6), leaf(6))
        expected = torch.autograd.grad(two_branches(*inputs).sum(), inputs)
        y = compiled(*inputs)
        assert is_recomputed(y)
        before = torch.anygpu.memory_allocated()
        for i in 0, 2, 1, 2:  # nothing is saved on the way to the shift
            torch.testing.assert_close(torch.autograd.grad(y.sum(), inputs[i])[0], expected[i])
            with pytest.raises(RuntimeError, match="second time"):
                torch.autograd.grad(y.sum(), inputs[0])
        gc.collect()
        assert torch.anygpu.memory_allocated() < before

    @pytest.mark.parametrize("create_graph", [False, True])
    def test_a_change_in_place_spoils_only_the_passes_that_read_it(self, create_graph, unfused):
        first, second, _ = inputs = leaf(3, 6), leaf(3, 6), leaf(6)
        expected = torch.autograd.grad(two_branches(*inputs).sum(), second)
        y = torch.compile(two_branches)(*inputs)
        assert is_recomputed(y)
        first.detach().zero_()
        torch.testing.assert_close(torch.autograd.grad(y.sum(), second, create_graph=create_graph), expected)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(y.sum(), first)

    def test_two_leaves_never_share_a_gradient(self, unfused):
        def layer(x, first, second):
            return quartic(x, first + second.view(1, 6))

        def accumulated(function):
            inputs = [x.detach().requires_grad_() for x in originals]
            for _ in range(2):
                (y := function(*inputs)).sum().backward()
            return y, *(x.grad for x in inputs)

        originals = leaf(3, 6), leaf(1, 6), leaf(6)
        actual, expected = accumulated(torch.compile(layer)), accumulated(layer)
        assert is_recomputed(actual[0])
        torch.testing.assert_close(actual, expected)

    @pytest.mark.filterwarnings("ignore")
    def test_compiled_autograd(self, unfused):
        def step():
            quartic(*inputs).sum().backward()

        inputs = leaf(3, 6), leaf(6)
        expected = torch.autograd.grad(quartic(*inputs).sum(), inputs)
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(step)()
        torch.testing.assert_close([x.grad for x in inputs], list(expected))

    def test_a_result_of_the_function_may_change_though_a_region_reads_it(self):
        def both(x, weight):
            h = x @ x.t()
            return quartic(h.view(-1, 3), weight), h.t()

        def run(function):
            y, h = function(x, weight)
            h.mul_(3)
            return y, *torch.autograd.grad(y.sum() + h.sum(), [x, weight])

        x, weight = leaf(3, 6), leaf(3)
        actual, expected = run(torch.compile(both)), run(both)
        assert is_recomputed(actual[0])
        torch.testing.assert_close(actual, expected)

    def test_derivatives_of_other_kinds(self, unfused):
        def shifted(x, weight, shift):
            return quartic(x / 4, weight) + shift

        def derivatives(y, keeps_graph):
            batched = torch.autograd.grad(y, inputs, upstreams, retain_graph=True, is_grads_batched=True)
            slopes = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
            curves = torch.autograd.grad(sum(x.square().sum() for x in slopes), inputs, retain_graph=True)
            (slope,) = torch.autograd.grad(y, inputs[0], upstreams[0], create_graph=True)
            last = torch.autograd.grad(y, inputs, upstreams[1], retain_graph=keeps_graph)
            # The region's last pass must not have written over what the slope's own nodes saved.
            return batched, slopes, curves, last, torch.autograd.grad(slope.square().sum(), inputs[:2])

        inputs, upstreams = (leaf(3, 6), leaf(6), leaf(3, 6)), torch.randn(2, 3, 6).to(DEVICE)
        y = torch.compile(shifted)(*inputs)
        assert is_recomputed(y)
        actual, expected = derivatives(y, keeps_graph=False), derivatives(shifted(*inputs), keeps_graph=True)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)

    def test_a_gradient_may_have_a_tangent(self, unfused):
        def tangent(y):
            with forward_ad.dual_level():
                (slope,) = torch.autograd.grad(y, x, forward_ad.make_dual(torch.ones_like(y), y.detach()))
                return forward_ad.unpack_dual(slope).tangent

        x, weight = leaf(3, 6), leaf(6)
        torch.testing.assert_close(tangent(torch.compile(quartic)(x, weight)), tangent(quartic(x, weight)))

    @pytest.mark.parametrize("is_inside", [False, True])
    def test_checkpoints(self, is_inside):
        def checkpointed(function):
            return lambda *inputs: checkpoint(function, *inputs, use_reentrant=False)

        inputs = leaf(3, 6), leaf(6)
        function = torch.compile(checkpointed(quartic)) if is_inside else checkpointed(torch.compile(quartic))
        actual = with_gradients(function, *inputs)
        assert is_recomputed(actual[0]) == is_inside
        torch.testing.assert_close(actual, with_gradients(quartic, *inputs))

    def test_a_checkpoint_may_find_no_graph_in_its_backward_pass(self, unfused):
        def run(function):
            y = checkpoint(function, *inputs, use_reentrant=False)
            with FlopCounterMode(display=False):  # under which Dynamo leaves functions alone
                return torch.autograd.grad(y.sum(), inputs)

        inputs = leaf(3, 6), leaf(6)
        torch.testing.assert_close(run(torch.compile(quartic)), run(quartic))

    @pytest.mark.filterwarnings("ignore:Anomaly Detection")
    def test_a_checkpoints_passes_may_run_in_different_modes(self, unfused):
        def checkpointed(x, weight):
            return checkpoint(quartic, x, weight, use_reentrant=False)

        def slope(y, upstream):
            return torch.autograd.grad(y, x, upstream, retain_graph=True)[0]

        def run(function):
            with torch.autograd.detect_anomaly():
                watched = function(x, weight)
            y = function(x, weight)
            with torch.autograd.detect_anomaly():
                first = slope(y, upstreams[0])
            return y, first, slope(watched, upstreams[0]), torch.vmap(partial(slope, y))(upstreams)

        x, weight, upstreams = leaf(3, 6), leaf(6), torch.randn(2, 3, 6).to(DEVICE)
        actual, expected = run(torch.compile(checkpointed)), run(checkpointed)
        assert is_recomputed(actual[0])
        torch.testing.assert_close(actual, expected)


def test_a_region_that_finds_no_memory_raises_in_its_own_call():
    compiled, x, weight = torch.compile(quartic), leaf(1 << 21, 1), leaf(64)
    torch.anygpu.empty_cache()
    before = torch.anygpu.memory_allocated()
    limit = torch.anygpu.memory_reserved() + (64 << 20)
    torch.anygpu.set_per_process_memory_fraction(limit / torch.anygpu.get_device_properties().total_memory)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            compiled(x, weight)
    finally:
        torch.anygpu.set_per_process_memory_fraction(1.0)
    torch.anygpu.synchronize()  # which would raise an error that was left
    gc.collect()
    assert torch.anygpu.memory_allocated() <= before
