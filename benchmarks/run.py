"""Time anygpu against CUDA on the same card, or against the CPU where there is no CUDA.

Each device runs in a process of its own. The output is a Markdown table of median times, and of the
baseline's time over ours.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import chart
import torch
from everyday import EVERYDAY_GROUPS
from models import models, models16, training

import torch_anygpu
from torch_anygpu._bench.workloads import FULL_SIDE, KERNEL_GROUPS, WARM_SECONDS, Workload, agree, sample

GROUPS = {group.__name__: group for group in (*KERNEL_GROUPS, models, models16, *EVERYDAY_GROUPS, training)}
WARM_ROUNDS, TIMED_ROUNDS = 3, 5


class Measurement(NamedTuple):
    seconds: float  # of a call
    sample: list[float]  # of the first result
    tolerance: float
    peak_bytes: int | None  # of a training step on a GPU


def measure(device: str, workload: Workload) -> Measurement:
    """Every call has its own inputs and its results stay alive, so that no cache or laziness can help."""
    module = torch.get_device_module(device)
    wait, weighs = module.synchronize, workload.trains and device != "cpu"
    calls = [[tensor.clone() for tensor in workload.inputs] for _ in range(workload.calls)]
    results: list[Sequence[torch.Tensor]] = []

    def run_round() -> float:
        results.clear()
        wait()
        began = time.perf_counter()
        results.extend(workload.results(inputs) for inputs in calls)
        wait()
        return time.perf_counter() - began

    for _ in range(WARM_ROUNDS):
        took = run_round()
    for _ in range(0 if workload.trains else int(WARM_SECONDS / took)):
        run_round()
    if weighs:
        module.reset_peak_memory_stats()
    seconds = statistics.median(run_round() for _ in range(TIMED_ROUNDS))
    peak = module.max_memory_allocated() if weighs else None
    return Measurement(seconds / workload.calls, sample(results[-1][0], 97), workload.tolerance, peak)


def measure_all(device: str, groups: list[str], side: int) -> dict[str, dict[str, Measurement]]:
    os.environ["ANYGPU_STRICT"] = "1"
    if device == "anygpu":
        torch_anygpu.enable()
    torch.backends.cudnn.allow_tf32 = False
    found = {}
    for group in groups:
        print(f"timing {group} on {device}", file=sys.stderr)
        torch.manual_seed(0)
        found[group] = {workload.name: measure(device, workload) for workload in GROUPS[group](device, side)}
    return found


def main() -> None:
    baseline = "cuda" if torch.cuda.device_count() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--groups",
        nargs="+",
        choices=list(GROUPS),
        default=list(GROUPS)[: None if baseline == "cuda" else len(KERNEL_GROUPS)],
    )
    parser.add_argument(
        "--side", type=int, default=FULL_SIDE if baseline == "cuda" else 512, help="of the square inputs"
    )
    parser.add_argument("--chart", type=Path, help="also draw the ratios in this SVG file")
    options = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        theirs, ours = (
            pool.submit(measure_all, device, options.groups, options.side).result()
            for device in (baseline, "anygpu")
        )

    print(f"| group | workload | {baseline}, us | anygpu, us | ratio |\n| --- | --- | ---: | ---: | ---: |")
    ratios: dict[str, dict[str, float]] = {group: {} for group in options.groups}
    peaks = []
    for group in options.groups:
        for name, (their_time, expected, tolerance, their_peak) in theirs[group].items():
            our_time, actual, _, our_peak = ours[group][name]
            if their_peak and our_peak:
                peaks.append(f"| {group} | {name} | {their_peak / 2**20:.0f} | {our_peak / 2**20:.0f} |")
            if not agree(actual, expected, tolerance):
                sys.exit(f"{group}, {name}: the two devices' results differ")
            ratio = ratios[group][name] = their_time / our_time
            print(f"| {group} | {name} | {their_time * 1e6:.0f} | {our_time * 1e6:.0f} | {ratio:.2f} |")
        mean = statistics.geometric_mean(ratios[group].values())
        print(f"| **{group}** | geometric mean | | | **{mean:.2f}** |")
    if peaks:
        print(
            f"\n| group | workload | {baseline}, peak MiB | anygpu, peak MiB |\n| --- | --- | ---: | ---: |",
            *peaks,
            sep="\n",
        )
    if options.chart:
        options.chart.write_text(chart.draw(ratios, baseline))


if __name__ == "__main__":
    main()
