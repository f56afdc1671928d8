"""Products that no kernel serves. They expand only a strip of the weight's rows at a time."""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from torch_anygpu._packed.weight import Weight

STRIP_ELEMENTS = 1 << 22


class _Product(torch.autograd.Function):
    """Autograd's own product would save every strip."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: "_Held", first: int, sums_rows: bool) -> Tensor:
        rows, depth = weight.it.sizes[-2:]
        step = max(1, STRIP_ELEMENTS // depth)
        strips = (
            weight.it.decoded(slice(first + start, first + min(start + step, rows)), x.dtype)
            for start in range(0, rows, step)
        )
        if not sums_rows:
            return torch.cat([x @ strip.T for strip in strips], -1)
        total = x.new_zeros((*x.shape[:-1], depth), dtype=torch.promote_types(x.dtype, torch.float32))
        for part, strip in zip(x.split(step, -1), strips, strict=True):
            total += part @ strip
        return total.to(x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.weight, ctx.first, ctx.sums_rows = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return _Product.apply(gradient, ctx.weight, ctx.first, not ctx.sums_rows), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _Product.apply(tangent, ctx.weight, ctx.first, ctx.sums_rows)


class _Held:
    """`torch.func` would take a tuple apart."""

    def __init__(self, it: Weight) -> None:
        self.it = it


# The libraries' decoders use NumPy, and the experts' ends are read on the host.
@_disable_dynamo
def product(x: Tensor, weight: Weight, ends: Tensor | None, sums_rows: bool) -> Tensor:
    held = _Held(weight)
    if ends is None:
        result: Tensor = _Product.apply(x, held, 0, sums_rows)
        return result
    rows, depth = weight.sizes[-2:]
    *routed, rest = x.tensor_split(ends.tolist())
    results = [
        _Product.apply(part, held, at * rows, sums_rows) for at, part in enumerate(routed) if len(part)
    ]
    return torch.cat([*results, rest.new_zeros(len(rest), depth if sums_rows else rows)])
