import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass, field

import pytest
import torch
from parity import DEVICE

from torch_anygpu._bench import command, race, worker
from torch_anygpu._bench.rows import ROWS, Row, Size
from torch_anygpu._bench.timer import Timer, Timing, Trial
from torch_anygpu._bench.worker import Failure, Worker
from torch_anygpu._bench.workloads import Workload, agree

NUMBERS = {row.name: number for number, row in enumerate(ROWS)}
FLOAT16 = "a @ b.T, float16"


@dataclass
class Model:
    """Stands in for a worker. Its time is simulated, and `speed` is its share of a big card's."""

    name: str
    speed: float
    speed16: float = 1.0  # beside its own float32
    free_mib: int = 20_000
    compile_seconds: float = 0.0
    faults: dict = field(default_factory=dict)  # by a row's name and a method: an exception, or wrong samples
    timed: dict = field(default_factory=dict)
    now = 0.0

    def facts(self):
        if "open" in self.faults:
            raise self.faults["open"]
        memory = {} if self.name == "cpu" else {"memory_mib": self.free_mib, "free_mib": self.free_mib}
        ours = {"features": ["int64", "fma"], "tuned": {"product": "GCN"}} if self.name == "anygpu" else {}
        return {"name": "Radeon™"} | ours | memory

    def stop(self, grace):
        self.is_stopped = True

    def ask(self, method, *arguments, patience=None):
        if method == "try_size":
            number, step, in_float32 = arguments
            self.row, self.size = ROWS[number], ROWS[number].sizes[step]
            is_16_bit = "float16" in self.row.name and not in_float32
            rate = {"B": 1e12, "FLOP": 4e13, "token": 1e6, "image": 3e4, "op": 1e7}[
                self.row.unit
            ] * self.speed
            self.call = 1e-5 + self.size.work / rate / (self.speed16 if is_16_bit else 1)
        samples = self.faults.get((self.row.name, method), [[self.size.work]])
        if isinstance(samples, BaseException):
            raise samples
        if method == "try_size":
            build, first = self.size.memory / 2e9, self.call + self.compile_seconds
            Model.now += build + first + self.call * (3 if self.call < 0.1 else self.name != "cpu")
            return Trial(build, first, self.call, samples, 1e-3, is_16_bit)
        if method == "time":
            self.timed[self.row.name] = self.size
            Model.now += max(arguments[0], self.call * (1 if self.name == "cpu" else 3))
            return Timing(self.call, 3, samples)


@pytest.fixture
def simulate(monkeypatch, capsys):
    def run(*models, seconds=60, only="", as_json=True, status=0):
        for module in command, race:
            monkeypatch.setattr(module, "perf_counter", lambda: Model.now)
        monkeypatch.setattr(command, "_device_names", lambda asked: [model.name for model in models])
        monkeypatch.setattr(command, "Worker", {model.name: model for model in models}.get)
        assert command.main([], seconds, only, as_json) == status
        assert all(model.is_stopped for model in models)
        text = capsys.readouterr().out
        if not as_json:
            return text
        report = json.loads(text)
        return report | {"rows": {row["name"]: row for row in report["rows"]}}

    return run


@pytest.mark.parametrize(("seconds", "speed"), [(20, 1), (20, 1e-2), (60, 1), (60, 1e-2), (60, 1e-4)])
@pytest.mark.parametrize("speed16", [1, 1e-3])
def test_sizes_fill_the_simulated_time_on_any_gpu_and_cpu(simulate, seconds, speed, speed16):
    models = (
        Model("anygpu", speed, compile_seconds=0.05),
        Model("cuda", 2 * speed),
        Model("cpu", 5e-3, speed16),
    )
    report = simulate(*models, seconds=seconds)
    assert 0.6 * seconds < report["seconds"] < 1.2 * seconds
    for name, row in report["rows"].items():
        assert {model.timed[name].label for model in models if name in model.timed} == {row["size"]}
        assert row["cells"]["anygpu"]["seconds"] and row["cells"]["anygpu"]["checked_at"]


def test_a_slow_compiler_delays_a_row_by_little_more_than_its_first_size(simulate):
    gpu = Model("anygpu", 1, compile_seconds=30)
    report = simulate(gpu, Model("cpu", 1), seconds=5, only="Attention")
    assert list(report["rows"]) == ["attention and gradients, float16"] and report["seconds"] < 40


def test_a_cpu_with_slow_16_bit_products_checks_in_float32_and_holds_no_gpu_back(simulate):
    row = simulate(Model("anygpu", 1), Model("cpu", 1e-2, speed16=1e-3))["rows"][FLOAT16]
    assert row["size"] == row["cells"]["anygpu"]["checked_at"] == "4096 x 4096"
    assert row["cells"]["cpu"]["problem"] == "too slow"
    text = simulate(Model("anygpu", 1), Model("cpu", 1e-4), as_json=False)
    assert f"- {FLOAT16}, on anygpu: compared with the CPU only up to" in text


def test_a_busy_cpu_is_left_behind_unless_there_is_no_time_to_grow(simulate):
    def problem(seconds):
        report = simulate(Model("anygpu", 1e-2), Model("cpu", 2e-5), seconds=seconds, only="sum")
        return report["rows"]["sum"]["cells"]["cpu"]["problem"]

    assert (problem(1), problem(1e-9)) == ("too slow", None)


def test_sizes_keep_within_free_memory(simulate):
    small = Model("cuda", 1, free_mib=600)
    simulate(Model("anygpu", 1), small, Model("cpu", 1))
    assert max(size.memory for size in small.timed.values()) <= 200 << 20


@pytest.mark.parametrize(
    ("device", "problem", "status"),
    [(0, "out of memory", 0), (0, "crashed", 1), (1, "failed", 0), (2, "failed", 0)],
)
@pytest.mark.parametrize("method", ["try_size", "time"])
def test_a_failure_stays_in_its_cell(simulate, device, problem, status, method):
    models = Model("anygpu", 1), Model("cuda", 1), Model("cpu", 1)
    models[device].faults["sum", method] = Failure(problem, "why")
    rows = simulate(*models, status=status)["rows"]
    untimed = [
        (row, name, cell["problem"], cell["reason"])
        for row in rows
        for name, cell in rows[row]["cells"].items()
        if not cell["seconds"]
    ]
    assert untimed == [("sum", models[device].name, problem, "why")] and len(rows) == len(ROWS)


@pytest.mark.parametrize("method", ["try_size", "time"])
@pytest.mark.parametrize("samples", [[[1.0]], [[float("nan")]], [[]]])
def test_a_wrong_answer_is_shown_and_fails(simulate, method, samples):
    text = simulate(
        Model("anygpu", 1, faults={("sum", method): samples}), Model("cpu", 1), as_json=False, status=1
    )
    (line,) = [line for line in text.splitlines() if "**WRONG**" in line]
    assert line.startswith("| sum ") and "B/s" not in line
    assert "- sum, on anygpu: differs from the CPU at" in text


def test_another_devices_wrong_answer_is_shown_but_does_not_fail(simulate):
    other = Model("mps", 1, faults={("sum", "time"): [[1.0]]})
    text = simulate(Model("anygpu", 1), other, Model("cpu", 1), as_json=False)
    assert text.count("**WRONG**") == 1 and "- sum, on mps: differs" in text


def test_the_table_is_ascii_and_names_no_folder(simulate, monkeypatch):
    monkeypatch.setenv("ANYGPU_DISABLE", "matrices")
    monkeypatch.setenv("ANYGPU_DUMP", "/home/someone")
    monkeypatch.setenv("ANYGPU_CACHE_DIR", "C:\\Users\\someone")
    broken = Model("xpu", 1, faults={"open": Failure("failed", "no driver")})
    text = simulate(Model("anygpu", 1), broken, Model("cpu", 1e-2), as_json=False)
    assert text.isascii() and "someone" not in text and "STRICT" not in text
    for words in (
        "ANYGPU_DISABLE=matrices",
        "int64, fma",
        "tuned: product as GCN",
        torch.__version__,
        "**xpu** cannot be used: no driver",
    ):
        assert words in text
    table = [line for line in text.splitlines() if line.startswith("|")]
    assert len(table) == 2 + len(ROWS) and {line.count("|") for line in table} == {6}


def test_an_interrupted_run_reports_its_finished_rows(simulate):
    gpu = Model("anygpu", 1, faults={(ROWS[2].name, "time"): KeyboardInterrupt()})
    report = simulate(gpu, Model("cpu", 1), status=130)
    assert report["interrupted"] and len(report["rows"]) == 2


def test_options_are_checked_before_any_process_starts():
    names = command._device_names(["cuda:1", "anygpu:1"])
    assert names[0] == "anygpu:1" and "cuda:1" in names and names[-1] == "cpu"
    with pytest.raises(ValueError, match="name a GPU"):
        command.main(["cpu"], 60, "", False)
    with pytest.raises(ValueError, match="no workload has 'nothing' in its name"):
        command.main([], 60, "nothing", False)
    for seconds in 0, float("nan"), float("inf"):
        with pytest.raises(ValueError, match="--seconds"):
            command.main([], seconds, "", False)


@pytest.mark.parametrize("name", NUMBERS)
def test_a_row_repeats_on_the_cpu_and_agrees_with_float32(name):
    own, wide = (Timer("cpu").try_size(NUMBERS[name], 0, in_float32) for in_float32 in (False, True))
    assert not wide.is_16_bit
    for actual, expected in zip(own.samples, wide.samples, strict=True):
        assert any(expected) and agree(actual, expected, own.tolerance)


# A software driver takes over a minute to compile the backward passes.
@pytest.mark.parametrize("name", [name for name in NUMBERS if "gradients" not in name and "step" not in name])
def test_a_forward_row_agrees_with_the_cpu(name):
    ours, theirs = (Timer(device).try_size(NUMBERS[name], 0) for device in (DEVICE, "cpu"))
    assert agree(ours.samples[0], theirs.samples[0], theirs.tolerance)


def test_every_timed_call_reaches_the_gpu():
    ours = Timer(DEVICE)
    ours.try_size(NUMBERS["add"], 0)
    ours._call_seconds = 1e-6  # for rounds of many calls
    before = torch.anygpu.stats()["launches"]
    timing = ours.time(0, memory=1 << 30)
    assert torch.anygpu.stats()["launches"] - before >= timing.calls == 60


def test_a_convolution_keeps_both_gradients():
    trial = Timer("cpu").try_size(NUMBERS["3 x 3 convolution and gradients, float32"], 0)
    assert len(trial.samples) == 2


def serve_with_a_float64_row(name, pipe):
    def build(device):
        return Workload("exp", torch.exp, [torch.ones(4, dtype=torch.float64).to(device)])

    ROWS.append(Row("exp", "op", [Size("4", 1, 0, build)]))
    worker._serve(name, pipe)


def test_a_worker_refuses_fallbacks_outlives_errors_and_is_replaced_when_it_dies(
    monkeypatch, fallback_allowed
):
    monkeypatch.setenv("ANYGPU_MEMORY_LIMIT", "64MB")
    monkeypatch.setenv("ANYGPU_DISABLE", "float64")
    monkeypatch.setattr(worker, "_serve", serve_with_a_float64_row)
    ours = Worker(DEVICE)
    try:
        with pytest.raises(Failure, match=r"unsupported.*aten::exp.*ANYGPU_STRICT forbids"):
            ours.ask("try_size", len(ROWS), 0)
        with pytest.raises(Failure, match="out of memory"):
            ours.ask("try_size", NUMBERS["add"], 3)
        assert ours.ask("is_usable")
        ours._process.kill()
        with pytest.raises(Failure, match="crashed"):
            ours.ask("is_usable")
        assert ours.ask("is_usable")
    finally:
        ours.stop()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="signals a process group")
def test_ctrl_c_leaves_a_table_and_no_traceback():
    arguments = [sys.executable, "-m", "torch_anygpu", "bench", "--seconds", "10"]
    with subprocess.Popen(
        arguments,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        next(line for line in process.stderr if line.startswith("[2/"))
        os.killpg(process.pid, signal.SIGINT)
        text, errors = process.communicate(timeout=60)
    assert process.returncode == 130 and "| add " in text and "Traceback" not in errors


def test_bench_passes_on_this_machine(run_python):
    """With no time to spend, all devices stay at the first size. With some, a busy CPU may be left behind."""
    done = run_python("-m", "torch_anygpu", "bench", "--json", "--seconds", "1e-9", "--only", "sum")
    report = json.loads(done.stdout)
    assert report["devices"]["anygpu"]["name"] == torch.anygpu.get_device_name()
    (row,) = report["rows"]
    ours, cpu = row["cells"]["anygpu"], row["cells"]["cpu"]
    assert (ours["problem"], cpu["problem"]) == (None, None), row
    assert row["name"] == "sum" and row["size"] == ours["checked_at"] == ROWS[NUMBERS["sum"]].sizes[0].label
    assert ours["calls"] >= 3 and cpu["calls"] >= 1
