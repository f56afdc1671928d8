"""One typical problem for each kind that has a row of tuning."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Work = Callable[[], Sequence[Tensor]]
Shapes = list[tuple[int, ...]]

SIZES = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)


class Problem(NamedTuple):
    kind: str  # as the tuner names it
    dtype: torch.dtype
    shapes: Callable[[int], Shapes]  # of the inputs, for a size
    bind: Callable[..., Work]  # to inputs on the GPU, or in float64 on the CPU


def _product(x: Tensor, weight: Tensor) -> Work:
    return lambda: [F.linear(x, weight)]


def _convolution(images: Tensor, weight: Tensor) -> Work:
    return lambda: [F.conv2d(images, weight, padding=1)]


def _packed_product(device: torch.device, x: Tensor) -> Work:
    """Q4_K is the commonest format, and its decoder is among the longest."""
    size, bits = x.shape[1], torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (size * size // 256, 144), dtype=torch.uint8, generator=bits)
    blocks[:, :4] = torch.tensor([2**-10, 2**-7], dtype=torch.float16).view(torch.uint8)
    weight = "GGUF_Q4_K", [blocks.view(size, -1).to(device)], (size, size), ()
    if x.is_cpu:
        return _product(x, torch.ops.anygpu.unpack(*weight, torch.float32).cpu().double())
    return lambda: [torch.ops.anygpu.packed_linear(x, *weight)]


def _attention(*sequences: Tensor) -> Work:
    query, key, value = sequences
    return lambda: [F.scaled_dot_product_attention(query, key, value, is_causal=True)]


def _attention_backward(gradient: Tensor, *sequences: Tensor) -> Work:
    (output,) = _attention(*(x.requires_grad_() for x in sequences))()
    return lambda: torch.autograd.grad(output, sequences, gradient, retain_graph=True)


def _decoding(query: Tensor, key: Tensor, value: Tensor) -> Work:
    return lambda: [F.scaled_dot_product_attention(query, key, value, enable_gqa=True)]


def _heads(count: int, features: int, length: int) -> Shapes:
    return [(1, 16, length, features)] * count


def _cache(features: int, length: int) -> Shapes:
    return [(1, 32, 1, features), *[(1, 8, 2 * length, features)] * 2]


def _in_each_dtype(
    name: str, shapes: Callable[[int], Shapes], bind: Callable[..., Work]
) -> Iterator[Problem]:
    for dtype in torch.float16, torch.bfloat16, torch.float32:
        yield Problem(f"{str(dtype).removeprefix('torch.')} {name}", dtype, shapes, bind)


def all_problems(device: torch.device) -> Iterator[Problem]:
    """Those that models spend most time in come first, in case time runs out."""
    yield from _in_each_dtype("product", lambda n: [(n, n)] * 2, _product)
    for features in 128, 64:
        yield from _in_each_dtype(f"attention, heads to {features}", partial(_heads, 3, features), _attention)
    yield from _in_each_dtype(
        "convolution", lambda n: [(2, 128, n // 16, n // 16), (128, 128, 3, 3)], _convolution
    )
    yield from _in_each_dtype(
        "packed product", lambda n: [(n, -(-n // 256) * 256)], partial(_packed_product, device)
    )
    for features in 128, 64:
        heads = f"heads to {features}"
        yield from _in_each_dtype(
            f"attention backward, {heads}", partial(_heads, 4, features), _attention_backward
        )
        yield from _in_each_dtype(f"decoding, {heads}", partial(_cache, features), _decoding)
