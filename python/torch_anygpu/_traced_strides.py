"""The strides of fake tensors, which tracers such as `torch.compile` build into their graphs.

For the operators here, PyTorch would predict other strides than the kernels give.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from torch_anygpu._patching import Function, around

# From an operator's arguments, and one of its results with its number: a tensor with that result's strides.
Rule = Callable[[Sequence[Any], torch.Tensor, int], torch.Tensor]


def install() -> None:
    around("torch._subclasses.fake_tensor", "FakeTensorMode._dispatch_impl", "func", "types", "args")(
        _dispatch
    )


def _dispatch(
    original: Function, mode: Any, func: Any, types: Any, args: Sequence[Any], *rest: Any, **options: Any
) -> Any:
    results = original(mode, func, types, args, *rest, **options)
    rule, count = _rules().get(getattr(func, "overloadpacket", None), (None, 0))
    if rule is None or results is NotImplemented or args[0].device.type != "anygpu":
        return results
    if any(argument.is_out for argument in func._schema.arguments):
        return results
    with mode:
        if isinstance(results, torch.Tensor):
            return rule(args, results, 0)
        return tuple(
            rule(args, result, number) if number < count and result is not None else result
            for number, result in enumerate(results)
        )


@functools.cache
def _rules() -> dict[Any, tuple[Rule, int]]:
    """For each operator: its rule, and how many of its results that covers."""
    listed: list[tuple[str, Rule, int]] = [
        ("convolution _convolution", _convolution, 1),
        ("convolution_backward", _convolution_backward, 2),
        ("_scaled_dot_product_fused_attention_overrideable", _heads_like(0), 1),
        ("_scaled_dot_product_fused_attention_overrideable_backward", _heads_like(1), 3),
        (
            "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
            "_native_batch_norm_legit_functional _batch_norm_with_update _batch_norm_no_update "
            "native_group_norm max_unpool2d pixel_shuffle pixel_unshuffle channel_shuffle "
            "reflection_pad2d replication_pad2d reflection_pad3d replication_pad3d",
            _in_format_of(0),
            1,
        ),
        (
            "native_batch_norm_backward batch_norm_backward native_group_norm_backward",
            _in_format_of(1),
            1,
        ),
        ("roll", _roll, 1),
        (
            "log_sigmoid_forward glu_backward",
            lambda args, result, _: _in_format(result, torch.contiguous_format),
            1,
        ),
        ("binary_cross_entropy", _like(0), 1),
        (
            "binary_cross_entropy_backward reflection_pad2d_backward replication_pad2d_backward "
            "reflection_pad3d_backward replication_pad3d_backward",
            _like(1),
            1,
        ),
        ("elu_backward softplus_backward hardswish_backward hardtanh_backward", _led_by_gradient, 1),
    ]
    return {
        getattr(torch.ops.aten, name): (rule, count)
        for names, rule, count in listed
        for name in names.split()
    }


def _in_format(result: torch.Tensor, memory_format: torch.memory_format) -> torch.Tensor:
    return torch.empty_like(result, memory_format=memory_format)


def _in_format_of(argument: int) -> Rule:
    return lambda args, result, _: _in_format(result, suggest_memory_format(args[argument]))


def _like(argument: int) -> Rule:
    return lambda args, result, _: torch.empty_like(args[argument], dtype=result.dtype)


def _heads_like(first_argument: int) -> Rule:
    def rule(args: Sequence[Any], result: torch.Tensor, number: int) -> torch.Tensor:
        return (
            result
            if args[first_argument + number].stride(-1) == 1
            else _in_format(result, torch.contiguous_format)
        )

    return rule


def _led_by_gradient(args: Sequence[Any], result: torch.Tensor, _: int) -> torch.Tensor:
    gradient, other = (argument for argument in args if isinstance(argument, torch.Tensor))
    return torch.empty_like(gradient * other, dtype=result.dtype)


def _roll(args: Sequence[Any], result: torch.Tensor, _: int) -> torch.Tensor:
    has_dims = len(args) > 2 and len(args[2]) > 0
    return _in_format(result, suggest_memory_format(args[0]) if has_dims else torch.contiguous_format)


def _convolution(args: Sequence[Any], result: torch.Tensor, _: int) -> torch.Tensor:
    image, weight, transposed = args[0], args[1], args[6]
    if transposed and image.dim() == 5:
        return _in_format(result, torch.contiguous_format)
    return _in_convolution_format(result, image, weight)


def _convolution_backward(args: Sequence[Any], result: torch.Tensor, _: int) -> torch.Tensor:
    return _in_convolution_format(result, args[1], args[2])


def _in_convolution_format(result: torch.Tensor, image: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Channels come last if they do in either factor. A sequence counts as one contiguous row."""
    if image.dim() != weight.dim():
        return result
    if image.dim() == 3:
        return _in_format(result.unsqueeze(2), suggest_memory_format(weight.unsqueeze(2))).squeeze(2).clone()
    memory_format = suggest_memory_format(image)
    return _in_format(
        result, suggest_memory_format(weight) if memory_format == torch.contiguous_format else memory_format
    )
