"""A process for each device, since anygpu takes PyTorch's one accelerator slot, and a driver may crash.

This file does not import torch, so that a new process can first set what torch reads as it loads.
"""

import multiprocessing
import os
import signal
from contextlib import suppress
from typing import Any

OUT_OF_MEMORY, TOO_SLOW = "out of memory", "too slow"
_PATIENCE_SECONDS = 180.0
OVERRIDES = {
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    # The CPU's work must not pass for a GPU's.
    "ANYGPU_STRICT": "1",
    "PYTORCH_ENABLE_MPS_FALLBACK": "0",
    "PYTORCH_ENABLE_XPU_FALLBACK": "0",
}


class Failure(Exception):
    """Its arguments are a word or two for a cell, and the reason."""


def _failure(error: Exception) -> Failure:
    text = str(error).strip().partition("\n")[0]
    is_memory = (
        "MemoryError" in type(error).__name__ or "out of memory" in text or "DefaultCPUAllocator" in text
    )
    problem = (
        OUT_OF_MEMORY if is_memory else "unsupported" if isinstance(error, NotImplementedError) else "failed"
    )
    return Failure(problem, f"{type(error).__name__}: {text}")


def _serve(name: str, pipe: Any) -> None:
    """Each answer comes with whether the process can go on."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    os.dup2(2, 1)  # what a driver prints must not land in the report
    os.environ.update(OVERRIDES)
    with suppress(EOFError, ConnectionError):
        try:
            # Optimizers and autograd would load it in the middle of a row, which takes seconds.
            import torch._dynamo  # noqa: F401

            from . import devices, timer

            facts, ours = devices.use(name), timer.Timer(name.partition(":")[0])
        except Exception as error:
            pipe.send((_failure(error), False))
            return
        pipe.send((facts, True))
        while True:
            method, arguments = pipe.recv()
            try:
                answer = getattr(ours, method)(*arguments)
            except Exception as error:
                answer = _failure(error)
            pipe.send((answer, not isinstance(answer, Failure) or ours.is_usable()))


class Worker:
    """Calls the methods of a `Timer` in another process, and replaces that if it dies or loses its device."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._refusal: Failure | None = None
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._facts: dict[str, Any] = {}
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self.name, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def facts(self) -> dict[str, Any]:
        """Waits until the device is open."""
        if self._refusal:
            raise self._refusal
        if self._pipe.closed:
            self._start()
        if not self._facts:
            try:
                self._facts = self._answer(_PATIENCE_SECONDS)
            except Failure as failure:
                self._refusal = failure
                raise
        return self._facts

    def ask(self, method: str, *arguments: object, patience: float | None = None) -> Any:
        self.facts()
        with suppress(OSError):  # if it has died, the answer says so
            self._pipe.send((method, arguments))
        return self._answer(patience)

    def stop(self, grace: float = 0.0) -> None:
        self._pipe.close()
        self._process.join(grace)
        self._process.kill()
        self._process.join(5)

    def _answer(self, patience: float | None) -> Any:
        """With no `patience` given, only a device that hangs is given up on."""
        seconds = patience or _PATIENCE_SECONDS
        try:
            if not self._pipe.poll(seconds):
                self.stop()
                raise Failure(TOO_SLOW if patience else "hung", f"no answer in {seconds:.0f} s")
            answer, goes_on = self._pipe.recv()
        except (EOFError, OSError):
            self.stop(grace=1)
            raise Failure("crashed", f"its process ended with status {self._process.exitcode}") from None
        if not goes_on:
            self.stop()
        if isinstance(answer, Failure):
            raise answer
        return answer
