"""The CPU's results for a call, also where the operator exists only on GPUs."""

import fnmatch
from typing import Any

import torch
from torch import Tensor

from .call import Call

_ATTENTION = "*scaled_dot_product*attention*"


def is_one_of(call: Call, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(call.name, pattern) for pattern in patterns.split())


def is_random(call: Call) -> bool:
    if is_one_of(call, _ATTENTION):
        return bool(call.get("dropout_p", 0) > 0)
    return torch.Tag.nondeterministic_seeded in call.operator.tags


def on_cpu(call: Call) -> dict[str, Tensor]:
    """`call` is on the host, and is used up. This raises if the CPU has no way to compute it."""
    if is_one_of(call, _ATTENTION):
        return call.results(_attention(call))
    if is_one_of(call, "cudnn_batch_norm* miopen_batch_norm*"):
        return call.results(_batch_norm(call))
    for_cpu = {"device": torch.device("cpu"), "pin_memory": False, "half_to_float": False}
    return call.results(call.operator(**{name: for_cpu.get(name, x) for name, x in call.given.items()}))


def _batch_norm(call: Call) -> Any:
    x, weight, mean, variance, epsilon = map(
        call.get, ("input", "weight", "running_mean", "running_var", "epsilon")
    )
    if call.name.endswith("backward"):
        saved = call.get("save_mean"), call.get("save_var")
        return torch.ops.aten.native_batch_norm_backward(
            call.get("grad_output"), x, weight, mean, variance, *saved, True, epsilon, [True] * 3
        )
    momentum = call.get("exponential_average_factor")
    return torch.native_batch_norm(
        x, weight, call.get("bias"), mean, variance, call.get("training"), momentum, epsilon
    )


def _attention(call: Call) -> tuple[Tensor, ...]:
    dtype = call.get("query").dtype
    query, key, value = (
        call.get(x).to(torch.promote_types(dtype, torch.float32)) for x in ("query", "key", "value")
    )
    sharers = query.size(-3) // key.size(-3) if min(query.dim(), key.dim()) > 2 else 1  # of each key's head
    if sharers > 1:
        key, value = (x.repeat_interleave(sharers, -3) for x in (key, value))
    scale = call.get("scale", query.size(-1) ** -0.5)
    scores = query @ key.mT * scale
    if (mask := call.get("attn_mask", call.get("attn_bias"))) is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if call.get("is_causal"):
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    weights = torch._safe_softmax(scores, -1)
    if not call.name.endswith("backward"):
        return ((weights @ value).to(dtype),)
    upstream = call.get("grad_out", call.get("grad_out_")).to(query.dtype)
    slopes = weights * (upstream @ value.mT - (upstream * call.get("out")).sum(-1, keepdim=True)) * scale
    shared = [slopes.mT @ query, weights.mT @ upstream]
    if sharers > 1:
        shared = [x.unflatten(-3, (-1, sharers)).sum(-3) for x in shared]
    return tuple(x.to(dtype) for x in (slopes @ key, *shared))
