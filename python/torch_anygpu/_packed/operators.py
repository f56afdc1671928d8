"""What tracing and autograd need to know of the native operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Parts = Sequence[Tensor | None]

_library = torch.library.Library("anygpu", "FRAGMENT")


def _product_like(
    x: Tensor,
    format: str,
    parts: Parts,
    sizes: Sequence[int],
    group: Sequence[int] = (),
    bias: Tensor | None = None,
    ends: Tensor | None = None,
    sums_rows: bool = False,
) -> Tensor:
    return x.new_empty((*x.shape[:-1], sizes[-1 if sums_rows else -2]))


def _rows_like(
    format: str,
    parts: Sequence[Tensor],
    sizes: Sequence[int],
    group: Sequence[int],
    dtype: torch.dtype,
    rows: Tensor | None = None,
) -> Tensor:
    return parts[0].new_empty(sizes if rows is None else (*rows.shape, sizes[-1]), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.format, parts, ctx.sizes, ctx.group, _, ends, ctx.sums_rows = inputs
    ctx.save_for_backward(ends, *parts)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    ends, *parts = ctx.saved_tensors
    needs = ctx.needs_input_grad
    gradients: list[Any] = [[None] * len(one) if isinstance(one, list) else None for one in needs]
    if needs[0]:
        gradients[0] = torch.ops.anygpu.differentiable_packed_linear(
            gradient, ctx.format, parts, ctx.sizes, ctx.group, None, ends, not ctx.sums_rows
        )
    if needs[5]:
        gradients[5] = gradient.sum_to_size(gradient.shape[-1])
    return tuple(gradients)


# It is an operator of its own, so that inference does not pass through autograd's Python kernel.
_library.define(
    "differentiable_packed_linear(Tensor input, str format, Tensor?[] parts, int[] sizes, int[] group, "
    "Tensor? bias, Tensor? ends, bool sums_rows) -> Tensor"
)
_library.impl("differentiable_packed_linear", torch.ops.anygpu.packed_linear.default, "PrivateUse1")
torch.library.register_autograd(
    "anygpu::differentiable_packed_linear", _gradients, setup_context=_save, lib=_library
)
torch.library.register_fake("anygpu::differentiable_packed_linear", _product_like, lib=_library)
torch.library.register_fake("anygpu::packed_linear", _product_like, lib=_library)
torch.library.register_fake("anygpu::unpack", _rows_like, lib=_library)
