"""The Python variables that a function can reach: its closure, its globals, and what those hold."""

import argparse
import functools
import inspect
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

_MOST_ITEMS = 10_000  # a larger container holds data, such as a vocabulary
# What these count has no bearing on results. A static cache reports by itself when it is full.
_IRRELEVANT = ("torch._", "torch_anygpu.", "tqdm.", "_pytest.", "transformers.cache_utils")
_ATOMS = (bool, int, float, str, bytes, type(None))


@dataclass(frozen=True)
class Variable:
    name: str  # as the user would write it
    value: Any
    assign: Callable[[Any], object] | None = None


def variables(roots: Mapping[str, object]) -> dict[str, Variable]:
    """Each variable by the shortest path to it, which stays the same if the objects on it are replaced."""
    found = {name: Variable(name, value) for name, value in roots.items()}
    queue, seen = deque(found), set()
    while queue:
        holder = found[path := queue.popleft()]
        if type(holder.value) not in _ATOMS and id(holder.value) not in seen:
            seen.add(id(holder.value))
            for step, value, assign in _members(holder.value):
                name = holder.name + step if step[0] in ".[" else step
                found[f"{path} {step}"] = Variable(name, value, assign)
                queue.append(f"{path} {step}")
    return found


_Member = tuple[str, Any, Callable[[Any], object] | None]


def _members(holder: Any) -> Iterator[_Member]:
    kind = type(holder)
    if issubclass(kind, dict | list | tuple | deque) and len(holder) <= _MOST_ITEMS:
        items = dict.items(holder) if issubclass(kind, dict) else enumerate(holder)
        for key, value in list(items):
            step = f"[{key!r}]" if type(key) in _ATOMS else f"[{type(key).__name__} {id(key):#x}]"
            yield (
                step,
                value,
                None if issubclass(kind, tuple) else functools.partial(operator.setitem, holder, key),
            )
    if kind is FunctionType:
        yield from _of_function(holder)
    elif kind is MethodType:
        yield from (("self", holder.__self__, None), (".__func__", holder.__func__, None))
    elif kind is functools.partial:
        yield from ((f".{name}", getattr(holder, name), None) for name in ("func", "args", "keywords"))
    elif issubclass(kind, type | ModuleType):
        if _is_users(holder.__module__ if issubclass(kind, type) else holder.__name__):
            for name, value in list(vars(holder).items()):
                if name == "__call__" or not name.startswith("__"):
                    yield f".{name}", value, functools.partial(setattr, holder, name)
    elif _may_matter(kind):
        yield from _of_instance(holder)


def _of_function(function: FunctionType) -> Iterator[_Member]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
        except ValueError:  # it has no value yet
            continue
    yield ".__defaults__", function.__defaults__, None
    yield from _of_instance(function)
    if _is_users((namespace := function.__globals__).get("__name__", "")):
        for name in sorted(_names_in(function.__code__) & namespace.keys()):
            yield name, namespace[name], functools.partial(operator.setitem, namespace, name)


def _of_instance(holder: object) -> Iterator[_Member]:
    kind = type(holder)
    if kind.__dictoffset__:
        attributes = object.__getattribute__(holder, "__dict__")
        for name, value in list(attributes.items()):
            yield f".{name}", value, functools.partial(operator.setitem, attributes, name)
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if isinstance(slot, MemberDescriptorType) and hasattr(holder, name):
                    yield f".{name}", slot.__get__(holder), functools.partial(slot.__set__, holder)
        if _is_users(base.__module__):
            yield base.__name__, base, None


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*map(_names_in, filter(inspect.iscode, code.co_consts)))


def _may_matter(kind: type) -> bool:
    if issubclass(kind, nn.Module | SimpleNamespace | argparse.Namespace):
        return True
    module = str(kind.__module__)
    return not (issubclass(kind, Tensor) or _is_standard(module) or module.startswith(_IRRELEVANT))


def _is_standard(module: str) -> bool:
    return module != "__main__" and module.partition(".")[0] in sys.stdlib_module_names


@functools.cache
def _is_users(module: str) -> bool:
    """A library keeps a training run's state in objects, so its globals and classes are not searched."""
    if _is_standard(module) or module.partition(".")[0] in ("torch", "torch_anygpu"):
        return False
    file = str(inspect.getattr_static(sys.modules.get(module), "__file__", ""))
    return "site-packages" not in file and "dist-packages" not in file
