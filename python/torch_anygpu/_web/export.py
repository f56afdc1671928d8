"""`export_web`: records a function, and writes the folder that replays it."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from . import ASSETS
from .owners import Owners
from .planning import Plan, essence
from .recording import FAULTS, Call, Port, Recording, as_port, memory_of, port_of

FORMAT = 1
_ARRAYS = {
    torch.bool: "Uint8Array",
    torch.uint8: "Uint8Array",
    torch.int8: "Int8Array",
    torch.int16: "Int16Array",
    torch.int32: "Int32Array",
    torch.int64: "BigInt64Array",
    torch.float16: "Uint16Array",
    torch.bfloat16: "Uint16Array",
    torch.float32: "Float32Array",
    torch.complex64: "Float32Array",
}
_CALLS_DIFFER = (
    "The function cannot be exported: two calls of it differ, so it depends on Python state that changes. "
    "Adam and its kin count their steps on the host unless they are given fused=True or capturable=True. "
    "Keep any other changing value in an anygpu tensor, and update that in place."
)


def export(function: Callable[..., Any], inputs: Sequence[Tensor], directory: str | os.PathLike[str]) -> None:
    if not isinstance(inputs, tuple | list) or not all(isinstance(x, Tensor) for x in inputs):
        raise TypeError("example_inputs must be a tuple of tensors")
    devices = {x.device for x in inputs} or {torch.empty(0, device="anygpu").device}
    device = next(iter(devices))
    if len(devices) > 1 or device.type != "anygpu":
        raise ValueError(f"example_inputs must be on one anygpu device, not on {sorted(map(str, devices))}")
    recording, names = _record(function, inputs, device)
    warm_up, second, third = recording.calls
    repeated = essence(recording, second)
    if essence(recording, third) != repeated:
        raise RuntimeError(_CALLS_DIFFER)
    for port in second.inputs + second.outputs:
        if port.dtype not in _ARRAYS:
            raise TypeError(f"an exported function cannot take or return {port.dtype}")

    # Optimizers make their state in their first step, so the browser's first call must be that step too.
    calls = {"next": second}
    if _state(recording, second) and essence(recording, warm_up) != repeated:
        if recording.obstacle:
            raise RuntimeError(f"The function's first call cannot be exported: {recording.obstacle}")
        calls["first"] = warm_up
    _write(Path(directory), recording, calls, names)


def _record(
    function: Callable[..., Any], inputs: Sequence[Tensor], device: torch.device
) -> tuple[Recording, dict[int, tuple[str, Port]]]:
    copies = [[as_port(x) for x in inputs] for _ in range(3)]
    owners = Owners()
    with (
        torch.random.fork_rng([device.index], device_type="anygpu"),
        owners.watching(),
        Recording(device, runs=True) as recording,
    ):
        for number, copy in enumerate(copies):
            recording.call(function, copy, inputs, lenient=number == 0)
        names = {
            memory_of(x): (name, port_of(x))
            for x, name in owners.named_tensors().items()
            if x.device == device and x.dtype in _ARRAYS and _is_its_storage(x)
        }
    for number, index in enumerate(recording.generators):
        names[index] = (f"generator{number or ''}", Port(index, torch.uint8, (16,)))
    return recording, names


def _is_its_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes() > 0


def _state(recording: Recording, call: Call) -> set[int]:
    """The memory that the call updates for later calls."""
    written = {i for step in call.steps for i in step.written if recording.memory[i].contents is not None}
    return written - {FAULTS, *(port.memory for port in call.inputs)}


def _write(
    directory: Path, recording: Recording, calls: dict[str, Call], names: dict[int, tuple[str, Port]]
) -> None:
    kernels: dict[str, int] = {}
    plan = Plan(recording, kernels)
    programs = {name: plan.program(call) for name, call in calls.items()}
    state = set().union(*(_state(recording, call) for call in calls.values()))
    weights: dict[str, Tensor] = {}
    tensors = []
    for buffer, index in plan.lasting.items():
        memory = recording.memory[index]
        name, port = names.get(index, (f"storage{buffer}", Port(index, torch.uint8, (memory.size,))))
        is_made_later = "first" in calls and memory.call == 0
        if not is_made_later:
            weights[name] = plan.contents(buffer).view(port.dtype).view(port.shape)
        tensors.append(
            {
                "name": name,
                "buffer": buffer,
                **port.describe(),
                "state": index in state,
                "zeros": is_made_later,
            }
        )
    call = calls["next"]
    manifest = {
        "format": FORMAT,
        "inputs": [port.describe() for port in call.inputs],
        "outputs": [port.describe() for port in call.outputs],
        "tensors": tensors,
        "buffers": plan.sizes,
        "kernels": len(kernels),
        "faults": recording.faults,
        "programs": programs,
    }

    (directory / "kernels").mkdir(parents=True, exist_ok=True)
    for source, number in kernels.items():
        (directory / f"kernels/{number}.wgsl").write_text(source)
    save_file(weights, directory / "weights.safetensors")
    (directory / "manifest.json").write_text(json.dumps(manifest, separators=(",", ":")))
    (directory / "model.d.ts").write_text(_declarations(call))
    for asset in "runtime.js", "safetensors.js", "model.js", "try.js":
        shutil.copyfile(ASSETS / asset, directory / asset)
    if not (directory / "index.html").exists():  # it may be the user's own by now
        shutil.copyfile(ASSETS / "try.html", directory / "index.html")


def _declarations(call: Call) -> str:
    def listed(ports: list[Port], prefix: str) -> str:
        return ", ".join(
            f"{prefix}{i}: {_ARRAYS[p.dtype]} /* {list(p.shape)} */" for i, p in enumerate(ports)
        )

    inputs = listed(call.inputs, "input").replace("BigInt64Array", "BigInt64Array | Int32Array")
    template = (ASSETS / "model.d.ts.in").read_text()
    return template.replace("@INPUTS@", inputs).replace("@OUTPUTS@", listed(call.outputs, "output"))
