"""python -m torch_anygpu tune"""

import os
import re
import sys
import time
from collections.abc import Iterator

import torch
from tqdm import tqdm

import torch_anygpu
from torch_anygpu._info import tolerate_any_name
from torch_anygpu._tune.problems import Problem, all_problems
from torch_anygpu._tune.search import Search

_INTERRUPTED = 130  # as a shell reports Ctrl-C
_OFF = "0", "false", "no", "off", "f", "n"


def _open(name: str) -> torch.device:
    torch_anygpu.enable()
    device = torch.device(name)
    if device.type != "anygpu":
        raise ValueError(f"only an anygpu device can be tuned, such as anygpu:1, and not '{name}'")
    device = torch.device("anygpu", device.index or 0)
    torch.ops.anygpu.begin_tuning(device.index)
    torch.accelerator.set_device_index(device.index)
    return device


def _check_cache(index: int) -> None:
    """Saving is checked by reading back, so only a change shows whether the cache can be written."""
    kind = "no problem"
    for row in torch.ops.anygpu.family(index), "":
        torch.ops.anygpu.settle_row(index, kind, row)
        torch.ops.anygpu.save_rows(index)


def _steps(problems: list[Problem], device: torch.device, seconds: float) -> Iterator[Search]:
    """Yields a search after each of its two steps. Every kind gets its turn before any is refined."""
    deadline = time.monotonic() + seconds
    searches: list[Search] = []
    pause = 0.1 if sys.stderr.isatty() else 10  # a log gets few lines of progress
    with tqdm(total=2 * len(problems), unit="step", mininterval=pause, leave=False) as progress:
        for problem in problems:
            if time.monotonic() < deadline:
                progress.set_description(problem.kind, refresh=False)
                searches.append(Search(problem, device))
                searches[-1].try_families()
                yield searches[-1]
                progress.update()
        for search in searches:
            if time.monotonic() < deadline:
                progress.set_description(search.problem.kind, refresh=False)
                search.try_variations()
                yield search
                progress.update()


def _report(searches: list[Search]) -> None:
    width = max((len(search.problem.kind) for search in searches), default=0)
    for search in searches:
        if search.best:
            outcome = f"{search.gain:.2f} times as fast, as {search.best}"
        else:
            outcome = "goes back to the default" if search.earlier else "stays as it is"
        print(f"{search.problem.kind:{width}}  {outcome}")
        for schedule in search.wrong:
            print(f"  The kernel '{schedule}' gave wrong answers, and is not used. Please report this.")


def _tune(problems: list[Problem], device: torch.device, seconds: float, gpu: str) -> None:
    """Each step is saved, so that Ctrl-C or an error loses only the one under way."""
    _check_cache(device.index)
    print(f"Tuning {gpu}. Other programs should leave it alone meanwhile.", flush=True)
    saved: list[Search] = []
    try:
        for search in _steps(problems, device, seconds):
            torch.ops.anygpu.save_rows(device.index)
            saved.append(search)
    finally:
        _report([*dict.fromkeys(saved)])
        if saved:
            print(f"Saved for {gpu} with this driver. Programs that start from now on use it.")
            if (setting := os.environ.get("ANYGPU_TUNE", "")).lower() in _OFF:
                print(f"But ANYGPU_TUNE={setting} is set here, and makes a program ignore it.")
    if len(saved) < 2 * len(problems):
        print(
            f"Time ran out after {len(saved)} of {2 * len(problems)} steps. "
            "Run it again, which is quicker, or give it more --seconds."
        )


def _forget(problems: list[Problem], device: torch.device, gpu: str) -> None:
    settled = torch.ops.anygpu.settled_rows(device.index)
    kinds = [problem.kind for problem in problems if problem.kind in settled]
    for kind in kinds:
        torch.ops.anygpu.settle_row(device.index, kind, "")
    torch.ops.anygpu.save_rows(device.index)
    print(f"Back to the defaults on {gpu}: {'; '.join(kinds)}" if kinds else "There is nothing to forget.")


def main(name: str, seconds: float, only: str, forgets: bool) -> int:
    if not seconds > 0:
        raise ValueError(f"--seconds must be more than 0, and not {seconds:g}")
    os.environ["ANYGPU_STRICT"] = "1"
    tolerate_any_name()
    device = _open(name)
    problems = [
        problem
        for problem in all_problems(device)
        if re.search(rf"\b{re.escape(only.lower())}", problem.kind)
    ]
    if not problems:
        kinds = "; ".join(problem.kind for problem in all_problems(device))
        raise ValueError(f"no kind has '{only}' in its name. They are: {kinds}")
    gpu = torch.get_device_module(device).get_device_name(device)
    if forgets:
        _forget(problems, device, gpu)
        return 0
    try:
        _tune(problems, device, seconds, gpu)
    except KeyboardInterrupt:
        print("Interrupted. The kinds that are not listed stay as they were.")
        return _INTERRUPTED
    return 0
