"""Hands a compiled kernel's arguments to the native library."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from torch_anygpu._triton.compiler import NAME

_launch = torch.ops.anygpu.launch_triton.default


class TileTooLarge(OutOfResources):  # type: ignore[misc]
    """Autotuning skips a configuration that raises this."""

    def __init__(self, message: str) -> None:
        super().__init__(0, 0, message)

    def __str__(self) -> str:
        return f"{self.name}. Use smaller blocks."

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.name,)


class Launcher:
    def __init__(self, source: Any, metadata: object) -> None:
        self._name, self._parameters = source.name, list(source.signature)
        self._types = list(source.signature.values())
        self._is_flat = all(isinstance(one, str) and not one.startswith("tensordesc") for one in self._types)
        self._places = _places(self._types) if self._is_flat else None

    def __call__(
        self,
        x: int,
        y: int,
        z: int,
        stream: int,
        kernel: int,
        warps: int,
        metadata: object,
        on_entry: Any,
        on_exit: Any,
        *arguments: Any,
    ) -> None:
        places, given = self._places, arguments
        if places is None:
            flat = list(_flattened(self._types, arguments))
            places, arguments = _places(kind for kind, _ in flat), tuple(value for _, value in flat)
        pointers, integers, floats = places
        if on_entry is not None:
            on_entry(metadata)
        try:
            _launch(
                [kernel, warps, x, y, z, *[_signed(arguments[i]) for i in integers]],
                [_tensor(arguments[i]) for i in pointers],
                [arguments[i] for i in floats],
            )
        except ValueError as error:
            raise TileTooLarge(str(error).partition("\n")[0]) from None
        except (AttributeError, RuntimeError):
            self._refuse_mistakes((x, y, z), given)
            raise
        if on_exit is not None:
            on_exit(metadata)

    def _refuse_mistakes(self, grid: tuple[int, int, int], arguments: Sequence[Any]) -> None:
        """Says in the kernel's own terms why a launch failed. Launches that succeed do not pay for it."""
        kernel = f"The Triton kernel `{self._name}`"
        try:
            list(map(operator.index, grid))
        except TypeError:
            raise TypeError(f"{kernel} needs a grid of integers, not {grid}") from None
        for name, declared, argument in zip(self._parameters, self._types, arguments, strict=False):
            for pointer in (value for kind, value in _flattened([declared], [argument]) if kind[0] == "*"):
                tensor = getattr(pointer, "base", pointer)
                if not isinstance(tensor, torch.Tensor):
                    raise TypeError(
                        f"{kernel} was given {type(pointer).__name__} for `{name}`, which must be a tensor"
                    ) from None
                if tensor.device.type != NAME:
                    raise RuntimeError(
                        f"{kernel} runs on anygpu, and was given a tensor on {tensor.device} for `{name}`"
                    ) from None


def _places(types: Iterable[str]) -> tuple[list[int], list[int], list[int]]:
    """Where the pointers, the integers and the floats are."""
    places: tuple[list[int], list[int], list[int]] = [], [], []
    for place, kind in enumerate(types):
        if kind != "constexpr":
            places[0 if kind[0] == "*" else 1 if kind[0] in "iu" else 2].append(place)
    return places


def _flattened(types: Sequence[Any], arguments: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Tuples and descriptors, taken apart as Triton's passes take their parameters apart."""
    for kind, value in zip(types, arguments, strict=True):
        if isinstance(kind, tuple):
            yield from _flattened(kind, value)
        elif kind.startswith("tensordesc"):
            sizes = [*value.shape, *value.strides]
            rounds = [value.round_f32_to_tf32] if hasattr(value, "round_f32_to_tf32") else []
            yield "*", value.base
            yield from (("i64", number) for number in (*sizes, value.padding == "nan", *rounds, *sizes))
        else:
            yield kind, value


def _signed(number: int) -> int:
    return number - (1 << 64) if number >= 1 << 63 else int(number)


def _tensor(pointer: Any) -> Any:
    """`triton.reinterpret` wraps a tensor."""
    return pointer if isinstance(pointer, torch.Tensor) else pointer.base
