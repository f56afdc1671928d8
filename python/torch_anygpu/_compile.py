"""`torch.compile` with its default backend: graphs that touch anygpu run eager mode's operators.

Inductor generates no code for this device, and would only split fused operators into slower primitives.
`_recompute` lets a graph save less for its backward pass, and `_replay` spares the host.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from torch_anygpu._patching import Function, around


def install() -> None:
    # The one step that sees a graph before it is decomposed and exists before Dynamo and Inductor load.
    around("torch", "_TorchCompileInductorWrapper.__call__")(_compile_graph)


def _compile_graph(
    inductor: Function, backend: Any, graph: torch.fx.GraphModule, inputs: Any, **options: Any
) -> Any:
    devices = _devices(graph, inputs)
    if not any(device.type == "anygpu" for device in devices):
        return inductor(backend, graph, inputs, **options)
    from torch_anygpu._recompute import recompute_regions
    from torch_anygpu._replay import Replaying

    graph = _with_eager_checkpoints(graph)
    # What the CPU computes would not be computed again.
    replays = backend.config.get("triton.cudagraphs") and len(devices) == 1
    # It judges the operators while they are still in the graph.
    replaying = Replaying(graph, *devices) if replays else None
    for module in _with_checkpointed_bodies(graph):
        recompute_regions(module, is_checkpointed=module is not graph)
    return replaying or graph.forward


def _with_eager_checkpoints(graph: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Dynamo's checkpoints leave it to a compiler to replay random numbers, so dropout would get new ones."""
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                if node.target is torch.ops.higher_order.tag_activation_checkpoint:
                    node.target, node.kwargs = _checkpoint, {}
            module.recompile()
    return graph


def _checkpoint(body: torch.fx.GraphModule, *inputs: Any) -> Any:
    return checkpoint(body, *inputs, use_reentrant=False)


def _with_checkpointed_bodies(graph: torch.fx.GraphModule) -> set[torch.fx.GraphModule]:
    """Other subgraphs belong to higher-order operators, which read them."""
    found = {graph}
    for node in graph.graph.nodes:
        if node.target is _checkpoint:
            found |= _with_checkpointed_bodies(getattr(graph, node.args[0].target))
    return found


def _devices(graph: torch.fx.GraphModule, inputs: Any) -> set[torch.device]:
    """Inputs alone do not tell: a graph can make tensors on a device, or move them there."""
    traced = [
        node.meta.get("example_value")
        for module in graph.modules()
        if isinstance(module, torch.fx.GraphModule)
        for node in module.graph.nodes
    ]
    return {value.device for value in tree_leaves([inputs, traced]) if isinstance(value, torch.Tensor)}
