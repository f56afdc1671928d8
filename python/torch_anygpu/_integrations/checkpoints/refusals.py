"""Where transformers would go on with a packed weight that holds something else than the checkpoint meant."""

import copy
import re
from typing import Any

from torch import Tensor, nn

from torch_anygpu._choice import is_in_device_map
from torch_anygpu._integrations.checkpoints.loading import PACKING
from torch_anygpu._packed import HOW_TO_EXPAND, PackedExperts, PackedLayer, layers_of
from torch_anygpu._patching import Function, around

_MODELS = "transformers.modeling_utils"
_CODES = re.compile(r"(\.|_proj_)(qweight|packed|weight_packed|blocks)$")


def _parts(model: nn.Module) -> dict[str, Tensor]:
    layers = layers_of(model)
    return {f"{stem}.{name}": part for stem, layer in layers.items() for name, part in layer.parts().items()}


def _refuse_unread_parts(model: Any, unexpected: set[str]) -> None:
    for name, _ in model.named_parameters():
        if f"{name}_scale_inv" in unexpected:
            raise ValueError(f"The checkpoint has scales for {name}, which is not packed. {HOW_TO_EXPAND}")
    optional = {
        f"{stem}.{part}" for stem in layers_of(model) for part in ("weight_zero_point", "weight_g_idx")
    }
    if unread := optional & unexpected:
        raise ValueError(
            f"The checkpoint has {min(unread)}, which its quantization config does not describe."
        )


def _refuse_drawing(model: Any, unexpected: set[str], lacking: set[str]) -> None:
    """A model for another task rightly leaves packed weights unread, but not while it lacks its own."""
    unread, body = [*filter(_CODES.search, unexpected)], set(model.base_model.parameters())
    drawn = [name for name, parameter in model.named_parameters() if name in lacking and parameter in body]
    if unread and drawn:
        raise ValueError(
            f"The checkpoint has no {drawn[0]}, and the model has no place for its {min(unread)}. Does the "
            "quantization_config in config.json describe it?"
        )


@around(_MODELS, "PreTrainedModel._finalize_model_loading", "model", "load_config", "loading_info")
def _refuse_gaps(original: Function, model: Any, load_config: Any, loading_info: Any) -> Any:
    """It only warns of a tensor that a file lacks. A packed weight would then be whatever the memory held."""
    if not is_in_device_map(load_config.device_map) and load_config.hf_quantizer not in PACKING:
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
    if load_config.hf_quantizer in PACKING:
        _refuse_unread_parts(model, report.unexpected_keys)
    _refuse_drawing(model, report.unexpected_keys, lacking)
    for part in parts.values():
        vars(part)["_is_hf_initialized"] = True  # or it would draw floats for one that stays on disk
    return original(model, load_config, loading_info)


@around(_MODELS, "PreTrainedModel.save_pretrained", "save_original_format")
def _refuse_own_names(original: Function, model: Any, *arguments: Any, **options: Any) -> Any:
    """Only the model that was loaded knows the checkpoint's names. Under others, the experts are lost."""
    has_names = options.get("save_original_format", True) and getattr(model, "_weight_conversions", None)
    if not has_names and any(isinstance(one, PackedExperts) and one.has_own_names for one in model.modules()):
        raise ValueError(
            "These packed experts can be saved only with the whole model, in its original format."
        )
    return original(model, *arguments, **options)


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
