"""diffusers finds any accelerator, but prepares its memory as it would CUDA's."""

from typing import Any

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
