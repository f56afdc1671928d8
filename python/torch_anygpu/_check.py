"""python -m torch_anygpu check"""

import json
import os
import sys
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import torch_anygpu

from ._cases import all_cases
from ._cases.case import Case, Tolerance
from ._info import tolerate_any_name, versions

_INPUTS_SHOWN = 8


def _wrong(actual: Tensor, expected: Tensor, tolerance: Tolerance) -> Tensor:
    if not expected.is_floating_point():
        return actual != expected
    actual, expected = actual.double(), expected.double()
    wrong = ~torch.isclose(actual, expected, tolerance.relative, tolerance.absolute, equal_nan=True)
    flipped = (actual == expected) & (actual.signbit() != expected.signbit())
    return wrong | (flipped & tolerance.signed_zeros)


def _describe(x: Tensor, at: int | None) -> str:
    if at is not None:
        return str(x.flatten()[at].item())
    first = ", ".join(f"{number:g}" for number in x.flatten()[:_INPUTS_SHOWN].tolist())
    return f"{x.dtype} {list(x.shape)}: {first}{', ...' * (x.numel() > _INPUTS_SHOWN)}"


def _failure(case: Case, device: torch.device) -> dict[str, Any] | None:
    results = case.results_on(device)
    for number, (actual, expected) in enumerate(zip(results, case.expected(), strict=True)):
        forms = [f"{x.dtype} {list(x.shape)}" for x in (expected, actual)]
        if forms[0] != forms[1]:
            return {"problem": f"output {number} has another form", "expected": forms[0], "actual": forms[1]}
        places = _wrong(actual, expected, case.tolerance).flatten().nonzero()
        if len(places):
            at = int(places[0])
            return {
                "problem": f"{len(places)} of {expected.numel()} elements of output {number} differ, "
                f"the first at {at}",
                "input": "; ".join(
                    _describe(x, at if case.is_pointwise and x.shape == expected.shape else None)
                    for x in case.inputs
                ),
                "expected": _describe(expected, at),
                "actual": _describe(actual, at),
            }
    return None


def run(cases: Iterable[Case], device: torch.device) -> dict[str, Any]:
    report: dict[str, Any] = {"failures": [], "unsupported": [], "passed": 0}
    for case in cases:
        name = f"{case.group}: {case.name}"
        try:
            failure = _failure(case, device)
        except NotImplementedError:
            report["unsupported"].append(name)
            continue
        except (RuntimeError, TypeError, IndexError) as error:
            failure = {"problem": f"{type(error).__name__}: {error}"}
        if failure:
            report["failures"].append({"check": name, **failure})
        else:
            report["passed"] += 1
    return report


def _open(name: str | None) -> torch.device:
    name = name or str(torch.accelerator.current_accelerator(check_available=True) or "anygpu")
    if name.startswith("anygpu"):
        torch_anygpu.enable()
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RuntimeError(f"cannot use the device '{name}': {str(error).splitlines()[0]}") from error


def main(name: str | None, as_json: bool) -> int:
    os.environ["ANYGPU_STRICT"] = "1"  # the CPU would agree with itself
    tolerate_any_name()
    device, began = _open(name), time.perf_counter()
    module = torch.get_device_module(device)
    gpu = module.get_device_name(device) if hasattr(module, "get_device_name") else device.type
    # A log gets few lines of progress.
    pause = 0.1 if sys.stderr.isatty() else 10
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),  # its GELU of infinity is NaN
    ):
        report = run(tqdm(list(all_cases()), gpu, unit="check", mininterval=pause, leave=False), device)
    seconds = round(time.perf_counter() - began)
    if as_json:
        print(
            json.dumps(
                report | {"device": str(device), "gpu": gpu, "seconds": seconds} | versions(), indent=2
            )
        )
    else:
        for failure in report["failures"]:
            print(
                f"FAILED {failure['check']}",
                *(f"  {k}: {v}" for k, v in failure.items() if k != "check"),
                sep="\n",
            )
        for check in report["unsupported"]:
            print(f"unsupported: {check}")
        print(f"{device} ({gpu}), " + ", ".join(f"{name} {text}" for name, text in versions().items()))
        failed, unsupported = len(report["failures"]), len(report["unsupported"])
        print(f"{failed} failed, {unsupported} unsupported, {report['passed']} passed, in {seconds} s")
    return int(bool(report["failures"]) or not report["passed"])
