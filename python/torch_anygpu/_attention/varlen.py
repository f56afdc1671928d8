"""Attention over sequences that lie end to end, for `varlen_attn` and jagged tensors."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torch_anygpu._patching import Function, around

_registrations: list[object] = []  # a kernel lasts as long as its library


def install() -> None:
    # Their parameters differ between releases, which a kernel in Python can bear.
    kernels: dict[str, Function] = {
        "_flash_attention_forward": _flash_forward,
        "_flash_attention_forward_no_dropout_inplace": _flash_forward_into,
        "_flash_attention_backward": _flash_backward,
    }
    library: Any = torch._C._dispatch_library("IMPL", "aten", "")
    for name, kernel in kernels.items():
        if hasattr(torch.ops.aten, name):
            library.impl(name, "PrivateUse1", kernel, False)
    _registrations.append(library)
    around("torch.nested._internal.sdpa", "jagged_scaled_dot_product_attention", "query", "is_causal")(
        _jagged
    )


def _scale_for(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.size(-1)) if scale is None else scale


def _window(is_causal: bool, left: int | None, right: int | None) -> list[int]:
    return [-1 if left is None else left, 0 if is_causal else -1 if right is None else right]


def _even_offsets(batch: Tensor) -> Tensor:
    return torch.arange(batch.size(0) + 1, device=batch.device) * batch.size(1)


def _flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    max_q: int,
    max_k: int,
    dropout: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    if alibi_slopes is not None or return_debug_mask:
        raise NotImplementedError("anygpu's flash attention takes no alibi_slopes, and gives no debug mask")
    batch = query.shape[:2] if query_offsets is None else None
    if block_table is not None:
        if seqused_k is None:
            raise RuntimeError("a block_table needs seqused_k")
        key, value = (_gather_pages(x, block_table, seqused_k) for x in (key, value))
    if batch is not None:
        query, query_offsets = query.flatten(0, 1), _even_offsets(query)
    if key.dim() == 4:
        key, value, key_offsets = key.flatten(0, 1), value.flatten(0, 1), _even_offsets(key)
    if key_offsets is None:
        raise RuntimeError("keys that lie end to end need their offsets")
    window = _window(is_causal, window_size_left, window_size_right)
    out, log_sums, seed, offset = torch.ops.anygpu.varlen_attention(
        query,
        key,
        value,
        query_offsets,
        key_offsets,
        seqused_k,
        window,
        True,
        _scale_for(query, scale),
        dropout,
    )
    if batch is not None:
        out, log_sums = out.unflatten(0, batch), log_sums.unflatten(1, batch).transpose(0, 1).contiguous()
    return out, log_sums, seed, offset, query.new_empty(0)


def _gather_pages(pages: Tensor, table: Tensor, counts: Tensor) -> Tensor:
    """The entries beyond a sequence's last page may be anything."""
    is_used = torch.arange(table.size(1), device=table.device) * pages.size(1) < counts.unsqueeze(1)
    return pages[table.where(is_used, 0)].flatten(1, 2)


def _flash_forward_into(out: Tensor, *arguments: Any, **options: Any) -> Tensor:
    result, log_sums, *_ = _flash_forward(*arguments, **options)
    out.copy_(result)
    return log_sums


def _flash_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    max_q: int,
    max_k: int,
    dropout: float,
    is_causal: bool,
    seed: Tensor,
    offset: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    shapes = query.shape, key.shape, value.shape
    if query.dim() == 4:
        query_offsets, key_offsets = _even_offsets(query), _even_offsets(key)
        gradient, query, key, value, out = (x.flatten(0, 1) for x in (gradient, query, key, value, out))
        log_sums = log_sums.transpose(0, 1).flatten(1)
    window = _window(is_causal, window_size_left, window_size_right)
    inputs = (
        query,
        key,
        value,
        query_offsets,
        key_offsets,
        None,
        window,
        True,
        _scale_for(query, scale),
        dropout,
    )
    gradients = torch.ops.anygpu.varlen_attention_backward(*inputs, out, log_sums, seed, offset, gradient)
    return tuple(x.view(shape) for x, shape in zip(gradients, shapes, strict=True))


def _jagged(
    original: Function,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    from torch.nested._internal import nested_tensor, sdpa

    if query.device.type == "anygpu":
        query, key, value, attn_mask = sdpa._autocast(query, key, value, attn_mask)
        sdpa._validate_sdpa_input(query, key, value, attn_mask, dropout_p, is_causal, scale)
    if query.device.type != "anygpu" or not _has_kernel(query, key, value, enable_gqa):
        return original(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    tokens = (x.transpose(1, 2).values() for x in (query, key, value))
    window = _window(is_causal, None, None)
    out, *_ = _differentiable()(
        *tokens, query.offsets(), key.offsets(), None, window, False, _scale_for(query, scale), dropout_p
    )
    return nested_tensor.nested_view_from_values_offsets_lengths(
        out, query.offsets(), None, min_seqlen=query._maybe_min_seqlen, max_seqlen=query._maybe_max_seqlen
    ).transpose(1, 2)


def _has_kernel(query: Any, key: Any, value: Any, enable_gqa: bool) -> bool:
    """For (batch, head, ragged, feature), with no holes between the sequences."""
    backends = torch.backends.cuda
    return bool(
        (backends.flash_sdp_enabled() or backends.mem_efficient_sdp_enabled())
        and all(x.dim() == 4 and x._ragged_idx == 2 and x.lengths() is None for x in (query, key, value))
        and query.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and query.size(0) == key.size(0) > 0
        and key.shape[:3] == value.shape[:3]
        and (query.size(1) % key.size(1) == 0 if enable_gqa else query.size(1) == key.size(1))
        and torch.ops.anygpu.can_attend(query.device.index, int(max(query.size(3), value.size(3))))
    )


@functools.cache
def _differentiable() -> Function:
    """Tells autograd and tracers of the operator, which would otherwise slow `import torch`."""

    def results_like(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
        log_sums = query.new_empty((query.size(1), query.size(0)), dtype=torch.float32)
        seed, offset = (torch.empty((), dtype=torch.int64, device="cpu") for _ in range(2))
        return query.new_empty((*query.shape[:2], value.size(2))), log_sums, seed, offset

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.options = inputs[6:]
        ctx.save_for_backward(*inputs[:6], *output)

    def gradients(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        found = torch.ops.anygpu.varlen_attention_backward(*saved[:6], *ctx.options, *saved[6:], gradient)
        return *found, *[None] * 7

    library = torch.library.Library("anygpu", "FRAGMENT")
    _registrations.append(library)
    torch.library.register_autograd("anygpu::varlen_attention", gradients, setup_context=save, lib=library)
    torch.library.register_fake("anygpu::varlen_attention", results_like, lib=library)
    torch.library.register_fake(
        "anygpu::varlen_attention_backward",
        lambda *inputs: [x.new_empty(x.shape) for x in inputs[:3]],
        lib=library,
    )
    operator: Function = torch.ops.anygpu.varlen_attention.default
    return operator
