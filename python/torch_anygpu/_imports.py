"""Running code once another module has been imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_waiting: dict[str, list[Callable[[ModuleType], object]]] = {}


def after_import(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call back when the module's code has run, which is at once if it already has."""
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    if module is not None and not getattr(spec, "_initializing", False):
        callback(module)
        return
    _waiting.setdefault(name, []).append(callback)
    _watch(spec)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _WatchedSpec(ModuleSpec):
    """Wrapping the loader would miss a module that is loading already, as the one that imports torch is."""

    def __setattr__(self, attribute: str, value: object) -> None:
        super().__setattr__(attribute, value)
        if attribute == "_initializing" and not value and (module := sys.modules.get(self.name)):
            for callback in _waiting.pop(self.name, []):
                callback(module)


def _watch(spec: ModuleSpec | None) -> None:
    if type(spec) is ModuleSpec:
        spec.__class__ = _WatchedSpec


class _Finder:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _waiting:
            for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    _watch(spec)
                    return spec
        return None
