"""The values of a traced region, each with the ATen operator that computes it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

# None of these depends on strides, which may be others in the backward pass than in the trace.
VIEWS = {
    *(aten.reshape.default, aten.expand.default, aten.permute.default, aten.transpose.int, aten.t.default),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
}
_UNTAGGED_POINTWISE = {
    *("_to_copy", "clone", "masked_fill", "where", "rsub", "softplus_backward", "mish_backward"),
    *(
        "gelu",
        "gelu_backward",
        "elu",
        "elu_backward",
        "leaky_relu",
        "leaky_relu_backward",
        "hardtanh_backward",
    ),
    *("hardswish", "hardswish_backward", "hardsigmoid_backward", "silu_backward", "threshold_backward"),
}


@dataclass(eq=False)
class Value:
    """An input has no operator, and an operator with several results has a tuple as its example."""

    example: Any
    operator: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def operands(self) -> list["Value"]:
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Value)]

    @property
    def is_view(self) -> bool:
        return self.operator in VIEWS

    @property
    def is_pointwise(self) -> bool:
        return (
            isinstance(self.operator, torch._ops.OpOverload)
            and isinstance(self.example, Tensor)
            and (torch.Tag.pointwise in self.operator.tags or self.operator._opname in _UNTAGGED_POINTWISE)
        )

    @property
    def is_dense(self) -> bool:
        """Whether a copy has the same strides."""
        axes = sorted((s, n) for s, n in zip(self.example.stride(), self.example.shape, strict=True) if n > 1)
        return all(stride == prod(n for _, n in axes[:i]) for i, (stride, _) in enumerate(axes))

    @property
    def base(self) -> "Value":
        return self.operands[0].base if self.is_view else self

    @property
    def elements(self) -> int:
        return self.example.numel() if isinstance(self.example, Tensor) else 0

    @property
    def bytes(self) -> int:
        return self.elements and self.elements * self.example.element_size()


def sources(values: Iterable[Value], is_source: Callable[[Value], bool]) -> list[Value]:
    """The first values on each way back from `values` for which `is_source` holds."""
    found, seen, pending = [], set(), list(values)[::-1]
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if is_source(value):
            found.append(value)
        else:
            pending += reversed(value.operands)
    return found
