"""`torch.cuda.FloatTensor` and its relatives, which older scripts use to make and move tensors."""

from typing import Any

import torch

from torch_anygpu._patching import Function, around, replace

from .identity import counts_as_cuda

_KINDS = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
NAMES = [f"{kind}Tensor" for kind in _KINDS.split()]


class _TensorType(type):
    dtype: torch.dtype
    on_cpu: Any
    is_cuda = True

    def __call__(cls, *arguments: Any, device: Any = None) -> torch.Tensor:
        if len(arguments) == 1 and isinstance(arguments[0], torch.Tensor):
            return arguments[0].to(device or "anygpu", cls.dtype)
        made: torch.Tensor = cls.on_cpu(*arguments).to(device or "anygpu")
        return made

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == cls.dtype


def install() -> None:
    for name in NAMES:
        replace("torch.cuda", name)(_like)
    around("torch", "Tensor.type")(_convert)
    around("torch._dynamo.variables.tensor", "TensorVariable.call_method", "tx", "name")(_convert_when_traced)
    around("torch", "set_default_tensor_type")(_set_default)


def _like(original: type) -> _TensorType:
    on_cpu = getattr(torch, original.__name__)
    return _TensorType(original.__name__, (), {"dtype": on_cpu.dtype, "on_cpu": on_cpu})


def _resolved(kind: Any) -> Any:
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        return getattr(torch.cuda, kind.removeprefix("torch.cuda."), kind)
    return kind


def _convert(original: Function, tensor: torch.Tensor, dtype: Any = None, *rest: Any, **options: Any) -> Any:
    if isinstance(kind := _resolved(dtype), _TensorType):
        return tensor.to("anygpu", kind.dtype)
    result = original(tensor, dtype, *rest, **options)
    return _renamed(result) if dtype is None else result


def _convert_when_traced(
    original: Function, variable: Any, tx: Any, name: str, *rest: Any, **options: Any
) -> Any:
    result = original(variable, tx, name, *rest, **options)
    if name == "type" and result.is_python_constant():
        return type(result).create(_renamed(result.as_python_constant()))
    return result


def _renamed(name: str) -> str:
    kind = name.removeprefix("torch.anygpu.")
    return f"torch.cuda.{kind}" if kind in NAMES and counts_as_cuda() else name


def _set_default(original: Function, kind: Any, /) -> None:
    kind = _resolved(kind)
    original(kind.on_cpu if isinstance(kind, _TensorType) else kind)
    torch.set_default_device("anygpu" if isinstance(kind, _TensorType) else None)
