"""Layer and group norm as statistics and then pointwise operators, so that their results are cheap values.

Their derivatives stay whole.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .primitives import cast, contiguous, reshape, wide
from .values import aten


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    result, *statistics = _normalize(x, range(x.dim() - len(shape), x.dim()), weight, bias, eps)
    return contiguous(result, x.dtype), *statistics


def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    _: int,
    groups: int,
    eps: float,
) -> Any:
    if not (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)):
        return NotImplemented
    members = groups, channels // groups
    weight, bias = (y if y is None else reshape(y, [*members, *[1] * (x.dim() - 2)]) for y in (weight, bias))
    grouped = reshape(x, [batch, *members, *x.shape[2:]])
    result, *statistics = _normalize(grouped, range(2, grouped.dim()), weight, bias, eps)
    return reshape(cast(result, x.dtype), x.shape), *(reshape(y, [batch, groups]) for y in statistics)


def _normalize(
    x: Tensor, axes: range, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    """The result before it is rounded, and the statistics as the device's own operators save them."""
    widened = wide(x)
    variance, mean = aten.var_mean.correction(widened, list(axes), correction=0, keepdim=True)
    inverse = aten.rsqrt.default(aten.add.Tensor(variance, eps))
    result = aten.mul.Tensor(aten.sub.Tensor(widened, mean), inverse)
    if weight is not None:
        result = aten.mul.Tensor(result, weight)
    if bias is not None:
        result = aten.add.Tensor(result, bias)
    dtype = next(y for y in (weight, bias, x) if y is not None).dtype
    return result, cast(mean, dtype), cast(inverse, dtype)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.native_layer_norm.default: _layer_norm,
    aten.native_group_norm.default: _group_norm,
}
