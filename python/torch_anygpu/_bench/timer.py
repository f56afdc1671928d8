"""Runs and times workloads on one device."""

import statistics
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from .rows import ROWS
from .workloads import WARM_SECONDS, Workload, sample

_ROUND_SECONDS = 0.02  # long enough to hide the wait at its end
_LONG_CALL_SECONDS = 0.1
_SAMPLED = 1009
_NARROW = torch.float16, torch.bfloat16

Samples = list[list[float]]  # one for each result


class Trial(NamedTuple):
    build_seconds: float
    first_seconds: float
    seconds: float  # of a call, roughly
    samples: Samples
    tolerance: float
    is_16_bit: bool


class Timing(NamedTuple):
    seconds: float  # of a call
    calls: int
    samples: Samples | None  # None if calls change what the next ones give


class Timer:
    """`try_size` loads a workload, which `time` then measures."""

    def __init__(self, kind: str) -> None:
        self._kind, self._module = kind, torch.get_device_module(kind)
        self._workload: Workload | None = None
        self._results: list[Sequence[Tensor]] = []
        self._call_seconds = 0.0

    def try_size(self, row: int, step: int, in_float32: bool = False) -> Trial:
        self.release()
        began = perf_counter()
        torch.manual_seed(0)
        workload = self._workload = ROWS[row].sizes[step].build(self._kind)
        if in_float32:
            workload.inputs = [x.float() if x.dtype in _NARROW else x for x in workload.inputs]
        self._module.synchronize()
        built = perf_counter() - began
        times = [self._round(workload, [workload.inputs])]
        samples = self._samples()
        # A first call compiles kernels or loads libraries, but not on the CPU at the later sizes.
        fewest = 1 if self._kind == "cpu" and step else 2
        while len(times) < fewest or (len(times) < 4 and times[-1] < _LONG_CALL_SECONDS):
            times.append(self._round(workload, [workload.inputs]))
        self._call_seconds = min(times)
        is_16_bit = workload.inputs[0].dtype in _NARROW
        return Trial(built, times[0], min(times), samples, workload.tolerance, is_16_bit)

    def time(self, seconds: float, memory: int) -> Timing:
        """Each call of a round has its own inputs, within `memory`, so that caches help little."""
        began, workload = perf_counter(), self._workload
        assert workload
        held = sum(x.nbytes for x in (*workload.inputs, *self._results[0]))
        count = min(workload.calls, int(_ROUND_SECONDS / self._call_seconds), memory // 2 // held)
        calls = [workload.inputs, *([x.detach().clone() for x in workload.inputs] for _ in range(count - 1))]
        is_gpu = self._kind != "cpu"
        while is_gpu and perf_counter() - began + self._call_seconds < min(WARM_SECONDS, seconds / 2):
            self._round(workload, calls)
        if self._kind == "anygpu":
            self._module.stats()  # waits for the kernels that compile in the background
        times: list[float] = []
        # A median of three ignores one round in which the GPU tunes a kernel.
        while len(times) < (3 if is_gpu else 1) or perf_counter() - began + times[-1] < seconds:
            times.append(self._round(workload, calls))
        samples = None if workload.trains else self._samples()
        self.release()
        return Timing(statistics.median(times) / len(calls), len(times) * len(calls), samples)

    def release(self) -> None:
        """Another device may need the same memory."""
        self._workload, self._results = None, []
        if self._kind != "cpu":
            self._module.empty_cache()

    def is_usable(self) -> bool:
        try:
            self.release()
            return torch.ones(1, device=self._kind).item() == 1
        except RuntimeError:
            return False

    def _round(self, workload: Workload, calls: list[list[Tensor]]) -> float:
        """All results stay alive, since anygpu never computes one that is freed unread."""
        self._results = []
        self._module.synchronize()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            began = perf_counter()
            self._results = [workload.results(inputs) for inputs in calls]
            self._module.synchronize()
            return perf_counter() - began

    def _samples(self) -> Samples:
        return [sample(result, _SAMPLED) for result in self._results[-1]]
