"""Graphs: launches that are captured once, and replayed without Python or PyTorch's dispatcher."""

import itertools
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .streams import Stream

Pool = tuple[int, int]

_pool_numbers = itertools.count(1)


def graph_pool_handle() -> Pool:
    """Graphs that are captured with the same handle share their memory."""
    return 0, next(_pool_numbers)


def is_current_stream_capturing() -> bool:
    return bool(torch.ops.anygpu.is_capturing())


def _refuse_steps_on_the_host(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not is_current_stream_capturing():
        return
    for group in optimizer.param_groups:
        # Adagrad has no `capturable`, and needs its step number only for `lr_decay`.
        option = "fused" if group.get("lr_decay") and "capturable" not in group else "capturable"
        if option in group and not group[option]:
            raise RuntimeError(
                f"A graph cannot capture {type(optimizer).__name__}.step() unless the optimizer is made with "
                f"{option}=True: every replay would take the same step number."
            )


class Graph:
    """The counterpart of `torch.cuda.CUDAGraph`. It needs neither argument."""

    def __init__(self, keep_graph: bool = False, num_rng_states: int = 8) -> None:
        self._pool: Pool | None
        self.reset()

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        chosen = pool or graph_pool_handle()
        self._native.begin(chosen[1])
        self._pool = chosen
        self._cleanup.callback(register_optimizer_step_pre_hook(_refuse_steps_on_the_host).remove)
        # A cast from before would not follow its weight, and one from the capture has no values yet.
        torch.clear_autocast_cache()
        self._cleanup.callback(torch.clear_autocast_cache)

    def capture_end(self) -> None:
        with self._cleanup:
            self._native.end()

    def instantiate(self) -> None:
        """A captured graph is ready as it is."""

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Every generator that a capture draws from advances with each replay."""

    def replay(self) -> None:
        self._native.replay()

    def reset(self) -> None:
        self._native: Any = torch.classes.anygpu.Graph()
        self._pool = None
        self._cleanup = ExitStack()

    def pool(self) -> Pool:
        if self._pool is None:
            raise RuntimeError("this graph has not been captured")
        return self._pool


class graph:
    """Captures the work of a `with` block into a `Graph`, as `torch.cuda.graph` does."""

    def __init__(
        self,
        cuda_graph: Graph,
        pool: Pool | None = None,
        stream: torch.Stream | None = None,
        capture_error_mode: str = "global",
        enable_annotations: bool = False,
    ) -> None:
        self._graph, self._pool, self._stream = cuda_graph, pool, stream or Stream()

    def __enter__(self) -> None:
        with ExitStack() as entered:
            entered.enter_context(self._stream)
            self._graph.capture_begin(self._pool)
            self._entered = entered.pop_all()

    def __exit__(self, error: object, *_: object) -> None:
        with self._entered:
            self._graph.capture_end()
        if error is not None:
            self._graph.reset()
