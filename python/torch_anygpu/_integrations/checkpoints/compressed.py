"""compressed-tensors' weights of 4 and 8 bits, which its first call of a model would expand."""

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_anygpu import _packed
from torch_anygpu._choice import is_in_device_map
from torch_anygpu._integrations.checkpoints.loading import (
    are_plain_experts,
    claim,
    have_whole_words,
    is_only_called,
    new_heads,
    placeholder,
    stored_tensors,
    words_for,
)
from torch_anygpu._patching import Function, around

_PARAMETERS = {"bias", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point"}
_EXPERTS_WEIGHT = re.compile(r"\.experts\.\d+\.\w+\.(weight|weight_packed)$")


class _Scheme(NamedTuple):
    bits: int
    group: int | None  # of inputs that share a scale, if not all do
    is_symmetric: bool


def _scheme_of(theirs: Any) -> _Scheme | None:
    """None for one that has no kernel."""
    weights = theirs.weights
    has_kernel = (
        theirs.input_activations is None
        and theirs.output_activations is None
        and weights.type == "int"
        and weights.num_bits in (4, 8)
        and weights.strategy in ("group", "channel")
    )
    if not has_kernel:
        return None
    return _Scheme(
        weights.num_bits, weights.group_size if weights.strategy == "group" else None, weights.symmetric
    )


def _decode(weight: _packed.Weight, rows: _packed.Rows) -> Tensor:
    from compressed_tensors.compressors import unpack_from_int32

    bits, words, scales = int(weight.format[-1]), weight.part(0)[rows], weight.part(1)
    groups = torch.arange(weight.sizes[-1], device=words.device) // weight.group[1]
    codes: Tensor = unpack_from_int32(words, bits, (len(words), weight.sizes[-1])).to(scales.dtype)
    if weight.parts[2] is not None:
        codes = codes - unpack_from_int32(weight.part(2), bits, scales.shape, packed_dim=0)[rows][:, groups]
    return codes * scales[rows][:, groups]


def _weight(scheme: _Scheme, parts: list[Tensor | None], sizes: tuple[int, ...]) -> _packed.Weight:
    return _packed.Weight(f"COMPRESSED{scheme.bits}", parts, sizes, (1, scheme.group or sizes[-1]), _decode)


class CompressedLinear(_packed.PackedLinear):
    weight_packed: Tensor
    weight_scale: Tensor
    weight_zero_point: Tensor | None

    def __init__(self, theirs: Any, scheme: _Scheme) -> None:
        super().__init__(theirs.in_features, theirs.out_features, theirs.bias)
        self.scheme = scheme
        self.register_parameter("weight_zero_point", None)
        for name, parameter in theirs.named_parameters():
            self.register_parameter(name, parameter)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """PEFT asks it for its device."""
        return self.weight_packed

    def packed(self) -> _packed.Weight:
        parts = [self.weight_packed, self.weight_scale, self.weight_zero_point]
        return _weight(self.scheme, parts, (self.out_features, self.in_features))


class CompressedExperts(_packed.PackedExperts):
    """Its parameters have the names by which transformers stacks each part of the checkpoint's layers."""

    has_own_names = True

    def __init__(self, plain: Any, scheme: _Scheme) -> None:
        super().__init__(plain)
        self.scheme, self.sizes = scheme, {name: tuple(one.shape) for name, one in plain.named_parameters()}
        for name, (count, rows, depth) in self.sizes.items():
            groups, layers = math.ceil(depth / (scheme.group or depth)), 2 if name == "gate_up_proj" else 1
            parts = {
                "packed": ((rows, words_for(depth, scheme.bits)), torch.int32),
                "scale": ((rows, groups), plain.down_proj.dtype),
                "shape": ((2 * layers,), torch.int64),
            }
            if not scheme.is_symmetric:
                parts["zero_point"] = (words_for(rows, scheme.bits), groups), torch.int32
            for part, (shape, dtype) in parts.items():
                self.register_parameter(f"{name}_{part}", placeholder((count, *shape), dtype))

    def packed(self, projection: str) -> _packed.Weight:
        parts = [getattr(self, f"{projection}_{part}", None) for part in ("packed", "scale", "zero_point")]
        rows = [None if part is None else part.flatten(0, 1) for part in parts]
        return _weight(self.scheme, rows, self.sizes[projection])


def _linear_layers(model: Any) -> dict[str, nn.Module | None]:
    """What stands for each quantized layer, or None for one that cannot stay packed."""
    layers: dict[str, nn.Module | None] = {}
    for name, layer in model.named_modules():
        if getattr(layer, "quantization_scheme", None):
            is_plain = type(layer) is nn.Linear and is_only_called(model, name)
            is_packed = hasattr(layer, "weight_packed") and layer.state_dict().keys() <= _PARAMETERS
            scheme = _scheme_of(layer.quantization_scheme) if is_plain and is_packed else None
            layers[name] = CompressedLinear(layer, scheme) if scheme else None
    return layers


def _experts(model: Any, config: Any, files: list[str] | None) -> dict[str, nn.Module]:
    """transformers expands any others while it loads them."""
    from transformers.integrations.compressed_tensors import get_experts_scheme

    experts = {name: one for name, one in model.named_modules() if are_plain_experts(one)}
    if not experts:
        return {}
    stored = {found[1] for name in stored_tensors(files) if (found := _EXPERTS_WEIGHT.search(name))}
    scheme = _scheme_of(get_experts_scheme(config)) if stored == {"weight_packed"} else None
    if scheme is None:
        return {}
    if not scheme.is_symmetric and not all(have_whole_words(one, scheme.bits) for one in experts.values()):
        return {}
    return {name: CompressedExperts(one, scheme) for name, one in experts.items()}


@around(
    "transformers.quantizers.quantizer_compressed_tensors",
    "CompressedTensorsHfQuantizer._process_model_before_weight_loading",
    "model",
)
def _our_layers(original: Function, quantizer: Any, model: Any, **options: Any) -> Any:
    """All layers or none: the library notes and saves only whether the whole model is expanded."""
    config, files = quantizer.compressor.quantization_config, options.get("checkpoint_files")
    if config is None or not is_in_device_map(options.get("device_map")):
        return original(quantizer, model, **options)
    config.ignore = [*(config.ignore or ()), *new_heads(model, files)]
    original(quantizer, model, **options)
    layers = _linear_layers(model) | _experts(model, config, files)
    if layers and None not in layers.values() and claim(quantizer, options.get("device_map")):
        for name, layer in layers.items():
            model.set_submodule(name, layer)
        quantizer.compressor.remove_decompression_hook(model)
