"""Writes the parity page: the checks, with their kernels and the CPU's results."""

import base64
import dataclasses
import json
import shutil
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._cases.case import Case
from . import ASSETS, RUNTIME
from .planning import Plan
from .recording import Recording, as_port


def _encoded(tensor: Tensor) -> str:
    return base64.b64encode(tensor.numpy().tobytes()).decode()


def _check(case: Case, kernels: dict[str, int]) -> tuple[dict[str, Any], list[str]]:
    inputs = [as_port(x) for x in case.inputs]
    on_device = [x.to("anygpu") for x in inputs]
    with Recording(on_device[0].device, runs=False) as recording:
        recording.call(case.results, on_device, case.inputs, lenient=False)
    (call,), plan = recording.calls, Plan(recording, kernels)
    sides = {"inputs": (call.inputs, inputs), "expected": (call.outputs, map(as_port, case.expected()))}
    check = {
        "group": case.group,
        "name": case.name,
        "tolerance": dataclasses.asdict(case.tolerance),
        "pointwise": case.is_pointwise,
        "plan": plan.program(call),
        "buffers": plan.sizes,
        "constants": [[buffer, _encoded(plan.contents(buffer))] for buffer in plan.lasting],
    }
    for side, (ports, tensors) in sides.items():
        check[side] = [
            port.describe() | {"data": _encoded(x)} for port, x in zip(ports, tensors, strict=True)
        ]
    return check, recording.faults


def write_page(directory: Path, cases: Iterable[Case]) -> int:
    """Returns the number of checks."""
    directory.mkdir(parents=True, exist_ok=True)
    kernels: dict[str, int] = {}
    checks, faults = zip(*(_check(case, kernels) for case in cases if not case.waits), strict=True)
    suite = {
        "versions": f"anygpu {version('torch-anygpu')}, PyTorch {torch.__version__}",
        "checks": checks,
        "kernels": list(kernels),
        "faults": faults[-1],
    }
    (directory / "checks.json").write_text(json.dumps(suite, separators=(",", ":")))
    for asset in *RUNTIME, "parity.js":
        shutil.copyfile(ASSETS / asset, directory / asset)
    shutil.copyfile(ASSETS / "parity.html", directory / "index.html")
    return len(checks)
