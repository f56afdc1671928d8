"""`torch.cuda`'s functions, which libraries call with whatever device a tensor is on.

For an anygpu device they would raise, so those of `torch.anygpu` can answer instead.
"""

import functools
from typing import Any

import torch

from torch_anygpu._choice import is_ours
from torch_anygpu._patching import Function, around

_TAKING_A_DEVICE = """
    current_stream default_stream synchronize set_device get_device_capability get_device_name
    get_device_properties mem_get_info memory_stats memory_allocated memory_reserved max_memory_allocated
    max_memory_reserved reset_peak_memory_stats get_rng_state set_rng_state
"""


@functools.cache
def install() -> None:
    for name in _TAKING_A_DEVICE.split():
        around("torch.cuda", name, "device")(_forward)


def _forward(original: Function, *arguments: Any, **options: Any) -> Any:
    for value in (*arguments, *options.values()):
        if isinstance(value, str | torch.device) and is_ours(value):
            return getattr(torch.get_device_module("anygpu"), original.__name__)(*arguments, **options)
    return original(*arguments, **options)
