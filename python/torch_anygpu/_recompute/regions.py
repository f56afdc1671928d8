"""The regions of a graph from Dynamo: cheap operators whose values serve only to compute one result.

Nobody else sees the values inside a region, so none can have a hook or be changed in place.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from .operators import Kind, kind_of

# With fewer elements the host is the limit, and a region costs it more than eager mode's operators.
FEWEST_ELEMENTS = 1 << 21
# Each reduction in a region computes all that leads to it again.
_MOST_MEMBERS = 32
_CHEAP = Kind.CHEAP, Kind.CHEAP_BY_RESULT, Kind.CONVERSION, Kind.RESHAPE
_Number = int | float | torch.SymInt | torch.SymFloat


@dataclass
class Region:
    members: list[Node]  # in the graph's order
    inputs: list[Node]
    # The numbers of the inputs that other code could change before the backward pass.
    exposed: frozenset[int]
    # The numbers of those that nothing else reads or saves.
    exclusive: frozenset[int]

    @property
    def root(self) -> Node:
        return self.members[-1]

    def extract(self) -> torch.fx.GraphModule:
        """Equal regions get equal code."""
        graph = torch.fx.Graph()
        copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(self.inputs)}
        for node in self.members:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
        graph.output(copies[self.root])
        return torch.fx.GraphModule({}, graph)


def is_large(x: object) -> bool:
    """A size that varies may be."""
    if not isinstance(x, torch.Tensor):
        return False
    count = x.numel()
    return isinstance(count, torch.SymInt) or count >= FEWEST_ELEMENTS


def find_regions(graph: torch.fx.Graph) -> list[Region]:
    regions = []
    for members in _cones(graph):
        read = (x for node in members for x in node.all_input_nodes if x not in members)
        inputs = list(dict.fromkeys(read))
        if _may_pay(members, inputs):
            exposed = frozenset(number for number, x in enumerate(inputs) if not _is_private(x))
            exclusive = frozenset(number for number, x in enumerate(inputs) if _is_only_for(members, x))
            regions.append(Region(members, inputs, exposed, exclusive))
    return regions


def _cones(graph: torch.fx.Graph) -> list[list[Node]]:
    """A region runs where its root stood, so no member may lie before an operator of unknown effect."""
    cones: dict[Node, list[Node]] = {}
    roots: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        if kind_of(node) is None and node.op != "placeholder":
            roots.clear()
        elif may_be_member(node):
            owner, *others = {roots.get(user) for user in node.users} or {None}
            if owner is not None and not others and len(cones[owner]) < _MOST_MEMBERS:
                roots[node] = owner
                cones[owner].insert(0, node)
            elif _may_be_root(node):
                roots[node], cones[node] = node, [node]
    return list(reversed(cones.values()))


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def may_be_member(node: Node) -> bool:
    inputs = [example_of(x) for x in node.all_input_nodes]
    return (
        kind_of(node) in _CHEAP
        and _is_plain(example_of(node))
        and all(_is_plain(x) or isinstance(x, _Number) for x in inputs)
    )


def _is_plain(x: object) -> bool:
    return type(x) is FakeTensor and x.device.type == "anygpu" and x.layout == torch.strided


def _may_be_root(node: Node) -> bool:
    if kind_of(node) is Kind.CONVERSION:
        return bool(example_of(node).dtype != example_of(node.all_input_nodes[0]).dtype)
    return kind_of(node) is Kind.CHEAP


def _may_pay(members: list[Node], inputs: list[Node]) -> bool:
    """Most operators that stand alone save only their inputs anyway."""
    root = members[-1]
    is_composite = getattr(root.target, "__name__", "") in ("cross_entropy", "rms_norm")
    return (
        example_of(root).requires_grad
        and (is_composite or sum(kind_of(node) is not Kind.RESHAPE for node in members) > 1)
        and any(is_large(example_of(x)) for x in inputs)
    )


def _is_only_for(members: list[Node], node: Node) -> bool:
    """Other operators may save their results."""
    return kind_of(node) is Kind.PRODUCT and all(user in members for user in node.users)


def _is_private(node: Node) -> bool:
    """Whether its memory is made in this graph, and reaches only operators that leave it alone."""
    sources = [x for x in node.all_input_nodes if _may_alias(node, x)]
    return kind_of(node) is not None and _stays_inside(node) and all(map(_is_private, sources))


def _stays_inside(node: Node) -> bool:
    return all(
        kind_of(user) is not None and (not _may_alias(user, node) or _stays_inside(user))
        for user in node.users
    )


def _may_alias(user: Node, source: Node) -> bool:
    if isinstance(example_of(source), _Number):
        return False
    if kind_of(user) is Kind.CONVERSION and _is_plain(example_of(user)) and _is_plain(example_of(source)):
        return bool(example_of(user).dtype == example_of(source).dtype)
    return kind_of(user) in (Kind.CONVERSION, Kind.RESHAPE, Kind.ALIAS)
