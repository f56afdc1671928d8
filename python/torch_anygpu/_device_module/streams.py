"""Streams and events. All of a device's streams share one queue, so work runs in the order it was issued."""

from contextlib import AbstractContextManager, nullcontext
from typing import Self

import torch

from .devices import Device, index_of


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0) -> Self:
        return super().__new__(cls, torch.device("anygpu", index_of(device)), priority=priority)


class Event:
    """Makes a plain `torch.Event`, since `elapsed_time` refuses subclasses."""

    def __new__(cls, enable_timing: bool = False, blocking: bool = False) -> torch.Event:  # type: ignore[misc]
        return torch.Event("anygpu", enable_timing=enable_timing, blocking=blocking)


def current_stream(device: Device = None) -> torch.Stream:
    return torch.accelerator.current_stream(index_of(device))


def default_stream(device: Device = None) -> torch.Stream:
    current = current_stream(device)
    return torch.Stream(0, current.device_index, current.device_type)


def set_stream(stream: torch.Stream) -> None:
    torch.accelerator.set_stream(stream)


def stream(stream: torch.Stream | None) -> AbstractContextManager[object]:
    return nullcontext() if stream is None else stream
