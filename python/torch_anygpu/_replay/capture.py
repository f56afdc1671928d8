"""The graphs of one kind of call, and the checks that a replay of them is all that the call did.

Inputs are read where they lie or copied in, and results are copied out, so no call overwrites another's.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anygpu._device_module import graphs

from .limits import Modes, require
from .saves import Saves
from .tensors import Alias, Layout, copy, expendable, storage_of

Function = Callable[..., Sequence[Any]]

_SHARED_POOL = graphs.graph_pool_handle()


class WritesACopy(Exception):
    """An input that the call changes must be read in place."""

    def __init__(self, written: set[int]) -> None:
        self.written = written


class Capture:
    """It raises if a replay could differ from the call. It holds no input that is read in place."""

    def __init__(self, function: Function, inputs: Sequence[Any], copied: set[int]) -> None:
        require(
            all(isinstance(x, Tensor | int | None) for x in inputs), "it takes more than tensors and sizes"
        )
        self.modes, self.replays = Modes.current(), 0
        tensors = {i: x for i, x in enumerate(inputs) if isinstance(x, Tensor)}
        layouts = {i: Layout.of(x) for i, x in tensors.items()}
        self.buffers = {i: layouts[i].empty() for i in copied}
        self._places = {i: x.data_ptr() for i, x in tensors.items() if i not in copied}
        stand_ins = {i: _stand_in(x, self.buffers.get(i, x)) for i, x in tensors.items()}
        learns = self.modes.has_grad and any(x.requires_grad for x in tensors.values())

        self._graph = graphs.Graph()
        before, versions = _describe(stand_ins.values()), _versions(stand_ins)
        with (
            graphs.graph(self._graph, None if learns else _SHARED_POOL),
            self.modes.applied(),
            Saves() as saves,
        ):
            results = list(function(*(stand_ins.get(i, x) for i, x in enumerate(inputs))))
            require(Modes.current() == self.modes, "it switches autograd or autocast on or off")
        require(_describe(stand_ins.values()) == before, "it changes an input's shape, memory or history")
        self._changed = [i for i, version in _versions(stand_ins).items() if version != versions[i]]
        self._note_writes(stand_ins)
        self._note_results(results, stand_ins)

        taught = [n for n in self._layouts if results[n].requires_grad]
        # One node of autograd can stand for a call's nodes only if they are all reached through one result.
        require(len(taught) <= 1, "more than one of its results needs a gradient")
        require(learns or not taught, "it switches autograd on")
        own = [*self.buffers.values(), *(self._results[n] for n in self._layouts if self.writes(results[n]))]
        self.backward = Backward(self, results, taught[0], stand_ins, saves) if taught else None
        natives = [self._graph._native]
        if self.backward is not None:
            natives.append(self.backward.graph._native)
            own += self.backward.buffers()
        self.memory = expendable(natives, own)

    def _note_writes(self, stand_ins: dict[int, Tensor]) -> None:
        self.written = {i for i, x in stand_ins.items() if self.writes(x)}
        self._written_storages = {storage_of(stand_ins[i]) for i in self.written}
        if not self.written.isdisjoint(self.buffers):
            raise WritesACopy(self.written)

    def _note_results(self, results: list[Any], stand_ins: dict[int, Tensor]) -> None:
        numbers = {id(x): i for i, x in stand_ins.items()}
        self._returned = {n: numbers[id(y)] for n, y in enumerate(results) if id(y) in numbers}
        made = {n: y for n, y in enumerate(results) if isinstance(y, Tensor) and n not in self._returned}
        require(
            all(isinstance(y, Tensor | int | float | None) for y in results),
            "it gives more than tensors and sizes",
        )
        self._layouts = {n: Layout.of(y) for n, y in made.items()}
        storages = [storage_of(y) for y in made.values() if y.numel()]
        require(
            len(set(storages) - set(map(storage_of, stand_ins.values()))) == len(storages),
            "a result shares its memory with another, or with an input",
        )
        self._results: list[Any] = [
            y.detach() if n in made else None if n in self._returned else y for n, y in enumerate(results)
        ]

    def writes(self, x: Tensor) -> bool:
        return x.numel() > 0 and not x.is_cpu and bool(self._graph._native.writes(x))

    def pool(self) -> graphs.Pool:
        return self._graph.pool()

    def fits(self, inputs: Sequence[Any]) -> bool:
        return all(inputs[i].data_ptr() == place for i, place in self._places.items())

    def is_free_for(self, inputs: Sequence[Any]) -> bool:
        if self.backward is not None and self.backward.is_awaited:
            return False
        return not any(storage_of(inputs[i]) in self._written_storages for i in self.buffers)

    def replay(self, inputs: Sequence[Any]) -> list[Any] | None:
        """None, with nothing done, if its memory has given way."""
        results = self._results.copy()
        # Nothing may run out of memory once the graph has changed an input.
        for n, layout in self._layouts.items():
            results[n] = layout.empty()
        if not self.memory.pin():
            return None
        try:
            if self.backward is not None and not self.backward.activations.pin():
                return None
            with torch.no_grad():
                for i, buffer in self.buffers.items():
                    copy(buffer, inputs[i])
                self._graph.replay()
                for n in self._layouts:
                    copy(results[n], self._results[n])
        finally:
            self.memory.unpin()
        torch.autograd.graph.increment_version([inputs[i] for i in self._changed])
        for n, i in self._returned.items():
            results[n] = inputs[i]
        self.replays += 1
        return results


class Backward:
    """The graph of a capture's whole backward pass, and what the forward pass saves for it."""

    def __init__(
        self, forward: Capture, results: list[Any], taught: int, stand_ins: dict[int, Tensor], saves: Saves
    ) -> None:
        self.taught, self.is_awaited = taught, False
        learning = [i for i, x in stand_ins.items() if x.requires_grad]
        require(results[taught].grad_fn is not None, "it gives a new leaf of autograd")
        require(not forward.written.intersection(learning), "it changes an input that needs a gradient")
        self.saved = saves.sorted_out(stand_ins, [y for y in results if isinstance(y, Tensor)])
        self._upstream = torch.empty_like(results[taught])
        self.graph = graphs.Graph()
        with (
            graphs.graph(self.graph, forward.pool()),
            torch.autocast("anygpu", enabled=False),
            torch.autograd.set_multithreading_enabled(False),  # autograd's thread may be waiting for this one
        ):
            gradients = torch.autograd.grad(
                results[taught], [stand_ins[i] for i in learning], self._upstream, allow_unused=True
            )
        self._gradients = {i: x for i, x in zip(learning, gradients, strict=True) if x is not None}
        self._layouts = [Layout.of(x) for x in self._gradients.values()]
        self.learning = list(self._gradients)
        require(bool(self.learning), "its result does not depend on the inputs that need gradients")
        self.activations = expendable(
            [], [x for x in self.saved if isinstance(x, Tensor) and forward.writes(x)]
        )

    def buffers(self) -> list[Tensor]:
        native = self.graph._native
        return [self._upstream, *(x for x in self._gradients.values() if x.numel() and native.writes(x))]

    def replay(self, upstream: Tensor) -> list[Tensor]:
        self._upstream.copy_(upstream)
        self.graph.replay()
        return [
            copy(like.empty(), x) for like, x in zip(self._layouts, self._gradients.values(), strict=True)
        ]


def _stand_in(x: Tensor, memory: Tensor) -> Tensor:
    """Autocast keeps the cast of a leaf, so a stand-in is one only if its input is."""
    leaf = memory.data.requires_grad_() if x.requires_grad else memory.data
    return leaf if x.is_leaf else Alias.apply(leaf)


def _describe(tensors: Iterable[Tensor]) -> list[object]:
    return [
        (Layout.of(x), x.data_ptr(), x.requires_grad, x.grad_fn, x.is_leaf and x.grad is None)
        for x in tensors
    ]


def _versions(tensors: dict[int, Tensor]) -> dict[int, int]:
    return {i: x._version for i, x in tensors.items() if not x.is_inference()}
