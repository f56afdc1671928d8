"""Calls of a function, as the queue lowers them for WebGPU."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from .signatures import named_outputs

# JavaScript has no arrays of these, so they cross as their wider kin.
_WIDENED = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
FAULTS = 0  # the memory where kernels report bad data


@dataclass(frozen=True)
class Step:
    kernel: str
    groups: int
    work: int  # by which the browser keeps a submit short
    parameters: list[int]
    bound: list[int]  # memory, in the order of the bindings
    written: list[int]


@dataclass(frozen=True)
class Memory:
    size: int
    call: int  # that allocated it, or -1
    is_constant: bool
    contents: Tensor | None  # at its first use after that call; None for a temporary


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    memory: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def describe(self) -> dict[str, Any]:
        return {"dtype": str(self.dtype).removeprefix("torch."), "shape": self.shape}


@dataclass
class Call:
    inputs: list[Port]
    outputs: list[Port]
    output_names: list[str | None]
    steps: list[Step] = field(default_factory=list)


def as_port(tensor: Tensor) -> Tensor:
    """A copy as JavaScript sees it: dense, row-major and with a storage of its own."""
    if tensor.dtype in (torch.float64, torch.complex128):
        raise RuntimeError(
            "The function cannot be exported: it takes or returns float64, which WebGPU lacks."
        )
    dtype = _WIDENED.get(tensor.dtype, tensor.dtype)
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)


def memory_of(tensor: Tensor) -> int:
    return int(torch.ops.anygpu.recorded_index(tensor))


def port_of(tensor: Tensor) -> Port:
    return Port(memory_of(tensor), tensor.dtype, tuple(tensor.shape))


class Recording:
    """Its `with` block records. Afterwards, memory that was there before holds what it held then."""

    def __init__(self, device: torch.device, runs: bool) -> None:
        self._device, self._runs = device, runs
        self.calls: list[Call] = []

    def __enter__(self) -> Self:
        torch.ops.anygpu.start_recording(self._device.index, self._runs)
        # Fusion depends on when tensors are freed, so that must not depend on the collector.
        self._collects = gc.isenabled()
        gc.disable()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._collects:
            gc.enable()
        kernels, steps, memory, contents, self.generators, self.faults, self.obstacle = (
            torch.ops.anygpu.stop_recording()
        )
        self.memory = [
            Memory(size, call, bool(is_constant), contents.get(index))
            for index, (size, call, is_constant) in enumerate(memory)
        ]
        for (call, kernel, groups, work), *rest in steps:
            if call < len(self.calls):  # the last call may have failed
                self.calls[call].steps.append(Step(kernels[kernel], groups, work, *rest))

    def call(
        self, function: Callable[..., Any], inputs: Sequence[Tensor], like: Sequence[Tensor], lenient: bool
    ) -> None:
        """`inputs` are `as_port` of `like`, made before the recording."""
        torch.ops.anygpu.begin_recorded_call(lenient)
        arguments = (
            x.to(model.dtype).detach().requires_grad_(model.requires_grad)
            for x, model in zip(inputs, like, strict=True)
        )
        with torch.autograd.set_multithreading_enabled(False):  # only this thread is recorded
            outputs = [(name, as_port(self._checked(x))) for name, x in named_outputs(function(*arguments))]
        torch.accelerator.synchronize(self._device)
        self.calls.append(
            Call(list(map(port_of, inputs)), [port_of(x) for _, x in outputs], [name for name, _ in outputs])
        )

    def _checked(self, output: object) -> Tensor:
        if not isinstance(output, Tensor) or output.device != self._device:
            found = f"one on {output.device}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise TypeError(f"an exported function must return tensors on {self._device}, not {found}")
        return output
