"""What eager mode runs for a region and for its gradients, taken down on fake tensors."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from . import norms
from .softmax import Softmax
from .values import VIEWS, Value, aten

_RESHAPES = aten.view.default, aten._unsafe_view.default
_WITHOUT_NEW_VALUES = aten.detach.default, aten.alias.default, aten.promote_types.default


class Untraceable(Exception):
    pass


@dataclass
class Trace:
    inputs: dict[int, Value]  # the tensors, by their places among the arguments
    forward: list[Value]
    result: Value
    saved: list[Value]  # by eager mode
    upstream: Value
    gradients: dict[int, Value]


def trace(function: Callable[..., Tensor], arguments: Sequence[Any]) -> Trace:
    """It runs under the caller's autocast, and launches nothing."""
    recorder, saved = _Recorder(), []

    def note_saved(x: Tensor) -> Tensor:
        saved.append(recorder.value_of(x))
        return x.detach()

    with _disable_current_modes(), FakeTensorMode():
        fakes = [_like(x) if isinstance(x, Tensor) else x for x in arguments]
        inputs = {i: recorder.add_input(x) for i, x in enumerate(fakes) if isinstance(x, Tensor)}
        with recorder, torch.autograd.graph.saved_tensors_hooks(note_saved, lambda x: x):
            result = function(*fakes)
        forward = recorder.values.copy()
        upstream = recorder.add_input(torch.empty_like(result))
        learning = [i for i in inputs if fakes[i].requires_grad]
        with recorder, torch._C._DisableAutocast(), torch.autograd.set_multithreading_enabled(False):
            found = torch.autograd.grad(result, [fakes[i] for i in learning], upstream.example)
        gradients = {i: recorder.value_of(x) for i, x in zip(learning, found, strict=True)}
        return Trace(inputs, forward, recorder.value_of(result), saved, upstream, gradients)


def _like(x: Tensor) -> Tensor:
    return torch.empty_strided(
        x.shape, x.stride(), dtype=x.dtype, device=x.device, requires_grad=x.requires_grad
    )


def _place(x: Tensor) -> tuple[StorageWeakRef, Hashable]:
    """Autograd hands back other tensor objects than it was given, but they lie at the same place."""
    return StorageWeakRef(x.untyped_storage()), (x.shape, x.stride(), x.storage_offset(), x.dtype)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.values: list[Value] = []
        self._views: dict[StorageWeakRef, dict[Hashable, Value]] = {}
        self._decompositions = Softmax(self.value_of).decompositions() | norms.DECOMPOSITIONS

    def value_of(self, x: Tensor) -> Value:
        storage, view = _place(x)
        return self._views[storage][view]

    def add_input(self, x: Tensor) -> Value:
        return self._add(Value(x))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _WITHOUT_NEW_VALUES or func.namespace == "prim":
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return self._out_of_place(func, args, kwargs)
        if decompose := self._decompositions.get(func):
            func(*args, **kwargs)  # for its checks of the arguments
            with self:
                if (result := decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        return self._record(func, args, kwargs)

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = aten.reshape.default if func in _RESHAPES else func
        if torch.Tag.nondeterministic_seeded in func.tags or (func.is_view and name not in VIEWS):
            raise Untraceable(func)
        result = func(*args, **kwargs)
        value = self._add(Value(result, name, *tree_map_only(Tensor, self.value_of, (args, kwargs))))
        if not isinstance(result, Tensor):
            for number, part in enumerate(result):
                self._add(Value(part, operator.getitem, (value, number)))
        return result

    def _out_of_place(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        """Composite operators and derivatives change their own temporaries."""
        changed: Tensor = args[0]
        storage, view = _place(changed)
        if len(self._views[storage]) > 1 or self.value_of(changed).base.operator is None:
            raise Untraceable(func)
        functional = getattr(getattr(aten, func._opname.removesuffix("_")), func._overloadname)
        if functional._schema.is_mutable:
            raise Untraceable(func)
        result = self._record(functional, args, kwargs)
        if _place(result)[1] != view:
            raise Untraceable(func)
        before = self.value_of(changed)
        before.example = torch.empty_like(changed)  # so that the example still leads to its own value
        self._add(before)
        self._views[storage][view] = self.value_of(result)
        return changed

    def _add(self, value: Value) -> Value:
        self.values.append(value)
        if isinstance(value.example, Tensor):
            if value.example.is_complex() or value.example.device != self.values[0].example.device:
                raise Untraceable(value.operator)
            storage, view = _place(value.example)
            self._views.setdefault(storage, {}).setdefault(view, value)
        return value
