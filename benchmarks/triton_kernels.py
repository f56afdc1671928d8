"""Times Liger's kernels and a Triton matrix product on anygpu and on CUDA, after checking their answers.

python benchmarks/triton_kernels.py [--small]
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch import Tensor

import torch_anygpu

Function = Callable[..., Tensor | Sequence[Tensor]]
SECONDS_PER_TIMING = 0.1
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
    tokens, width, words = (16, 256, 1024) if small else (16384, 4096, 32000)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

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
    target = torch.randint(words, (tokens // 4,), device=device)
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


def milliseconds(case: Case, inputs: Sequence[Tensor]) -> float:
    module, count = torch.get_device_module(inputs[0].device), 1
    while True:
        module.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            case.step(case.kernel, inputs)
        module.synchronize()
        if (elapsed := time.perf_counter() - start) > SECONDS_PER_TIMING:
            return 1000 * elapsed / count
        count *= 3


def copied(x: Tensor, device: str) -> Tensor:
    """Liger overwrites its inputs."""
    return x.clone() if x.device.type == device else x.cpu().to(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="sizes for a software driver")
    small = parser.parse_args().small
    torch_anygpu.enable()
    torch.manual_seed(0)
    devices = ["anygpu", "cuda"] if torch.cuda.is_available() else ["anygpu"]
    for case in cases(small, "anygpu"):
        wide = [x.float() if x.is_floating_point() else x for x in case.inputs]
        expected = case.step(case.reference, wide)
        found = case.step(case.kernel, [x.clone() for x in case.inputs])
        errors = [
            float((a.detach() - b.detach()).norm() / b.detach().norm())
            for a, b in zip(found, expected, strict=True)
        ]
        verdict = "right" if all(error < TOLERANCE for error in errors) else f"WRONG {errors}"
        del wide, expected, found
        times = []
        for device in devices:
            inputs = [copied(x, device) for x in case.inputs]
            case.step(case.kernel, inputs)
            times.append(milliseconds(case, inputs))
        columns = "".join(f"  {device} {ms:8.3f} ms" for device, ms in zip(devices, times, strict=True))
        speed = f"  {times[1] / times[0]:.2f}x" if len(times) > 1 else ""
        print(f"{case.name:28}{columns}{speed}  {verdict}", flush=True)


if __name__ == "__main__":
    main()
