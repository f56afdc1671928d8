"""What an exported function takes and returns, as flat lists of tensors with their names."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_Path = tuple[object, ...]


def _walk(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _walk(inner, (*path, str(key)))
    else:
        leaves = tree_leaves(value, is_leaf=lambda x: isinstance(x, Mapping))
        for number, leaf in enumerate(leaves):
            inner = path if leaf is value else (*path, number)
            yield from _walk(leaf, inner) if isinstance(leaf, Mapping) else [(inner, leaf)]


def _named(tree: Any) -> list[tuple[str | None, Any]]:
    """Only what lies in a dict has a name. Where dicts share a key, their places tell them apart."""
    paths, leaves = [path for path, _ in _walk(tree, ())], [leaf for _, leaf in _walk(tree, ())]
    keys = [tuple(itertools.dropwhile(lambda key: isinstance(key, int), path)) for path in paths]
    names = (
        ".".join(map(str, key if keys.count(key) == 1 else path)) if key else None
        for key, path in zip(keys, paths, strict=True)
    )
    return list(zip(names, leaves, strict=True))


def _with_dicts(tree: Any) -> Any:
    """PyTorch's trees do not enter other mappings, such as a tokenizer's result."""
    return tree_map_only(
        Mapping,
        lambda x: {key: _with_dicts(value) for key, value in x.items()},
        tree,
        is_leaf=lambda x: isinstance(x, Mapping),
    )


def named_outputs(result: Any) -> list[tuple[str | None, Any]]:
    """Leaves out a dict's objects that are no values, such as a model's cache."""
    return [
        (name, x)
        for name, x in _named(result)
        if isinstance(x, Tensor | Number if name else object) and x is not None
    ]


class Example:
    """The arguments of one call: a tuple of tensors and dicts, or a dict of keyword arguments."""

    def __init__(self, given: Any) -> None:
        arguments, keywords = ((), given) if isinstance(given, Mapping) else (given, {})
        if not isinstance(arguments, tuple | list) or not all(
            isinstance(x, Tensor | Mapping) for x in arguments
        ):
            raise TypeError("example_inputs must be a tuple of tensors, a dict of them, or a list of either")
        self._tree = _with_dicts((list(arguments), keywords))
        found = [(name, x) for name, x in _named(self._tree) if isinstance(x, Tensor)]
        self.names, self.tensors = [name for name, _ in found], [x for _, x in found]

    def bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function over tensors in the order of `self.tensors`."""

        def call(*tensors: Tensor) -> Any:
            remaining = iter(tensors)
            arguments, keywords = tree_map_only(Tensor, lambda _: next(remaining), self._tree)
            return function(*arguments, **keywords)

        return call


def examples(given: Any) -> Sequence[Example]:
    """One for each shape of a function."""
    is_several = isinstance(given, list) and given and not any(isinstance(x, Tensor) for x in given)
    found = [Example(x) for x in given] if is_several else [Example(given)]
    if len({tuple(zip(x.names, (t.dtype for t in x.tensors), strict=True)) for x in found}) > 1:
        raise ValueError("a function's examples may differ in shape only")
    if len({tuple(t.numel() for t in x.tensors) for x in found}) < len(found):
        raise ValueError(
            "JavaScript picks a function's shape by its inputs' lengths, and two examples have the same. "
            "Export them under two names."
        )
    return found
