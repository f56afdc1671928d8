import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, assert_equal
from torch import nn
from torch.utils.checkpoint import checkpoint


def captured(function, **options):
    graph = torch.anygpu.Graph()
    with torch.anygpu.graph(graph, **options):
        result = function()
    return graph, result


def test_a_capture_runs_nothing_and_a_replay_reads_todays_inputs():
    x, count = torch.randn(40, 9, device=DEVICE), torch.zeros((), device=DEVICE)

    def work():
        count.add_(1)
        return (x @ x.T).softmax(1).sort(1).values + torch.tensor([1.0] * 40).to(DEVICE)

    graph, result = captured(work)
    assert count.item() == 0
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_equal(result, work())
    assert count.item() == 6


def test_later_replays_are_one_batch_and_keep_their_place_among_other_work():
    parts = torch.randn(32, 5, device=DEVICE).unbind()

    def work():
        for _ in range(10):
            x = torch.stack(parts).cumsum(0)  # so many parts make a long list of parameters
            parts[0].copy_(x[-1].sin())
        return x

    graph, result = captured(work)
    for turn in range(4):
        start = torch.randn(5, device=DEVICE)
        parts[0].copy_(start)
        expected = [work(), work()]
        parts[0].copy_(start)
        torch.anygpu.synchronize()
        before = torch.anygpu.stats()["batches"]
        graph.replay()
        assert turn == 0 or torch.anygpu.stats()["batches"] == before + 1
        first = result.clone()
        graph.replay()
        assert_equal([first, result], expected)


def test_a_replay_follows_an_input_into_shared_memory():
    x = torch.ones(7, device=DEVICE)
    graph, result = captured(lambda: x * 2)
    for turn in range(1, 6):
        if turn == 4:
            x.share_memory_()
        x.fill_(turn)
        graph.replay()
        assert result.tolist() == [2 * turn] * 7


def test_a_replay_touches_no_tensor_that_was_made_later():
    x = torch.ones(5000, device=DEVICE)
    graph, result = captured(lambda: (x.cumsum(0) * 2).cumsum(0)[:3].clone())
    x = None
    later = [torch.full((5000,), 7.0, device=DEVICE) for _ in range(20)]
    torch.anygpu.empty_cache()
    graph.replay()
    assert result.tolist() == [2, 6, 12]
    assert all((tensor == 7).all() for tensor in later)


def test_memory_is_reused_shared_and_given_back():
    def reserved():
        gc.collect()
        torch.anygpu.empty_cache()
        return torch.anygpu.memory_reserved() / 2**20

    def work():
        y = x
        for _ in range(10):
            y = y.cumsum(0)
        return y.sum()

    x = torch.zeros(3 << 20, device=DEVICE)
    before = reserved()
    first = captured(work)
    alone = reserved() - before
    second = captured(work, pool=first[0].pool())
    assert 0 < alone <= 48 and reserved() - before == alone
    del first, second
    assert reserved() == before


def test_random_numbers_advance_as_without_a_graph():
    own, x = torch.Generator(DEVICE), torch.randn(1, 2, 8, 16, device=DEVICE, requires_grad=True)

    def draws():
        attended = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        checkpointed = checkpoint(lambda y: F.dropout(y).sin(), x, use_reentrant=False)
        slope = torch.autograd.grad((attended * checkpointed).sum(), x)[0]
        return torch.rand(5, device=DEVICE), torch.randn(5, device=DEVICE, generator=own), slope

    torch.manual_seed(1), own.manual_seed(2)
    expected = [draws() for _ in range(4)]
    graph, results = captured(draws)
    torch.manual_seed(1), own.manual_seed(2)
    for turn in range(3):
        graph.replay()
        assert_equal(results, expected[turn])
    assert_equal(draws(), expected[3])


@pytest.mark.parametrize("fused", [False, True])
def test_a_whole_training_step(fused):
    def train(replays):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)).to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, capturable=True, fused=fused)
        x, y = torch.randn(10, 6, device=DEVICE), torch.randint(3, (10,), device=DEVICE)

        def step():
            optimizer.zero_grad()
            hidden = checkpoint(model[0], x.requires_grad_(), use_reentrant=True)
            F.cross_entropy(model[1:](hidden), y).backward()
            optimizer.step()

        step()
        run = captured(step)[0].replay if replays else step
        for _ in range(3):
            x.detach().normal_()
            run()
        return model.state_dict()

    assert_equal(train(True), train(False))


def first_step(x, kind, **options):
    weight = x.clone().requires_grad_()
    weight.grad = x
    kind([weight], **options).step()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.sum().item(), "a read on the host"),
        (lambda x: x.nonzero(), "size depends on the data"),
        (lambda x: torch.anygpu.synchronize(), "a wait"),
        (lambda x: torch.linalg.eig(x), "runs on the CPU"),
        (lambda x: (torch.rand_like(x), torch.manual_seed(5), torch.rand_like(x)), "cannot be seeded"),
        (lambda x: first_step(x, torch.optim.Adam), "capturable=True"),
        (lambda x: first_step(x, torch.optim.Adagrad, lr_decay=0.5), "fused=True"),
    ],
)
def test_what_cannot_be_captured_is_named_and_the_device_stays_usable(function, cause, fallback_allowed):
    x, graph = torch.eye(3, device=DEVICE), torch.anygpu.Graph()
    with pytest.raises(RuntimeError, match=cause), torch.anygpu.graph(graph):
        x.mul_(2)
        function(x)
    assert not torch.anygpu.is_current_stream_capturing() and x.sum().item() == 3
    with pytest.raises(RuntimeError, match="has not been captured"):
        graph.replay()


def test_a_bad_index_in_a_replay_is_reported():
    x, index = torch.arange(4.0, device=DEVICE), torch.tensor([9], device=DEVICE)
    graph, result = captured(lambda: x[index])
    graph.replay()
    with pytest.raises(IndexError, match="index 9"):
        result.item()
    index.fill_(2)
    graph.replay()
    assert result.item() == 2


def test_a_graph_keeps_its_own_messages_while_others_are_forgotten():
    holds, graph = torch.tensor(True, device=DEVICE), torch.anygpu.Graph()
    with torch.anygpu.graph(graph):
        torch._assert_async(holds, "the graph's")
    for step in range(3000):
        torch._assert_async(holds, f"step {step}")
    holds.fill_(False)
    graph.replay()
    with pytest.raises(RuntimeError, match="the graph's"):
        torch.anygpu.synchronize()


def test_pinned_memory_is_copied_at_each_replay():
    source, target = torch.zeros(3).pin_memory(), torch.zeros(3).pin_memory()
    graph, _ = captured(lambda: target.copy_(source.to(DEVICE, non_blocking=True) + 1, non_blocking=True))
    source.fill_(5)
    graph.replay()
    torch.anygpu.synchronize()
    assert target.tolist() == [6] * 3


def test_other_threads_run_as_usual_during_a_capture():
    x, found = torch.ones(3, device=DEVICE), []

    def work():
        y = x + 1
        thread = threading.Thread(target=lambda: found.append((x * 5).sum().item()))
        thread.start(), thread.join()
        return y * 2

    graph, result = captured(work)
    graph.replay()
    assert found == [15] and result.tolist() == [4] * 3


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("captures", ["forward", "backward", "both"])
def test_a_recomputation_draws_what_its_forward_pass_drew(captures, is_reentrant):
    x = torch.randn(64, device=DEVICE, requires_grad=True)

    def forward():
        torch.rand(3, device=DEVICE)
        return checkpoint(lambda t: F.dropout(t * t), x, use_reentrant=is_reentrant)

    def backward():
        x.grad = None
        y.backward(torch.ones_like(y), retain_graph=True)
        return x.grad

    first, y = (None, forward()) if captures == "backward" else captured(forward)
    second, slope = (None, None) if captures == "forward" else captured(backward)
    masks = set()
    for _ in range(3):
        if first:
            first.replay()
        torch.rand(5, device=DEVICE)
        state = torch.anygpu.get_rng_state()
        if second:
            second.replay()
        else:
            slope = backward()
        torch.testing.assert_close(slope * x, 2 * y)
        assert torch.equal(torch.anygpu.get_rng_state(), state)
        masks.add(tuple((y == 0).tolist()))
    assert len(masks) == (3 if first else 1)


def test_a_state_is_refused_once_its_graph_is_gone():
    graph, state = captured(torch.anygpu.get_rng_state)
    graph.reset()
    with pytest.raises(RuntimeError, match="that graph is gone"):
        torch.anygpu.set_rng_state(state)


def test_a_capture_that_leaves_a_state_of_its_own_is_refused():
    state = torch.anygpu.get_rng_state()
    with pytest.raises(RuntimeError, match="cannot be seeded"):
        captured(lambda: (torch.anygpu.set_rng_state(state), torch.rand(3, device=DEVICE)))
    assert torch.equal(torch.anygpu.get_rng_state(), state)


@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[0].expand(3, 6)]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int64])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_cpu_tensor_is_converted_at_each_replay(is_pinned, dtype, form):
    host = torch.zeros(4, 6).pin_memory() if is_pinned else torch.zeros(4, 6)
    static = torch.zeros(form(host).shape, dtype=dtype, device=DEVICE)
    graph, _ = captured(lambda: static.copy_(form(host), non_blocking=True))
    for _ in range(2):
        host.normal_(std=10)
        graph.replay()
        assert_equal(static.cpu(), form(host).to(dtype))


def test_a_cpu_tensor_that_the_captured_code_fills_keeps_each_of_its_values():
    host = torch.empty(3)
    graph, result = captured(lambda: host.fill_(2).to(DEVICE) * host.fill_(5).to(DEVICE))
    for _ in range(2):
        graph.replay()
        assert result.tolist() == [10] * 3


@pytest.mark.parametrize("earlier_replays", [0, 3])
def test_a_fault_goes_to_the_thread_that_replays(earlier_replays):
    x, index, errors = torch.arange(4.0, device=DEVICE), torch.tensor([1], device=DEVICE), []
    graph, _ = captured(lambda: x[index])
    for _ in range(earlier_replays):
        graph.replay(), torch.anygpu.synchronize()
    index.fill_(9)

    def replay():
        graph.replay()
        with pytest.raises(IndexError) as raised:
            torch.anygpu.synchronize()
        errors.append(raised)

    thread = threading.Thread(target=replay)
    thread.start(), thread.join()
    assert len(errors) == 1


def test_a_dropped_graph_gives_its_memory_to_the_next_though_its_result_lives():
    x, results = torch.ones(4, device=DEVICE), []
    torch.anygpu.empty_cache()
    before = torch.anygpu.memory_reserved()
    for _ in range(20):
        graph, result = captured(lambda: x.expand(1 << 19, 4).cumsum(0).sum())
        graph.replay()
        results = [*results[-1:], result]
    assert torch.anygpu.memory_reserved() - before <= 80 << 20
    assert results[0].item() == results[1].item() > 0
