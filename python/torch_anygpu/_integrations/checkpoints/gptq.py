"""GPTQ and AWQ. GPTQModel's layers are not offloaded, leave experts out, and change what they load."""

from typing import Any

from torch_anygpu._choice import is_in_device_map
from torch_anygpu._integrations.checkpoints.loading import PACKING
from torch_anygpu._patching import Function, around


def _stored_settings(config: Any) -> dict[str, Any]:
    for owner in config, config.get_text_config(decoder=True):
        if settings := getattr(owner, "quantization_config", None):
            return dict(settings)
    return {}


@around("transformers.quantizers.auto", "get_hf_quantizer", "config", "quantization_config", "device_map")
def _our_quantizer(
    original: Function,
    config: Any,
    quantization_config: Any,
    device_map: Any,
    *arguments: Any,
    **options: Any,
) -> Any:
    stored = _stored_settings(config) if is_in_device_map(device_map) else {}
    method = (stored.get("quant_method") or "").lower()
    if method not in ("gptq", "awq") or getattr(quantization_config, "quant_method", method) != method:
        return original(config, quantization_config, device_map, *arguments, **options)
    from torch_anygpu._integrations.checkpoints.gptq_quantizer import GptqQuantizer

    quantizer = GptqQuantizer(stored | {"quant_method": method})
    PACKING.add(quantizer)
    config.quantization_config = quantizer.quantization_config
    return quantizer, config, device_map
