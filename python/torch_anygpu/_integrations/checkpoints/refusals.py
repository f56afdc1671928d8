"""Where transformers would go on with a packed weight that holds something else than the checkpoint meant."""

import copy
from typing import Any

from torch import Tensor, nn

from torch_anygpu._integrations.checkpoints.loading import PACKING
from torch_anygpu._packed import HOW_TO_EXPAND, PackedLayer
from torch_anygpu._patching import Function, around

_MODELS = "transformers.modeling_utils"


def _parts(model: nn.Module) -> dict[str, Tensor]:
    parts: dict[str, Tensor] = {}
    for stem, layer in model.named_modules():
        if isinstance(layer, PackedLayer):
            parts |= {f"{stem}.{name}": part for name, part in layer.parts().items()}
        elif hasattr(layer, "qweight"):  # GPTQModel's
            parts |= {f"{stem}.{name}": part for name, part in layer.named_buffers() if name != "bias"}
    return parts


@around(_MODELS, "PreTrainedModel._finalize_model_loading", "model", "load_config", "loading_info")
def _refuse_gaps(original: Function, model: Any, load_config: Any, loading_info: Any) -> Any:
    """It only warns of a tensor that a file lacks. A packed weight would then be whatever the memory held."""
    if load_config.hf_quantizer not in PACKING:
        return original(model, load_config, loading_info)
    parts, report = _parts(model), copy.copy(loading_info)
    model._adjust_missing_and_unexpected_keys(report)
    lacking = report.missing_and_mismatched() if load_config.ignore_mismatched_sizes else report.missing_keys
    lacking = lacking - {to for to, of in model.all_tied_weights_keys.items() if of not in lacking}
    if not report.conversion_errors and (names := sorted(lacking & parts.keys())):
        raise ValueError(
            f"The checkpoint has no {names[0]} of shape {list(parts[names[0]].shape)}. It is damaged, or its "
            "quantization config does not describe it."
        )
    for name, _ in model.named_parameters():
        if f"{name}_scale_inv" in report.unexpected_keys:
            raise ValueError(f"The checkpoint has scales for {name}, which is not packed. {HOW_TO_EXPAND}")
    for part in parts.values():
        vars(part)["_is_hf_initialized"] = True  # or it would draw floats for one that stays on disk
    return original(model, load_config, loading_info)


@around(_MODELS, "PreTrainedModel.resize_token_embeddings", "new_num_tokens", "pad_to_multiple_of")
def _refuse_resizing(
    original: Function,
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *arguments: Any,
    **options: Any,
) -> Any:
    for layer in model.get_input_embeddings(), model.get_output_embeddings():
        if isinstance(layer, PackedLayer):
            rows = layer.out_features if isinstance(layer, nn.Linear) else len(layer.parts()["weight"])
            if new_num_tokens not in (None, rows) or rows % (pad_to_multiple_of or 1) != 0:
                raise ValueError(f"Packed embeddings cannot be resized. {HOW_TO_EXPAND}")
    return original(model, new_num_tokens, pad_to_multiple_of, *arguments, **options)
