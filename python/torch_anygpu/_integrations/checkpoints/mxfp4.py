"""gpt-oss's experts in MXFP4. transformers keeps them packed only for Triton."""

from typing import Any

import torch
from torch import Tensor

from torch_anygpu import _packed
from torch_anygpu._integrations.checkpoints.loading import PACKING, claim, placeholder
from torch_anygpu._patching import Function, around

_QUANTIZER = "transformers.quantizers.quantizer_mxfp4"
_BLOCK = 32


def _decode(weight: _packed.Weight, rows: _packed.Rows) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = (weight.part(number).flatten(0, 1)[rows][None] for number in range(2))
    return convert_moe_packed_tensors(blocks, scales)[0].T


class Mxfp4Experts(_packed.PackedExperts):
    """Its parameters have the checkpoint's names and shapes, so they load and save as they are."""

    def __init__(self, plain: Any) -> None:
        super().__init__(plain)
        for name in "gate_up_proj", "down_proj":
            count, depth, rows = getattr(plain, name).shape
            for part, inner in ("blocks", [_BLOCK // 2]), ("scales", []):
                shape = count, rows, depth // _BLOCK, *inner
                self.register_parameter(f"{name}_{part}", placeholder(shape, torch.uint8))
            self.register_parameter(f"{name}_bias", getattr(plain, f"{name}_bias"))

    def packed(self, projection: str) -> _packed.Weight:
        blocks, scales = getattr(self, f"{projection}_blocks"), getattr(self, f"{projection}_scales")
        count, rows, across = scales.shape
        return _packed.Weight("MXFP4", [blocks, scales], (count, rows, across * _BLOCK), (), _decode)


@around(_QUANTIZER, "Mxfp4HfQuantizer.validate_environment")
def _needs_no_triton(original: Function, quantizer: Any, *arguments: Any, **options: Any) -> None:
    if not claim(quantizer, options.get("device_map")):
        original(quantizer, *arguments, **options)


@around(_QUANTIZER, "Mxfp4HfQuantizer._process_model_before_weight_loading", "model")
def _our_experts(original: Function, quantizer: Any, model: Any, **options: Any) -> Any:
    if quantizer not in PACKING:
        return original(quantizer, model, **options)
    from transformers.quantizers.quantizers_utils import should_convert_module

    skipped = quantizer.get_modules_to_not_convert(
        model, quantizer.quantization_config.modules_to_not_convert, model._keep_in_fp32_modules
    )
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "GptOssExperts" and should_convert_module(name, skipped):
            model.set_submodule(name, Mxfp4Experts(module))


@around(_QUANTIZER, "Mxfp4HfQuantizer.get_load_operations")
def _converts_nothing(original: Function, quantizer: Any) -> Any:
    return {} if quantizer in PACKING else original(quantizer)
