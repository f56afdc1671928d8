"""peft loads adapters on any accelerator, even for a model on the CPU, and takes codes for floats."""

import re
import weakref
from typing import Any

from torch import nn

from torch_anygpu._choice import is_preferred
from torch_anygpu._packed import HOW_TO_EXPAND, PackedLayer, PackedLinear, layers_of
from torch_anygpu._patching import Function, around

# Other methods read or change the weight of the layer that they adapt.
_ONLY_CALLING = ("BOFT", "IA3", "LORA", "OFT", "VERA")

_packed_layers: weakref.WeakKeyDictionary[Any, dict[str, PackedLayer]] = weakref.WeakKeyDictionary()


@around("peft.utils.other", "infer_device")
def _device(original: Function) -> str:
    return "anygpu" if is_preferred() else "cpu"


@around("peft.utils.integrations", "dequantize_module_weight", "module")
def _unpack(original: Function, module: Any) -> Any:
    """DoRA takes the norms of the weight's rows."""
    return module.unpacked() if isinstance(module, PackedLinear) else original(module)


def _plain_name(name: str) -> str:
    """Without what peft and `torch.compile` add to it."""
    return name.replace("_orig_mod.", "").replace(".base_layer", "").removeprefix("base_model.model.")


def _packed_layers_of(model: nn.Module) -> dict[str, PackedLayer]:
    return {_plain_name(name): one for name, one in layers_of(model).items()}


def _needs_weight(config: Any, layer: PackedLayer) -> bool:
    if config.peft_type not in _ONLY_CALLING:
        return True
    variants = [
        one for name, one in vars(config).items() if name.endswith("_config") and name != "runtime_config"
    ]
    if any(variants) or getattr(config, "init_lora_weights", True) not in (True, False, "gaussian"):
        return True
    return not isinstance(layer, PackedLinear) and (config.peft_type != "LORA" or config.use_dora)


def _targets_a_part(config: Any, name: str, layer: PackedLayer) -> bool:
    return any(
        f".{name}.{re.sub('_(blocks|packed|qweight)$', '', part)}".endswith(f".{target}")
        for target in getattr(config, "target_parameters", None) or ()
        for part in layer.parts()
    )


@around(
    "peft.tuners.tuners_utils", "BaseTuner._check_target_module_compatiblity", "peft_config", "target_name"
)
def _refuse_reading(original: Function, tuner: Any, peft_config: Any, model: Any, target_name: str) -> None:
    """peft calls it for each target, with only the last part of the target's name."""
    original(tuner, peft_config, model, target_name)
    if tuner not in _packed_layers:
        _packed_layers[tuner] = _packed_layers_of(model)
    for name, layer in _packed_layers[tuner].items():
        is_read = name.rpartition(".")[2] == target_name and _needs_weight(peft_config, layer)
        if is_read or _targets_a_part(peft_config, name, layer):
            raise ValueError(f"This adapter needs the packed weight of {name} as floats. {HOW_TO_EXPAND}")


@around("peft.utils.other", "AuxiliaryTrainingWrapper.__init__", "module_to_save")
def _refuse_training(
    original: Function, wrapper: Any, module_to_save: nn.Module, *arguments: Any, **options: Any
) -> None:
    if layers_of(module_to_save):
        raise ValueError(f"A packed weight cannot be trained. {HOW_TO_EXPAND}")
    original(wrapper, module_to_save, *arguments, **options)


@around("peft.tuners.tuners_utils", "check_adapters_to_merge", "module")
def _refuse_merging(original: Function, module: Any, *arguments: Any, **options: Any) -> Any:
    """It would add the adapter to the weight's codes."""
    if isinstance(module.get_base_layer(), PackedLayer):
        raise ValueError(f"An adapter cannot be merged into a packed weight. {HOW_TO_EXPAND}")
    return original(module, *arguments, **options)


def _packed_weights(model: nn.Module) -> set[str]:
    layers = _packed_layers_of(model).items()
    return {f"{stem}.{name}" for stem, layer in layers for name in ("weight", *layer.parts())}


@around("peft.utils.save_and_load", "get_peft_model_state_dict", "model")
def _saves_no_codes(original: Function, model: nn.Module, *arguments: Any, **options: Any) -> Any:
    """It saves adapted embeddings, in case they were resized. Codes mean nothing in another format."""
    packed, tensors = _packed_weights(model), original(model, *arguments, **options)
    return {name: x for name, x in tensors.items() if _plain_name(name) not in packed}


@around("peft.utils.save_and_load", "set_peft_model_state_dict", "model", "peft_model_state_dict")
def _refuse_overwriting(
    original: Function, model: nn.Module, peft_model_state_dict: Any, *arguments: Any, **options: Any
) -> Any:
    if names := _packed_weights(model).intersection(map(_plain_name, peft_model_state_dict)):
        raise ValueError(f"This adapter has its own {min(names)}, which is packed here. {HOW_TO_EXPAND}")
    return original(model, peft_model_state_dict, *arguments, **options)
