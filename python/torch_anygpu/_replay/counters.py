"""Integers that a graph only counts with, such as the length of a cache. No kernel depends on them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node


class Counters:
    """Calls that differ only in these share a capture, and the host does their arithmetic."""

    def __init__(self, graph: Graph) -> None:
        inputs, results = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
        arithmetic = Graph()
        copies = {x: arithmetic.placeholder(x.name) for x in inputs}
        integers = {x for x in inputs if _is_integer(x)}
        for node in graph.nodes:
            if node.op == "call_function" and _is_integer(node) and integers.issuperset(node.all_input_nodes):
                integers.add(node)
                copies[node] = arithmetic.node_copy(node, copies.__getitem__)

        def only_counts(node: Node) -> bool:
            return node in integers and all(user.op == "output" or only_counts(user) for user in node.users)

        self.inputs = frozenset(number for number, x in enumerate(inputs) if only_counts(x))
        assert isinstance(results, tuple | list)
        arithmetic.output([(number, copies[y]) for number, y in enumerate(results) if y in integers])
        self._count = GraphModule({}, arithmetic).forward

    def update(self, results: list[Any], inputs: Sequence[Any]) -> None:
        for number, value in self._count(*inputs):
            results[number] = value


def _is_integer(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.SymInt)
