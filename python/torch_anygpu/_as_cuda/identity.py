"""Devices and tensors that say that they are CUDA's.

A tensor's `device` stays a real anygpu device, which every function of PyTorch takes. It equals the CUDA
device of the same index, and each module sees both under the name that it expects.
"""

from typing import Any

from torch import device as Device  # Dynamo would compile each function here that mentions `torch`

from torch_anygpu._patching import Function, around, replace

from . import audience
from .callers import caller, is_script

true_type: Function = vars(Device)["type"].__get__

_TYPES = ("anygpu", "cuda")


def install() -> None:
    replace("torch", "device.type")(lambda _: _Type())
    wrappers: dict[str, Function] = {
        "str": _describe,
        "repr": _describe,
        "eq": _compare,
        "ne": _compare,
        "hash": _hash,
    }
    for name, wrapper in wrappers.items():
        around("torch", f"device.__{name}__")(wrapper)
    for owner in ("Tensor", "UntypedStorage", "TypedStorage"):
        replace("torch", f"{owner}.is_cuda")(lambda _: property(_is_cuda))
    around("torch._dynamo.variables.tensor", "TensorVariable.method_attr_is_cuda")(_is_cuda_when_traced)


class _Type:
    """Dynamo reads this as a constant, where it would trace into a `property`."""

    def __get__(self, device: Device | None, _: type | None = None) -> Any:
        return self if device is None else _seen(true_type(device))


def _seen(name: str) -> str:
    return (name in _TYPES and audience.type_seen_by(caller())) or name


def _describe(original: Function, device: Device) -> str:
    text: str = original(device)
    name = true_type(device)
    return text.replace(name, _seen(name))


def _meant(device: Any) -> Any:
    is_cuda = isinstance(device, Device) and true_type(device) == "cuda"
    return Device("anygpu", device.index) if is_cuda else device


def _compare(original: Function, device: Device, other: object) -> Any:
    return original(_meant(device), _meant(other))


def _hash(original: Function, device: Device) -> Any:
    return original(_meant(device))


def _is_cuda(data: Any) -> bool:
    name = true_type(data.device)
    return bool(name == "cuda" or (name == "anygpu" and counts_as_cuda()))


def counts_as_cuda() -> bool:
    """Whether a tensor on anygpu says so. Code that did not ask for CUDA must keep its own path."""
    return audience.is_whole_program or is_script()


def _is_cuda_when_traced(original: Function, variable: Any, *arguments: Any) -> Any:
    answer = original(variable, *arguments)
    return None if answer is None else type(answer).create(_is_cuda(variable))
