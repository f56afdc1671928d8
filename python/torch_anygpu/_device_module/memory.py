"""Figures of the caching allocator, in bytes."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from .devices import Device, index_of

_fractions: dict[int, float] = {}


def empty_cache() -> None:
    """Give unused cached memory back to the driver."""
    torch.accelerator.empty_cache()


def memory_stats(device: Device = None) -> dict[str, Any]:
    """Before the first tensor they are zeros, since CUDA has them once it has been asked for a device."""
    return OrderedDict(sorted(_flattened(memory_stats_as_nested_dict(device))))


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    return torch._C._accelerator_getDeviceStats(index_of(device))


def _flattened(stats: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    for name, value in stats.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def memory_allocated(device: Device = None) -> int:
    return torch.accelerator.memory_allocated(index_of(device))


def max_memory_allocated(device: Device = None) -> int:
    return torch.accelerator.max_memory_allocated(index_of(device))


def memory_reserved(device: Device = None) -> int:
    return torch.accelerator.memory_reserved(index_of(device))


def max_memory_reserved(device: Device = None) -> int:
    return torch.accelerator.max_memory_reserved(index_of(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(index_of(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(index_of(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free and the total memory for tensors, within the driver's budget and the process's limits."""
    return torch.accelerator.get_memory_info(index_of(device))


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """A table of `memory_stats`."""
    stats, columns = memory_stats(device), ("current", "peak", "allocated", "freed")
    lines = [f"{f'anygpu:{index_of(device)}, MiB':<18}" + "".join(f"{column:>12}" for column in columns)]
    for title, key in (("Allocated memory", "allocated_bytes"), ("Reserved memory", "reserved_bytes")):
        sizes = (stats[f"{key}.all.{column}"] / 2**20 for column in columns)
        lines.append(f"{title:<18}" + "".join(f"{size:12.1f}" for size in sizes))
    return "\n".join(lines)


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    """Raise `torch.OutOfMemoryError` rather than reserve more than this share of the device's memory."""
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    index = index_of(device)
    torch.ops.anygpu.limit_memory(index, float(fraction))
    _fractions[index] = fraction


def get_per_process_memory_fraction(device: Device = None) -> float:
    return _fractions.get(index_of(device), 1.0)
