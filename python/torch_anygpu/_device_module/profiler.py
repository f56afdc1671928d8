"""Where the GPU's time goes, by kernel."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from .devices import Device, index_of


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    operators: str  # several, if they were fused
    start_us: float
    duration_us: float


@dataclass
class Profile:
    """The launches of a `profile()` block, in order. It is filled when the block ends."""

    launches: list[KernelTime] = field(default_factory=list)

    def table(self, row_limit: int = 20) -> str:
        """The kernels that took longest in all."""
        durations = defaultdict(list)
        for launch in self.launches:
            durations[launch.kernel, launch.operators].append(launch.duration_us)
        total = sum(launch.duration_us for launch in self.launches)
        lines = [f"{'GPU us':>12} {'share':>6} {'calls':>6}  {'kernel':<20} operators"]
        for (kernel, operators), times in sorted(durations.items(), key=lambda row: -sum(row[1]))[:row_limit]:
            share = sum(times) / (total or 1)
            lines.append(f"{sum(times):12.1f} {share:6.1%} {len(times):6}  {kernel:<20} {operators}")
        return "\n".join([*lines, f"{total:12.1f} {'':6} {len(self.launches):6}  in all"])

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file for Perfetto or chrome://tracing."""
        events = [
            {
                "name": x.operators or x.kernel,
                "cat": x.kernel,
                "ph": "X",
                "ts": x.start_us,
                "dur": x.duration_us,
                "pid": 0,
                "tid": 0,
            }
            for x in self.launches
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}))


@contextlib.contextmanager
def profile(device: Device = None) -> Iterator[Profile]:
    """Time each kernel launched in the block, by the GPU's own clock. Kernels then run one at a time."""
    index, result = index_of(device), Profile()
    torch.ops.anygpu.start_profile(index)
    try:
        yield result
    finally:
        for kernel, operators, start, duration in zip(*torch.ops.anygpu.stop_profile(index), strict=True):
            result.launches.append(KernelTime(kernel, operators.replace("aten::", ""), start, duration))
