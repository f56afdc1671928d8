"""compressed-tensors' weights of 4 and 8 bits, which its first call of a model would expand."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_anygpu import _packed
from torch_anygpu._choice import is_in_device_map
from torch_anygpu._integrations.checkpoints.loading import claim, is_only_called, new_heads
from torch_anygpu._patching import Function, around

_PARAMETERS = {"bias", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point"}


def _decode(weight: _packed.Weight, rows: _packed.Rows) -> Tensor:
    from compressed_tensors.compressors import unpack_from_int32

    bits, words, scales = int(weight.format[-1]), weight.part(0)[rows], weight.part(1)
    groups = torch.arange(weight.sizes[-1], device=words.device) // weight.group[1]
    codes: Tensor = unpack_from_int32(words, bits, (len(words), weight.sizes[-1])).to(scales.dtype)
    if weight.parts[2] is not None:
        codes = codes - unpack_from_int32(weight.part(2), bits, scales.shape, packed_dim=0)[rows][:, groups]
    return codes * scales[rows][:, groups]


class CompressedLinear(_packed.PackedLinear):
    weight_packed: Tensor
    weight_scale: Tensor
    weight_zero_point: Tensor | None

    def __init__(self, theirs: Any) -> None:
        super().__init__(theirs.in_features, theirs.out_features, theirs.bias)
        scheme = theirs.quantization_scheme.weights
        self.format = f"COMPRESSED{scheme.num_bits}"
        self.group = (1, scheme.group_size if scheme.strategy == "group" else self.in_features)
        self.register_parameter("weight_zero_point", None)
        for name, parameter in theirs.named_parameters():
            self.register_parameter(name, parameter)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """PEFT asks it for its device."""
        return self.weight_packed

    def packed(self) -> _packed.Weight:
        parts = [self.weight_packed, self.weight_scale, self.weight_zero_point]
        return _packed.Weight(self.format, parts, (self.out_features, self.in_features), self.group, _decode)


def _can_pack(module: Any) -> bool:
    scheme = module.quantization_scheme
    return (
        type(module) is nn.Linear
        and hasattr(module, "weight_packed")
        and module.state_dict().keys() <= _PARAMETERS
        and scheme.input_activations is None
        and scheme.output_activations is None
        and scheme.weights.type == "int"
        and scheme.weights.num_bits in (4, 8)
        and scheme.weights.strategy in ("group", "channel")
    )


@around(
    "transformers.quantizers.quantizer_compressed_tensors",
    "CompressedTensorsHfQuantizer._process_model_before_weight_loading",
    "model",
)
def _our_layers(original: Function, quantizer: Any, model: Any, **options: Any) -> None:
    """All layers or none: the library notes and saves only whether the whole model is expanded."""
    config = quantizer.compressor.quantization_config
    if config is not None and is_in_device_map(options.get("device_map")):
        config.ignore = [*(config.ignore or ()), *new_heads(model, options.get("checkpoint_files"))]
    original(quantizer, model, **options)
    layers = {name: one for name, one in model.named_modules() if getattr(one, "quantization_scheme", None)}
    can_pack = all(_can_pack(layer) and is_only_called(model, name) for name, layer in layers.items())
    if layers and can_pack and claim(quantizer, options.get("device_map")):
        for name, layer in layers.items():
            model.set_submodule(name, CompressedLinear(layer))
        quantizer.compressor.remove_decompression_hook(model)
