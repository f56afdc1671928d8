"""bitsandbytes would expand a 4-bit weight at every call, and has no 8-bit optimizers for other devices."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anygpu._patching import Function, extend

_NESTED_GROUP = 256


@functools.cache
def _code(kind: str, device: torch.device) -> Tensor:
    from bitsandbytes.functional import get_4bit_type

    with torch.inference_mode(False):
        code: Tensor = get_4bit_type(kind, device=device)
    return code


def _dequantize_blockwise(
    packed: Tensor, scales: Tensor, code: Tensor, group: int, dtype: torch.dtype
) -> Any:
    return torch.ops.anygpu.decode_blocks(packed, code, scales, group, packed.shape, dtype, None)


def _dequantize_4bit(
    packed: Tensor, scales: Tensor, group: int, kind: str, shape: Sequence[int], dtype: torch.dtype
) -> Any:
    return torch.ops.anygpu.decode_blocks(
        packed, _code(kind, packed.device), scales, group, shape, dtype, None
    )


def _linear_4bit(
    x: Tensor,
    packed: Tensor,
    code: Tensor,
    scales: Tensor,
    group: int,
    shape: Sequence[int],
    bias: Tensor | None,
) -> Any:
    if x.dtype == torch.float64:
        weight = torch.ops.anygpu.decode_blocks(packed, code, scales, group, shape, x.dtype, None)
        return torch.nn.functional.linear(x, weight, bias)
    parts = [packed.reshape(-1).view(torch.uint8), code, scales]
    return torch.ops.anygpu.packed_linear(x, "CODES", parts, shape, [1, group], bias)


def _gemv_4bit(
    x: Tensor, packed: Tensor, shape: Sequence[int], scales: Tensor, code: Tensor, group: int
) -> Any:
    return _linear_4bit(x, packed, code, scales, group, shape, None)


def _gemm_4bit(
    x: Tensor,
    packed: Tensor,
    shape: Sequence[int],
    scales: Tensor,
    group: int,
    kind: str,
    bias: Tensor | None = None,
    packed_scales: Tensor | None = None,
    code_of_scales: Tensor | None = None,
    offset: Tensor | None = None,
) -> Any:
    if packed_scales is not None:
        scales = torch.ops.anygpu.decode_blocks(
            packed_scales, code_of_scales, scales, _NESTED_GROUP, packed_scales.shape, torch.float32, offset
        )
    return _linear_4bit(x, packed, _code(kind, x.device), scales, group, shape, bias)


def _register(name: str, kernel: Function) -> None:
    torch.library.register_kernel(f"bitsandbytes::{name}", "anygpu", kernel)


@extend("bitsandbytes", "supported_torch_devices")
def _add_backend(devices: set[str]) -> None:
    devices.add("anygpu")
    for kernel in _dequantize_blockwise, _dequantize_4bit, _gemv_4bit, _gemm_4bit:
        _register(kernel.__name__.removeprefix("_"), kernel)


@extend("bitsandbytes.backends.cpu.ops", "_optimizer_update_8bit_blockwise_cpu")
def _borrow_optimizers(update: Function) -> None:
    """The CPU's is made of operators that any device has."""
    _register("optimizer_update_8bit_blockwise", update)
