"""`mode="reduce-overhead"` gives eager mode's results, gradients and errors, and takes no memory from it."""

import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, ROUNDS, assert_equal
from torch import nn
from training_programs import check_program


def replayed(function, **options):
    return torch.compile(function, mode="reduce-overhead", **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(16 * ROUNDS))
def test_random_training_programs(seed):
    check_program(seed)


def operators_run_by(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events()}


def test_reduce_overhead_replays_and_keeps_earlier_results():
    model = nn.Sequential(nn.Linear(5, 7), nn.GELU(), nn.LayerNorm(7)).to(DEVICE).requires_grad_(False)
    compiled = replayed(model)
    inputs = [torch.randn(rows, 5, device=DEVICE) for rows in [3, 3, 3, 4, 3, 4, 4, 3]]
    assert_equal([compiled(x) for x in inputs], [model(x) for x in inputs])
    assert "aten::gelu" not in operators_run_by(lambda: compiled(inputs[0]))
    for change in lambda w: w.mul_(2), lambda w: w.set_(torch.randn_like(w)):
        change(model[0].weight)
        assert_equal([compiled(x) for x in inputs], [model(x) for x in inputs])


@pytest.mark.parametrize("dynamic", [False, True])
def test_another_view_of_the_same_memory_gets_no_old_replay(dynamic):
    compiled, x = replayed(lambda x: x.cumsum(0), dynamic=dynamic), torch.randn(6, 6, device=DEVICE)
    for view in x, x.T, x[:4], x[:, :4], x[::2]:
        assert_equal([compiled(view) for _ in range(4)], [view.cumsum(0)] * 4)


def test_reduce_overhead_follows_the_tensors_that_it_changes():
    def push(cache, x):
        cache.add_(x)
        return cache.sum(), cache

    compiled = replayed(push)
    for _ in range(2):
        cache = torch.zeros(4, device=DEVICE)
        for turn in range(1, 5):
            total, same = compiled(cache, torch.ones(4, device=DEVICE))
            assert total.item() == 4 * turn and same is cache
    with pytest.warns(UserWarning, match="without replay"):
        for cache in [torch.zeros(4, device=DEVICE) for _ in range(4)]:
            assert compiled(cache, torch.ones(4, device=DEVICE))[0].item() == cache.sum().item() == 4


@pytest.mark.filterwarnings("ignore:.*without replay")
@pytest.mark.parametrize("short_lives", [1, 5])
def test_caches_that_serve_one_call_do_not_end_replay(short_lives):
    def push(cache, x):
        return cache.add_(x).cumsum(0)

    compiled, ones = replayed(push), torch.ones(3, device=DEVICE)
    for calls in [1] * short_lives + [3]:
        cache = torch.zeros(3, device=DEVICE)
        for turn in range(1, calls + 1):
            assert compiled(cache, ones).tolist() == [turn, 2 * turn, 3 * turn]
    assert "aten::cumsum" not in operators_run_by(lambda: compiled(cache, ones))
    assert cache.tolist() == [4, 4, 4]


@pytest.mark.parametrize("reaches_a_kernel", [False, True])
def test_an_integer_that_only_counts_needs_no_capture_of_its_own(reaches_a_kernel):
    def step(x, count, stride):
        later = count + stride
        return (x * (later if reaches_a_kernel else stride)).cumsum(0), later, later * 2 - count, count

    compiled, x = replayed(step, dynamic=True), torch.arange(3.0, device=DEVICE)
    for count, stride in zip(range(5, 14), [2, 2, 2, 3, 3, 3, 2, 3, 2], strict=True):
        (got, *numbers), (want, *wanted) = compiled(x, count, stride), step(x, count, stride)
        assert (got.tolist(), numbers) == (want.tolist(), wanted)
    assert ("aten::cumsum" in operators_run_by(lambda: compiled(x, 50, 2))) == reaches_a_kernel


@pytest.mark.parametrize("calls", [1, 2])
def test_reduce_overhead_trains(calls):
    def train(prepare):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)).to(DEVICE)
        run, optimizer = prepare(model), torch.optim.SGD(model.parameters(), 0.1)

        def step():
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
                loss = sum(run(torch.randn(10, 6, device=DEVICE)).square().mean() for _ in range(calls))
            loss.backward()
            optimizer.step()

        for _ in range(3):
            step()
        return "aten::addmm" in operators_run_by(step), model.state_dict()

    has_products, actual = train(replayed)
    assert has_products == (calls > 1)
    assert_equal(actual, train(lambda model: model)[1])


def test_a_partial_backward_pass_has_the_dropout_of_the_replay():
    def slopes(prepare):
        torch.manual_seed(0)
        weight = torch.randn(16, 16, device=DEVICE, requires_grad=True)

        def function(x):
            heads = F.dropout(x @ weight).view(1, 1, 5, 16)
            return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3).square().sum()

        run, found = prepare(function), []
        for step in range(8):
            x = torch.randn(5, 16, device=DEVICE).div(4).requires_grad_()
            found += torch.autograd.grad(run(x), x if step % 4 == 3 else [x, weight])
        return found

    assert_equal(slopes(replayed), slopes(lambda function: function))


def test_an_operator_with_an_effect_on_the_host_is_never_skipped():
    calls = []

    @torch.library.custom_op("test_replay::count", mutates_args=())
    def count(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x + len(calls)

    count.register_fake(torch.empty_like)
    run, x = replayed(lambda x: count(x) * 2), torch.zeros((), device=DEVICE)
    with pytest.warns(UserWarning, match="count.* may do more than launch kernels"):
        assert [run(x).item() for _ in range(4)] == [2, 4, 6, 8]


def test_a_capture_that_fails_leaves_the_thread_as_it_was():
    def function(x):
        with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
            return torch.linalg.cholesky(x) @ x

    run, x = replayed(function), torch.eye(3, device=DEVICE)
    with pytest.warns(UserWarning, match="a read on the host"):
        assert_equal([run(x) for _ in range(3)], [function(x)] * 3)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled(DEVICE)
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_threads_train_through_one_compiled_function():
    weight = torch.randn(6, 6, device=DEVICE, requires_grad=True)
    function, results = lambda x: (x @ weight).sin().sum(), []
    run = replayed(function)

    def differences(x):
        for _ in range(8):
            actual, expected = (torch.autograd.grad(f(x), weight)[0] for f in (run, function))
            results.append(torch.equal(actual, expected))

    inputs = [torch.randn(3, 6, device=DEVICE) for _ in range(3)]
    run(inputs[0])
    threads = [threading.Thread(target=differences, args=(x,)) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 24


def test_a_deleted_model_takes_its_graphs_with_it():
    def allocated():
        gc.collect()
        torch.anygpu.synchronize()
        return torch.anygpu.memory_allocated()

    run, before = replayed(lambda x, weight: (x @ weight).sin().sum()), allocated()
    weight = torch.ones(64, 64, device=DEVICE, requires_grad=True)
    for _ in range(3):
        run(torch.ones(64, 64, device=DEVICE), weight).backward()
    assert "aten::sin" not in operators_run_by(lambda w=weight: run(torch.ones(64, 64, device=DEVICE), w))
    del weight
    assert allocated() == before


@pytest.mark.parametrize("moment", ["between steps", "before backward"])
def test_graphs_give_way_when_memory_runs_out(moment):
    def take_all_memory():
        taken = []
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                taken.append(torch.empty(1 << 20, dtype=torch.uint8, device=DEVICE))
        return len(taken)

    def train(prepare):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Dropout(), nn.Linear(256, 1)).to(DEVICE)
        run, room = prepare(model), []
        for step in range(8):
            y = run(torch.randn(64, 8, device=DEVICE))
            if step == 4 and moment == "before backward":
                room.append(take_all_memory())
            y.sum().backward()
            if step == 4 and moment == "between steps":
                room.append(take_all_memory())
        return room[0], [x.grad.cpu() for x in model.parameters()]

    gc.collect()
    torch.anygpu.empty_cache()
    limit = torch.anygpu.memory_reserved() + (24 << 20)
    torch.anygpu.set_per_process_memory_fraction(limit / torch.anygpu.get_device_properties().total_memory)
    try:
        (room, expected), (room_left, actual) = train(lambda model: model), train(replayed)
    finally:
        torch.anygpu.set_per_process_memory_fraction(1.0)
    assert_equal(actual, expected)
    assert room_left >= room - 1  # what stays may split a free mebibyte
