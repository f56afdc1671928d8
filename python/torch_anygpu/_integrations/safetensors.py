"""safetensors refuses the device's name, but takes the accelerator's index."""

from typing import Any

import torch

from torch_anygpu import _int4_checkpoints
from torch_anygpu._choice import is_ours
from torch_anygpu._device_module.devices import index_of
from torch_anygpu._patching import Function, around


@around("safetensors", "safe_open")
def _open_by_index(
    original: Function, filename: Any, framework: str, device: Any = "cpu", *arguments: Any, **options: Any
) -> Any:
    if is_ours(device):
        device = index_of(torch.device(device))
    return original(filename, framework, device, *arguments, **options)


@around("safetensors.torch", "load")
@around("safetensors.torch", "load_file")
def _check_int4(original: Function, *arguments: Any, **options: Any) -> Any:
    tensors = original(*arguments, **options)
    _int4_checkpoints.check_named(tensors)
    return tensors
