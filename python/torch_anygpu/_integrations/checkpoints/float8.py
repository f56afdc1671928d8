"""float8 weights with a scale for each block. As on the CPU, activations are not quantized."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_anygpu import _packed
from torch_anygpu._integrations.checkpoints.loading import (
    PACKING,
    are_plain_experts,
    claim,
    have_whole_blocks,
    is_only_called,
    new_heads,
)
from torch_anygpu._patching import Function, around

_QUANTIZER = "transformers.quantizers.quantizer_finegrained_fp8"


def _decode(weight: _packed.Weight, rows: _packed.Rows) -> Tensor:
    elements, (down, across) = weight.part(0), weight.group
    numbers = torch.arange(len(elements), device=elements.device)[rows]
    scales = weight.part(1)[numbers // down].repeat_interleave(across, 1)[:, : weight.sizes[-1]]
    return elements[rows].float() * scales


def _weight(elements: Tensor, scales: Tensor, block: tuple[int, ...]) -> _packed.Weight:
    parts: list[Tensor | None] = [elements.flatten(0, -2), scales.flatten(0, -2)]
    format = "BYTES" if elements.element_size() == 1 else "floats that were cast from float8"
    return _packed.Weight(format, parts, tuple(elements.shape), block, _decode)


def _adopt(layer: nn.Module, theirs: Any) -> None:
    for name, parameter in theirs.named_parameters(recurse=False):
        layer.register_parameter(name, parameter)


class Float8Linear(_packed.PackedLinear):
    weight_scale_inv: Tensor

    def __init__(self, theirs: Any, plain: Any) -> None:
        super().__init__(theirs.in_features, theirs.out_features, theirs.bias)
        self.compute_dtype = plain.weight.dtype  # or PEFT would make its adapters in float8
        self.block_size = tuple(theirs.block_size)
        _adopt(self, theirs)

    def packed(self) -> _packed.Weight:
        return _weight(self.weight, self.weight_scale_inv, self.block_size)


class Float8Experts(_packed.PackedExperts):
    def __init__(self, theirs: Any, plain: Any) -> None:
        super().__init__(plain)
        self.block_size = tuple(theirs.block_size)
        _adopt(self, theirs)

    def packed(self, projection: str) -> _packed.Weight:
        return _weight(getattr(self, projection), getattr(self, f"{projection}_scale_inv"), self.block_size)


def _can_pack(model: Any, name: str, module: Any, block_rows: int) -> bool:
    if not name.endswith(".experts"):
        return not isinstance(module, nn.Linear) or (
            type(module) is nn.Linear and is_only_called(model, name)
        )
    return are_plain_experts(module) and have_whole_blocks(module, block_rows)


@around(_QUANTIZER, "FineGrainedFP8HfQuantizer.validate_environment")
def _needs_no_triton(original: Function, quantizer: Any, *arguments: Any, **options: Any) -> None:
    config = quantizer.quantization_config
    is_known = config.weight_block_size and config.scale_fmt == "float" and config.expert_dtype != "fp4"
    if not (is_known and claim(quantizer, options.get("device_map"))):
        original(quantizer, *arguments, **options)


@around("transformers.quantizers.base", "HfQuantizer.get_new_dtype", "converter", "param", "dtype")
def _keeps_codes(original: Function, quantizer: Any, converter: Any, param: Any, dtype: Any) -> Any:
    """It would round a file's other kinds of float8 to this one."""
    is_kept = quantizer in PACKING and dtype == torch.float8_e4m3fn
    return None if is_kept else original(quantizer, converter, param, dtype)


@around(_QUANTIZER, "FineGrainedFP8HfQuantizer._process_model_before_weight_loading", "model")
def _our_layers(original: Function, quantizer: Any, model: Any, **options: Any) -> Any:
    if quantizer not in PACKING:
        return original(quantizer, model, **options)
    from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear, logger

    config, plain = quantizer.quantization_config, dict(model.named_modules())
    block_rows = config.weight_block_size[0]
    odd = [name for name, module in plain.items() if not _can_pack(model, name, module, block_rows)]
    if odd:
        logger.warning(f"This float8 model is expanded, because anygpu cannot keep {odd[0]} packed.")
        config.dequantize = True
    if config.modules_to_not_convert is not None:  # or transformers finds the heads by itself
        config.modules_to_not_convert += new_heads(model, options.get("checkpoint_files"))
    original(quantizer, model, **options)
    for name, module in list(model.named_modules()):
        if isinstance(module, FP8Linear):
            model.set_submodule(name, Float8Linear(module, plain[name]))
        elif isinstance(module, FP8Experts):
            model.set_submodule(name, Float8Experts(module, plain[name]))
