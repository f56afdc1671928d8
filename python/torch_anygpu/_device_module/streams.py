"""Streams and events. All of a device's streams share one queue, so work runs in the order it was issued."""

from contextlib import AbstractContextManager, nullcontext
from typing import Self

import torch

from torch_anygpu._choice import is_ours

from .devices import Device, index_of


class _StreamType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """`current_stream` gives a plain `torch.Stream`."""
        is_plain = cls is Stream and isinstance(instance, torch.Stream) and is_ours(instance.device)
        return is_plain or super().__instancecheck__(instance)


class Stream(torch.Stream, metaclass=_StreamType):
    def __new__(cls, device: Device = None, priority: int = 0) -> Self:
        return super().__new__(cls, torch.device("anygpu", index_of(device)), priority=priority)


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and is_ours(instance.device)


class Event(metaclass=_EventType):
    """Makes a plain `torch.Event`, since `elapsed_time` refuses subclasses."""

    def __new__(  # type: ignore[misc]
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> torch.Event:
        if interprocess or external:
            raise RuntimeError("An anygpu Event cannot be made with interprocess=True or external=True.")
        return torch.Event("anygpu", enable_timing=enable_timing, blocking=blocking)


def current_stream(device: Device = None) -> torch.Stream:
    return torch.accelerator.current_stream(index_of(device))


def default_stream(device: Device = None) -> torch.Stream:
    current = current_stream(device)
    return torch.Stream(0, current.device_index, current.device_type)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


def stream(stream: torch.Stream | None) -> AbstractContextManager[object]:
    return nullcontext() if stream is None else stream
