"""Workloads of networks' layers and training steps, at any size."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .workloads import Workload, noise

_INT4_GROUP = 128


def both_ways(name: str, forward: Callable[..., Tensor], inputs: list[Tensor], calls: int = 10) -> Workload:
    """The forward pass, and the gradients of all inputs."""

    @cache  # drawn in the first call, since only running `forward` tells the shape
    def upstream(shape: torch.Size, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape).to(inputs[0].device, dtype)

    def run(*leaves: Tensor) -> tuple[Tensor, ...]:
        result = forward(*(x.requires_grad_() for x in leaves))
        return torch.autograd.grad(result, leaves, upstream(result.shape, result.dtype))

    return Workload(name, run, inputs, 1e-3 if inputs[0].dtype == torch.float32 else 3e-2, calls)


def convolution(
    name: str,
    device: str,
    image: tuple[int, ...],
    weight: tuple[int, ...],
    dtype: torch.dtype,
    **options: Any,
) -> Workload:
    convolve = options.pop("function", getattr(F, f"conv{len(image) - 2}d"))
    x, w = noise(device, image, weight)
    return both_ways(name, partial(convolve, **options), [x.to(dtype), (w / 16).to(dtype)], calls=5)


def attention(name: str, device: str, shape: tuple[int, ...], dtype: torch.dtype) -> Workload:
    attend = partial(F.scaled_dot_product_attention, is_causal=True)
    return both_ways(name, attend, [x.to(dtype) for x in noise(device, shape, shape, shape)], calls=5)


def linear(name: str, device: str, rows: int, outputs: int, depth: int) -> Workload:
    inputs = noise(device, (rows, depth), (outputs, depth))
    return Workload(name, F.linear, [x.bfloat16() for x in inputs], 3e-2)


def int4_linear(name: str, device: str, rows: int, outputs: int, depth: int) -> Workload:
    if device == "xpu":
        raise NotImplementedError("XPU packs 4-bit weights in a way of its own")
    x, pairs = (x.bfloat16() for x in noise(device, (rows, depth), (depth // _INT4_GROUP, outputs, 2)))
    codes = torch.randint(256, (outputs, depth // 2), dtype=torch.uint8)
    if device == "cpu":
        nibbles = torch.stack([codes >> 4, codes & 15], -1).flatten(1).int()
        tiles, product = (
            torch._convert_weight_to_int4pack_for_cpu(nibbles, 8),
            torch._weight_int4pack_mm_for_cpu,
        )
    else:
        tiles, product = torch._convert_weight_to_int4pack(codes.to(device), 8), torch._weight_int4pack_mm
    return Workload(
        name, lambda x, tiles, pairs: product(x, tiles, _INT4_GROUP, pairs), [x, tiles, pairs], 3e-2
    )


def trained(name: str, model: Any, inputs: Tensor, labels: Tensor, device: str, mixed: bool) -> Workload:
    """`model` is called as those of `transformers` are."""
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-6)

    def step(inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=mixed):
            loss: Tensor = model(inputs, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Workload(
        name, step, [inputs.to(device), labels.to(device)], 0.1 if mixed else 0.01, calls=2, trains=True
    )
