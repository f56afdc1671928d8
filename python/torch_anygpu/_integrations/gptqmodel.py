"""GPTQModel, with which transformers quantizes a model, refuses devices that it does not list.

Its layers in plain PyTorch run anywhere. Checkpoints that are packed already get those of `checkpoints/`.
"""

import inspect
from typing import Any

from torch_anygpu._choice import is_in_device_map
from torch_anygpu._patching import Function, around


@around("gptqmodel.utils.importer", "hf_select_quant_linear", "device_map", "backend")
@around("gptqmodel.utils.importer", "hf_select_quant_linear_v2", "device_map", "backend")
def _plain_layers(original: Function, *arguments: Any, **options: Any) -> Any:
    call = inspect.signature(original).bind(*arguments, **options)
    if is_in_device_map(call.arguments.get("device_map")):
        # A checkpoint may name the kernel of the card that it was made on.
        backend = "torch_awq" if call.arguments.get("quant_method") == "awq" else "torch"
        call.arguments.update(device_map=None, backend=backend)
    return original(*call.args, **call.kwargs)
