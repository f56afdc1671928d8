"""transformers has two loaders for GGUF files. The newer can keep blocks, and the older expands them all."""

from typing import Any

import torch

from torch_anygpu._integrations.checkpoints.gguf_layers import Blocks, replace_layers
from torch_anygpu._integrations.checkpoints.loading import PACKING, claim
from torch_anygpu._patching import Function, around, briefly

_QUANTIZER = "transformers.quantizers.quantizer_gguf"
_OUR_KERNEL = object()

_opening = briefly(__name__, "gguf", "GGUFReader")
_naming = briefly(__name__, "transformers.modeling_gguf_pytorch_utils", "get_gguf_hf_weights_map")


@around(_QUANTIZER, "GgufHfQuantizer.update_device_map", "device_map")
def _claim(original: Function, quantizer: Any, device_map: Any) -> Any:
    claim(quantizer, device_map)
    return original(quantizer, device_map)


@around(_QUANTIZER, "GgufHfQuantizer.validate_environment")
def _needs_no_download(original: Function, quantizer: Any, *arguments: Any, **options: Any) -> None:
    if quantizer in PACKING and quantizer.supported and quantizer.header.has_quantized_weights:
        quantizer.kernel, quantizer.attn_requested = _OUR_KERNEL, True  # it would fetch ggml's attention
    else:
        original(quantizer, *arguments, **options)


@around(_QUANTIZER, "GgufHfQuantizer.update_dtype", "dtype")
def _takes_any_dtype(original: Function, quantizer: Any, dtype: torch.dtype | None) -> Any:
    """Its advice to use float32 is about ggml's kernels."""
    if quantizer not in PACKING or dtype is None:
        return original(quantizer, dtype)
    quantizer.dtype = dtype
    return dtype


@around("transformers.integrations.gguf.kernels", "kernel_can_read", "tensor")
def _ggml_cannot_read(original: Function, tensor: torch.Tensor) -> Any:
    return tensor.device.type != "anygpu" and original(tensor)


@around("transformers.integrations.gguf.utils", "replace_with_gguf_modules", "model", "plan", "kernel")
def _our_layers(
    original: Function, model: Any, plan: dict[str, int], kernel: object, *arguments: Any, **options: Any
) -> Any:
    if kernel is not _OUR_KERNEL:
        return original(model, plan, kernel, *arguments, **options)
    from transformers.integrations.gguf.dequant import GGML_BLOCK, GGML_NAME

    return replace_layers(model, {name: Blocks(GGML_NAME[at], *GGML_BLOCK[at]) for name, at in plan.items()})


@around(_QUANTIZER, "GgufHfQuantizer._process_model_after_weight_loading", "model")
def _keep_permutations(original: Function, quantizer: Any, model: Any, **options: Any) -> Any:
    """It moves each to its weight's device, which is "meta" for an offloaded one."""
    result = original(quantizer, model, **options)
    if quantizer in PACKING:
        for name, layer in quantizer.packed_modules.items():
            if name in quantizer.input_permutations and layer.input_permutation.is_meta:
                layer.input_permutation = quantizer.input_permutations[name]
    return result


@around(_QUANTIZER, "GgufHfQuantizer.get_state_dict", "checkpoint_file", "model")
def _keep_blocks(original: Function, quantizer: Any, checkpoint_file: str, model: Any) -> Any:
    """The older loader expands only the tensors that are left in its reader once it has named them."""
    from transformers.utils.import_utils import is_gguf_available

    if quantizer not in PACKING or quantizer.supported or not is_gguf_available():
        return original(quantizer, checkpoint_file, model)
    from torch_anygpu._integrations.checkpoints.gguf_files import take_blocks

    readers, taken = [], {}

    def open_file(reader: Function, *arguments: Any, **options: Any) -> Any:
        readers.append(reader(*arguments, **options))
        return readers[-1]

    def name(find: Function, hf_model: Any, processor: Any, *arguments: Any, **options: Any) -> Any:
        names = find(hf_model, processor, *arguments, **options)
        if hf_model is model:  # it also calls itself for each layer
            taken.update(take_blocks(readers[-1], model, processor, names))
        return names

    with _opening(open_file), _naming(name):
        return original(quantizer, checkpoint_file, model) | taken
