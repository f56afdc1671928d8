"""What the benchmarks time. A group yields workloads for a device, sized by the side of a square matrix."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

FULL_SIDE = 8192
# An idle GPU lowers its clock unless CUDA holds it, and takes about this long to raise it again.
WARM_SECONDS = 0.4


@dataclass
class Workload:
    name: str
    run: Callable[..., Tensor | Sequence[Tensor]]
    inputs: list[Tensor]
    tolerance: float = 1e-3
    calls: int = 20
    trains: bool = False  # so both devices must run it equally often

    def results(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        found = self.run(*inputs)
        return [found] if isinstance(found, Tensor) else found


def sample(result: Tensor, count: int) -> list[float]:
    flat = result.flatten()
    return flat[:: 1 + len(flat) // count].float().tolist()


def agree(actual: list[float], expected: list[float], tolerance: float) -> bool:
    return len(actual) == len(expected) and math.dist(actual, expected) <= tolerance * math.hypot(*expected)


def noise(device: str, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Drawn on the CPU, so that every device gets the same numbers."""
    return [torch.randn(shape).to(device) for shape in shapes]


def dense(device: str, side: int) -> Iterator[Workload]:
    x, y = noise(device, (side, side), (side, side))
    size = y.abs()
    yield Workload("add", torch.add, [x, y])
    yield Workload("add, float16", torch.add, [x.half(), y.half()])
    yield Workload("exp", torch.exp, [x])
    yield Workload("pow", torch.pow, [size, x])
    yield Workload("xlogy", torch.xlogy, [x, size])
    yield Workload("sum", torch.sum, [size])
    yield Workload("amax", torch.amax, [x])
    yield Workload("softmax", lambda x: F.softmax(x, -1), [x])
    yield Workload("layer norm", lambda x: F.layer_norm(x, x.shape[1:]), [x])


def views(device: str, side: int) -> Iterator[Workload]:
    x, y = noise(device, (side, side), (side, side))
    yield Workload("x + y.T", lambda x, y: x + y.T, [x, y])
    yield Workload("x.T.contiguous()", lambda x: x.T.contiguous(), [x])
    yield Workload("-x[:, ::2]", lambda x: -x[:, ::2], [x])
    yield Workload("x + row", torch.add, [x, y[0]])
    for dim in (0, 1):
        yield Workload(f"x[1:, 1:].mean({dim})", lambda x, dim=dim: x[1:, 1:].mean(dim), [x])
        yield Workload(f"x.max({dim})", lambda x, dim=dim: x.max(dim).values, [x])
    yield Workload("sum of rows of 4", lambda x: x.sum(1), [x.view(-1, 4)])
    yield Workload("complex abs", torch.abs, [x.view(torch.complex64)])
    yield Workload("x.cumsum(1)", lambda x: x.cumsum(1), [x])


def chains(device: str, side: int) -> Iterator[Workload]:
    def gelu(x: Tensor) -> Tensor:
        return x / 2 * (torch.tanh((x * x * x * 0.044715 + x) * 0.79788) + 1)

    def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        return x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * weight

    def gated(x: Tensor) -> Tensor:
        gate, value = x.chunk(2, 1)
        return F.silu(gate) * value

    def rotated(x: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
        first, second = x.chunk(2, 1)
        return first * cosine - second * sine

    x, y = noise(device, (side, side), (side, side))
    yield Workload("GELU, written out", gelu, [x])
    yield Workload("mean squared difference", lambda x, y: (x - y).square().mean(), [x, y])
    yield Workload("RMS norm, written out", rms_norm, [x, y[0]])
    yield Workload("SwiGLU", gated, [x])
    yield Workload("rotary embedding", rotated, [x, *y[0].chunk(2)])


def small(device: str, side: int) -> Iterator[Workload]:
    def independent(*tensors: Tensor) -> Tensor:
        sums = [tensor + tensors[0] for tensor in tensors]
        return sums[-1]

    def dependent(state: Tensor, turn: Tensor) -> Tensor:
        for _ in range(200):
            state = -(state @ turn)
        return state

    turn = torch.linalg.qr(torch.randn(32, 32))[0].to(device)
    yield Workload("500 independent 32 x 32 adds", independent, noise(device, *[(32, 32)] * 500))
    yield Workload("400 dependent 32 x 32 operators", dependent, [*noise(device, (32, 32)), turn])


def matmul(device: str, side: int) -> Iterator[Workload]:
    n, odd = side // 2, side * 3001 // 8192
    a, b = noise(device, (n, n), (n, n))
    yield Workload("a @ b", torch.mm, [a, b])
    yield Workload("a @ b.T", F.linear, [a, b])
    yield Workload("a.T @ b", lambda a, b: a.T @ b, [a, b])
    yield Workload("odd size", torch.mm, noise(device, (odd, odd), (odd, odd)))
    yield Workload("96 small products", lambda q, k: q @ k.mT, noise(device, *[(96, side // 16, 64)] * 2))
    yield Workload("matrix times vector", F.linear, noise(device, (1, n), (4 * n, n)))


def matmul16(device: str, side: int) -> Iterator[Workload]:
    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    factors, heads = (
        noise(device, *[(side // 2, side // 2)] * 2),
        noise(device, *[(8, 12, side // 8, 64)] * 3),
    )
    for name, dtype in (("float16", torch.float16), ("bfloat16", torch.bfloat16)):
        yield Workload(f"a @ b.T, {name}", F.linear, [x.to(dtype) for x in factors], tolerance=2e-2)
        yield Workload(f"causal attention, {name}", attention, [x.to(dtype) for x in heads], tolerance=2e-2)


KERNEL_GROUPS = dense, views, chains, small, matmul, matmul16
