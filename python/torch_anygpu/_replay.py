"""`torch.compile(mode="reduce-overhead")`: a call that recurs is captured into graphs, and then replayed.

Results are copied out of a graph's memory, so the next call never overwrites them.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anygpu._device_module import graphs

Function = Callable[..., Sequence[Any]]

_MOST_SHAPES = 8
# Graphs that leave nothing for a backward pass share their memory, and so take turns.
_SHARED_POOL = graphs.graph_pool_handle()
_lock = threading.RLock()


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Call:
    """Stands for a call whose saved activations a backward pass may still need."""


class _Capture:
    """The graphs of one kind of call. Inputs that are not `copied` into buffers are read where they lie."""

    def __init__(self, function: Function, inputs: Sequence[Any], copied: set[int]) -> None:
        self.copied = copied
        self.inputs = [self._stand_in(x, i in copied) for i, x in enumerate(inputs)]
        self.places = [x.data_ptr() if isinstance(x, Tensor) else None for x in self.inputs]
        self.learning = [i for i, x in enumerate(self.inputs) if isinstance(x, Tensor) and x.requires_grad]
        self.forward, self.backward = graphs.Graph(), graphs.Graph()
        self.latest: Callable[[], _Call | None] = lambda: None
        self.awaits_backward = False

        grad_mode, versions = torch.is_grad_enabled(), self._versions()
        with (
            graphs.graph(self.forward, None if self.learning else _SHARED_POOL),
            torch.set_grad_enabled(grad_mode),
        ):
            outputs = list(function(*self.inputs))
            if torch.is_grad_enabled() != grad_mode:
                raise RuntimeError("it switches autograd on or off")
        self.changed = [i for i, version in self._versions().items() if version != versions[i]]
        self.taught = [i for i, y in enumerate(outputs) if isinstance(y, Tensor) and y.requires_grad]
        if self.taught:
            self.upstream = [torch.empty_like(outputs[i]) for i in self.taught]
            # The activations are kept, for a caller that retains the graph.
            with graphs.graph(self.backward, self.forward.pool()), torch.autocast("anygpu", enabled=False):
                self.gradients = torch.autograd.grad(
                    [outputs[i] for i in self.taught],
                    [self.inputs[i] for i in self.learning],
                    self.upstream,
                    retain_graph=True,
                    allow_unused=True,
                )
        self._sort_out(outputs)

    @staticmethod
    def _stand_in(x: Any, is_copied: bool) -> Any:
        if not isinstance(x, Tensor):
            return x
        if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided or x.is_nested:
            raise RuntimeError("an input is not a plain tensor")
        same = torch.empty_like(x) if is_copied else x.detach()
        return same.requires_grad_() if x.requires_grad and torch.is_grad_enabled() else same

    def _versions(self) -> dict[int, int]:
        return {
            i: x._version for i, x in enumerate(self.inputs) if isinstance(x, Tensor) and not x.is_inference()
        }

    def _sort_out(self, outputs: list[Any]) -> None:
        """A copy cannot stand for a tensor whose memory is written or shared."""
        tensors = {i: x for i, x in enumerate(self.inputs) if isinstance(x, Tensor)}
        written = [i for i, x in tensors.items() if self.forward._native.writes(x)]
        self.written_storages = {_storage_of(tensors[i]) for i in written}
        numbers = {id(x): i for i, x in tensors.items()}
        self.returned = {n: numbers[id(y)] for n, y in enumerate(outputs) if id(y) in numbers}
        made = [y for n, y in enumerate(outputs) if isinstance(y, Tensor) and n not in self.returned]
        storages = [_storage_of(y) for y in made if y.numel()]
        if self.copied & set(written):
            raise RuntimeError("it changes an input that is another tensor at each call")
        if len(set(storages) - {_storage_of(x) for x in tensors.values()}) < len(storages):
            raise RuntimeError("a result shares its memory with another, or with an input")
        self.outputs = [y.detach() if isinstance(y, Tensor) else y for y in outputs]

    def moved(self, inputs: Sequence[Any]) -> set[int]:
        return {
            i
            for i, (x, place) in enumerate(zip(inputs, self.places, strict=True))
            if place is not None and i not in self.copied and x.data_ptr() != place
        }

    def can_take(self, inputs: Sequence[Any]) -> bool:
        if self.awaits_backward and self.latest() is not None:
            return False
        return not any(_storage_of(inputs[i]) in self.written_storages for i in self.copied)

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        for i in self.copied:
            self.inputs[i].copy_(inputs[i])
        self.forward.replay()
        torch.autograd.graph.increment_version([inputs[i] for i in self.changed])
        return [
            y.clone() if isinstance(y, Tensor) and n not in self.returned else None
            for n, y in enumerate(self.outputs)
        ]

    def __call__(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        with torch.set_grad_enabled(bool(self.taught)):
            made = _Differentiable.apply(self, *inputs) if self.taught else self.replay(inputs)
        return tuple(
            inputs[self.returned[n]] if n in self.returned else self.outputs[n] if y is None else y
            for n, y in enumerate(made)
        )


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, capture: _Capture, *inputs: Any) -> tuple[Any, ...]:
        context.capture, context.call = capture, _Call()
        capture.latest, capture.awaits_backward = weakref.ref(context.call), True
        outputs = capture.replay(inputs)
        context.save_for_backward(*(inputs[i] for i in capture.learning if i not in capture.copied))
        context.mark_non_differentiable(
            *(y for n, y in enumerate(outputs) if y is not None and n not in capture.taught)
        )
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        capture: _Capture = context.capture
        context.saved_tensors  # noqa: B018, it raises if a weight has changed since
        if capture.latest() is not context.call:
            raise RuntimeError(
                "A later call has overwritten what this backward pass needs. "
                'Run it before the next call, or compile without mode="reduce-overhead".'
            )
        for buffer, n in zip(capture.upstream, capture.taught, strict=True):
            given = upstream[n]
            buffer.zero_() if given is None else buffer.copy_(given)
        capture.backward.replay()
        capture.awaits_backward = False
        found = dict(zip(capture.learning, capture.gradients, strict=True))
        return None, *(None if (x := found.get(i)) is None else x.clone() for i in range(len(capture.inputs)))


class _Kind:
    """Calls with the same numbers, shapes and strides."""

    def __init__(self) -> None:
        # They are held, so that no other tensor can get their addresses.
        self.last_inputs: Sequence[Any] | None = None
        self.capture: _Capture | None = None

    def prepare(self, function: Function, inputs: Sequence[Any]) -> _Capture | None:
        """An input is read in place if it is where it was in the call before."""
        copied: set[int] = set()
        if self.capture is not None:
            moved = self.capture.moved(inputs)
            if not moved and not self.capture.forward._native.has_lost_inputs():
                return self.capture
            self.capture = None
        last, self.last_inputs = (
            self.last_inputs,
            [x.detach() if isinstance(x, Tensor) else x for x in inputs],
        )
        if last is None:
            return None
        for i, (x, before) in enumerate(zip(inputs, last, strict=True)):
            if isinstance(x, Tensor) and x.data_ptr() != before.data_ptr():
                copied.add(i)
        self.capture, self.last_inputs = _Capture(function, inputs, copied), None
        return self.capture


class Replaying:
    def __init__(self, function: Function, device: torch.device) -> None:
        self.function, self.device = function, device
        self.kinds: dict[Hashable, _Kind] = {}
        self.gave_up = False

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if not self.gave_up and not graphs.is_current_stream_capturing():
            with _lock, torch.accelerator.device_index(self.device.index):
                capture = self._capture_for(inputs)
                if capture is not None and capture.can_take(inputs):
                    return capture(inputs)
        return self.function(*inputs)

    def _capture_for(self, inputs: Sequence[Any]) -> _Capture | None:
        try:
            key = tuple((x.shape, x.stride()) if isinstance(x, Tensor) else x for x in inputs)
            self.kinds[key] = kind = self.kinds.pop(key, None) or _Kind()
            if len(self.kinds) > _MOST_SHAPES:
                del self.kinds[next(iter(self.kinds))]
            return kind.prepare(self.function, inputs)
        except (RuntimeError, TypeError) as error:
            warnings.warn(f"torch.compile runs a function without replay on anygpu: {error}", stacklevel=2)
            self.gave_up = True
            self.kinds.clear()
            return None
