"""Tensors that are saved as autograd saves them, but that no backward pass frees.

Autograd checks and frees all of a node's tensors together. A region stands for many of eager mode's nodes,
and a backward pass may run only some of those.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Saved:
    def __init__(self, tensors: Sequence[Tensor], anchor: Tensor) -> None:
        """`anchor` is any tensor that needs a gradient. It gets none from here."""
        self._handle = _Saving.apply(tensors, anchor)

    def unpack(self) -> tuple[Tensor, ...]:
        """It calls the saved-tensor hooks, or raises if a tensor was changed in place."""
        tensors: tuple[Tensor, ...] = self._handle.grad_fn.saved_tensors
        return tensors


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensors: Sequence[Tensor], _: Tensor) -> Tensor:
        context.save_for_backward(*tensors)
        return torch.empty(0, device="cpu")
