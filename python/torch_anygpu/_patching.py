"""The one way to change other packages' objects, and the list of those changes.

A place is named by its module and its dotted name there, and is changed once that module has been imported.
If it is gone, or is no longer what the change relies on, it is left alone and the user gets one warning.
"""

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
from typing import Any, Literal

from torch_anygpu._imports import after_import

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]
Kind = Literal["wraps", "replaces", "extends", "wraps briefly"]

_IMMUTABLE, _SUBCLASSABLE = 1 << 8, 1 << 10  # among CPython's flags of a class


class Patch:
    def __init__(self, by: str, kind: Kind, module: str, name: str) -> None:
        self.by, self.kind, self.module, self.name = by, kind, module, name
        self.state: Literal["waiting", "applied", "moved"] = "waiting"
        PATCHES.append(self)

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def find(self) -> tuple[Any, str]:
        """The object that has the place, and the attribute's name."""
        *outer, attribute = self.name.split(".")
        return functools.reduce(getattr, outer, sys.modules[self.module]), attribute


PATCHES: list[Patch] = []


def around(module: str, name: str, *parameters: str) -> Decorator:
    """Call the decorated function in place of `name`, with the original first.

    It must take all the original's parameters. `parameters` are those whose names it relies on.
    """

    def register(wrapper: Function) -> Function:
        _when_loaded(
            Patch(wrapper.__module__, "wraps", module, name),
            lambda owner, attribute: _wrap(owner, attribute, wrapper, parameters),
        )
        return wrapper

    return register


def replace(module: str, name: str) -> Decorator:
    """Put in place of `name` what the decorated function makes of the original."""

    def register(make: Function) -> Function:
        _when_loaded(
            Patch(make.__module__, "replaces", module, name),
            lambda owner, attribute: _put(owner, attribute, make(inspect.getattr_static(owner, attribute))),
        )
        return make

    return register


def extend(module: str, name: str) -> Decorator:
    """Give the object `name`, such as a registry, to the decorated function, which may change it."""

    def register(change: Function) -> Function:
        _when_loaded(
            Patch(change.__module__, "extends", module, name),
            lambda owner, attribute: change(getattr(owner, attribute)),
        )
        return change

    return register


def briefly(by: str, module: str, name: str) -> Callable[[Function], contextlib.AbstractContextManager[None]]:
    """List a function that the module `by` wraps inside `with result(wrapper)`, in its own module alone."""
    patch = Patch(by, "wraps briefly", module, name)

    @contextlib.contextmanager
    def block(wrapper: Function) -> Iterator[None]:
        with contextlib.ExitStack() as undoing:

            def wrap(owner: Any, attribute: str) -> None:
                original = inspect.getattr_static(owner, attribute)
                _check_fit(original, wrapper, ())
                setattr(owner, attribute, wrapped(original, wrapper))
                undoing.callback(setattr, owner, attribute, original)
                undoing.callback(setattr, patch, "state", "waiting")

            if module in sys.modules:
                _apply(patch, wrap)
            yield

    return block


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
    """An extension's constructor is fixed, and a function would not do for `isinstance` or as a base."""

    class StandIn(type(original)):  # type: ignore[misc]
        def __call__(cls, *arguments: Any, **options: Any) -> Any:
            if cls is stand_in:
                return wrapper(original, *arguments, **options)
            return super().__call__(*arguments, **options)

        def __instancecheck__(cls, instance: object) -> bool:
            return issubclass(type(instance), cls)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, original) if cls is stand_in else bool(super().__subclasscheck__(other))

        def __getattr__(cls, attribute: str) -> Any:
            return getattr(original, attribute)

    bases = (original,) if original.__flags__ & _SUBCLASSABLE else ()
    names = {"__doc__": original.__doc__, "__module__": original.__module__}
    stand_in: type = StandIn(original.__name__, bases, names)
    return stand_in


def _wrap(owner: Any, attribute: str, wrapper: Function, parameters: tuple[str, ...]) -> None:
    original = inspect.getattr_static(owner, attribute)
    _check_fit(_function_of(original), wrapper, parameters)
    _put(owner, attribute, wrapped(original, wrapper))


def _check_fit(function: Any, wrapper: Function, relied_on: tuple[str, ...]) -> None:
    if not callable(function):
        raise TypeError("it is not a function")
    if not relied_on and not inspect.isfunction(inspect.unwrap(function)):
        return  # an extension's function does not say what it takes
    theirs = inspect.signature(function).parameters
    if missing := set(relied_on) - theirs.keys():
        raise TypeError(f"it has no parameter {min(missing)}")
    positional = [one for one in theirs.values() if one.kind <= one.POSITIONAL_OR_KEYWORD]
    named = {name: one for name, one in theirs.items() if one.kind == one.KEYWORD_ONLY}
    ours = inspect.signature(wrapper)
    bind = ours.bind if len(positional) + len(named) == len(theirs) else ours.bind_partial
    bind(function, *positional, **named)


def _put(owner: Any, attribute: str, replacement: object) -> None:
    """Set an attribute. A function or a class also changes in the modules that have imported it by name."""
    original = inspect.getattr_static(owner, attribute)
    is_frozen = isinstance(owner, type) and owner.__flags__ & _IMMUTABLE
    with _unfrozen(owner) if is_frozen else contextlib.nullcontext():
        setattr(owner, attribute, replacement)
    if isinstance(replacement, functools.cached_property):
        replacement.__set_name__(owner, attribute)
    if isinstance(owner, ModuleType) and callable(original):
        for module in list(sys.modules.values()):
            if type(module) is ModuleType:  # nearly all are, and this loop counts in `import torch`
                names = module.__dict__
            elif issubclass(type(module), ModuleType):
                names = object.__getattribute__(module, "__dict__")  # a dot would load a lazy module
            else:
                continue
            if names.get(attribute) is original:
                names[attribute] = replacement


@contextlib.contextmanager
def _unfrozen(kind: type) -> Iterator[None]:
    """In the block, an extension's class can be changed, by clearing CPython's flag that forbids it."""
    words_before_flags = 19  # in PyTypeObject, after the header of every object
    address = id(kind) + object.__basicsize__ + words_before_flags * ctypes.sizeof(ctypes.c_void_p)
    flags = ctypes.c_ulong.from_address(address)
    if flags.value != kind.__flags__:
        raise RuntimeError("this version of Python does not let it be changed")
    flags.value &= ~_IMMUTABLE
    try:
        yield
    finally:
        flags.value |= _IMMUTABLE


def _when_loaded(patch: Patch, action: Callable[[Any, str], object]) -> None:
    package, *folders = patch.module.split(".")

    def check_exists(root: ModuleType) -> None:
        if patch.module not in sys.modules:
            search = [str(Path(path, *folders[:-1])) for path in getattr(root, "__path__", [])]
            if PathFinder.find_spec(folders[-1], search) is None:
                _report_moved(patch, "the module is gone")

    if folders:
        after_import(package, check_exists)
    after_import(patch.module, lambda _: _apply(patch, action))


def _apply(patch: Patch, action: Callable[[Any, str], object]) -> None:
    try:
        action(*patch.find())
    except Exception as error:  # which would make the other package's import fail
        _report_moved(patch, f"{type(error).__name__}: {error}")
    else:
        patch.state = "applied"


def _report_moved(patch: Patch, why: str) -> None:
    package = patch.package
    is_first = not any(one.state == "moved" and one.package == package for one in PATCHES)
    patch.state = "moved"
    if is_first:
        switch = "" if package == "torch" else ", or set ANYGPU_INTEGRATIONS=0"
        warnings.warn(
            f"This release of {package} has no {patch.module}.{patch.name} as torch-anygpu knows it ({why}), "
            f"so that is left unchanged, and {package} may not find or accept the anygpu device. Upgrade "
            f"both packages{switch}.",
            stacklevel=1,
        )
