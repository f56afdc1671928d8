"""python -m torch_anygpu tune"""

import os
import sys
import time

import torch
from tqdm import tqdm

import torch_anygpu
from torch_anygpu._tune.problems import Problem, all_problems
from torch_anygpu._tune.search import Search


def _open(name: str) -> torch.device:
    torch_anygpu.enable()
    device = torch.device(name)
    if device.type != "anygpu":
        raise ValueError(f"only an anygpu device can be tuned, such as anygpu:1, and not '{name}'")
    device = torch.device("anygpu", device.index or 0)
    torch.ops.anygpu.begin_tuning(device.index)
    torch.accelerator.set_device_index(device.index)
    torch.ops.anygpu.save_rows(device.index)  # so that a cache that cannot be written is found now
    return device


def _search(problems: list[Problem], device: torch.device, seconds: float) -> list[Search]:
    """Every kind gets its turn before any is refined."""
    deadline = time.monotonic() + seconds
    searches: list[Search] = []
    pause = 0.1 if sys.stderr.isatty() else 10  # a log gets few lines of progress
    with tqdm(total=2 * len(problems), unit="step", mininterval=pause, leave=False) as progress:
        for problem in problems:
            if time.monotonic() < deadline:
                progress.set_description(problem.kind, refresh=False)
                searches.append(Search(problem, device))
                searches[-1].try_families()
                progress.update()
        for search in searches:
            if time.monotonic() < deadline:
                progress.set_description(search.problem.kind, refresh=False)
                search.try_variations()
                progress.update()
    return searches


def _report(searches: list[Search], problems: list[Problem]) -> None:
    width = max(len(problem.kind) for problem in problems)
    for search in searches:
        outcome = f"{search.gain:.2f} times as fast, as {search.best}" if search.best else "stays as it is"
        print(f"{search.problem.kind:{width}}  {outcome}")
        for schedule in search.wrong:
            print(f"  The kernel '{schedule}' gave wrong answers, and is not used. Please report this.")
    if left := len(problems) - len(searches):
        print(f"Time ran out before {left} more. Run it again, which is quicker, or give it more --seconds.")


def main(name: str, seconds: float, only: str, forgets: bool) -> int:
    os.environ["ANYGPU_STRICT"] = "1"
    device = _open(name)
    problems = [problem for problem in all_problems(device) if only.lower() in problem.kind]
    if not problems:
        kinds = "; ".join(problem.kind for problem in all_problems(device))
        raise ValueError(f"no kind has '{only}' in its name. They are: {kinds}")
    gpu = torch.get_device_module(device).get_device_name(device)
    if forgets:
        for problem in problems:
            torch.ops.anygpu.settle_row(device.index, problem.kind, "")
    else:
        print(f"Tuning {gpu}. Other programs should leave it alone meanwhile.", flush=True)
        _report(_search(problems, device, seconds), problems)
    torch.ops.anygpu.save_rows(device.index)
    print(f"Saved for {gpu} with this driver. Programs that start from now on use it.")
    return 0
