"""Times Liger's kernels and a Triton matrix product on anygpu and on CUDA, after checking their answers.

python benchmarks/triton_kernels.py [--small]

Each device has a process of its own, since one that enables anygpu cannot run a backward pass on CUDA. They
compile and check side by side, and are timed in turn.
"""

import argparse
import functools
import math
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

import torch_anygpu

Function = Callable[..., Tensor | Sequence[Tensor]]
SECONDS_PER_TIMING = 0.1
SECONDS_OF_WARM_UP = 0.5  # a GPU's clock is low after a pause
DRAWN = 1_000_003  # inputs repeat so many numbers: a prime, so that their rows differ
COMPARED = 100_003  # about so many elements of each result are compared between devices
TOLERANCE = 0.01  # of the error's norm to the answer's, in bfloat16


@triton.jit  # type: ignore[untyped-decorator]
def multiply_blocks(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, DEPTH: tl.constexpr
) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    a += rows * size + tl.arange(0, DEPTH)[None, :]
    b += tl.arange(0, DEPTH)[:, None] * size + columns
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for _ in range(0, size, DEPTH):
        sums = tl.dot(tl.load(a), tl.load(b), sums)
        a += DEPTH
        b += DEPTH * size
    tl.store(out + rows * size + columns, sums)


def product(a: Tensor, b: Tensor) -> Tensor:
    out, blocks = torch.empty_like(a), len(a) // 128
    multiply_blocks[blocks, blocks](a, b, out, len(a), BLOCK=128, DEPTH=64, num_warps=8)
    return out


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@dataclass
class Case:
    name: str
    kernel: Function
    reference: Function
    inputs: Sequence[Tensor]
    trained: int  # how many of the inputs get gradients

    def step(self, function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
        leaves = [x.detach().requires_grad_(i < self.trained) for i, x in enumerate(inputs)]
        found = function(*leaves)
        results = [found] if isinstance(found, Tensor) else list(found)
        return [*results, *self.gradients(results, leaves)] if self.trained else results

    def gradients(self, results: list[Tensor], leaves: list[Tensor]) -> Sequence[Tensor]:
        slopes = [y.detach().clone() if y.dim() else torch.ones_like(y) for y in results]
        return torch.autograd.grad(results, leaves[: self.trained], slopes)


def cases(small: bool, device: str) -> Iterator[Case]:
    # These take seconds, which the first process need not spend.
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.rope import LigerRopeFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    tokens, width, words = (16, 256, 1024) if small else (16384, 4096, 32000)

    def draw(*shape: int) -> Tensor:
        count = math.prod(shape)
        drawn = torch.randn(min(count, DRAWN), dtype=torch.bfloat16).to(device)
        return drawn.repeat(-(-count // DRAWN))[:count].view(shape).clone()

    yield Case(
        "RMSNorm",
        lambda x, weight: LigerRMSNormFunction.apply(x, weight, 1e-6),
        lambda x, weight: F.rms_norm(x, (width,), weight, 1e-6),
        [draw(2 * tokens, width), draw(width)],
        2,
    )
    gates = [draw(tokens // 2, width * 7 // 2) for _ in range(2)]
    yield Case("SwiGLU", LigerSiLUMulFunction.apply, lambda a, b: F.silu(a) * b, gates, 2)
    angles = draw(1, tokens // 2, 64).repeat(1, 1, 2)
    heads = [draw(4, tokens // 2, count, 128).transpose(1, 2) for count in (32, 8)]
    yield Case(
        "RoPE",
        LigerRopeFunction.apply,
        lambda q, k, cos, sin: (rotated(q, cos, sin), rotated(k, cos, sin)),
        [*heads, angles.cos(), angles.sin()],
        2,
    )
    target = torch.randint(words, (tokens // 4,)).to(device)
    yield Case(
        "cross entropy",
        lambda x, target: LigerCrossEntropyFunction.apply(x, target, None)[0],
        F.cross_entropy,
        [draw(tokens // 4, words), target],
        1,
    )
    yield Case(
        "fused linear cross entropy",
        lambda *inputs: LigerFusedLinearCrossEntropyFunction.apply(*inputs)[0],
        lambda x, weight, target: F.cross_entropy(x @ weight.T, target),
        [draw(tokens // 4, width), draw(words, width) * width**-0.5, target],
        2,
    )
    yield Case("matrix product", product, torch.mm, [draw(width, width), draw(width, width)], 0)
    yield Case(
        "one small launch", LigerSiLUMulFunction.apply, lambda a, b: F.silu(a) * b, [draw(1, 64)] * 2, 0
    )


@functools.cache
def all_cases(small: bool, device: str) -> list[Case]:
    """The CPU draws the inputs, so that they are the same in each process."""
    if device == "anygpu":
        torch_anygpu.enable()
    torch.manual_seed(0)
    return list(cases(small, device))


def errors(found: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    pairs = zip(found, expected, strict=True)
    return [float((a.detach() - b.detach()).norm() / b.detach().norm()) for a, b in pairs]


def check(small: bool, device: str, file: Path) -> dict[str, list[float]]:
    """The errors against PyTorch's operators in float32. Samples of the results go to the file."""
    by_name, samples = {}, {}
    for case in all_cases(small, device):
        expected = case.step(case.reference, [x.float() if x.is_floating_point() else x for x in case.inputs])
        found = case.step(case.kernel, [x.clone() for x in case.inputs])  # Liger overwrites its inputs
        by_name[case.name] = errors(found, expected)
        samples[case.name] = [y.detach().flatten()[:: y.numel() // COMPARED | 1].float().cpu() for y in found]
    torch.save(samples, file)
    return by_name


def milliseconds(case: Case, seconds: float) -> float:
    module, count = torch.get_device_module(case.inputs[0].device), 1
    case.step(case.kernel, case.inputs)  # which may compile
    while True:
        module.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            case.step(case.kernel, case.inputs)
        module.synchronize()
        if (elapsed := time.perf_counter() - start) > seconds:
            return 1000 * elapsed / count
        count *= 3


def measure(small: bool, device: str) -> dict[str, float]:
    timed = all_cases(small, device)
    milliseconds(timed[0], SECONDS_OF_WARM_UP)
    return {case.name: milliseconds(case, SECONDS_PER_TIMING) for case in timed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="sizes for a software driver")
    small = parser.parse_args().small
    devices = ["anygpu", "cuda"] if torch.cuda.is_available() else ["anygpu"]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        context = multiprocessing.get_context("spawn")
        workers = {device: stack.enter_context(ProcessPoolExecutor(1, context)) for device in devices}
        checks = [worker.submit(check, small, device, folder / device) for device, worker in workers.items()]
        checked = [one.result() for one in checks]
        samples = [torch.load(folder / device) for device in devices]
        times = [worker.submit(measure, small, device).result() for device, worker in workers.items()]
    for name, ours in times[0].items():
        found = {device: one[name] for device, one in zip(devices, checked, strict=True)}
        columns = "".join(f"  {device} {ms[name]:8.3f} ms" for device, ms in zip(devices, times, strict=True))
        if len(devices) > 1:
            found["between them"] = errors(samples[0][name], samples[1][name])
            columns += f"  {times[1][name] / ours:.2f}x"
        is_right = all(error < TOLERANCE for some in found.values() for error in some)
        print(f"{name:28}{columns}  {'right' if is_right else f'WRONG {found}'}")


if __name__ == "__main__":
    main()
