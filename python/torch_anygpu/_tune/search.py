"""Finds the row of tuning that suits one kind of problem, by timing, and checks its answers."""

import contextlib
import math
import time
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torch_anygpu._tune.problems import SIZES, Problem, Work

_FAMILY = ""  # the name of the row that the GPU has without tuning
# A problem grows until it takes this long. So on any GPU, a row may be a hundred times worse than the
# family's and still keep clear of the watchdog.
_LONG_ENOUGH_US = 3000
_ROUNDS = 3
_LEAST_GAIN = 1.05  # less may be noise
_HOPELESS = 2
_WARM_UP_SECONDS = 0.15  # the clock has fallen while the driver compiled
_RAGGED_SIZE = 77
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # of the largest element


class Search:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem, self.device = problem, device
        self.anygpu = torch.get_device_module(device)
        self.earlier: str = torch.ops.anygpu.settled_rows(device.index).get(problem.kind, _FAMILY)
        self.best = _FAMILY
        self.gain = 1.0
        self.wrong: list[str] = []  # the schedules that were quicker, and failed their check
        self._use(_FAMILY)
        for self.size in SIZES:
            work = problem.bind(*self._inputs(self.size))
            if self._microseconds(work) >= _LONG_ENOUGH_US:
                break
        kind, rows, schedules = torch.ops.anygpu.survey_rows(device.index)
        # Without vectors, attention has no kernel of its own.
        self.schedules = dict(zip(rows, schedules, strict=True)) if kind == problem.kind else {_FAMILY: ""}
        self._tried = {self.schedules[_FAMILY]}

    def try_families(self) -> None:
        """An earlier result takes part, or a run that ends before the variations would lose it."""
        rows = self.earlier, *(row for row in self.schedules if "/" not in row)
        self._try(row for row in rows if row in self.schedules)

    def try_variations(self) -> None:
        best = self.schedules.get(self.best.split("/")[0])
        self._try(
            row for row in self.schedules if "/" in row and self.schedules.get(row.split("/")[0]) == best
        )

    def _try(self, rows: Iterable[str]) -> None:
        contenders = []
        for row in rows:
            if self.schedules[row] not in self._tried:
                self._tried.add(self.schedules[row])
                contenders.append(row)
        if not contenders:
            return
        try:
            times = self._race(contenders)
            for row in sorted(times, key=times.__getitem__):
                gain = times[self.best] / times[row]
                if gain < _LEAST_GAIN:
                    break
                if self._is_right(row):
                    self.best, self.gain = row, self.gain * gain
                    break
                self.wrong.append(self.schedules[row])
        finally:
            self._use(self.best)

    def _race(self, contenders: list[str]) -> dict[str, float]:
        work = self.problem.bind(*self._inputs(self.size))
        # The host does not wait between these, so that their kernels are compiled side by side.
        for row in contenders:
            with contextlib.suppress(RuntimeError):
                self._use(row)
                results = work()
                self.anygpu.Event().record()  # which launches a product before its result is freed
                del results
        with contextlib.suppress(RuntimeError):
            self.anygpu.synchronize()
        self._use(self.best)
        warm = time.monotonic() + _WARM_UP_SECONDS
        while time.monotonic() < warm:
            self._microseconds(work)
        times = dict.fromkeys([self.best, *contenders], math.inf)
        for _ in range(_ROUNDS):
            for row in times:
                self._use(row)
                try:
                    times[row] = min(times[row], self._microseconds(work))
                except RuntimeError:  # a driver may refuse another family's kernel
                    if row == self.best:
                        raise
            limit = _HOPELESS * min(times.values())
            times = {row: taken for row, taken in times.items() if taken <= limit or row == self.best}
        return times

    def _is_right(self, row: str) -> bool:
        """Against the family's row at the timed size, and against the CPU at one with ragged edges."""
        # New inputs, since a kernel that writes nothing might inherit the right result.
        large = self.problem.bind(*self._inputs(self.size))
        small = self._inputs(_RAGGED_SIZE)
        on_cpu = self.problem.bind(*(x.cpu().double() for x in small))()
        self._use(row)
        try:
            results = large()
            if not self._agree([x.cpu() for x in self.problem.bind(*small)()], on_cpu):
                return False
        except RuntimeError:
            return False
        self._use(_FAMILY)
        return self._agree(results, large())

    def _agree(self, results: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
        tolerance = _TOLERANCES[self.problem.dtype]
        return all(
            bool((x.float() - wanted.float()).abs().max() <= tolerance * wanted.abs().max())
            for x, wanted in zip(results, expected, strict=True)
        )

    def _use(self, row: str) -> None:
        torch.ops.anygpu.settle_row(self.device.index, self.problem.kind, row)

    def _inputs(self, size: int) -> list[Tensor]:
        shapes = self.problem.shapes(size)
        return [torch.randn(shape, device=self.device, dtype=self.problem.dtype) for shape in shapes]

    def _microseconds(self, work: Work) -> float:
        with self.anygpu.profile() as profile:
            results = work()
        self.anygpu.synchronize()
        del results
        return max(float(sum(launch.duration_us for launch in profile.launches)), 1e-3)
