"""How much of a model `device_map="auto"` may put where."""

from typing import Any

import torch

from torch_anygpu._choice import is_preferred
from torch_anygpu._patching import Function

anygpu = torch.get_device_module("anygpu")


def max_memory(original: Function, max_memory: Any = None) -> Any:
    """Left alone, it takes the cache for used memory, and counts an integrated GPU's again as the host's."""
    if max_memory is not None or not is_preferred():
        return original(max_memory)
    import psutil

    anygpu.empty_cache()
    room = original(None)
    gpus = [place for place in room if isinstance(place, int)]
    shared = sum(room[index] for index in gpus if anygpu.get_device_properties(index).is_integrated)
    if shared and "cpu" in room:
        room["cpu"] = min(room["cpu"], max(0, psutil.virtual_memory().available - shared))
    return room
