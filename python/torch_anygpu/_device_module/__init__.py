"""`torch.anygpu`: the counterpart of `torch.cuda`."""

import sys

import torch

from . import amp, ending
from .devices import (
    current_device,
    device,
    device_count,
    device_of,
    get_device_capability,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from .graphs import Graph, graph, graph_pool_handle, is_current_stream_capturing
from .memory import (
    empty_cache,
    get_per_process_memory_fraction,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
)
from .profiler import profile
from .random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from .streams import Event, Stream, current_stream, default_stream, set_stream, stream

OutOfMemoryError = torch.OutOfMemoryError

# So that `from torch.anygpu.amp import autocast` works.
sys.modules["torch.anygpu.amp"] = amp


def stats() -> dict[str, int]:
    """Running counts over all devices, such as launches, compiles and fallbacks."""
    return dict(torch.ops.anygpu.stats())


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def __getattr__(name: str) -> bool:
    # Activation checkpointing replays the generator only if it finds this attribute, and finds it true.
    if name == "_initialized":
        return is_initialized()
    raise AttributeError(f"module 'torch.anygpu' has no attribute '{name}'")


def _lazy_init() -> None:
    """Without this, PyTorch 2.11 never counts the device as in use, and skips `accelerator.synchronize()`."""


def _is_in_bad_fork() -> bool:
    return bool(torch.ops.anygpu.in_bad_fork())


ending.install()
