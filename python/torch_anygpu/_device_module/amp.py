"""`torch.amp`, with the device filled in."""

import functools
from typing import Any

import torch


class autocast(torch.autocast):
    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("anygpu", dtype=dtype, enabled=enabled, cache_enabled=cache_enabled)


class GradScaler(torch.amp.GradScaler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__("anygpu", *arguments, **options)


custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="anygpu")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="anygpu")
