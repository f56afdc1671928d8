"""Fusion saves launches and memory traffic, and changes no bit."""

import itertools
import json
import threading
from functools import partial, reduce

import pytest
import torch
from parity import DEVICE, FLOATS, ROUNDS

F = torch.nn.functional


def launched(work):
    """The operators of each launch, and the result."""
    with torch.anygpu.profile() as profile:
        result = work()
    return [launch.operators for launch in profile.launches], result


def at_once(operations, x):
    """The result of operations that must become one launch."""
    launches, result = launched(lambda: reduce(lambda y, operation: operation(y), operations, x))
    assert len(launches) == 1, launches
    return result


def one_by_one(operations, x):
    for operation in operations:
        x = operation(x)
        torch.anygpu.synchronize()
    return x


def test_random_programs_agree_with_the_cpu_and_with_fusion_off(run_python):
    digests = [
        run_python("tests/programs.py", 0, 16 * ROUNDS, ANYGPU_FUSION=mode, GALLIVM_PERF="nopt").stdout
        for mode in ("0", "1", "unbounded")
    ]
    assert digests[0] == digests[1] == digests[2]
    assert len(digests[0].splitlines()) == 16 * ROUNDS


CHAINS = {
    "arithmetic": lambda a, b: 0.5 * a * (1 + (a + 3 * a * a * b).abs()),
    "halves": lambda a, b: a[:, :8] * b[0, :8] - a[:, 8:] * b[1, :8],
    "casts and copies": lambda a, b: (a.half().clone() + 1).float().copy_(b + a),
    "in place": lambda a, b: (a + b).mul_(b).neg_(),
    "transposed": lambda a, b: (a + b).t().contiguous(),
    "reshaped": lambda a, b: (a + b).view(4, -1, 2) * 2,
    "broadcast": lambda a, b: a * (b[0] + 1).abs(),
    "sum": lambda a, b: ((a - b) ** 2).sum(),
    "sum of rows": lambda a, b: (a * b[0]).sum(1),
    "maximum of columns": lambda a, b: (a.t() - 1).abs().amax(1),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_launch(name):
    a, b = torch.randint(-5, 5, (2, 12, 16)).float()
    on_device = a.to(DEVICE), b.to(DEVICE)
    launches, result = launched(lambda: CHAINS[name](*on_device))
    assert len(launches) == 1, launches
    assert torch.equal(result.cpu(), CHAINS[name](a, b))


def test_temporaries_take_no_memory_and_unused_results_no_launch():
    x = torch.ones(1 << 20, device=DEVICE)
    torch.anygpu.empty_cache()
    before = torch.anygpu.memory_reserved()
    for _ in range(20):
        x = x + 1
    assert torch.anygpu.memory_reserved() - before <= 32 << 20
    assert x[5].item() == 21
    assert launched(lambda: (x * 2 + 1).shape)[0] == []


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_step_is_rounded(dtype):
    x = torch.randn(4099).to(DEVICE, dtype)
    steps = [lambda x: x * 1.1, lambda x: x + 0.3, lambda x: x * x, torch.Tensor.float, lambda x: x - 1]
    assert torch.equal(at_once(steps, x), one_by_one(steps, x))


CAST_DTYPES = [torch.bool, torch.int32, torch.int64, *FLOATS, torch.complex64]


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize(("outer", "inner"), list(itertools.permutations(CAST_DTYPES, 2)), ids=str)
def test_a_cast_and_its_inverse_both_happen(outer, inner):
    numbers = [0, -0.0, -0.25, 1 + 2**-30, 2.75, 257, 2049, 2**24 + 1, -(2**24) - 3, 2**30 + 65]
    x = torch.tensor(numbers, dtype=torch.float64)
    if outer == torch.int64 and inner != torch.int32:
        x = torch.cat([x.long(), torch.tensor([2**53 + 1, -(2**60) - 1])])
    if torch.float16 in (outer, inner):
        x = x[x.abs() < 60000]  # an infinity has no integer
    x, steps = x.to(outer), [lambda x: x.to(inner), lambda x: x.to(outer)]
    actual, expected = at_once(steps, x.to(DEVICE)).cpu(), steps[1](steps[0](x))
    assert actual.view(torch.uint8).tolist() == expected.view(torch.uint8).tolist()


@pytest.mark.parametrize(
    "last",
    [lambda x: x == 2**24, lambda x: x > 2**24, lambda x: (x - 2**24) * torch.inf, torch.Tensor.double],
)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float64])
def test_what_follows_a_cast_sees_it_rounded(dtype, last):
    x = torch.tensor([2**24 + 1, 2**24 + 3, 0]).to(dtype)
    actual = at_once([torch.Tensor.float, last], x.to(DEVICE))
    torch.testing.assert_close(actual.cpu(), last(x.float()), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_subnormals_do_not_depend_on_the_other_dtypes_in_a_kernel(dtype):
    x, zero = torch.full((64,), 1e-30, device=DEVICE), torch.zeros(64, dtype=dtype, device=DEVICE)
    steps = [lambda x: x * 1e-10, lambda x: torch.where(zero * 2 == 0, x, 1)]
    assert at_once(steps, x).tolist() == one_by_one(steps, x).tolist()


@pytest.mark.parametrize("shape", [(7, 33), (64, 256), (3, 70_001)])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_sums_keep_their_order(shape, axis):
    source = torch.randn(shape[0], shape[1] + 3, device=DEVICE)
    is_fused = []
    for x in source[:, 3:], source[:, :-3].half(), source[:, 3:].t().contiguous().t():
        steps = [lambda x: x.float() * 1.7, lambda x: x.sum(axis)]
        launches, actual = launched(lambda x=x, steps=steps: steps[1](steps[0](x)))
        assert torch.equal(actual.cpu(), one_by_one(steps, x).cpu())
        is_fused.append(any("mul + sum" in operators for operators in launches))
    assert any(is_fused)  # a sum runs apart where fusing would change its order


def test_an_optimizer_step_is_one_launch_for_each_parameter():
    parameters = [torch.ones(5 + i, device=DEVICE, requires_grad=True) for i in range(40)]
    optimizer = torch.optim.AdamW(parameters)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    assert len(launched(optimizer.step)[0]) == len(parameters)


def test_a_fault_is_raised_though_its_result_is_dropped():
    x = torch.arange(4, device=DEVICE)
    assert (x // x + 1).shape == (4,)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        torch.anygpu.synchronize()


def test_threads_keep_their_own_order():
    results = {}

    def count(step):
        x = torch.zeros(100, device=DEVICE)
        for _ in range(200):
            x = (x + step).clone()
        results[step] = x.tolist()

    threads = [threading.Thread(target=count, args=(step,)) for step in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {step: [200.0 * step] * 100 for step in (1, 2, 3)}


def test_chains_that_never_recur_stop_getting_kernels(run_python, default_fusion):
    code = """
import itertools, torch, torch_anygpu
torch_anygpu.enable()
x = torch.tensor([-1.5 + 2j, 3j], dtype=torch.complex128)
on_device = x.to("anygpu")
for steps in itertools.product([torch.neg, torch.conj_physical, torch.clone], repeat=6):
    got, want = on_device, x
    for step in steps:
        got, want = step(got), step(want)
    assert torch.equal(got.cpu(), want)
print(torch.anygpu.stats()["compiles"])
"""
    done = run_python("-c", code, GALLIVM_PERF="nopt", VK_INSTANCE_LAYERS="")
    assert int(done.stdout) < 200  # of 729 chains


@pytest.mark.slow
def test_a_chain_that_recurs_is_fused_after_a_thousand_others(run_python, default_fusion):
    code = """
import itertools, torch, torch_anygpu
torch_anygpu.enable()
x = torch.ones(2, dtype=torch.complex128, device="anygpu")
def launches(steps):
    before, y = torch.anygpu.stats()["launches"], x
    for step in steps:
        y = step(y)
    return torch.anygpu.stats()["launches"] - before
chains = itertools.product([torch.neg, torch.conj_physical, torch.clone], repeat=7)
for steps in itertools.islice(chains, 1100):
    assert [launches(steps) for _ in range(8)][-1] == 1
"""
    run_python("-c", code, GALLIVM_PERF="nopt", VK_INSTANCE_LAYERS="", ANYGPU_CHECK_KEYS="0")


def test_a_profile_gives_a_table_and_a_trace(tmp_path, default_fusion):
    x = torch.ones(64, 64, device=DEVICE)
    with torch.anygpu.profile() as profile:
        y = F.relu((x @ x).ceil())
        with pytest.raises(RuntimeError, match="already"), torch.anygpu.profile():
            pass
    assert y[0, 0].item() == 64
    product, rest = profile.launches
    assert (product.operators, rest.operators) == ("mm", "ceil + relu")
    assert 0 < product.duration_us <= rest.start_us
    assert "ceil + relu" in profile.table()
    profile.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["dur"] for event in events] == [product.duration_us, rest.duration_us]


EPILOGUES = {
    "activation": lambda x, w, r: F.relu(F.linear(x, w, r[0, 0])),
    "kept and activated": lambda x, w, r: (y := F.linear(x, w), F.silu(y.half())),
    "residual and cast": lambda x, w, r: r.float() + F.linear(x, w) * 0.3,
    "in place": lambda x, w, r: (x @ w.T).add_(r).clamp_(min=0),
    "heads": lambda x, w, r: F.linear(x, w).unflatten(-1, (4, -1)) * r[0, 0, :6],
    "one row": lambda x, w, r: F.linear(x[0, :1], w[:1].expand(2000, -1)) * r[0, 0, 0],
    "convolution": lambda x, w, r: F.hardtanh(F.conv1d(x.mT, w[..., None]) + r.mT[:, :, :1]),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", EPILOGUES)
def test_what_recurs_after_a_product_becomes_its_epilogue(name, dtype, default_fusion):
    inputs = [torch.randn(shape).to(DEVICE, dtype) for shape in ([2, 40, 144], [24, 144], [2, 40, 24])]
    work = partial(EPILOGUES[name], *inputs)
    plain = work()
    for _ in range(100):
        work()
    launches, fused = launched(work)
    assert len([operators for operators in launches if operators != "_copy_from"]) == 1, launches
    torch.testing.assert_close(fused, plain, rtol=0, atol=0)


def test_no_later_step_waits_for_a_chain_that_an_epilogue_has_cut(default_fusion):
    x = torch.randn(70, 70, device=DEVICE)
    steps = [launched(lambda: (x @ x).floor().abs().erf().lgamma())[0] for _ in range(40)]
    assert steps[0][-1] == steps[-1][-1] != "floor + abs + erf + lgamma"


def test_a_packed_product_takes_an_epilogue(default_fusion):
    weight = torch.randint(-128, 128, (48, 256), dtype=torch.int8).to(DEVICE)
    for rows in 2, 40:
        x, scales = torch.randn(rows, 256, device=DEVICE), torch.rand(48, device=DEVICE)

        def work(x=x, scales=scales):
            changing = weight.clone()
            y = torch._weight_int8pack_mm(x, changing, scales).view(-1, 6, 8) + scales[:8]
            changing.zero_()
            return y.relu()

        plain = torch._weight_int8pack_mm(x, weight, scales).cpu().view(-1, 6, 8) + scales[:8].cpu()
        with torch.anygpu.graph(graph := torch.anygpu.Graph()):
            fused = work()
        graph.replay()
        torch.testing.assert_close(fused.cpu(), plain.relu(), rtol=0, atol=0)
        assert len(launched(graph.replay)[0]) <= 4


def test_a_long_epilogue_is_fused_at_once(default_fusion):
    x = torch.randn(70, 70, device=DEVICE)
    firsts = {launched(lambda: (x @ x).floor().abs().trunc().neg())[0][0] for _ in range(40)}
    assert firsts == {"mm", "mm + floor + abs + trunc + neg"}


def test_a_product_reads_its_factors_before_its_epilogue_changes_them():
    weight = torch.eye(150, device=DEVICE).roll(70, 0)
    x = torch.arange(150.0, device=DEVICE).repeat(150, 1)
    for _ in range(45):
        x.copy_(x @ weight)
    assert torch.equal(x.cpu(), torch.arange(150.0).repeat(150, 1))


@pytest.mark.parametrize("length", [33, 256, 3001])
@pytest.mark.parametrize("last", [lambda x: x.softmax(1), lambda x: F.layer_norm(x, x.shape[1:])])
def test_a_temporary_becomes_the_prologue_of_rows(last, length):
    source, mask = torch.randn(5, length + 3, device=DEVICE), torch.randn(length, device=DEVICE)
    for x in source[:, 3:], source[:, :-3].bfloat16():
        steps = [lambda x: x.float() * 0.3 + mask, last]
        expected = one_by_one(steps, x)
        launches, actual = launched(lambda x=x, steps=steps: steps[1](steps[0](x)))
        assert torch.equal(actual, expected) and len(launches) == 1, launches
