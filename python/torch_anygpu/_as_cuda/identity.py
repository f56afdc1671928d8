"""Devices and tensors that say that they are CUDA's.

A tensor's `device` stays a real anygpu device, which every function of PyTorch takes. It equals the CUDA
device of the same index, and a script sees it under CUDA's name.
"""

from typing import Any

import torch
from torch import device as Device  # Dynamo would compile each function here that mentions `torch`

from torch_anygpu._patching import Function, around, replace, unfrozen, wrapped

from .callers import is_script

true_type: Function = vars(Device)["type"].__get__


def install() -> None:
    with unfrozen(Device):
        replace(Device, "type", _Type())
        wrappers: dict[str, Function] = {
            "str": _describe,
            "repr": _describe,
            "eq": _compare,
            "ne": _compare,
            "hash": _hash,
        }
        for name, wrapper in wrappers.items():
            replace(Device, f"__{name}__", wrapped(vars(Device)[f"__{name}__"], wrapper))
    for owner in (torch.Tensor, torch.UntypedStorage, torch.TypedStorage):
        replace(owner, "is_cuda", property(_is_cuda))
    around("torch._dynamo.variables.tensor", "TensorVariable.method_attr_is_cuda")(_is_cuda_when_traced)


class _Type:
    """Dynamo reads this as a constant, where it would trace into a `property`."""

    def __get__(self, device: Device | None, _: type | None = None) -> Any:
        if device is None:
            return self
        name = true_type(device)
        return "cuda" if name == "anygpu" and is_script() else name


def _describe(original: Function, device: Device) -> str:
    text: str = original(device)
    return text.replace("anygpu", "cuda") if "anygpu" in text and is_script() else text


def _meant(device: Any) -> Any:
    is_cuda = isinstance(device, Device) and true_type(device) == "cuda"
    return Device("anygpu", device.index) if is_cuda else device


def _compare(original: Function, device: Device, other: object) -> Any:
    return original(_meant(device), _meant(other))


def _hash(original: Function, device: Device) -> Any:
    return original(_meant(device))


def _is_cuda(data: Any) -> bool:
    return data.device.type in ("anygpu", "cuda")


def _is_cuda_when_traced(original: Function, variable: Any, *arguments: Any) -> Any:
    answer = original(variable, *arguments)
    return None if answer is None else type(answer).create(_is_cuda(variable))
