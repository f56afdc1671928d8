"""The tuner, and compiling in the background. Times are the mock loader's, so nothing is timed."""

import json
import re

import pytest

# Of this product's tiles, the estimate takes none with 64 threads.
PRODUCT = """
import hashlib, json, torch, torch_anygpu
torch_anygpu.enable()
torch.manual_seed(0)
x, w = (torch.randn(shape).to("anygpu") for shape in ([256, 64], [128, 64]))
digests = set()
def step():
    y = x @ w.T
    digests.add(hashlib.sha256(str(y.tolist()).encode()).hexdigest())
    return torch.anygpu.stats()
def report():
    with torch.anygpu.profile() as profile:
        step()
    (launch,) = profile.launches
    figures = torch.anygpu.stats() | {"peak": torch.anygpu.max_memory_allocated()}
    print(json.dumps({"ms": launch.duration_us / 1000, "digests": [*digests], **figures}))
"""
FEW_STEPS = PRODUCT + "for _ in range(4): step()\nreport()"


@pytest.fixture
def on_mock(run_python, mock_loader, tmp_path):
    def run(*arguments, **variables):
        usual = {"MOCK_QUICK_THREADS": "64", "ANYGPU_CACHE_DIR": str(tmp_path), "GALLIVM_PERF": "nopt"}
        return run_python(*arguments, **mock_loader | usual | {"ANYGPU_TUNE": "1"} | variables)

    return run


def test_a_race_finds_the_quickest_tile_and_changes_nothing_else(on_mock, tmp_path):
    def outcome(**variables):
        return json.loads(on_mock("-c", FEW_STEPS, **{"ANYGPU_TUNE": "always"} | variables).stdout)

    plain, raced, later = outcome(ANYGPU_TUNE="0"), outcome(), outcome()
    assert [(one["ms"], one["races"]) for one in (plain, raced, later)] == [(10, 0), (5, 1), (5, 0)]
    for figure in "digests", "launches", "peak":
        assert plain[figure] == raced[figure] == later[figure]

    # It passes neither for another driver's verdict, nor once it is damaged.
    (verdict,) = [file for file in tmp_path.iterdir() if b"float32 product" in file.read_bytes()]
    broken = outcome(MOCK_OTHER_DRIVER="1", MOCK_BREAK_THREADS="64")
    assert (broken["ms"], broken["races"], broken["digests"]) == (10, 1, plain["digests"])
    verdict.write_bytes(verdict.read_bytes().replace(b"32x32", b"31x32"))
    again = outcome()
    assert (again["ms"], again["races"], again["digests"]) == (5, 1, plain["digests"])


def test_races_change_no_bit_of_any_problem(run_python, tmp_path, mock_loader):
    code = """
import torch, torch_anygpu, torch.nn.functional as F
torch_anygpu.enable()
torch.manual_seed(0)
def draw(*shape): return torch.randn(shape).to("anygpu")
x, w, q = draw(3, 70, 48), draw(90, 48), draw(1, 2, 70, 16)
images, filters = draw(2, 16, 9, 9), draw(32, 16, 3, 3)
def strided():
    whole = torch.ones(220, 100, device="anygpu")
    whole[3:213, 5:95].addmm_(x.flatten(0, 1), w.T)
    return [whole]
def attention():
    leaf = q.clone().requires_grad_()
    out = F.scaled_dot_product_attention(leaf, leaf, leaf)
    return [out, *torch.autograd.grad(out, leaf, q)]
for work in strided, attention, lambda: [F.conv2d(images, filters, padding=1).relu()]:
    before, first = torch.anygpu.stats()["races"], work()
    for _ in range(5):
        torch.anygpu.stats()
        torch.testing.assert_close(work(), first, rtol=0, atol=0)
    assert torch.anygpu.stats()["races"] > before
"""
    variables = {"ANYGPU_TUNE": "always", "MOCK_QUICK_THREADS": "64", "ANYGPU_CACHE_DIR": str(tmp_path)}
    run_python("-c", code, GALLIVM_PERF="nopt", **mock_loader, **variables)


def test_only_what_recurs_is_raced_and_only_with_memory_to_spare(on_mock):
    code = """
import torch, torch_anygpu
torch_anygpu.enable()
rows = 1024 * torch.anygpu.get_device_properties().multi_processor_count
large, small, w = (torch.ones(count, 64, device="anygpu") for count in (rows, 32, 32))
def races(x, steps):
    for _ in range(steps):
        y = x @ w.T
        count = torch.anygpu.stats()["races"]
    return count
assert races(small, 200) == races(large, 100) == 0
torch.anygpu.set_per_process_memory_fraction(torch.anygpu.memory_reserved() / torch.anygpu.mem_get_info()[1])
assert races(large, 60) == 0
torch.anygpu.set_per_process_memory_fraction(1)
assert races(large, 40) == races(large, 20) == 1
"""
    on_mock("-c", code, ANYGPU_CHECK_KEYS="0", GALLIVM_PERF="")


def test_a_step_does_not_wait_for_its_epilogue(on_mock, tmp_path):
    code = """
import os, pathlib, torch, torch_anygpu
torch_anygpu.enable()
x, hold = torch.randn(70, 70).to("anygpu"), pathlib.Path(os.environ["MOCK_HOLD_COMPILER"])
def in_place():
    return (x @ x).mul_(x).neg_()
for step in lambda: (x @ x + 1).relu(), lambda: ((y := x @ x), y.abs().half()), in_place:
    first = step()
    def check():
        torch.testing.assert_close(step(), first, rtol=0, atol=0, check_device=False)
    first = torch.utils._pytree.tree_map(torch.Tensor.cpu, first)
    def launches():
        before = torch.anygpu.stats()["launches"]
        check()
        return torch.anygpu.stats()["launches"] - before
    assert launches() == 2
    hold.touch()
    for _ in range(50):
        check()
    hold.unlink()
    assert launches() == 1
"""
    on_mock("-c", code, MOCK_HOLD_COMPILER=str(tmp_path / "hold"), ANYGPU_FUSION="1")


def tune(on_mock, *options, **variables):
    return on_mock("-m", "torch_anygpu", "tune", *options, **variables)


def test_tune_settles_a_row_which_can_be_forgotten(on_mock):
    def milliseconds(**more):
        code = PRODUCT.replace("[256, 64], [128, 64]", "[64, 64], [64, 64]") + "report()"
        return json.loads(on_mock("-c", code, **variables | more).stdout)["ms"]

    variables = {"ANYGPU_TEST_FAMILY": "Adreno", "MOCK_QUICK_THREADS": "128"}
    done = tune(on_mock, "--only", "float32 product", **variables)
    assert re.search(r"float32 product +2.00 times as fast", done.stdout), done.stdout
    assert (milliseconds(), milliseconds(ANYGPU_TUNE="0")) == (5, 10)
    assert "defaults" in (told := tune(on_mock, "--forget", **variables).stdout) and "float32 product" in told
    assert milliseconds() == 10


def test_an_interrupted_tune_keeps_its_steps_and_an_earlier_result(on_mock):
    code = """
import signal, sys, torch
from torch_anygpu import _tune
def interrupt(search):
    search._use("")
    signal.default_int_handler(signal.SIGINT, None)
def check_cache(index):
    if earlier := sys.argv[1]:
        torch.ops.anygpu.settle_row(index, "float32 product", earlier)
_tune.Search.try_variations, _tune._check_cache = interrupt, check_cache
sys.exit(_tune.main("anygpu", 60, "float32 product", False))
"""
    variables = {"ANYGPU_TEST_FAMILY": "Adreno", "MOCK_QUICK_THREADS": "128"}
    done = on_mock("-c", code, "", status=130, **variables)
    assert "Saved" in done.stdout and "Traceback" not in done.stderr
    (row,) = re.findall(r"2.00 times as fast, as (.*)", done.stdout)
    assert "has improved: 1" in on_mock("-m", "torch_anygpu", "info", **variables).stdout
    variation = f"{row}/padding 2"
    assert f"as {variation}\n" in on_mock("-c", code, variation, status=130, **variables).stdout


def test_tune_keeps_no_row_that_is_wrong(on_mock):
    variables = {"ANYGPU_TEST_FAMILY": "Adreno", "MOCK_QUICK_THREADS": "128", "MOCK_BREAK_THREADS": "128"}
    done = tune(on_mock, "--only", "float32 product", **variables)
    assert "stays as it is" in done.stdout and "gave wrong answers" in done.stdout


def test_tune_says_what_is_wrong_with_its_call(on_mock, tmp_path):
    assert "float16 convolution" in tune(on_mock, "--only", "products", status=2).stderr
    (tmp_path / "file").touch()
    done = tune(on_mock, status=2, ANYGPU_CACHE_DIR=str(tmp_path / "file"))
    assert "cannot be written" in done.stderr and "Tuning" not in done.stdout
    assert "more than 0" in tune(on_mock, "--seconds", "nan", status=2).stderr


def test_tune_sizes_its_problems_for_a_slow_gpu(on_mock):
    """A product's time grows fastest with its size. The watchdog is Windows', of two seconds."""
    code = """
import torch, torch_anygpu
from torch_anygpu._tune import problems, search
torch_anygpu.enable()
device = torch.device("anygpu", 0)
product = next(one for one in problems.all_problems(device) if one.kind == "float32 product")
def microseconds(self, work):
    work()
    torch.anygpu.synchronize()
    times.append(2 * self.size**3 / flops_per_microsecond)
    return times[-1]
search.Search._microseconds = microseconds
for slower in 100, 10_000:
    times, flops_per_microsecond = [], 50e6 / slower
    search.Search(product, device)
    assert len(times) > 1 and 100 * max(times) < 2e6, times
"""
    on_mock("-c", code, GALLIVM_PERF="")
