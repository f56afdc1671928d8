"""What a captured call saves for its backward pass."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from .limits import require
from .tensors import Layout, storage_of


class SavedInput(NamedTuple):
    """A tensor that autograd saved, and that is an input or a view of one."""

    number: int
    view: tuple[torch.Size, tuple[int, ...], int] | None  # the shape, the strides and the distance


class Saves(torch.autograd.graph.saved_tensors_hooks):
    """Takes down what autograd saves, in order."""

    def __init__(self) -> None:
        seen: list[tuple[Tensor, int, int]] = []

        def pack(x: Tensor) -> Tensor:
            seen.append((x.detach(), x._version, id(x)))
            return seen[-1][0]

        super().__init__(pack, lambda x: x)
        self._seen = seen

    def __enter__(self) -> Self:  # type: ignore[override]
        super().__enter__()
        return self

    def sorted_out(self, stand_ins: dict[int, Tensor], results: list[Tensor]) -> list[Tensor | SavedInput]:
        # Without any, only autograd knows whether a second backward pass is an error.
        require(bool(self._seen), "it saves nothing for its backward pass")
        owners: dict[int, list[int]] = {}
        for i, x in stand_ins.items():
            owners.setdefault(storage_of(x), []).append(i)
        given_out = set(map(storage_of, results)) - owners.keys()
        saved: list[Tensor | SavedInput] = []
        for x, version, identity in self._seen:
            Layout.of(x)
            require(x._version == version, "it changes a tensor that its backward pass needs")
            # The caller may hook or change a result, and the backward pass would have to follow.
            require(
                storage_of(x) not in given_out or x.numel() == 0, "its backward pass needs one of its results"
            )
            if x.numel() == 0 or storage_of(x) not in owners:
                saved.append(x)
                continue
            number, *others = owners[storage_of(x)]
            whole = stand_ins[number]
            require(
                not others
                and (x.dtype, x.is_conj(), x.is_neg()) == (whole.dtype, whole.is_conj(), whole.is_neg()),
                "its backward pass needs inputs that share their memory, or one in another dtype",
            )
            view = x.shape, x.stride(), int(x.storage_offset() - whole.storage_offset())
            saved.append(SavedInput(number, None if identity == id(whole) else view))
        return saved
