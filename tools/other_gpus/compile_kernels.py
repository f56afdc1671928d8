"""Runs the workloads that match some patterns under tests/cpp/dry_loader.cpp. report.py starts it.

It prints lines of JSON: the GPU, then for each workload its name and the kernels that it compiled.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_anygpu
from torch_anygpu._cases import all_cases
from torch_anygpu._cases.case import Case, name_of

# Batches, rows, columns and depth. Between them they draw every tile, with and without vector loads.
PRODUCTS = {
    "large": (1, 4096, 4096, 1024),
    "wide": (1, 64, 1 << 16, 512),
    "tall": (1, 1 << 16, 64, 512),
    "medium": (1024, 64, 64, 256),
    "small": (1024, 32, 32, 64),
    "few rows": (1, 16, 4096, 4096),
    "deep": (1, 128, 128, 1 << 15),
    "odd large": (1, 4095, 4095, 1023),
    "odd wide": (1, 63, 65535, 511),
    "odd medium": (1024, 63, 63, 255),
    "odd small": (1024, 31, 31, 63),
}
# The input's shape, the weight's, and the stride.
CONVOLUTIONS = {
    "3x3": ((32, 128, 28, 28), (128, 128, 3, 3), 1),
    "stem": ((32, 3, 224, 224), (64, 3, 7, 7), 2),
    "depthwise 3x3": ((32, 144, 57, 57), (144, 1, 3, 3), 2),
    "depthwise 7x7": ((32, 96, 28, 28), (96, 1, 7, 7), 1),
    "small groups": ((32, 256, 28, 28), (256, 8, 3, 3), 1),
}


def empty(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="anygpu", requires_grad=True)


def differentiate(result: Tensor, *inputs: Tensor) -> object:
    return torch.autograd.grad(result, inputs, torch.empty_like(result))


def multiply(dtype: torch.dtype, size: str, form: str) -> object:
    batches, rows, columns, depth = PRODUCTS[size]
    left = empty(dtype, batches, depth, rows).mT if "left" in form else empty(dtype, batches, rows, depth)
    if "right" in form:
        return torch.baddbmm(empty(dtype, columns), left, empty(dtype, batches, columns, depth).mT)
    return torch.bmm(left, empty(dtype, batches, depth, columns))


def convolve(dtype: torch.dtype, size: str, layout: torch.memory_format) -> object:
    *shapes, stride = CONVOLUTIONS[size]
    image, weight = (empty(dtype, *shape).contiguous(memory_format=layout) for shape in shapes)
    result = F.conv2d(
        image,
        weight,
        empty(dtype, len(weight)),
        stride,
        weight.shape[-1] // 2,
        groups=image.shape[1] // weight.shape[1],
    )
    return differentiate(result, image, weight)


def attend(dtype: torch.dtype, features: int, form: str) -> object:
    query, key, value = (empty(dtype, 2, 8, 1024, features) for _ in range(3))
    mask = empty(dtype, 2, 1, 1024, 1024).detach() if "mask" in form else None
    dropout = 0.1 if "dropout" in form else 0.0
    run = partial(F.scaled_dot_product_attention, query, key, value, mask, dropout, "causal" in form)
    return differentiate(run(), query, key, value)


def decode(dtype: torch.dtype, name: str, rows: int) -> object:
    def unwritten(kind: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=kind, device="anygpu")

    size, weights = 4096, 4096 * 4096
    parts: dict[str, list[tuple[Any, ...]]] = {
        "GGUF_Q4_K": [(torch.uint8, weights // 256 * 144)],
        "GGUF_Q6_K": [(torch.uint8, weights // 256 * 210)],
        "CODES": [(torch.uint8, weights // 2), (torch.float32, 16), (torch.float32, weights // 64)],
        "INT4": [(torch.int32, size // 8, size // 128, 32, 4), (dtype, size // 64, size, 2)],
    }
    x = unwritten(dtype, rows, size)
    return torch.ops.anygpu.packed_linear(
        x, name, [unwritten(*part) for part in parts[name]], [size, size], [1, 64]
    )


def finish(dtype: torch.dtype) -> object:
    """An epilogue is fused once it has recurred."""
    x, weight, residual = empty(dtype, 4096, 512), empty(dtype, 4096, 512), empty(torch.float32, 4096, 4096)
    for _ in range(70):
        result = residual + F.relu(F.linear(x, weight))
    return result


def vary(dtype: torch.dtype, variation: str) -> None:
    """A large product under one of the variations that `tune` makes of the family's row."""
    kind = f"{name_of(dtype)} product"
    torch.ops.anygpu.settle_row(0, kind, f"{torch.ops.anygpu.family(0)}/{variation}")
    for form in "plain", "right transposed, bias":
        kept = multiply(dtype, "large", form)  # noqa: F841, as below
        torch.get_device_module("anygpu").synchronize()
    torch.ops.anygpu.settle_row(0, kind, "")


def transform(length: int, dim: int) -> object:
    signal = empty(torch.float32, length, length)
    return torch.fft.irfft(torch.fft.fft(torch.fft.rfft(signal, dim=dim), dim=1 - dim), dim=dim)


def check(case: Case) -> object:
    return [x.cpu() for x in case.results(*(x.to("anygpu", copy=True) for x in case.inputs))]


def workloads() -> Iterator[tuple[str, Callable[[], object]]]:
    """The part of a name before its colon is a row of the report."""
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        kind = name_of(dtype)
        for size, form in product(PRODUCTS, ("plain", "left transposed", "right transposed, bias")):
            yield f"product {kind} {size}: {form}", partial(multiply, dtype, size, form)
        for size, layout in product(CONVOLUTIONS, (torch.contiguous_format, torch.channels_last)):
            yield f"convolution {kind} {size}: {layout}", partial(convolve, dtype, size, layout)
        for features, form in product(
            (32, 64, 96, 128, 256, 512), ("plain", "causal", "mask", "mask, dropout")
        ):
            yield f"attention {kind} {features}: {form}", partial(attend, dtype, features, form)
        for name, rows in product(("GGUF_Q4_K", "GGUF_Q6_K", "CODES", "INT4"), (1, 4, 16, 4096)):
            yield f"packed {kind}: {name}, {rows} rows", partial(decode, dtype, name, rows)
        yield f"product {kind} epilogue: residual", partial(finish, dtype)
        dots = ["dots"] if "dots" in torch.ops.anygpu.features(0) and dtype == torch.float16 else []
        for variation in "pairs", "wide", "wide pairs", "padding 0", "padding 2", *dots:
            yield f"tuned {kind}: {variation}", partial(vary, dtype, variation)
    for length, dim in product((400, 1024, 2048), (0, 1)):
        yield f"fourier {length}: along {dim}", partial(transform, length, dim)
    for length in 1000, 1 << 20:
        yield f"sort: {length}", lambda length=length: empty(torch.float32, 4, length).sort()  # type: ignore[misc]
    for case in all_cases():
        yield f"check: {case.group}, {case.name}", partial(check, case)


def compiled_by(workload: Callable[[], object]) -> dict[str, Any]:
    log, error = Path(os.environ["DRY_LOG"]), None
    log.write_text("")
    with torch.get_device_module("anygpu").profile() as profile:
        try:
            kept = workload()  # noqa: F841, a kernel whose result is freed may never be launched
        except (RuntimeError, IndexError) as raised:
            error = str(raised).partition("\n")[0]
    # A profiled launch is compiled and then put between two timestamps, which is how a kernel gets its name.
    # The profile itself starts with one.
    names, stamps, kernels = [launch.kernel for launch in profile.launches], -1, []
    for entry in map(json.loads, log.read_text().splitlines()):
        if entry == "timestamp":
            stamps += 1
        else:
            kernels.append(entry | {"name": "failed" if entry["result"] else names[stamps // 2]})
    assert stamps // 2 == len(names), "the timestamps do not match the launches"
    return {"kernels": kernels, "error": error}


def main(patterns: list[str]) -> None:
    torch_anygpu.enable()
    torch.ops.anygpu.begin_tuning(0)
    gpu = torch.get_device_module("anygpu").get_device_properties(0)
    features = ", ".join(torch.ops.anygpu.features(0))
    print(json.dumps(f"{gpu.name}, {gpu.driver}\nfeatures: {features}"), flush=True)
    for name, workload in workloads():
        if any(re.search(pattern, name) for pattern in patterns):
            print(json.dumps(name), flush=True)
            print(json.dumps(compiled_by(workload)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
