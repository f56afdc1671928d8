"""Compile anygpu's kernels with Mesa's drivers for GPUs that are not here. Nothing executes.

Fails on a compile error, on a kernel whose subgroups are not as wide as it assumes, and on a product or
attention kernel that spills on an AMD or Intel GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
DRIVERS = BUILD / "other-gpus/drivers"
LIBRARIES = DRIVERS / "usr/lib/x86_64-linux-gnu"
DRY_LOADER = BUILD / "cmake/tests/cpp/dry_loader/libvulkan.so.1"


@dataclass(frozen=True)
class Driver:
    name: str
    shim: str  # its fake kernel device
    selector: str | None  # the variable that tells the shim which GPU to be
    registers: str  # the names of two of its statistics
    spills: str
    may_spill: bool


AMD = Driver("radeon", "amdgpu", "AMDGPU_GPU_ID", "VGPRs", "Spilled VGPRs", may_spill=False)
INTEL = Driver("intel", "intel", "INTEL_STUB_GPU_PLATFORM", "Max live registers", "Spills", may_spill=False)
APPLE = Driver("asahi", "asahi", None, "GPRs", "Spills", may_spill=True)
ADRENO = Driver("freedreno", "freedreno", "FD_GPU_ID", "Registers used", "STP Count", may_spill=True)
GPUS = {
    **{name: (AMD, name) for name in ("gfx1201", "navi31", "navi21", "vega10", "polaris10")},
    **{name: (INTEL, name) for name in ("dg2", "tgl", "lnl")},
    "m1": (APPLE, ""),
    "adreno740": (ADRENO, "740"),
}


@dataclass(frozen=True)
class Kernel:
    workload: str
    name: str
    width: int
    registers: int
    spills: int

    @property
    def is_tiled(self) -> bool:
        return self.name.startswith(("contract", "attention", "fourier", "sort"))


def run_workloads(gpu: str, patterns: list[str]) -> subprocess.CompletedProcess[str]:
    driver, model = GPUS[gpu]
    # The drivers need Debian's newer C library, and its libdrm rather than conda's.
    shim = f"lib{driver.shim}_noop_drm_shim.so"
    preloads = [*(LIBRARIES / name for name in (shim, "libdrm.so.2", "libdrm_amdgpu.so.1")), DRY_LOADER]
    linker = [LIBRARIES / "ld-linux-x86-64.so.2", "--library-path", LIBRARIES]
    command = [
        *linker,
        "--preload",
        ":".join(map(str, preloads)),
        sys.executable,
        HERE / "compile_kernels.py",
    ]
    with tempfile.NamedTemporaryFile() as log:
        variables = {
            "VK_DRIVER_FILES": str(DRIVERS / f"usr/share/vulkan/icd.d/{driver.name}_icd.json"),
            "VK_LOADER_LAYERS_DISABLE": "~all~",
            "MOCK_REAL_LOADER": str(LIBRARIES / "libvulkan.so.1"),
            "DRY_LOG": log.name,
            "MESA_SHADER_CACHE_DISABLE": "true",
            "ANYGPU_CACHE_DIR": str(DRIVERS / "kernels" / gpu),
            "ANYGPU_STRICT": "1",
        } | ({driver.selector: model} if driver.selector else {})
        arguments = [*map(str, command), *patterns]
        return subprocess.run(arguments, env=os.environ | variables, capture_output=True, text=True)


def judge(driver: Driver, workload: str, outcome: dict[str, Any]) -> tuple[list[Kernel], list[str]]:
    """A workload's kernels, and their faults."""
    kernels, faults = [], []
    if outcome["error"] and not workload.startswith("check"):  # some checks read results, and there are none
        faults.append(outcome["error"])
    for entry in outcome["kernels"]:
        if entry["result"] != 0:
            faults.append(f"a kernel does not compile (VkResult {entry['result']})")
            continue
        numbers = (entry["statistics"][name] for name in (driver.registers, driver.spills))
        kernel = Kernel(workload, entry["name"], entry["width"], *numbers)
        kernels.append(kernel)
        # Where the width may vary, shuffles are told the true one. Tiles of matrices are laid out beforehand.
        assumes_width = entry["matrices"] or (entry["shuffles"] and not entry["varies"])
        if assumes_width and kernel.width != entry["assumed_width"]:
            faults.append(f"{kernel.name} is {kernel.width} wide, but assumes {entry['assumed_width']}")
        if kernel.is_tiled and kernel.spills and not driver.may_spill:
            faults.append(f"{kernel.name} has {kernel.spills} spills")
    return kernels, [f"{workload}: {fault}" for fault in faults]


def table(kernels: list[Kernel], in_full: bool) -> list[str]:
    rows = defaultdict(list)
    for kernel in kernels:
        group = kernel.workload.partition(":")[0] if kernel.is_tiled else "the rest"
        rows[group == "the rest", kernel.workload if in_full else group, kernel.name].append(kernel)
    lines = [f"{'workload':<32} {'kernel':<24} {'count':>5} {'widths':>10} {'registers':>9} {'spills':>6}"]
    for (_, group, name), row in sorted(rows.items(), key=lambda item: item[0][0]):
        widths = ",".join(map(str, sorted({kernel.width for kernel in row})))
        registers, worst = max(kernel.registers for kernel in row), max(row, key=lambda kernel: kernel.spills)
        line = f"{group:<32} {name:<24} {len(row):5} {widths:>10} {registers:9} {worst.spills:6}"
        lines.append(f"{line}  in {worst.workload}" if worst.spills and not in_full else line)
    return lines


def report(gpu: str, patterns: list[str], in_full: bool) -> bool:
    """Prints one GPU's table and faults, and says whether it has none."""
    done = run_workloads(gpu, patterns)
    title, *records = [json.loads(line) for line in done.stdout.splitlines()] or ["did not start"]
    kernels, faults, notes = [], [], []
    for workload, outcome in zip(records[::2], records[1::2], strict=False):
        found, wrong = judge(GPUS[gpu][0], workload, outcome)
        kernels += found
        faults += wrong
        if outcome["error"] and not wrong:
            notes.append(f"cut short: {workload}: {outcome['error']}")
    if done.returncode != 0:
        place = f" in {records[-1]}" if len(records) % 2 else ""
        faults.insert(0, f"the process ended with status {done.returncode}{place}:\n{done.stderr[-2000:]}")
    elif not kernels:
        faults.append("no kernel was compiled")
    shown = [f"FAILED {fault}" for fault in (faults if in_full else faults[:10])]
    total = f"{gpu}: {len(kernels)} kernels, {len(faults)} faults\n"
    print("\n".join([f"{gpu}: {title}", *table(kernels, in_full), *notes, *shown, total]), flush=True)
    return not faults


def main() -> None:
    parser = argparse.ArgumentParser(prog="make other-gpus ARGS=", description=__doc__)
    parser.add_argument("--gpus", nargs="+", choices=GPUS, default=list(GPUS))
    parser.add_argument(
        "--workloads",
        nargs="+",
        default=[""],
        metavar="PATTERN",
        help="regular expressions, such as ^check, 'product float16 large' or 'attention.*128: causal'",
    )
    parser.add_argument("--full", action="store_true", help="a row for each workload, and every fault")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="GPUs at a time")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        passed = list(pool.map(lambda gpu: report(gpu, options.workloads, options.full), options.gpus))
    failed = [gpu for gpu, good in zip(options.gpus, passed, strict=True) if not good]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
