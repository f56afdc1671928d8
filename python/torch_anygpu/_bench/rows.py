"""The rows of the table, each with a ladder of sizes. An operator's top size is the benchmarks' own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from . import layers, networks
from .workloads import Workload, chains, dense, matmul, matmul16, small, views

Group = Callable[[str, int], Iterator[Workload]]
Build = Callable[[str], Workload]


class Size(NamedTuple):
    label: str
    work: float  # of a call, in the row's unit
    memory: int  # roughly the bytes that building it and one call need
    build: Build


class Row(NamedTuple):
    name: str
    unit: str
    sizes: list[Size]
    weight: int = 1  # its part of the time


def _member(group: Group, name: str, side: int) -> Build:
    return lambda device: next(workload for workload in group(device, side) if workload.name == name)


def _streaming(group: Group, name: str, passes: int) -> Row:
    """`passes` counts the matrices that must be read or written."""
    sizes = [
        Size(f"{n} x {n}", passes * 4 * n * n, 24 * n * n, _member(group, name, n))
        for n in (512, 1024, 2048, 4096, 8192)
    ]
    return Row(name, "B", sizes)


def _product(dtype: str, group: Group, name: str) -> Row:
    sizes = [
        Size(f"{n} x {n}", 2 * n**3, 32 * n * n, _member(group, name, 2 * n))
        for n in (128, 256, 512, 1024, 2048, 4096)
    ]
    return Row(f"a @ b.T, {dtype}", "FLOP", sizes, weight=2)


def _few_rows(name: str, layer: Callable[..., Workload], rows: int, bits: int) -> Row:
    sizes = [
        Size(f"{n} x {k}", n * k * bits / 8, 8 * n * k, partial(layer, name, rows=rows, outputs=n, depth=k))
        for n, k in ((512, 1024), (2048, 1024), (4096, 2048), (4096, 4096), (14336, 4096))
    ]
    return Row(name, "B", sizes)


def _attention(dtype: str) -> Row:
    name, sizes = f"attention and gradients, {dtype}", []
    for batch, heads, length in (
        (1, 2, 128),
        (1, 2, 256),
        (1, 4, 512),
        (1, 8, 1024),
        (2, 16, 1024),
        (2, 16, 2048),
    ):
        shape, tokens = (batch, heads, length, 64), batch * heads * length
        build = partial(layers.attention, name, shape=shape, dtype=getattr(torch, dtype))
        # Seven products, of which the mask leaves half. Some devices keep the scores in memory.
        sizes.append(Size(_label(shape), 7 * tokens * length * 64, tokens * (4096 + 12 * length), build))
    return Row(name, "FLOP", sizes, weight=2)


def _convolution(dtype: str) -> Row:
    name, sizes = f"3 x 3 convolution and gradients, {dtype}", []
    for batch, pixels in (1, 7), (1, 14), (1, 28), (2, 56), (8, 56), (32, 56):
        image, count = (batch, 128, pixels, pixels), batch * 128 * pixels**2
        build = partial(
            layers.convolution,
            name,
            image=image,
            weight=(128, 128, 3, 3),
            dtype=getattr(torch, dtype),
            padding=1,
        )
        sizes.append(Size(_label(image), 3 * 2 * count * 128 * 9, 40 * count, build))
    return Row(name, "FLOP", sizes, weight=2)


def _small(name: str, count: int) -> Row:
    return Row(name, "op", [Size("32 x 32", count, 8 << 20, _member(small, name, 0))])


def _transformer() -> Row:
    sizes = [
        Size(
            f"{batch} x {length} tokens",
            batch * length,
            (96 << 20) + batch * length * (128 << 10),
            partial(networks.transformer_step, batch=batch, length=length),
        )
        for batch, length in ((1, 64), (1, 256), (4, 256), (16, 256), (32, 256))
    ]
    return Row("transformer training step", "token", sizes, weight=4)


def _convolutional() -> Row:
    sizes = [
        Size(
            f"{batch} images",
            batch,
            (16 << 20) + batch * (3 << 20),
            partial(networks.convolutional_step, batch=batch, pixels=64),
        )
        for batch in (2, 8, 32, 128, 256)
    ]
    return Row("convolutional training step", "image", sizes, weight=4)


def _label(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


ROWS = [
    _streaming(dense, "add", passes=3),
    _streaming(views, "x + y.T", passes=3),
    _streaming(dense, "sum", passes=1),
    _streaming(dense, "softmax", passes=2),
    _streaming(chains, "GELU, written out", passes=2),
    _small("400 dependent 32 x 32 operators", 400),
    _product("float32", matmul, "a @ b.T"),
    _product("float16", matmul16, "a @ b.T, float16"),
    _product("bfloat16", matmul16, "a @ b.T, bfloat16"),
    _few_rows("4 rows times a bfloat16 weight", layers.linear, rows=4, bits=16),
    _few_rows("1 row times a 4-bit weight", layers.int4_linear, rows=1, bits=4),
    _attention("float16"),
    _convolution("float32"),
    _transformer(),
    _convolutional(),
]
