"""One node of autograd that stands for all those of a call, which has already run."""

from typing import Any

import torch
from torch import Tensor


class CallNode(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Any, result: list[Tensor], *learning: Tensor) -> Tensor:
        """`call.backward(upstream, needed)` gives the gradients. The list hides the result from autograd."""
        context.call = call
        context.set_materialize_grads(False)
        return result[0]

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(context: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *context.call.backward(upstream, _needed_edges(context))


def _needed_edges(context: Any) -> list[bool]:
    """Whether the running backward pass asks for each of a node's gradients."""
    wants_all = torch.autograd._is_checkpoint_valid()  # as `backward()` does, when it names no inputs
    return [wants_all or _is_needed(node) for node, _ in context.next_functions]


def _is_needed(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it refuses to answer for the leaves that `autograd.grad` asks for
        return True
