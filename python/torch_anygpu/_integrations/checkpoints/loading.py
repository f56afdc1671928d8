"""What the formats share: which loads are for anygpu, and which layers may be replaced."""

import functools
import inspect
import math
import re
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from torch_anygpu._choice import is_in_device_map
from torch_anygpu._patching import replace

# The quantizers whose weights stay packed. Any other does what it does without anygpu.
PACKING: weakref.WeakSet[Any] = weakref.WeakSet()


def claim(quantizer: Any, device_map: Any) -> bool:
    is_expanded = getattr(quantizer.quantization_config, "dequantize", False)
    if quantizer.pre_quantized and not is_expanded and is_in_device_map(device_map):
        PACKING.add(quantizer)
    return quantizer in PACKING


@replace("transformers.quantizers.base", "HfQuantizer.is_compileable")
@replace("transformers.quantizers.quantizer_gguf", "GgufHfQuantizer.is_trainable")
@replace("transformers.quantizers.quantizer_mxfp4", "Mxfp4HfQuantizer.is_trainable")
def _holds_when_packed(original: Any) -> property:
    return property(lambda quantizer: quantizer in PACKING or original.fget(quantizer))


@functools.cache
def _weights_read_by(kind: type) -> frozenset[str]:
    if kind.__module__.startswith("torch.") or not issubclass(kind, nn.Module):
        return frozenset()
    try:
        source = inspect.getsource(kind)
    except (OSError, TypeError):
        source = ""
    own = re.findall(r"\bself\.(?:\w+\.)*(\w+)\.weight\b(?!\.device)", source)
    return frozenset(own).union(*map(_weights_read_by, kind.__bases__))


def is_only_called(model: nn.Module, name: str) -> bool:
    """Some models read a layer's weight, or cast to its dtype, as T5 and Mamba do. They would get bytes."""
    *path, last = name.split(".")
    owners = (model.get_submodule(".".join(path[:length])) for length in range(len(path) + 1))
    return not any(last in names for names in map(_weights_read_by, map(type, owners)))


def placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> nn.Parameter:
    """A part of a packed weight, which the loader fills."""
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def words_for(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


def linear_sizes(module: Any) -> tuple[int, int] | None:
    """Its outputs and inputs. A subclass may compute anything, so only those that are known have any."""
    kind = type(module).__name__
    if type(module) is nn.Linear or kind == "FalconLinear":
        return module.out_features, module.in_features
    return (module.nf, module.nx) if kind == "Conv1D" else None


def are_plain_experts(module: nn.Module) -> bool:
    """Whether they are transformers' own, and do nothing but two products with a gate between them."""
    return (
        getattr(module, "is_transposed", None) is False
        and not getattr(module, "has_post_expert_norm", False)
        and module.state_dict().keys() == {"gate_up_proj", "down_proj"}
    )


def have_whole_blocks(experts: Any, rows: int) -> bool:
    """Whether no block of that many rows holds some of two experts, or of a gate and its "up"."""
    return all(size % rows == 0 for size in experts.down_proj.shape[1:])


def have_whole_words(experts: Any, bits: int) -> bool:
    """The same, for zero points that are packed along the rows."""
    return have_whole_blocks(experts, 32 // math.gcd(32, bits))


def stored_tensors(files: list[str] | None) -> dict[str, Tensor]:
    """Without their data."""
    from transformers.modeling_utils import load_state_dict

    return {name: x for file in files or () for name, x in load_state_dict(file, map_location="meta").items()}


def new_heads(model: Any, files: list[str] | None) -> list[str]:
    """A task's layers that the checkpoint lacks, such as a classifier's. They are floats, to be trained."""
    stored = {*model.base_model.modules(), model.get_output_embeddings()}
    heads = [name for name, one in model.named_modules() if isinstance(one, nn.Linear) and one not in stored]
    if not heads or not files:
        return []
    keys = [f".{key}" for key in stored_tensors(files)]
    return [name for name in heads if not any(f".{name}." in key for key in keys)]
