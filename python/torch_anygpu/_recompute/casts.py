"""Autocast's casts before products, made explicit so that the region before one can end with its cast.

That region's result, and its gradient, then never exist in float32.
"""

import torch
from torch.fx import Node

from .operators import Kind, kind_of
from .regions import example_of, is_large, may_be_member


def expose_casts(graph: torch.fx.Graph) -> None:
    for product in [node for node in graph.nodes if kind_of(node) is Kind.PRODUCT]:
        dtype = getattr(example_of(product), "dtype", None)
        if dtype not in (torch.float16, torch.bfloat16):
            continue
        for factor in filter(_is_computed_for_it_in_float32, product.all_input_nodes):
            with graph.inserting_before(product):
                cast = graph.call_method("to", (factor, dtype))
            cast.meta["example_value"] = _as_dtype(example_of(factor), dtype)
            product.replace_input_with(factor, cast)


def _is_computed_for_it_in_float32(factor: Node) -> bool:
    """Autocast keeps the cast of a leaf for its other uses."""
    x = example_of(factor)
    if not (may_be_member(factor) and is_large(x) and x.dtype == torch.float32 and not x.is_leaf):
        return False
    product, *others = factor.users
    return not others and [*product.args, *product.kwargs.values()].count(factor) == 1


def _as_dtype(example: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    with torch.enable_grad():
        return example.to(dtype)
