"""The description of a packed weight."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Rows = slice | Tensor

_FORMATS = frozenset(torch.ops.anygpu.packed_formats())


class Weight(NamedTuple):
    """It is made for each call, because offloading and `.to()` put other tensors in a layer."""

    format: str
    parts: list[Tensor | None]  # in the order of src/ops/packed/formats.cpp
    sizes: tuple[int, ...]  # (rows, depth), perhaps after a number of experts, whose rows follow each other
    group: tuple[int, ...] = ()  # the rows and the inputs that share a scale
    # The plain way to get some rows as floats, off the device and for a format that it does not read.
    decode: "Callable[[Weight, Rows], Tensor] | None" = None

    def part(self, number: int) -> Tensor:
        part = self.parts[number]
        assert part is not None
        return part

    def has_kernel(self) -> bool:
        return self.format in _FORMATS and self.part(0).device.type == "anygpu"

    def decoded(self, rows: Rows, dtype: torch.dtype) -> Tensor:
        if self.decode is None:
            raise RuntimeError(f"a weight in the format {self.format} must be on the anygpu device")
        with torch.no_grad():
            return self.decode(self, rows).to(dtype)
