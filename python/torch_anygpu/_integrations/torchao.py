"""torchao would expand an int8 weight at every call, and packs int4 weights only for CUDA."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torch_anygpu import _int4_checkpoints
from torch_anygpu._choice import is_ours
from torch_anygpu._patching import Function, around, briefly

_answering_capability = briefly(__name__, "torch.cuda", "get_device_capability")


def _has_row_scales_only(weight: Any) -> bool:
    extras = (getattr(weight, name, None) for name in ("act_quant_kwargs", "act_pre_scale"))
    return weight.dim() == 2 and weight.block_size[1] == weight.shape[1] and all(x is None for x in extras)


@around("torchao.quantization.quantize_.workflows.int8.int8_tensor", "Int8Tensor.__torch_function__")
def _int8_linear(
    original: Function, cls: type, function: Function, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    if function is torch.nn.functional.linear and not kwargs:
        x, weight, bias = (*args, None)[:3]
        # The packed product has no gradient, and no rule for autocast.
        is_plain = type(x) is Tensor and not x.requires_grad and not torch.is_autocast_enabled("anygpu")
        if is_plain and is_ours(x.device) and x.itemsize < 8 and _has_row_scales_only(weight):
            scales = weight.scale.flatten().expand(weight.shape[0])
            out = torch._weight_int8pack_mm(x.reshape(-1, x.shape[-1]), weight.qdata, scales)
            out = out.view(*x.shape[:-1], weight.shape[0])
            return out if bias is None else out.add_(bias)
    return original(cls, function, types, args, kwargs)


@around("torchao.quantization.quant_api", "_int4_weight_only_quantize_tensor", "weight", "config")
def _int4_in_tiles(original: Function, weight: Tensor, config: Any) -> Any:
    if not is_ours(weight.device):
        return original(weight, config)
    # The configuration is saved with the weights, where 16 would say that they have ROCm's layout.
    if getattr(config, "int4_tile_packed_ntile", None) == 16:
        config.int4_tile_packed_ntile = 8
    # The default format needs a CUDA extension. The tiled one only asks CUDA for its version.
    if config.int4_packing_format == "plain":
        config = dataclasses.replace(config, int4_packing_format="tile_packed_to_4d")
    with _answering_capability(lambda original, device=None: (8, 0)):
        return original(weight, config)


@around(
    "torchao.prototype.safetensors.safetensors_support", "unflatten_tensor_state_dict", "tensors_data_dict"
)
def _check_int4(
    original: Function, tensors_data_dict: dict[str, Any], *arguments: Any, **options: Any
) -> Any:
    _int4_checkpoints.check_named(tensors_data_dict)
    return original(tensors_data_dict, *arguments, **options)
