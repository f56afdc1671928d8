"""Compiled graphs compute cheap values again in the backward pass, instead of saving them.

`regions` finds the cheap operators that lead to one result. At a region's first call with some shapes,
`trace` takes down what eager mode would run for it, and `plan` decides what to save. `call` then stands for
it in autograd, and runs code that `schedule` has put in the order in which the device fuses it.
"""

import torch

from .casts import expose_casts
from .node import Recomputed
from .regions import Region, find_regions


def recompute_regions(module: torch.fx.GraphModule, is_checkpointed: bool) -> None:
    """`is_checkpointed` is for the body of a checkpoint that Dynamo captured."""
    expose_casts(module.graph)
    # Earlier regions' results are later ones' inputs, so all are taken out before any is replaced.
    regions = find_regions(module.graph)
    calls = [Recomputed(region, is_checkpointed) for region in regions]
    replaced: dict[torch.fx.Node, torch.fx.Node] = {}
    for number, (region, call) in enumerate(zip(regions, calls, strict=True)):
        setattr(module, name := f"recomputed_{number}", call)
        replaced[region.root] = _replace(region, name, [replaced.get(x, x) for x in region.inputs])
    module.recompile()


def _replace(region: Region, attribute: str, inputs: list[torch.fx.Node]) -> torch.fx.Node:
    graph = region.root.graph
    with graph.inserting_before(region.root):
        call = graph.call_method("run", (graph.create_node("get_attr", attribute), *inputs))
    region.root.replace_all_uses_with(call)
    for node in reversed(region.members):
        graph.erase_node(node)
    return call
