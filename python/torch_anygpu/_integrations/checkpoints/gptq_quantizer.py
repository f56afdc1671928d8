"""Loads GPTQ and AWQ. The checkpoint's tensors say which layers are packed, and with how many bits."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loader
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.quantizers.auto import AutoQuantizationConfig
from transformers.quantizers.base import HfQuantizer

from torch_anygpu._integrations.checkpoints import gptq_layers as layers
from torch_anygpu._integrations.checkpoints.loading import (
    are_plain_experts,
    have_whole_words,
    is_only_called,
    linear_sizes,
    stored_tensors,
    words_for,
)

_KINDS = {("gptq", "gptq"): layers.GPTQ_V1, ("gptq", "gptq_v2"): layers.GPTQ_V2, ("awq", "gemm"): layers.AWQ}
_GROUPS = [1 << power for power in range(4, 16)]

Parts = dict[str, Tensor]  # of one layer in the checkpoint, without their data
LayoutForDepth = Callable[[int], layers.Layout]


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"anygpu cannot read this checkpoint: {what}.")


def _layout(config: Any, kind: str, stored: Parts, depth: int) -> layers.Layout:
    """A layer may differ from the config. If nothing fits, transformers reports the mismatch."""
    words = stored.get("qweight", torch.empty(0, dtype=torch.int32, device="meta"))
    bits, group = config.bits, config.group_size if config.group_size > 0 else depth
    if words.dtype != torch.int32:
        _refuse(f"its codes are packed in {words.dtype}, and not in torch.int32")
    if kind != layers.AWQ:
        bits = next((one for one in (bits, 2, 3, 4, 8) if words_for(depth, one) == len(words)), bits)
    count = len(stored.get("qzeros", ()))
    group = next((one for one in (group, *_GROUPS, depth) if math.ceil(depth / one) == count), group)
    has_g_idx = kind != layers.AWQ and ("g_idx" in stored or config.desc_act)
    return layers.Layout(kind, bits, group, stored.get("scales", words.half()).dtype, has_g_idx)


def _linear(model: Any, name: str, layout_for: LayoutForDepth) -> nn.Module:
    plain, is_read = model.get_submodule(name), not is_only_called(model, name)
    sizes = linear_sizes(plain)
    if sizes is None or (is_read and not isinstance(plain, nn.Linear)):  # Conv1D's weight lies transposed
        _refuse(f"{name} is packed, but is of the class {type(plain).__name__}")
    return layers.GptqLinear(layout_for(sizes[1]), sizes, plain, is_read)


def _experts(model: Any, name: str, layouts_for: dict[str, LayoutForDepth]) -> nn.Module:
    plain = model.get_submodule(name)
    if not are_plain_experts(plain) or len(layouts_for) != 2:
        _refuse(f"transformers rearranges the weights of {name} in a way that packed ones cannot follow")
    layouts = {own: layouts_for[own](one.shape[-1]) for own, one in plain.named_parameters()}
    if not all(have_whole_words(plain, layout.bits) for layout in layouts.values()):
        _refuse(f"the zero points of {name} do not fill whole words")
    return layers.GptqExperts(layouts, plain)


class _Names:
    """The model's names for the checkpoint's."""

    def __init__(self, model: Any) -> None:
        mapping = get_model_conversion_mapping(model)
        self._renamings = [one for one in mapping if isinstance(one, loader.WeightRenaming)]
        self._converters = [one for one in mapping if isinstance(one, loader.WeightConverter)]
        self._weights, self._modules = model.state_dict(), dict(model.named_modules())
        self._prefix = model.base_model_prefix

    def of_weight(self, stem: str) -> tuple[str, str, bool] | None:
        """Its module, its name there, and whether transformers converts it on the way."""
        for converters in self._converters, []:  # once GPTQModel has loaded a model, its experts are layers
            name, conversion = loader.rename_source_key(
                f"{stem}.weight", self._renamings, converters, self._prefix, self._weights
            )
            if name in self._weights:
                module, _, own = name.rpartition(".")
                return module, own, conversion is not None
        return None

    def of_activation(self, stem: str) -> str | None:
        name, _ = loader.rename_source_key(stem, self._renamings, [], self._prefix, self._modules)
        return name if name in self._modules and not self._modules[name].state_dict() else None


class _Unstack(loader.SplitModulelist):
    def convert(self, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        """An offloaded model's tensors are written as they come from here."""
        return {name: x.contiguous() for name, x in super().convert(*arguments, **options).items()}


class _Stack(loader.MergeModulelist):
    @property
    def reverse_op(self) -> Any:
        return _Unstack(self.dim)


def _stacking(converter: Any, part: str) -> Any:
    """What `converter` does to the experts' weights, for one of their parts."""
    sources = [source.removesuffix("weight") + part for source in converter._original_source_patterns]
    targets = [f"{target}_{part}" for target in converter._original_target_patterns]
    dim = 0 if part == "g_idx" else 1  # the others have their inputs first
    steps = [_Stack(dim), loader.Concatenate(dim + 1)]
    return converter.copy(sources, targets, operations=steps[: len(converter.operations)])


def _stacks_experts(converter: Any) -> bool:
    steps = [(type(one), getattr(one, "dim", None)) for one in getattr(converter, "operations", ())]
    stacking = [(loader.MergeModulelist, 0), (loader.Concatenate, 1)]
    return steps in (stacking, stacking[:1]) and all(
        source.endswith(".weight") for source in converter._original_source_patterns
    )


class GptqQuantizer(HfQuantizer):
    def __init__(self, stored: dict[str, Any]) -> None:
        # These only tell how it was made, but would have to suit optimum.
        config = AutoQuantizationConfig.from_dict(
            stored | {"modules_in_block_to_quantize": None, "dataset": None}
        )
        # A saved model needs the settings that transformers does not know.
        vars(config).update(
            {name: one for name, one in stored.items() if getattr(config, name, None) is None}
        )
        super().__init__(config, pre_quantized=True)
        kind = _KINDS.get((config.quant_method, config.format))
        if kind is None or (kind == layers.AWQ and config.bits != 4):
            _refuse(f"it has {config.bits} bits in the format '{config.format}'")
        if stored.get("rotation"):
            _refuse("its weights are rotated")
        self.kind = kind

    def _convert_model_for_quantization(self, model: Any) -> None:
        """It would part some models' experts for GPTQModel."""

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        stored: dict[str, Parts] = defaultdict(dict)
        for key, tensor in stored_tensors(options.get("checkpoint_files")).items():
            stem, _, part = key.rpartition(".")
            stored[stem][part] = tensor
        if not any("qweight" in parts for parts in stored.values()):
            _refuse("its files have no qweight, so its quantization config does not describe them")
        names = _Names(model)
        replaced: dict[str, nn.Module] = {}
        stacked: dict[str, dict[str, LayoutForDepth]] = defaultdict(dict)
        for stem, parts in stored.items():
            if parts.keys() & {"qweight", "qzeros"} and (found := names.of_weight(stem)):
                name, own, is_converted = found
                layout_for = partial(_layout, self.quantization_config, self.kind, parts)
                if is_converted:
                    stacked[name][own] = layout_for
                else:
                    replaced[name] = _linear(model, name, layout_for)
            elif parts.keys() == {"scales"} and (activation := names.of_activation(stem)):
                replaced[activation] = layers.ScaledActivation(
                    model.get_submodule(activation), parts["scales"]
                )
        replaced |= {name: _experts(model, name, layouts_for) for name, layouts_for in stacked.items()}
        for name, layer in replaced.items():
            model.set_submodule(name, layer)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        if not any(isinstance(layer, layers.GptqExperts) for layer in model.modules()):
            return weight_conversions
        stacking = filter(_stacks_experts, weight_conversions)
        return [*(_stacking(one, part) for one in stacking for part in layers.PARTS), *weight_conversions]

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        def parameter_named(stem: str, own: str) -> Any:
            parameter = model.get_parameter(name := f"{stem}.{own}")
            return load_offloaded_parameter(model, name) if parameter.is_meta else parameter

        for name, layer in model.named_modules():
            if isinstance(layer, layers.GptqLayer):
                layer.note_orders(partial(parameter_named, name))

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True
