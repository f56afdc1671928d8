"""python -m torch_anygpu bench"""

import math
import os
import sys
from time import perf_counter

import torch

from torch_anygpu._info import versions

from .race import Race
from .report import Report, as_json, as_markdown
from .rows import ROWS
from .worker import OVERRIDES, Failure, Worker

_OTHER_KINDS = "cuda", "xpu", "mps"  # ROCm's devices are called cuda


def _device_names(asked: list[str]) -> list[str]:
    """One of each kind, with anygpu first and the CPU last."""
    names = {"anygpu": "anygpu"} | {
        kind: kind for kind in _OTHER_KINDS if getattr(torch, kind).is_available()
    }
    for name in asked:
        kind = name.partition(":")[0]
        if kind not in ("anygpu", *_OTHER_KINDS):
            raise ValueError(f"cannot use the device '{name}': name a GPU, such as anygpu:1 or cuda:1")
        names[kind] = name
    return [*names.values(), "cpu"]


def _settings() -> dict[str, str]:
    """Without paths, which may name the user in a public report, and without what the workers override."""
    return {
        name: text
        for name, text in os.environ.items()
        if name.startswith("ANYGPU_") and name not in OVERRIDES and not {"/", "\\"} & set(text)
    }


def _row_numbers(only: str) -> list[int]:
    numbers = [number for number, row in enumerate(ROWS) if only.lower() in row.name.lower()]
    if not numbers:
        raise ValueError(
            f"no workload has '{only}' in its name. They are: {'; '.join(row.name for row in ROWS)}"
        )
    return numbers


def _open(workers: list[Worker], asked: list[str], report: Report) -> list[Worker]:
    for worker in workers:
        try:
            report.devices[worker.name] = worker.facts()
        except Failure as failure:
            if worker.name in ("anygpu", "cpu", *asked):
                raise RuntimeError(f"cannot use the device '{worker.name}': {failure.args[1]}") from None
            report.unusable[worker.name] = failure.args[1]
    return [worker for worker in workers if worker.name in report.devices]


def _run(numbers: list[int], workers: list[Worker], seconds: float, deadline: float, report: Report) -> None:
    # The devices hold a row's tensors at the same time, and may all share one memory.
    free = min(facts["free_mib"] << 20 for facts in report.devices.values() if "free_mib" in facts)
    memory = free // (len(workers) + 1)
    weights = [ROWS[number].weight for number in numbers]
    for done, number in enumerate(numbers):
        print(f"[{done + 1}/{len(numbers)}] {ROWS[number].name}", file=sys.stderr, flush=True)
        left = (deadline - perf_counter()) / sum(weights[done:])
        # If compiling has used up the time, the last rows still get enough to mean something.
        share = weights[done] * max(left, seconds / sum(weights) / 3)
        report.rows.append(Race(number, workers, share, memory).run())


def main(asked: list[str], seconds: float, only: str, wants_json: bool) -> int:
    if not 0 < seconds < math.inf:
        raise ValueError(f"--seconds must be a positive number, but is {seconds:g}")
    began, names, numbers = perf_counter(), _device_names(asked), _row_numbers(only)
    report = Report(versions(), _settings())
    workers: list[Worker] = []
    try:
        print(f"opening {', '.join(names)}", file=sys.stderr, flush=True)
        workers.extend(map(Worker, names))
        _run(numbers, _open(workers, asked, report), seconds, began + seconds, report)
    except KeyboardInterrupt:
        report.interrupted = True
    finally:
        for worker in workers:
            worker.stop(grace=0 if report.interrupted else 1)
    report.seconds = round(perf_counter() - began, 1)
    if report.rows:
        print(as_json(report) if wants_json else as_markdown(report))
    return 130 if report.interrupted else int(report.has_failed())
