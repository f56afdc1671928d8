"""Hugging Face's kernels, which transformers calls on each model, refuses devices that it does not list."""

from torch_anygpu._integrations import is_before
from torch_anygpu._patching import Function, around

_LAYER = "kernels.layer" if is_before("kernels", 0, 19) else "kernels._internals.layer"


@around(f"{_LAYER}.kernelize", "_validate_device_type", "device_type")
def _accept(original: Function, device_type: str) -> None:
    # It then finds no kernel for the device, and keeps the model's own layers.
    if device_type != "anygpu":
        original(device_type)
