"""The backward pass of a replayed call.

It replays only an ordinary, whole backward pass. For any other it runs the function again, to get the nodes
that eager mode would have made. Those get the tensors that the replay saved, and autograd does the rest.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from .capture import Capture, Function
from .limits import is_thread_plain
from .node import CallNode
from .saves import SavedInput
from .tensors import Alias, Layout, copy

ALREADY_FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after "
    "they have already been freed). Specify retain_graph=True if you need to."
)


class HeldInput(NamedTuple):
    """What eager mode would have saved of an input."""

    saved: SavedInput
    whole: Tensor
    version: int
    place: int

    def is_as_it_was(self) -> bool:
        return self.whole._version == self.version and self.whole.data_ptr() == self.place

    def unpack(self) -> Tensor:
        if self.whole._version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: [{self.whole.type()} {list(self.whole.shape)}] is at version "
                f"{self.whole._version}; expected version {self.version} instead."
            )
        whole = self.whole.detach()
        if self.saved.view is None:
            return whole
        shape, strides, distance = self.saved.view
        return whole.as_strided(shape, strides, whole.storage_offset() + distance)


class Call:
    """A replay whose backward pass may still come. Until then, the capture takes no other call."""

    def __init__(
        self, function: Function, capture: Capture, inputs: Sequence[Any], drop: Callable[[], None]
    ) -> None:
        assert capture.backward is not None
        backward = capture.backward
        backward.is_awaited = True
        self._capture: Capture | None = capture
        self._function, self._drop_capture = function, drop
        self._modes, self._written = capture.modes, capture.written
        self._taught, self._learning = backward.taught, backward.learning
        self._edges = [inputs[i] for i in self._learning]
        self._needing = {i for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad}
        self._inputs = [_as_it_is_now(x) for x in inputs]
        self._saved = [
            hold(one, inputs[one.number]) if isinstance(one, SavedInput) else one for one in backward.saved
        ]
        self._nodes: tuple[Tensor, list[Tensor]] | None = None

    def attach(self, results: list[Any]) -> None:
        edges, self._edges = self._edges, []
        results[self._taught] = _Replayed.apply(self, [results[self._taught]], *edges)

    def backward(self, upstream: Tensor | None, needed: list[bool]) -> Sequence[Tensor | None]:
        if upstream is None:
            return [None] * len(needed)
        keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        if not self._saved and self._nodes is None:
            raise RuntimeError(ALREADY_FREED)
        if all(needed) and (replayed := self._replay(upstream)) is not None:
            if not keeps_graph:
                self._free_capture()
                self._saved, self._inputs = [], []
            return replayed

        if self._capture is not None:
            self._capture = None  # it stays pinned and awaited, since the nodes get its activations
            self._drop_capture()
        # A gradient's own graph leads into the nodes that made it, and a later pass frees those.
        if torch.is_grad_enabled() and self._saved:
            result, leaves = self._make_nodes()
        else:
            result, leaves = self._nodes = self._nodes or self._make_nodes()
        if not keeps_graph:
            self._saved, self._inputs = [], []
        wanted = [x for x, is_needed in zip(leaves, needed, strict=True) if is_needed]
        found = deque(
            torch.autograd.grad(
                result, wanted, upstream, keeps_graph, torch.is_grad_enabled(), allow_unused=True
            )
        )
        return [found.popleft() if is_needed else None for is_needed in needed]

    def _replay(self, upstream: Tensor) -> list[Tensor] | None:
        capture, held = self._capture, [one for one in self._saved if isinstance(one, HeldInput)]
        if capture is None or capture.backward is None or not self._is_ordinary(upstream):
            return None
        if not all(one.is_as_it_was() for one in held) or not capture.memory.pin():
            return None
        try:
            # A write through `.data` changes no version, and eager mode would see it.
            for number, whole in {one.saved.number: one.whole for one in held}.items():
                if number in capture.buffers:
                    copy(capture.buffers[number], whole)
            return capture.backward.replay(upstream)
        except torch.OutOfMemoryError:
            return None
        finally:
            capture.memory.unpin()

    def _is_ordinary(self, upstream: Tensor) -> bool:
        return (
            not torch.is_grad_enabled()
            and not torch.is_autocast_enabled("anygpu")
            and torch.are_deterministic_algorithms_enabled() == self._modes.is_deterministic
            and not torch._C._dispatch_isTensorSubclassLike(upstream)
            and is_thread_plain(upstream.device)
        )

    def _make_nodes(self) -> tuple[Tensor, list[Tensor]]:
        """What this run computes is thrown away, so it must change no input and no generator."""
        saved = deque(self._saved)
        device = self._inputs[self._learning[0]].device
        with outside_vmap(), self._modes.applied(), torch.random.fork_rng([device], device_type=device.type):
            inputs = [self._stand_in(i, x) for i, x in enumerate(self._inputs)]
            with torch.autograd.graph.saved_tensors_hooks(lambda _: saved.popleft(), unpack_held):
                result = self._function(*inputs)[self._taught]
        if saved:
            raise RuntimeError("A compiled function saved other tensors when it was run again.")
        return result, [inputs[i] for i in self._learning]

    def _stand_in(self, number: int, x: Any) -> Any:
        if number in self._written:
            return copy(Layout.of(x).empty(), x)
        if number in self._needing:
            # The alias keeps this pass from calling the input's hooks.
            return Alias.apply(x) if x.requires_grad else x.data.requires_grad_()
        return x

    def _free_capture(self) -> None:
        capture, self._capture = self._capture, None
        if capture is not None and capture.backward is not None:
            capture.backward.activations.unpin()
            capture.backward.is_awaited = False

    __del__ = _free_capture


class _Replayed(CallNode):
    """Profiles and errors show this name."""


@contextmanager
def outside_vmap() -> Iterator[None]:
    """A backward pass may be batched, in either of PyTorch's two ways, though its forward pass was not."""
    older_vmap = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))
    with temporarily_clear_interpreter_stack(), torch._C._ExcludeDispatchKeyGuard(older_vmap):
        yield


def _as_it_is_now(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    if not x.requires_grad:
        return x.data
    return x if x.is_leaf else Alias.apply(x)


def hold(saved: SavedInput, x: Tensor) -> HeldInput:
    """A view keeps its memory when the input's `.data` is replaced."""
    return HeldInput(saved, x if saved.view is None and x.is_leaf else x.detach(), x._version, x.data_ptr())


def unpack_held(saved: Tensor | HeldInput) -> Tensor:
    return saved.unpack() if isinstance(saved, HeldInput) else saved
