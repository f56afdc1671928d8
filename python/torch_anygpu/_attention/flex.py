"""`flex_attention`. Compiled or not, PyTorch has Dynamo make graphs of the two functions, and then calls one
higher-order operator, whose place this takes.
"""

import sys
import threading
import warnings
import weakref
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable
from torch.fx import GraphModule
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from torch_anygpu._attention.block_masks import Blocks
from torch_anygpu._attention.tracing import Trace, trace
from torch_anygpu._patching import Function, around, extend, replace

_PUBLIC, _OPERATORS = "torch.nn.attention.flex_attention", "torch._higher_order_ops.flex_attention"
_MOST_TRACES = 64  # of one score function; each new number that it captures takes one

_traces: weakref.WeakKeyDictionary[Function, dict[Any, Trace | str]] = weakref.WeakKeyDictionary()
_warnings_shown: list[set[str]] = []


class _SkipsDynamo(threading.local):
    """Under a dispatch mode Dynamo compiles nothing, which an uncompiled call would take for an error."""

    is_on = False

    def __bool__(self) -> bool:
        return self.is_on


_skips_dynamo = _SkipsDynamo()


def install() -> None:
    replace(_PUBLIC, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG")(_take_switch)
    around(_PUBLIC, "_validate_device", "query")(_accept_our_device)
    extend(_PUBLIC, "_WARNINGS_SHOWN")(_keep_warnings)
    around(_OPERATORS, "FlexAttentionHOP.__call__", "query", "block_mask")(_attend)
    around(_OPERATORS, "FlexAttentionBackwardHOP.__call__", "query", "block_mask")(_attend_backward)
    extend(_OPERATORS, "flex_attention_backward")(_ignore_autocast)


def _take_switch(is_on: bool) -> object:
    return is_on or _skips_dynamo


def _keep_warnings(shown: set[str]) -> None:
    _warnings_shown.append(shown)


def _accept_our_device(original: Function, query: Tensor, *others: Any) -> None:
    if not torch.compiler.is_compiling():
        was_on, _skips_dynamo.is_on = _skips_dynamo.is_on, query.device.type == "anygpu" and _is_watched()
        if was_on and not _skips_dynamo:
            _revive_wrapper()
    if query.device.type != "anygpu":
        original(query, *others)
    elif not torch.compiler.is_compiling():
        for shown in _warnings_shown:
            shown.add("flex_attention_performance")  # it says that the call will be unfused


def _revive_wrapper() -> None:
    """PyTorch 2.11 never again compiles a function that it has skipped under a dispatch mode."""
    for constant in sys.modules[_PUBLIC].flex_attention.__code__.co_consts:
        if isinstance(constant, CodeType):
            torch._C._dynamo.eval_frame.reset_code(constant)


def _is_watched() -> bool:
    """Whether a dispatch mode checks or counts ATen's operators, and has no rule for the higher-order one."""
    modes = _get_current_dispatch_mode_stack()
    return (
        bool(modes)
        and not any(mode.is_infra_mode() for mode in modes)
        and any(type(mode) not in torch.ops.higher_order.flex_attention.python_key_table for mode in modes)
    )


def _ignore_autocast(operator: Any) -> None:
    operator.fallthrough(torch._C._dispatch_key_parse("AutocastPrivateUse1"))


class _Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    score_mod: Function
    block_mask: tuple[Any, ...]
    scale: float
    kernel_options: dict[str, Any]
    score_mod_other_buffers: tuple[Any, ...] = ()
    mask_mod_other_buffers: tuple[Any, ...] = ()


class _BackwardCall(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    out: Tensor
    logsumexp: Tensor
    grad_out: Tensor | None
    grad_logsumexp: Tensor | None
    fw_graph: Function
    joint_graph: Function
    block_mask: tuple[Any, ...]
    scale: float
    kernel_options: dict[str, Any]
    score_mod_other_buffers: tuple[Any, ...] = ()
    mask_mod_other_buffers: tuple[Any, ...] = ()


_AnyCall = TypeVar("_AnyCall", _Call, _BackwardCall)


def _attend(original: Function, operator: Any, *arguments: Any, **options: Any) -> Any:
    call = _Call(*arguments, **options)
    if not isinstance(call.query, Tensor) or call.query.device.type != "anygpu":
        return original(operator, *call)
    if torch.is_autocast_enabled("anygpu"):
        dtype = torch.get_autocast_dtype("anygpu")
        with torch.autocast("anygpu", enabled=False):
            narrowed = (x if x.dtype == torch.float64 else x.to(dtype) for x in call[:3])
            return _attend(original, operator, *narrowed, *call[3:])
    if _is_traced(*call[:3], *call.score_mod_other_buffers, *call.mask_mod_other_buffers):
        return original(operator, *call)
    if _is_watched():
        return _composed(_heeding_lists(call))
    try:
        if _is_plain(call):
            return _fused(call, Blocks.of(call.block_mask))
    except NotImplementedError as why:
        if call.query.dtype != torch.float64 and min(x.numel() for x in call[:3]) > 0:
            warnings.warn(f"flex_attention holds all its scores in memory, since {why}.", stacklevel=1)
    return original(operator, *_heeding_lists(call))


def _attend_backward(original: Function, operator: Any, *arguments: Any, **options: Any) -> Any:
    """PyTorch's own backward pass, which may follow a fused forward one."""
    call = _BackwardCall(*arguments, **options)
    is_traced = _is_traced(*call[:3], *call.score_mod_other_buffers, *call.mask_mod_other_buffers)
    if is_traced or call.query.device.type != "anygpu":
        return original(operator, *call)
    return original(operator, *_marking_learned(_heeding_lists(call)))


def _marking_learned(call: _BackwardCall) -> _BackwardCall:
    """PyTorch 2.11 drops the gradient of a captured tensor that a compiled graph has saved detached."""
    if not isinstance(call.joint_graph, GraphModule):
        return call
    gradients: Any = call.joint_graph.graph.output_node().args[0]
    captured = call.score_mod_other_buffers
    pairs = zip(captured, gradients[len(gradients) - len(captured) :], strict=True)
    marked = (x if gradient is None else x.detach().requires_grad_() for x, gradient in pairs)
    return call._replace(score_mod_other_buffers=tuple(marked))


def _heeding_lists(call: _AnyCall) -> _AnyCall:
    *lists, mask_mod = call.block_mask
    mask_mod, captured = Blocks.of(call.block_mask).as_function(
        mask_mod, call.mask_mod_other_buffers, call.key.size(2)
    )
    return call._replace(block_mask=(*lists, mask_mod), mask_mod_other_buffers=captured)


def _composed(call: _Call) -> Sequence[Tensor]:
    from torch._higher_order_ops.flex_attention import math_attention

    out, log2_sums, maxima = math_attention(*call)
    return out, log2_sums, maxima.detach()


def _is_traced(*values: Any) -> bool:
    return any(type(x) not in (Tensor, torch.nn.Parameter, int, float, bool) for x in values) or any(
        mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack()
    )


def _is_plain(call: _Call) -> bool:
    """Whether the call is to be run, and not transformed or debugged."""
    return (
        isinstance(call.score_mod, GraphModule)
        and isinstance(call.block_mask[-1], GraphModule)
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def _fused(call: _Call, blocks: Blocks) -> Sequence[Tensor]:
    query, key, value = call[:3]
    captured = (*call.score_mod_other_buffers, *call.mask_mod_other_buffers)
    learns = torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in (query, key, value, *captured)
    )
    traced = _recall_trace(call, captured, learns)
    if traced.learned and torch.are_deterministic_algorithms_enabled():
        raise NotImplementedError("the fused gradient of a captured tensor is not deterministic")
    if key.size(0) == 1 and query.size(0) > 1:
        key, value = (x.expand(query.size(0), -1, -1, -1) for x in (key, value))
    tables = [captured[place] for place in traced.tables]
    settings = _Settings(call.scale, traced, blocks.size, call.kernel_options.get("OUTPUT_MAX", False))
    if learns:
        return tuple(_Fused.apply(settings, query, key, value, *tables, *blocks.lists))
    inputs = settings.inputs(query, key, value, *tables, *blocks.lists)
    return tuple(torch.ops.anygpu.flex_attention.default(*inputs, settings.wants_maxima)[:3])


def _recall_trace(call: _Call, captured: Sequence[Any], learns: bool) -> Trace:
    known, mask_mod = _traces.setdefault(call.score_mod, {}), call.block_mask[-1]
    key = (mask_mod, learns, torch.get_default_dtype(), *map(_what_a_trace_sees, captured))
    traced = known.get(key)
    if traced is None:
        try:
            traced = trace(
                call.score_mod, call.score_mod_other_buffers, mask_mod, call.mask_mod_other_buffers, learns
            )
        except Exception as error:  # if it is the function's own, the unfused way raises it too
            traced = f"its score_mod or mask_mod cannot be traced ({error})"
        if len(known) >= _MOST_TRACES:
            known.clear()
        known[key] = traced
    if isinstance(traced, str):
        raise NotImplementedError(traced)
    return traced


def _what_a_trace_sees(captured: Any) -> Any:
    if not isinstance(captured, Tensor):
        return repr(captured)
    number = repr(captured.item()) if captured.is_cpu and captured.dim() == 0 else None
    return captured.dtype, captured.shape, captured.device, captured.layout, captured.requires_grad, number


class _Settings(NamedTuple):
    scale: float
    traced: Trace
    block_size: Sequence[int]
    wants_maxima: bool

    def inputs(self, query: Tensor, key: Tensor, value: Tensor, *rest: Tensor) -> tuple[Any, ...]:
        """What both operators take first. `rest` is the tables, and then the lists of blocks."""
        count, program = len(self.traced.tables), (self.traced.text, self.traced.numbers)
        return query, key, value, self.scale, *program, rest[:count], rest[count:], self.block_size


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        out, log2_sums, maxima, log_sums = torch.ops.anygpu.flex_attention.default(
            *settings.inputs(*tensors), settings.wants_maxima
        )
        ctx.settings = settings
        ctx.save_for_backward(out, log_sums, *tensors)
        ctx.mark_non_differentiable(maxima)
        ctx.set_materialize_grads(False)
        return out, log2_sums, maxima

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_out: Tensor | None, of_log2_sums: Tensor | None, _: None) -> Any:
        out, log_sums, *tensors = ctx.saved_tensors
        learned = ctx.settings.traced.learned
        upstream = torch.zeros_like(out) if of_out is None else of_out, of_log2_sums
        gradients = torch.ops.anygpu.flex_attention_backward.default(
            *ctx.settings.inputs(*tensors), learned, out, log_sums, *upstream
        )
        of_tables = dict(zip(learned, gradients[3:], strict=True))
        return None, *gradients[:3], *map(of_tables.get, range(len(tensors) - 3))
