"""Wrapping other packages' functions, where they offer no way to register a device."""

import contextlib
import ctypes
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from torch_anygpu._imports import after_import

Function = Callable[..., Any]

_warned_about: set[str] = set()


def around(module: str, name: str, *parameters: str) -> Callable[[Function], Function]:
    """Once `module` is imported, call the decorated function in place of `name`, with the original first.

    `parameters` are those of the original that the decorated function relies on.
    """

    def register(wrapper: Function) -> Function:
        def apply(owner: Any, attribute: str) -> None:
            original = inspect.getattr_static(owner, attribute)
            if parameters and not set(parameters) <= set(
                inspect.signature(_function_of(original)).parameters
            ):
                _report_moved(module, name)
            else:
                replace(owner, attribute, wrapped(original, wrapper))

        _at(module, name, apply)
        return wrapper

    return register


def extend(module: str, name: str) -> Callable[[Function], Function]:
    """Once `module` is imported, give its object `name`, such as a registry, to the decorated function."""

    def register(change: Function) -> Function:
        _at(module, name, lambda owner, attribute: change(getattr(owner, attribute)))
        return change

    return register


def replace(owner: Any, attribute: str, replacement: object) -> None:
    """Set an attribute, also in the modules that have imported it by name."""
    original = inspect.getattr_static(owner, attribute)
    setattr(owner, attribute, replacement)
    if isinstance(replacement, functools.cached_property):
        replacement.__set_name__(owner, attribute)
    if isinstance(owner, ModuleType):
        for module in list(sys.modules.values()):
            if issubclass(type(module), ModuleType):
                names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
                if names.get(attribute) is original:
                    names[attribute] = replacement


@contextlib.contextmanager
def unfrozen(kind: type) -> Iterator[None]:
    """In the block, an extension's class can be changed, by clearing CPython's flag that forbids it."""
    words_before_flags, immutable = 19, 1 << 8  # in PyTypeObject, after the header of every object
    address = id(kind) + object.__basicsize__ + words_before_flags * ctypes.sizeof(ctypes.c_void_p)
    flags = ctypes.c_ulong.from_address(address)
    if flags.value != kind.__flags__:
        raise RuntimeError(f"torch-anygpu cannot change {kind.__name__} in this version of Python")
    was_immutable = flags.value & immutable
    flags.value &= ~immutable
    try:
        yield
    finally:
        flags.value |= was_immutable


def wrapped(original: Any, wrapper: Function) -> Any:
    """The same kind of object as `original`, which calls `wrapper`."""
    if isinstance(original, staticmethod | classmethod | functools.cached_property):
        return type(original)(wrapped(_function_of(original), wrapper))
    if isinstance(original, type):
        return _stand_in(original, wrapper)

    @functools.wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    if hasattr(original, "cache_clear"):
        vars(call)["cache_clear"] = original.cache_clear
    return call


def _function_of(original: Any) -> Any:
    if isinstance(original, functools.cached_property):
        return original.func
    return getattr(original, "__func__", original)


def _stand_in(original: type, wrapper: Function) -> type:
    """An extension's constructor is fixed, and a function would not do for `isinstance` or annotations."""

    class StandIn(type):
        def __call__(cls, *arguments: Any, **options: Any) -> Any:
            return wrapper(original, *arguments, **options)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

        def __getattr__(cls, attribute: str) -> Any:
            return getattr(original, attribute)

    return StandIn(original.__name__, (), {"__doc__": original.__doc__, "__module__": original.__module__})


def _at(module: str, name: str, action: Callable[[Any, str], object]) -> None:
    package, *folders = module.split(".")

    def check_exists(root: ModuleType) -> None:
        if folders and module not in sys.modules:
            search = [str(Path(path, *folders[:-1])) for path in getattr(root, "__path__", [])]
            if PathFinder.find_spec(folders[-1], search) is None:
                _report_moved(module, name)

    def act(loaded: ModuleType) -> None:
        *classes, attribute = name.split(".")
        owner = functools.reduce(lambda outer, inner: getattr(outer, inner, None), classes, loaded)  # type: ignore[arg-type, return-value]
        if owner is None or not hasattr(owner, attribute):
            _report_moved(module, name)
        else:
            action(owner, attribute)

    after_import(package, check_exists)
    after_import(module, act)


def _report_moved(module: str, name: str) -> None:
    package = module.partition(".")[0]
    if package not in _warned_about:
        _warned_about.add(package)
        warnings.warn(
            f"This release of {package} has no {module}.{name} as torch-anygpu knows it, so that is left "
            f"unchanged, and {package} may not find or accept the anygpu device. Upgrade both packages, or "
            "set ANYGPU_INTEGRATIONS=0.",
            stacklevel=1,
        )
