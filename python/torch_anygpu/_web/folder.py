"""Writes an export's folder. Its format is in docs/web.md."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from . import ASSETS, RUNTIME
from .declarations import declarations
from .planning import Plan, state_of
from .recording import Call, Port, Recording


@dataclass(frozen=True)
class Variant:
    """One function at one shape."""

    name: str
    input_names: list[str | None]
    calls: dict[str, Call]  # "next", and "first" if that differs
    warm_up: int  # the number of its first call in the recording


def _ports(ports: list[Port], names: list[str | None]) -> list[dict[str, Any]]:
    return [
        port.describe() | ({} if name is None else {"name": name})
        for port, name in zip(ports, names, strict=True)
    ]


def _describe(variant: Variant, plan: Plan, recording: Recording, makers: dict[int, int]) -> dict[str, Any]:
    call = variant.calls["next"]
    made_in = {recording.memory[index].call for step in call.steps for index in step.bound}
    return {
        "name": variant.name,
        "inputs": _ports(call.inputs, variant.input_names),
        "outputs": _ports(call.outputs, call.output_names),
        "needs": sorted(makers[number] for number in (made_in - {variant.warm_up}) & makers.keys()),
        "programs": {name: plan.program(call) for name, call in variant.calls.items()},
    }


def write_folder(
    directory: Path, recording: Recording, variants: list[Variant], names: dict[int, tuple[str, Port]]
) -> None:
    kernels: dict[str, int] = {}
    plan = Plan(recording, kernels)
    makers = {x.warm_up: number for number, x in enumerate(variants) if "first" in x.calls}
    described = [_describe(x, plan, recording, makers) for x in variants]
    state = {index for x in variants for call in x.calls.values() for index in state_of(recording, call)}
    weights: dict[str, Tensor] = {}
    tensors = []
    for buffer, index in plan.lasting.items():
        memory = recording.memory[index]
        name, port = names.get(index, (f"storage{buffer}", Port(index, torch.uint8, (memory.size,))))
        is_made_later = memory.call in makers
        if not is_made_later:
            weights[name] = plan.contents(buffer).view(port.dtype).view(port.shape)
        kind = {"state": index in state, "zeros": is_made_later}
        tensors.append({"name": name, "buffer": buffer, **port.describe(), **kind})
    manifest = {
        "format": 2,
        "functions": described,
        "tensors": tensors,
        "buffers": plan.sizes,
        "kernels": len(kernels),
        "faults": recording.faults,
    }

    (directory / "kernels").mkdir(parents=True, exist_ok=True)
    for source, number in kernels.items():
        (directory / f"kernels/{number}.wgsl").write_text(source)
    save_file(weights, directory / "weights.safetensors")
    (directory / "manifest.json").write_text(json.dumps(manifest, separators=(",", ":")))
    (directory / "model.d.ts").write_text(declarations(described))
    for asset in *RUNTIME, "loader.js", "model.js", "try.js":
        shutil.copyfile(ASSETS / asset, directory / asset)
    if not (directory / "index.html").exists():  # it may be the user's own by now
        shutil.copyfile(ASSETS / "try.html", directory / "index.html")
