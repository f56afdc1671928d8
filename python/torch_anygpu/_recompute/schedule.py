"""Code for traced values, in an order that the device fuses into few kernels with no temporaries.

The device fuses pointwise operators only into their one reader. So each kernel gets its own copy of those
that lead to it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .values import Value, sources

Code = Callable[..., list[Tensor]]

# These take their operator's arguments, and cost the host half as much as a call through `torch.ops`.
_METHODS = {
    *(
        "add",
        "sub",
        "mul",
        "div",
        "pow",
        "neg",
        "exp",
        "log",
        "tanh",
        "sigmoid",
        "sqrt",
        "rsqrt",
        "reciprocal",
    ),
    *("eq", "ne", "clamp", "gather", "masked_fill", "sum", "mean", "amax", "reshape", "expand", "unsqueeze"),
}


def schedule(inputs: Sequence[Value], results: Sequence[Value], is_inlined: Callable[[Value], bool]) -> Code:
    """The last result's kernel comes last. Each value is freed after its last use."""
    graph = torch.fx.Graph()
    stored = {value: graph.placeholder(f"input_{number}") for number, value in enumerate(inputs)}
    device = results[0].example.device.index

    def store(value: Value) -> None:
        if value in stored:
            return
        for source in sources(value.operands, lambda x: x in stored or not (x.is_view or is_inlined(x))):
            store(source)
        if any(is_inlined(x.base) and x.base not in stored for x in value.operands):
            # An operator that is still held back would join the chain, and keep it out of a reduction.
            graph.call_function(torch.ops.anygpu.flush.default, (device,))
        stored[value] = emit(value, {})

    def emit(value: Value, inlined: dict[Value, torch.fx.Node]) -> torch.fx.Node:
        if value in stored:
            return stored[value]
        if value not in inlined:
            args, kwargs = tree_map_only(Value, lambda x: emit(x, inlined), (value.args, value.kwargs))
            inlined[value] = _call(graph, value, args, kwargs)
        return inlined[value]

    for result in results:
        store(result.base)
    graph.output([emit(result, {}) for result in results])
    return torch.fx.GraphModule({}, graph).forward


def _call(
    graph: torch.fx.Graph, value: Value, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> torch.fx.Node:
    name = getattr(value.operator, "_opname", None)
    # The methods take `alpha` only by name.
    is_scaled = name in ("add", "sub") and len(args) > 2
    if name in _METHODS and isinstance(args[0], torch.fx.Node) and not is_scaled:
        return graph.call_method(name, args, kwargs)
    if name == "_to_copy":
        options = {"copy": True, "memory_format": kwargs.get("memory_format") or torch.preserve_format}
        return graph.call_method("to", (args[0], value.example.dtype), options)
    return graph.call_function(value.operator, args, kwargs)


@contextmanager
def running_code(device: int) -> Iterator[None]:
    """The trace has settled all dtypes and derivatives. A tensor gets memory only if a kernel writes it."""
    with torch._C._DisableAutocast():
        shortages = torch.ops.anygpu.begin_lazy_memory.default()
        try:
            yield
        finally:
            torch.ops.anygpu.end_lazy_memory.default(device, shortages)
