"""transformers chooses among the devices that it lists, in Trainer and in pipelines."""

import inspect
from pathlib import Path
from typing import Any

import torch

from torch_anygpu import _int4_checkpoints
from torch_anygpu._choice import is_ours, is_preferred, on_other_devices, translated
from torch_anygpu._device_module.devices import all_indices
from torch_anygpu._integrations import budgets, generation, is_before  # noqa: F401
from torch_anygpu._patching import Function, around

if not is_before("transformers", 5, 26):  # earlier releases load quantized checkpoints in their own way
    from torch_anygpu._integrations import checkpoints  # noqa: F401

anygpu = torch.get_device_module("anygpu")


@around("transformers.training_args", "TrainingArguments._setup_devices")
def _device_of_accelerate(original: Function, arguments: Any) -> Any:
    device = original(arguments)
    state = arguments.distributed_state
    if arguments.use_cpu or state is None or not is_ours(state.device):
        return device
    arguments._n_gpu = 1
    return torch.device("anygpu", anygpu.current_device()) if state.device.index is None else state.device


@around("transformers.utils.import_utils", "is_torch_bf16_gpu_available")
def _has_bfloat16(original: Function) -> bool:
    return is_preferred() or bool(original())


def _generator_file(trainer: Any, folder: str) -> Path:
    return Path(folder, f"rng_state_anygpu_{trainer.args.process_index}.pth")


@around("transformers.trainer", "Trainer._save_rng_state", "output_dir")
def _save_generator(original: Function, trainer: Any, output_dir: str) -> None:
    original(trainer, output_dir)
    if is_ours(trainer.args.device):
        torch.save(anygpu.get_rng_state(trainer.args.device), _generator_file(trainer, output_dir))


@around("transformers.trainer", "Trainer._load_rng_state", "checkpoint")
def _load_generator(original: Function, trainer: Any, checkpoint: str | None) -> None:
    original(trainer, checkpoint)
    if (
        checkpoint
        and is_ours(trainer.args.device)
        and (file := _generator_file(trainer, checkpoint)).exists()
    ):
        anygpu.set_rng_state(torch.load(file, weights_only=True), trainer.args.device)


@around("transformers.pipelines.base", "Pipeline.__init__", "model", "device")
def _pipeline_device(original: Function, pipeline: Any, *arguments: Any, **options: Any) -> None:
    call = inspect.signature(original).bind(pipeline, *arguments, **options)
    model, device = call.arguments["model"], translated(call.arguments.get("device"))
    if getattr(model, "hf_device_map", None) is not None:
        original(pipeline, *arguments, **options)
        first = next(iter(model.hf_device_map.values()))
        if isinstance(first, int) and is_preferred():
            pipeline.device = torch.device("anygpu", first)
        return
    if device is None and is_ours(getattr(model, "device", None)):
        device = model.device
    elif (device is None or (isinstance(device, int) and device >= 0)) and is_preferred():
        device = torch.device("anygpu", device or 0)
    call.arguments["device"] = device
    original(*call.args, **call.kwargs)


@around("transformers.modeling_utils", "caching_allocator_warmup", "model", "expanded_device_map")
def _no_warm_up(
    original: Function, model: Any, expanded_device_map: dict[str, Any], *arguments: Any, **options: Any
) -> None:
    """It would allocate one tensor as large as the model."""
    original(model, on_other_devices(expanded_device_map), *arguments, **options)


# Its alias of accelerate's function stays unchanged if `enable()` comes after the import.
around("transformers.integrations.accelerate", "get_max_memory", "max_memory")(budgets.max_memory)


def _room_for_the_paged_cache(original: Function) -> Any:
    """It would measure the host. The cache is one tensor, and the function is not told where the model is."""
    index = max(all_indices(), key=anygpu.memory_allocated) if anygpu.is_initialized() else None
    if index is None or anygpu.memory_allocated(index) == 0:
        return original()
    anygpu.empty_cache()
    free, total = anygpu.mem_get_info(index)
    room = min(free, anygpu.get_device_properties(index).max_tensor_bytes)
    return torch.device("anygpu", index), total, anygpu.memory_reserved(index), total - room


if not is_before("transformers", 5, 26):  # earlier releases have it elsewhere
    around("transformers.generation.continuous_batching.utils", "get_device_and_memory_breakdown")(
        _room_for_the_paged_cache
    )


@around("transformers.integrations.accelerate", "check_and_set_device_map")
def _without_cuda(original: Function, *arguments: Any, **options: Any) -> Any:
    """Where "cuda" stands for anygpu, a map that names it would fetch CUDA's kernels."""
    device_map = original(*arguments, **options)
    if isinstance(device_map, dict):
        return {name: translated(device) for name, device in device_map.items()}
    return device_map


@around("transformers.quantizers.quantizer_bnb_4bit", "Bnb4BitHfQuantizer.update_device_map", "device_map")
@around("transformers.quantizers.quantizer_bnb_8bit", "Bnb8BitHfQuantizer.update_device_map", "device_map")
def _quantized_device(original: Function, quantizer: Any, device_map: Any) -> Any:
    if device_map is None and is_preferred():
        device_map = {"": torch.device("anygpu", anygpu.current_device())}
    return original(quantizer, device_map)


@around("transformers.quantizers.quantizer_torchao", "TorchAoHfQuantizer.validate_environment")
def _refuse_rocm_tiles(original: Function, quantizer: Any, *arguments: Any, **options: Any) -> Any:
    config = quantizer.quantization_config.quant_type
    for part in getattr(config, "fqn_to_config", {"": config}).values():
        is_tiled = getattr(part, "int4_packing_format", None) == "tile_packed_to_4d"
        is_rocms = (
            quantizer.pre_quantized and is_tiled and getattr(part, "int4_tile_packed_ntile", None) == 16
        )
        if is_rocms and anygpu.is_available() and not (torch.version.hip and torch.cuda.is_available()):
            advice = " If one of those did pack them, set int4_tile_packed_ntile to 8 in config.json."
            _int4_checkpoints.refuse("ROCm", advice)
    return original(quantizer, *arguments, **options)


@around("transformers.integrations.sdpa_attention", "use_gqa_in_sdpa", "attention_mask", "key")
def _shares_keys_under_a_mask(
    original: Function, attention_mask: Any, key: torch.Tensor, *arguments: Any, **options: Any
) -> Any:
    """Otherwise the whole cache is copied for each head that shares it."""
    return original(None if key.device.type == "anygpu" else attention_mask, key, *arguments, **options)
