"""Steps for decompositions, which run below the dispatcher's composite operators such as `to`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .values import aten

_copy: Callable[..., Tensor] = aten._to_copy.default
_view: Callable[..., Tensor] = aten.view.default


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else _copy(x, dtype=dtype)


def wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else cast(x, torch.float32)


def contiguous(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.is_contiguous():
        return cast(x, dtype)
    return _copy(x, dtype=dtype, memory_format=torch.contiguous_format)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    try:
        return _view(x, shape)
    except (RuntimeError, ValueError):
        return _view(contiguous(x, x.dtype), shape)
