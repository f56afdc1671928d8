"""`export_web`: records functions, and checks that replaying them gives what calling them would."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._patching import briefly
from .declarations import ARRAYS
from .folder import Variant, write_folder
from .host_state import HostState
from .owners import Owners
from .planning import essence, state_of
from .recording import Call, Port, Recording, as_port, memory_of, port_of
from .signatures import Example, examples

_CALLS = 3  # one to warm up, and two to compare
_Job = tuple[str, Callable[..., Any], Example]

# Transformers looks at masks on the host, to skip them, unless it knows that a replay follows.
_answering_if_captured = briefly(__name__, "transformers.utils.import_utils", "is_cuda_stream_capturing")


def export(functions: Any, inputs: Any, directory: str | os.PathLike[str]) -> None:
    if callable(functions) and not isinstance(functions, torch.nn.ModuleDict):
        functions, inputs = {"run": functions}, {"run": inputs}
    if not isinstance(inputs, Mapping) or not inputs or set(inputs) != set(functions):
        raise TypeError(f"example_inputs must be a dict with the functions' names: {list(functions)}")
    jobs = [(name, function, x) for name, function in functions.items() for x in examples(inputs[name])]
    devices = {x.device for *_, example in jobs for x in example.tensors}
    device = next(iter(devices)) if devices else torch.empty(0, device="anygpu").device
    if len(devices) > 1 or device.type != "anygpu":
        raise ValueError(f"example_inputs must be on one anygpu device, not on {sorted(map(str, devices))}")
    owners = Owners()
    roots: dict[str, object] = {name: function for name, function, _ in jobs}
    roots |= {f"{type(x).__name__} {number}": x for number, x in enumerate(owners.schedulers)}
    host = HostState(roots, owners.is_idle_count)
    recording, names = _record(jobs, device, owners, host)
    variants = [_variant(job, number * _CALLS, recording, owners, host) for number, job in enumerate(jobs)]
    if host.refusal:
        raise RuntimeError(f"The function cannot be exported. {host.refusal}")
    write_folder(Path(directory), recording, variants, names)


def _without_compiling() -> contextlib.AbstractContextManager[object]:
    """A compiled function runs the same operators, and Dynamo would trace into what watches it."""
    return (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else contextlib.nullcontext()
    )


def _record(
    jobs: list[_Job], device: torch.device, owners: Owners, host: HostState
) -> tuple[Recording, dict[int, tuple[str, Port]]]:
    copies = [[[as_port(x) for x in example.tensors] for _ in range(_CALLS)] for *_, example in jobs]
    with (
        torch.random.fork_rng([device.index], device_type="anygpu"),
        _answering_if_captured(lambda original: True),
        _without_compiling(),
        owners.watching(),
        host.restoring(),
        Recording(device, runs=True) as recording,
    ):
        for (_, function, example), own in zip(jobs, copies, strict=True):
            watches: list[contextlib.AbstractContextManager[object]]
            watches = [contextlib.nullcontext(), host.finding_changes(), host.finding_uses()]
            for number, (copy, watch) in enumerate(zip(own, watches, strict=True)):
                with watch:
                    recording.call(example.bound(function), copy, example.tensors, lenient=number == 0)
        names = {
            memory_of(x): (name, port_of(x))
            for x, name in owners.named_tensors().items()
            if x.device == device and x.dtype in ARRAYS and _is_its_storage(x)
        }
    for number, index in enumerate(recording.generators):
        names[index] = (f"generator{number or ''}", Port(index, torch.uint8, (16,)))
    return recording, names


def _is_its_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes() > 0


def _variant(job: _Job, start: int, recording: Recording, owners: Owners, host: HostState) -> Variant:
    name, _, example = job
    warm_up, second, third = recording.calls[start : start + _CALLS]
    repeated = essence(recording, second)
    if essence(recording, third) != repeated:
        cause = _why_calls_differ(recording, second, third, owners, host)
        raise RuntimeError(f"The function cannot be exported: two calls of it differ. {cause}")
    for port in second.inputs + second.outputs:
        if port.dtype not in ARRAYS:
            raise TypeError(f"an exported function cannot take or return {port.dtype}")

    # Optimizers make their state in their first step, so the browser's first call must be that step too.
    calls = {"next": second}
    if state_of(recording, second) and essence(recording, warm_up) != repeated:
        if recording.obstacle:
            raise RuntimeError(f"The function's first call cannot be exported: {recording.obstacle}")
        calls["first"] = warm_up
    return Variant(name, example.names, calls, start)


def _why_calls_differ(
    recording: Recording, second: Call, third: Call, owners: Owners, host: HostState
) -> str:
    def used(call: Call) -> set[int]:
        return {index for step in call.steps for index in step.bound}

    def bytes_used(call: Call) -> int:
        return sum(recording.memory[index].size for index in used(call))

    if owners.counts_steps_on_host:
        return "Its optimizer counts its steps on the host: give it fused=True or capturable=True."
    if bytes_used(third) > bytes_used(second):
        return (
            "Its tensors grow from call to call, as a dynamic cache does. "
            "Use a cache of fixed size that is updated in place, such as Transformers' StaticCache."
        )
    if any(
        recording.memory[index].contents is not None
        for index in used(third) - used(second)
        if recording.memory[index].call >= 0
    ):
        return "It replaces a tensor that the next call reads. Update that tensor in place instead."
    return host.refusal or (
        "It depends on Python state that changes. "
        "Make that value an input, or keep it in an anygpu tensor and update that in place."
    )
