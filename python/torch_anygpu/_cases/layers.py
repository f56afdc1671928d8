"""Matrix products, convolutions and the layers around them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .case import INF, NAN, Case, Tolerance, name_of, noise, tolerance_for

_TOLERANCE = Tolerance(1e-4, 1e-4)
_IMAGES = (2, 4, 9, 8)

_PRODUCTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "a @ b": torch.matmul,
    "a @ b, by columns": lambda a, b: a.T.contiguous().T @ b.T.contiguous().T,
    "a[:, 1:] @ b[1:]": lambda a, b: a[:, 1:] @ b[1:],
}
_CONVOLUTIONS: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "3 x 3": ((6, 4, 3, 3), {}),
    "1 x 1": ((5, 4, 1, 1), {}),
    "padded": ((6, 4, 3, 3), {"padding": 1}),
    "strided": ((6, 4, 3, 2), {"stride": 2}),
    "dilated": ((3, 4, 3, 3), {"dilation": 2, "padding": 2}),
    "grouped": ((6, 2, 3, 3), {"groups": 2}),
    "depthwise": ((4, 1, 3, 3), {"groups": 4}),
}
_LAYERS: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "bmm": (torch.bmm, [(3, 5, 7), (3, 7, 4)]),
    "linear": (functional.linear, [(2, 5, 12), (7, 12), (7,)]),
    "attention": (partial(functional.scaled_dot_product_attention, is_causal=True), [(1, 2, 9, 8)] * 3),
    "conv1d": (functional.conv1d, [(2, 3, 17), (4, 3, 5), (4,)]),
    "conv3d": (functional.conv3d, [(1, 2, 4, 5, 4), (3, 2, 2, 3, 2)]),
    "conv_transpose2d": (partial(functional.conv_transpose2d, stride=2), [_IMAGES, (4, 3, 3, 3)]),
    "max_pool2d": (partial(functional.max_pool2d, kernel_size=3, stride=2), [_IMAGES]),
    "avg_pool2d": (partial(functional.avg_pool2d, kernel_size=2, padding=1), [_IMAGES]),
    "interpolate": (partial(functional.interpolate, scale_factor=1.5, mode="bilinear"), [_IMAGES]),
    "layer_norm": (lambda x, w, b: functional.layer_norm(x, (8,), w, b), [_IMAGES, (8,), (8,)]),
    "group_norm": (lambda x, w, b: functional.group_norm(x, 2, w, b), [_IMAGES, (4,), (4,)]),
    "batch_norm": (lambda x, w, b: functional.batch_norm(x, None, None, w, b, True), [_IMAGES, (4,), (4,)]),
    "cross_entropy": (lambda x: functional.cross_entropy(x, torch.arange(6, device=x.device)), [(6, 10)]),
}


def _both(group: str, name: str, function: Callable[..., Any], *shapes: tuple[int, ...]) -> Iterator[Case]:
    inputs = tuple(noise(*shape, seed=seed) for seed, shape in enumerate(shapes))
    case = Case(group, name, function, inputs, _TOLERANCE)
    yield from (case, case.gradient())


def cases() -> Iterator[Case]:
    for rows, depth, columns in (
        (1, 9, 1),
        (1, 33, 7),
        (7, 33, 1),
        (4, 4, 4),
        (17, 5, 31),
        (33, 40, 35),
        (3, 600, 2),
    ):
        for name, product in _PRODUCTS.items():
            where = f"{name}, {rows} x {depth} x {columns}"
            yield from _both("matmul", where, product, (rows, depth), (depth, columns))
    a, b = noise(6, 7), noise(7, 5, seed=1)
    for dtype in torch.float16, torch.bfloat16:
        yield Case(
            "matmul",
            f"a @ b, {name_of(dtype)}",
            torch.matmul,
            (a.to(dtype), b.to(dtype)),
            tolerance_for(dtype),
        )
    special = a.clone()
    special[0, 1], special[3, 6] = NAN, INF
    yield Case("matmul", "a @ b, with NaN and infinity", torch.matmul, (special, b))
    for name, (shape, options) in _CONVOLUTIONS.items():
        convolve = partial(functional.conv2d, **options)
        yield from _both("convolution", f"conv2d, {name}", convolve, _IMAGES, shape, shape[:1])
    for name, (function, shapes) in _LAYERS.items():
        yield from _both("convolution" if name.startswith("conv") else "layers", name, function, *shapes)
