"""Tensors that stand for others, and the memory that they take."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .limits import require


class Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> Self:
        require(
            type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested,
            "it takes, saves or gives a tensor that is not a plain one",
        )
        return cls(x.shape, x.stride(), x.dtype, x.device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def copy(to: Tensor, source: Tensor) -> Tensor:
    """`copy_`, which also takes a tensor that is expanded as its source is."""
    if 0 not in to.stride():
        return to.copy_(source)
    first = tuple(slice(1) if stride == 0 else slice(None) for stride in to.stride())
    to[first].copy_(source[first])
    return to


class Alias(torch.autograd.Function):
    """The same memory and history, which later changes in place to the original leave alone."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.set_materialize_grads(False)
        return x.data

    @staticmethod
    def backward(context: Any, upstream: Tensor | None) -> Tensor | None:
        return upstream


def expendable(natives: list[Any], tensors: list[Tensor]) -> Any:
    """Memory that an allocation may take, rather than fail, unless it is pinned."""
    memory = torch.classes.anygpu.Expendable(torch.accelerator.current_device_index(), natives, tensors)
    memory.unpin()
    return memory


def storage_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
