"""flex_attention's `BlockMask`: what a kernel needs of one, and making one in little memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torch_anygpu._patching import Function, around

_NO_BLOCKS = (1 << 30, 1 << 30)  # the size in the mask that PyTorch makes for a call that has none
_PLACES_OF_A_STRIP = 1 << 24
_MOST_COMPILED_STRIPS = 32  # a graph has a copy of the function for each


def install() -> None:
    names = ("mask_mod", "B", "H", "Q_LEN", "KV_LEN", "device", "BLOCK_SIZE")
    around("torch.nn.attention.flex_attention", "create_block_mask", *names)(_create_in_strips)


class Blocks(NamedTuple):
    lists: list[Tensor]  # the counts and indices of the partial blocks, and then of the full ones
    size: tuple[int, ...]

    @classmethod
    def of(cls, block_mask: tuple[Any, ...]) -> Self:
        """From `BlockMask.as_tuple()`."""
        size = block_mask[-3:-1]
        lists = [] if size == _NO_BLOCKS else [x for x in block_mask[2:6] if x is not None]
        while lists and lists[1].dim() < 4:
            lists = [x.unsqueeze(0) for x in lists]
        return cls(lists, size)

    def as_function(
        self, mask_mod: Function, captured: tuple[Any, ...], keys: int
    ) -> tuple[Function, tuple[Any, ...]]:
        """A mask function that heeds the lists, which PyTorch's unfused way ignores, and what it captures."""
        if not self.lists:
            return mask_mod, captured
        columns = -(-keys // self.size[1])
        partial = _as_grid(self.lists[0], self.lists[1], columns)
        full = (
            _as_grid(self.lists[2], self.lists[3], columns) if self.lists[2:] else torch.zeros_like(partial)
        )

        def heeding(b: Tensor, h: Tensor, i: Tensor, j: Tensor, *rest: Any) -> Any:
            in_part, in_full = (
                grid[b % grid.size(0), h % grid.size(1), i // self.size[0], j // self.size[1]]
                for grid in rest[:2]
            )
            return in_full | (in_part & mask_mod(b, h, i, j, *rest[2:]))

        return heeding, (partial, full, *captured)


def _as_grid(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    is_listed = torch.arange(indices.size(3), device=indices.device) < counts.unsqueeze(3)
    places = indices.long().where(is_listed & (indices >= 0) & (indices < columns), columns)
    return is_listed.new_zeros((*counts.shape, columns + 1)).scatter(3, places, True)


def _create_in_strips(
    original: Function,
    mask_mod: Function,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | Sequence[int] = 128,
    *rest: Any,
    **options: Any,
) -> Any:
    from torch.nn.attention import flex_attention as flex

    places_of_a_query = (B or 1) * (H or 1) * KV_LEN
    if (
        places_of_a_query * Q_LEN <= _PLACES_OF_A_STRIP
        or torch.device(device or torch.accelerator.current_accelerator() or "cpu").type != "anygpu"
        or flex._get_mod_type(mask_mod) != flex._ModificationType.MASK_MOD
        or rest
        or any(name != "_compile" for name in options)
    ):
        return original(mask_mod, B, H, Q_LEN, KV_LEN, device, BLOCK_SIZE, *rest, **options)
    rows, columns = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    blocks = max(_PLACES_OF_A_STRIP // (places_of_a_query * rows), 1)
    if torch.compiler.is_compiling():
        blocks = max(blocks, -(-Q_LEN // (rows * _MOST_COMPILED_STRIPS)))
    partial, full = [], []
    for first in range(0, Q_LEN, blocks * rows):
        count = min(blocks * rows, Q_LEN - first)
        strip: Any = flex._convert_mask_to_block_mask(
            flex.create_mask(_from_query(first, mask_mod), B, H, count, KV_LEN, device), rows, columns, True
        )
        partial.append(strip[0])
        full.append(strip[1])
    grids = torch.cat(partial, 2), torch.cat(full, 2)
    return flex._create_sparse_block_from_block_mask(grids, mask_mod, (Q_LEN, KV_LEN), rows, columns)


def _from_query(first: int, mask_mod: Function) -> Function:
    return lambda b, h, i, j: mask_mod(b, h, i + first, j)
