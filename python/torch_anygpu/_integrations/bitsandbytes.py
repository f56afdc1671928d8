"""bitsandbytes would expand a 4-bit weight at every call, and has no 8-bit optimizers for other devices."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_anygpu import _packed
from torch_anygpu._patching import Function, around, extend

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


@around("bitsandbytes.autograd._functions", "MatMul4Bit.backward", "ctx", "grad_output")
def _gradients_4bit(original: Function, ctx: Any, grad_output: Tensor) -> Any:
    if ctx.is_empty or grad_output.device.type != "anygpu" or not ctx.needs_input_grad[0]:
        return original(ctx, grad_output)
    state, scales = ctx.state, ctx.state.absmax
    if state.nested:
        scales = torch.ops.anygpu.decode_blocks(
            scales,
            state.state2.code,
            state.state2.absmax,
            _NESTED_GROUP,
            scales.shape,
            torch.float32,
            state.offset,
        )
    parts = [
        ctx.tensors[1].reshape(-1).view(torch.uint8),
        _code(state.quant_type, grad_output.device),
        scales,
    ]
    weight = _packed.Weight("CODES", parts, tuple(state.shape), (1, state.blocksize))
    of_bias = grad_output.sum(0, dtype=ctx.dtype_bias) if ctx.needs_input_grad[3] else None
    return _packed.linear(grad_output, weight, sums_rows=True), None, None, of_bias, None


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
