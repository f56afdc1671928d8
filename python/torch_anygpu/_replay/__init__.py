"""`torch.compile(mode="reduce-overhead")`: a call that recurs is captured into graphs, and then replayed.

A replay stands in for a call only where nobody could tell them apart, and any other call runs the plain way.
`limits` judges the code and the thread, `capture` what a call did, and `backward` each backward pass.
"""

import threading
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from .backward import Call
from .capture import Capture, Function, WritesACopy
from .counters import Counters
from .limits import Modes, check_operations, is_in_backward, is_thread_plain

_MOST_KINDS = 8
# A capture that was replayed less often has cost more than it saved.
_FEWEST_REPLAYS = 16
# Fewer calls in a row with a new tensor to change may be short answers, each with a cache of its own.
_MOVES_BEFORE_A_WARNING = 3

# Graphs that leave nothing for a backward pass share their memory, and so take turns.
_lock = threading.RLock()


class _Patience:
    """Waits ever longer before the next capture, while captures keep being lost soon after they are made."""

    def __init__(self) -> None:
        self._losses = self._calls_to_wait = 0

    def note_loss(self, replays: int) -> None:
        self._losses = self._losses + 1 if replays < _FEWEST_REPLAYS else 0
        self._calls_to_wait = 2 ** min(self._losses, 12) if self._losses > 2 else 0

    def is_waiting(self) -> bool:
        self._calls_to_wait -= 1
        return self._calls_to_wait >= 0


class _Kind:
    """Calls with the same modes, numbers, shapes and strides. It keeps none of their tensors alive."""

    def __init__(self, patience: _Patience) -> None:
        self._patience = patience
        self._last_places: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] | None = None
        self._watchers: list[weakref.ref[torch.UntypedStorage]] = []
        self._capture: Capture | None = None
        self._written: set[int] = set()  # the inputs that calls are known to change
        self.moves = 0  # the calls in a row in which one of those was another tensor

    def capture_for(self, function: Function, inputs: Sequence[Any]) -> Capture | None:
        if (known := self._capture) is not None and known.fits(inputs):
            return known
        self.drop()
        if self._patience.is_waiting() or is_in_backward():
            return None
        storages = {i: x.untyped_storage() for i, x in enumerate(inputs) if isinstance(x, Tensor)}
        last = self._last_places
        self._last_places = {i: (weakref.ref(one), inputs[i].data_ptr()) for i, one in storages.items()}
        if last is None:
            return None
        # An input is read in place if it is where it was in the call before.
        copied = {
            i for i, (one, at) in last.items() if one() is not storages[i] or at != inputs[i].data_ptr()
        }
        if not self._written.isdisjoint(copied):
            self.moves += 1
            return None
        try:
            self._capture = Capture(function, inputs, copied)
        except WritesACopy as error:
            self._written, self.moves = error.written, self.moves + 1
            return None
        except torch.OutOfMemoryError:
            self._last_places = None
            self._patience.note_loss(replays=0)
            return None
        self._last_places, self.moves = None, 0
        self._watchers = [weakref.ref(one, self.drop) for i, one in storages.items() if i not in copied]
        return self._capture

    def drop(self, *_: object) -> None:
        capture, self._capture, self._watchers = self._capture, None, []
        if capture is not None:
            self._patience.note_loss(capture.replays)


class Replaying:
    def __init__(self, graph: torch.fx.GraphModule, device: torch.device) -> None:
        self._graph, self._device = graph, device
        self._kinds: dict[Hashable, _Kind] = {}
        self._patience, self._counters = _Patience(), Counters(graph.graph)
        examples = [x.meta.get("example_value") for x in graph.graph.find_nodes(op="placeholder")]
        self._telling = [n for n, x in enumerate(examples) if n not in self._counters.inputs and _may_vary(x)]
        self._has_given_up = False
        try:
            check_operations(graph)
        except RuntimeError as error:
            self._give_up(error)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if not self._has_given_up and is_thread_plain(self._device):
            with _lock, torch.accelerator.device_index(self._device.index):
                if (results := self._replay(inputs)) is not None:
                    return results
        return self._graph.forward(*inputs)  # type: ignore[no-any-return]

    def _replay(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        try:
            kind = self._kind_of(inputs)
            capture = kind.capture_for(self._graph.forward, inputs)
        except Exception as error:  # a capture runs nothing, and the plain call raises what is the caller's
            self._give_up(error)
            return None
        if kind.moves == _MOVES_BEFORE_A_WARNING:
            _warn("it changes an input that is another tensor at each call")
        if capture is None or not capture.is_free_for(inputs):
            return None
        results = capture.replay(inputs)
        if results is None:
            kind.drop()
            return None
        self._counters.update(results, inputs)
        if capture.backward is not None:
            Call(self._graph.forward, capture, inputs, kind.drop).attach(results)
        return results

    def _kind_of(self, inputs: Sequence[Any]) -> _Kind:
        telling = map(inputs.__getitem__, self._telling)
        key = Modes.current(), *((x.shape, x.stride()) if isinstance(x, Tensor) else x for x in telling)
        self._kinds[key] = kind = self._kinds.pop(key, None) or _Kind(self._patience)
        if len(self._kinds) > _MOST_KINDS:
            self._kinds.pop(next(iter(self._kinds))).drop()
        return kind

    def _give_up(self, reason: Exception) -> None:
        self._has_given_up = True
        while self._kinds:
            self._kinds.popitem()[1].drop()
        _warn(reason)


def _may_vary(example: object) -> bool:
    """Dynamo's guards already fix the sizes and strides that are not symbols, such as a weight's."""
    return not isinstance(example, Tensor) or has_free_symbols(example)


def _warn(reason: object) -> None:
    warnings.warn(f"torch.compile runs a function without replay on anygpu: {reason}", stacklevel=1)
