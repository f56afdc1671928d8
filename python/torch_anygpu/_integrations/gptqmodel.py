"""GPTQModel, which serves transformers' GPTQ and AWQ checkpoints, refuses devices that it does not list.

Its layers in plain PyTorch run anywhere, but expand their weight at every call.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from torch_anygpu import _packed
from torch_anygpu._choice import is_in_device_map
from torch_anygpu._patching import Function, around

_GPTQ, _AWQ = "gptqmodel.nn_modules.qlinear.torch", "gptqmodel.nn_modules.qlinear.torch_awq"


@around("gptqmodel.utils.importer", "hf_select_quant_linear", "device_map", "backend")
@around("gptqmodel.utils.importer", "hf_select_quant_linear_v2", "device_map", "backend")
def _plain_layers(original: Function, *arguments: Any, **options: Any) -> Any:
    call = inspect.signature(original).bind(*arguments, **options)
    if is_in_device_map(call.arguments.get("device_map")):
        # A checkpoint may name the kernel of the card that it was made on.
        backend = "torch_awq" if call.arguments.get("quant_method") == "awq" else "torch"
        call.arguments.update(device_map=None, backend=backend)
    return original(*call.args, **call.kwargs)


def _note_order(layer: Any, *_: object) -> None:
    """Only act-order needs each input's group, which the kernel reads more slowly and does not check."""
    groups = layer.g_idx
    layer._anygpu_reads_groups = True
    if not groups.is_meta:
        groups = groups.cpu()
        if ((groups < 0) | (groups >= len(layer.scales))).any():
            if layer.g_idx.device.type != "anygpu":
                del layer._anygpu_reads_groups  # so it keeps the library's way, and its error
                return
            raise ValueError(f"the g_idx of a GPTQ layer must name its {len(layer.scales)} groups")
        runs = torch.arange(len(groups), dtype=groups.dtype, device="cpu") // layer.group_size
        layer._anygpu_reads_groups = not torch.equal(groups, runs)


@around(_GPTQ, "TorchLinear.post_init")
def _after_loading(original: Function, layer: Any) -> None:
    original(layer)
    if not hasattr(layer, "_anygpu_reads_groups"):
        layer.register_load_state_dict_post_hook(_note_order)
    _note_order(layer)


def _has_usual_layout(layer: Any, words: tuple[int, int]) -> bool:
    """`words` are how many inputs and outputs share a word."""
    depth, rows = layer.in_features, layer.out_features
    return bool(
        layer.qweight.device.type == "anygpu"
        and layer.qweight.dtype == torch.int32
        and layer.scales.dtype != torch.float64
        and depth % words[0] == 0
        and rows % (32 // layer.bits) == 0
        and layer.qweight.shape == (depth // words[0], rows // words[1])
        and layer.scales.shape == (-(-depth // layer.group_size), rows)
    )


def _product(layer: Any, x: Tensor, format: str, groups: Tensor | None) -> Any:
    parts = [layer.qweight, layer.scales, layer.qzeros, groups]
    weight = _packed.Weight(format, parts, (layer.out_features, layer.in_features), (1, layer.group_size))
    result = _packed.linear(x, weight, layer.bias)
    return layer.adapter.apply(x=x, out=result) if layer.adapter else result


@around(_GPTQ, "TorchLinear._forward_eager", "x", "out_shape")
def _gptq(original: Function, layer: Any, x: Tensor, out_shape: torch.Size) -> Any:
    """By now the library has taken the first checkpoint format's offset out of the zeros."""
    if not (
        layer.bits in (2, 4, 8)
        and not layer.planar
        and hasattr(layer, "_anygpu_reads_groups")
        and _has_usual_layout(layer, (32 // layer.bits, 1))
        and layer.g_idx.shape == (layer.in_features,)
    ):
        return original(layer, x, out_shape)
    groups = layer.g_idx.int() if layer._anygpu_reads_groups else None
    return _product(layer, x, f"GPTQ{layer.bits}", groups).reshape(out_shape)


@around(_AWQ, "AwqTorchLinear.forward", "x")
def _awq(original: Function, layer: Any, x: Tensor) -> Any:
    if layer.bits != 4 or not _has_usual_layout(layer, (1, 8)):
        return original(layer, x)
    dtype = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float16  # as the library computes
    layer._ensure_runtime_dtype(device=x.device, dtype=dtype)
    result = _product(layer, x.reshape(-1, x.shape[-1]).to(dtype), "AWQ4", None)
    return result.to(x.dtype).reshape(*x.shape[:-1], layer.out_features)
