"""One row: the devices climb its sizes together while time and memory allow, and are timed at the last."""

from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from .rows import ROWS, Size
from .timer import Samples, Timing, Trial
from .worker import TOO_SLOW, Failure, Worker
from .workloads import WARM_SECONDS, agree

# A call this long fills a GPU, so a larger size is not worth leaving another device behind.
_FILLING_SECONDS = 0.005
_GPU_CALLS, _CPU_CALLS = 6, 2  # the fewest that a trial and a timing make
_LONGEST_TIMING_SECONDS = 30.0


@dataclass
class Cell:
    seconds: float | None = None  # of a call
    calls: int | None = None
    slowest_first_seconds: float = 0.0  # over the sizes; mostly compiling
    problem: str | None = None  # why there is no time
    reason: str | None = None
    checked_at: str | None = None  # the largest size that was compared with the CPU
    wrong_at: str | None = None  # the smallest at which it differed


@dataclass
class Result:
    name: str
    size: str
    work: float
    unit: str
    cells: dict[str, Cell]  # by device, with anygpu first

    @property
    def ours(self) -> Cell:
        return next(iter(self.cells.values()))


class _Lane:
    """A device's way through a row. It has a `trial` until it drops out."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self.cell, self.is_cpu = worker, Cell(), worker.name == "cpu"
        self.trial: Trial | None = None

    def ask(self, *request: Any, patience: float | None = None) -> Any:
        try:
            return self.worker.ask(*request, patience=patience)
        except Failure as failure:
            self.trial = None
            self.cell.problem, self.cell.reason = failure.args
            return None

    def leave(self) -> None:
        self.trial = None
        with suppress(Failure):
            self.worker.ask("release")


class Race:
    """The first worker's GPU sets the size, and the last worker is the CPU."""

    def __init__(self, row: int, workers: list[Worker], seconds: float, memory: int) -> None:
        self._number, self._row, self._step = row, ROWS[row], 0
        self._seconds, self._deadline, self._memory = seconds, perf_counter() + seconds, memory
        self._latest_deadline = self._deadline + seconds
        self._lanes = [_Lane(worker) for worker in workers]
        self._lead, self._cpu = self._lanes[0], self._lanes[-1]
        self._timing_seconds = min(seconds / (len(workers) + 1), _LONGEST_TIMING_SECONDS)

    def run(self) -> Result:
        self._try(self._lanes)
        while self._grow():
            self._try([lane for lane in self._lanes if lane.trial])
        if self._cpu.trial and self._cpu.cell.problem:
            self._cpu.ask("release")
        timed = [lane for lane in self._lanes if lane.trial and not lane.cell.problem]
        expected = self._cpu.trial
        for done, lane in enumerate(timed):
            seconds = min(self._timing_seconds, self._left() / (len(timed) - done))
            timing: Timing | None = lane.ask("time", max(seconds, self._warm_seconds()), self._memory)
            if timing:
                lane.cell.seconds, lane.cell.calls = timing.seconds, timing.calls
                if timing.samples:  # calls that recur may get other kernels than the first
                    self._check(lane, timing.samples, expected)
        cells = {lane.worker.name: lane.cell for lane in self._lanes}
        return Result(self._row.name, self._size.label, self._size.work, self._row.unit, cells)

    @property
    def _size(self) -> Size:
        return self._row.sizes[self._step]

    def _left(self) -> float:
        return self._deadline - perf_counter()

    def _warm_seconds(self) -> float:
        """Enough to raise a GPU's clock and then time it, if the row can spare that."""
        return min(2 * WARM_SECONDS, self._timing_seconds)

    def _try(self, lanes: list[_Lane]) -> None:
        for lane in lanes:
            self._try_one(lane)
        for lane in lanes:
            if lane.trial:
                self._check(lane, lane.trial.samples, self._cpu.trial)

    def _try_one(self, lane: _Lane) -> None:
        # A CPU can be far slower than its last size foretold, once the operands outgrow its caches.
        patience = 5 + self._seconds if lane.is_cpu and self._step else None
        in_float32 = lane.cell.problem == TOO_SLOW
        lane.trial = lane.ask("try_size", self._number, self._step, in_float32, patience=patience)
        if lane.trial:
            lane.cell.slowest_first_seconds = max(lane.cell.slowest_first_seconds, lane.trial.first_seconds)
            if (
                not lane.is_cpu
            ):  # compiling is free up to a point, or it would keep a fast GPU at a small size
                compiling = lane.trial.first_seconds - lane.trial.seconds
                self._deadline = min(self._deadline + compiling, self._latest_deadline)

    def _check(self, lane: _Lane, samples: Samples, expected: Trial | None) -> None:
        if expected and not lane.is_cpu:
            lane.cell.checked_at = self._size.label
            pairs = zip(samples, expected.samples, strict=True)
            if not all(agree(ours, theirs, expected.tolerance) for ours, theirs in pairs):
                lane.cell.wrong_at = lane.cell.wrong_at or self._size.label

    def _grow(self) -> bool:
        """Moves to the next size if that is likely to fit, without the devices that cannot follow."""
        if not self._lead.trial or self._step + 1 == len(self._row.sizes):
            return False
        size, larger = self._row.sizes[self._step : self._step + 2]
        trials = {lane: lane.trial for lane in self._lanes if lane.trial}
        growth = larger.work / size.work
        # The quickest build is the one that compiled nothing.
        build = min(trial.build_seconds for trial in trials.values()) * larger.memory / size.memory

        def cost(lane: _Lane, trial: Trial) -> float:
            if lane.is_cpu:
                return build + trial.seconds * growth * (1 if lane.cell.problem else _CPU_CALLS)
            return build + max(trial.seconds * growth * _GPU_CALLS, self._warm_seconds())

        lead = trials.pop(self._lead)
        spare = self._left() - cost(self._lead, lead)
        if spare < 0 or larger.memory > self._memory:
            return False
        behind = []
        for lane, trial in trials.items():
            if cost(lane, trial) <= spare:
                spare -= cost(lane, trial)
            else:
                behind.append(lane)
        # Nor is a larger size worth it if there is not even time to draw another device's inputs.
        if behind and (lead.seconds >= _FILLING_SECONDS or spare < build):
            return False
        for lane in behind:
            lane.cell.problem, lane.cell.reason = TOO_SLOW, None
            if lane.is_cpu and trials[lane].is_16_bit:
                self._try_one(lane)  # many CPUs are a hundred times faster in float32, and can still check
            if lane.trial and not (lane.is_cpu and cost(lane, lane.trial) <= spare):
                lane.leave()
        self._step += 1
        return True
