"""diffusers finds any accelerator, but prepares its memory as it would CUDA's, and expands GGUF's blocks."""

from typing import Any

import torch

from torch_anygpu import _packed
from torch_anygpu._choice import is_preferred, on_other_devices, translated
from torch_anygpu._patching import Function, around, extend


@around("diffusers.utils.torch_utils", "TorchDeviceBackend._detect_device_type")
def _device(original: Function) -> str:
    return "anygpu" if is_preferred() else "cpu"


@around("diffusers.models.model_loading_utils", "_caching_allocator_warmup", "model", "expanded_device_map")
def _no_warm_up(
    original: Function, model: Any, expanded_device_map: dict[str, Any], *arguments: Any, **options: Any
) -> None:
    """It would allocate one tensor as large as the model."""
    original(model, on_other_devices(expanded_device_map), *arguments, **options)


@extend("diffusers.pipelines.pipeline_utils", "SUPPORTED_DEVICE_MAP")
def _allow_by_name(device_maps: list[str]) -> None:
    """The list holds the default device as it was at import."""
    if "anygpu" not in device_maps:
        device_maps.append("anygpu")


@around("diffusers.pipelines.pipeline_utils", "DiffusionPipeline.from_pretrained")
def _without_cuda(original: Function, *arguments: Any, **options: Any) -> Any:
    if "device_map" in options:
        options["device_map"] = translated(options["device_map"])
    return original(*arguments, **options)


def _decode_blocks(weight: _packed.Weight, rows: _packed.Rows) -> torch.Tensor:
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFParameter, dequantize_gguf_tensor

    kind = gguf.GGMLQuantizationType[weight.format.removeprefix("GGUF_")]
    floats: torch.Tensor = dequantize_gguf_tensor(GGUFParameter(weight.part(0)[rows], quant_type=kind))
    return floats


@around("diffusers.quantizers.gguf.utils", "GGUFLinear.forward_native", "inputs")
def _reads_blocks(original: Function, layer: Any, inputs: torch.Tensor) -> Any:
    kind = getattr(layer.weight, "quant_type", None)
    is_cast = inputs.dtype == layer.compute_dtype or torch.is_autocast_enabled("anygpu")
    if inputs.device.type != "anygpu" or kind is None or not is_cast:
        return original(layer, inputs)
    blocks, sizes = layer.weight.as_tensor().view(torch.uint8), tuple(layer.weight.quant_shape)
    weight = _packed.Weight("GGUF_" + kind.name, [blocks], sizes, (), _decode_blocks)
    return _packed.linear(inputs, weight, layer.bias)
