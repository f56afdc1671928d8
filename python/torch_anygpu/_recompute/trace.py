"""What eager mode runs for a region and for its gradients, taken down on fake tensors."""

import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import Node, get_gradient_edge
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode_temporarily
from torch.utils._pytree import tree_map_only

from . import norms
from .softmax import Softmax
from .values import VIEWS, Value, aten

_RESHAPES = aten.view.default, aten._unsafe_view.default
_WITHOUT_NEW_VALUES = aten.detach.default, aten.alias.default, aten.promote_types.default


class Untraceable(Exception):
    pass


class Held(NamedTuple):
    """An exposed input that eager mode saves. Its derivatives then see later writes through `.data`."""

    number: int
    is_view: bool  # which keeps the old memory if `.data` is replaced


class Saver(NamedTuple):
    """A node of eager mode that saves something, and so runs only once unless the graph is retained."""

    leads_to: frozenset[int]  # inputs
    holds: frozenset[Held]


@dataclass
class Trace:
    inputs: dict[int, Value]  # the tensors, by their places among the arguments
    forward: list[Value]
    result: Value
    saved: list[Value]  # by eager mode
    held: dict[Held, Value]  # as the backward pass finds them, whereas `inputs` are as they were
    savers: list[Saver]
    upstream: Value
    gradients: dict[int, Value]


def trace(function: Callable[..., Tensor], arguments: Sequence[Any], exposed: Collection[int]) -> Trace:
    """It runs under the caller's autocast, and launches nothing."""
    recorder = _Recorder()
    with _disable_current_modes(), FakeTensorMode(), _with_plain_engine():
        fakes = [_like(x) if isinstance(x, Tensor) else x for x in arguments]
        inputs = {i: recorder.add_input(x) for i, x in enumerate(fakes) if isinstance(x, Tensor)}
        saves = _Saves(recorder, {x: i for i, x in inputs.items() if i in exposed})
        with recorder, torch.autograd.graph.saved_tensors_hooks(saves.pack, saves.unpack):
            result = function(*fakes)
        forward = recorder.values.copy()
        upstream = recorder.add_input(torch.empty_like(result))
        learning = [i for i in inputs if fakes[i].requires_grad]
        with recorder, torch._C._DisableAutocast(), torch.autograd.set_multithreading_enabled(False):
            found = torch.autograd.grad(result, [fakes[i] for i in learning], upstream.example)
        gradients = {i: recorder.value_of(x) for i, x in zip(learning, found, strict=True)}
        savers = saves.savers(result, {i: fakes[i] for i in learning})
        return Trace(
            inputs, forward, recorder.value_of(result), saves.values, saves.held, savers, upstream, gradients
        )


@contextmanager
def _with_plain_engine() -> Iterator[None]:
    """These settings are shared by all threads, so only one that is on is touched."""
    with ExitStack() as stack:
        if torch.is_anomaly_enabled():  # it would read the fake gradients
            stack.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=False))
        if compiled_autograd.compiled_autograd_enabled:
            stack.enter_context(compiled_autograd._disable())
        yield


class _Saves:
    """The saved-tensor hooks of a trace."""

    def __init__(self, recorder: "_Recorder", exposed: dict[Value, int]) -> None:
        self.values: list[Value] = []
        self.held: dict[Held, Value] = {}
        self._recorder, self._exposed = recorder, exposed
        self._read_by: dict[Node | None, set[Held]] = {}

    def pack(self, x: Tensor) -> tuple[Tensor, Held | None]:
        value = self._recorder.value_of(x)
        self.values.append(value)
        number = self._exposed.get(value.base)
        return x.detach(), None if number is None else Held(number, x is not value.base.example)

    def unpack(self, packed: tuple[Tensor, Held | None]) -> Any:
        x, held = packed
        read = self._read_by.setdefault(torch._C._current_autograd_node(), set())
        if held is None:
            return x
        read.add(held)
        return self._as_held(self._recorder.value_of(x), held)

    def _as_held(self, value: Value, held: Held) -> Any:
        if value.is_view:
            return value.operator(self._as_held(value.args[0], held), *value.args[1:], **value.kwargs)
        if held not in self.held:
            with _pop_mode_temporarily():
                self.held[held] = self._recorder.add_input(_like(value.example.detach()))
        return self.held[held].example

    def savers(self, result: Tensor, learning: dict[int, Tensor]) -> list[Saver]:
        reached: dict[Node | None, frozenset[int]] = {None: frozenset()}
        reached |= {get_gradient_edge(x).node: frozenset([i]) for i, x in learning.items()}

        def visit(node: Any) -> frozenset[int]:
            if node not in reached:
                reached[node] = frozenset().union(*(visit(x) for x, _ in node.next_functions))
            return reached[node]

        visit(result.grad_fn)
        # Hooks do not see the numbers that a node saves.
        return [
            Saver(numbers, frozenset(self._read_by.get(node, ())))
            for node, numbers in reached.items()
            if node in self._read_by or any(name.startswith("_raw_saved_") for name in dir(node))
        ]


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
