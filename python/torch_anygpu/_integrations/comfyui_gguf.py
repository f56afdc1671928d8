"""The custom node ComfyUI-GGUF expands a whole weight at each call."""

import sys
from typing import Any

import torch
from torch import Tensor

from torch_anygpu import _packed
from torch_anygpu._patching import Function, around


@around("nodes", "load_custom_node")
async def _find_the_node(original: Function, *arguments: Any, **options: Any) -> Any:
    """A custom node's modules are named after its folder, wherever that is."""
    before = set(sys.modules)
    result = await original(*arguments, **options)
    for name in sys.modules.keys() - before:
        if name.endswith(".ops") and "GGMLOps" in vars(sys.modules[name]):
            # Dynamo fails where it resumes inside the node's subclass of tensors.
            linear, embedding = map(torch.compiler.disable, (_linear, _embedding))
            around(name, "GGMLOps.Linear.forward_ggml_cast_weights", "input")(linear)
            around(name, "GGMLOps.Embedding.forward_ggml_cast_weights", "input", "out_dtype")(embedding)
    return result


def _weight(layer: Any, device: torch.device) -> _packed.Weight | None:
    """None where the node's own way is needed: a LoRA's patches are added to the expanded weight."""
    import gguf

    stored = layer.weight
    kind = getattr(stored, "tensor_type", None)
    if device.type != "anygpu" or kind is None or getattr(stored, "patches", None) or len(stored.shape) != 2:
        return None
    (rows, depth), (elements, _) = stored.shape, gguf.GGML_QUANT_SIZES[kind]
    if elements == 1 or depth % elements != 0 or layer.dequant_dtype not in (None, torch.float32):
        return None
    node = sys.modules[type(stored).__module__]

    def decode(weight: _packed.Weight, chosen: _packed.Rows) -> Tensor:
        blocks = weight.part(0)
        blocks = blocks[chosen] if isinstance(chosen, slice) else blocks.index_select(0, chosen)
        strip = node.GGMLTensor(blocks, tensor_type=kind, tensor_shape=torch.Size((len(blocks), depth)))
        floats: Tensor = node.dequantize_tensor(strip, torch.float32, layer.dequant_dtype)
        return floats.as_subclass(Tensor)

    blocks = stored.as_subclass(Tensor).to(device).reshape(rows, -1)
    return _packed.Weight(f"GGUF_{kind.name}", [blocks], (rows, depth), (), decode)


def _linear(original: Function, layer: Any, input: Tensor) -> Any:
    weight = _weight(layer, input.device)
    if weight is None:
        return original(layer, input)
    bias = None if layer.bias is None else layer.get_weight(layer.bias.to(input.device), input.dtype)
    return _packed.linear(input, weight, bias)


def _embedding(original: Function, layer: Any, input: Tensor, out_dtype: torch.dtype | None = None) -> Any:
    weight = _weight(layer, input.device) if layer.max_norm is None else None
    if weight is None:
        return original(layer, input, out_dtype)
    return _packed.embedding(input, weight, out_dtype or torch.float32)
