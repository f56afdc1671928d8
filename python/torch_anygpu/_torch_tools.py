"""The parts of PyTorch that know only its built-in devices, or take any accelerator unasked."""

import inspect
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.dlpack import DLDeviceType

from torch_anygpu import _choice, _sharing
from torch_anygpu._device_module.devices import all_indices, device_count, index_of, is_uncounted
from torch_anygpu._patching import Function, around


def install() -> None:
    _sharing.install()
    around("torch", "Tensor.__dlpack_device__")(_dlpack_device)
    around("torch.serialization", "_validate_device", "location", "backend_name")(_load_on_any_gpu)
    around("torch.random", "fork_rng", "devices", "enabled", "device_type")(_fork_on_every_gpu)
    around("torch.nn.parallel._functions", "_get_stream", "device")(_copy_to_any_gpu)
    around("torch.nn.parallel", "DataParallel.__init__", "module", "device_ids")(_wrap_on_one_device)
    around("torch.nn.parallel", "DataParallel.forward")(_forward_where_the_data_is)
    around("torch.nn.parallel", "DataParallel.scatter", "inputs", "kwargs", "device_ids")(_move_inputs)
    around("torch.utils.data.dataloader", "_BaseDataLoaderIter.__init__", "loader")(_pin_only_if_used)


def _dlpack_device(original: Function, tensor: torch.Tensor) -> Any:
    if tensor.device.type == "anygpu":
        return DLDeviceType.kDLExtDev, tensor.device.index
    return original(tensor)


def _load_on_any_gpu(original: Function, location: Any, backend_name: str) -> Any:
    """It would refuse the integrated GPU that `device_count` leaves out."""
    if backend_name == "anygpu" and torch.device(location).index in all_indices():
        return torch.device(location)
    return original(location, backend_name)


def _fork_on_every_gpu(original: Function, devices: Any = None, *arguments: Any, **options: Any) -> Any:
    """It would not restore the generator of the integrated GPU that `device_count` leaves out."""
    if devices is None:
        call = inspect.signature(original).bind(devices, *arguments, **options)
        call.apply_defaults()
        is_ours = call.arguments["device_type"] in (None, "anygpu")
        if is_ours and call.arguments["enabled"] and len(all_indices()) > device_count():
            devices = all_indices()
    return original(devices, *arguments, **options)


def _copy_to_any_gpu(original: Function, device: torch.device) -> Any:
    """It keeps no stream for the integrated GPU that `device_count` leaves out."""
    return torch.accelerator.current_stream(device) if is_uncounted(device) else original(device)


def _devices_of(module: torch.nn.Module) -> set[torch.device]:
    return {tensor.device for tensor in (*module.parameters(), *module.buffers()) if not tensor.is_cpu}


def _wrap_on_one_device(
    original: Function,
    parallel: Any,
    module: torch.nn.Module,
    device_ids: Any = None,
    *rest: Any,
    **options: Any,
) -> None:
    """It would take CUDA where that is usable, and move the module of a script that never asked for a GPU."""
    anygpu, homes = torch.get_device_module("anygpu"), _devices_of(module)
    if not anygpu.is_available() or not all(map(_choice.is_ours, homes)):
        original(parallel, module, device_ids, *rest, **options)
        return
    device = torch.device("anygpu", index_of(next(iter(device_ids or homes), None)))
    original(parallel, torch.nn.Module(), [device.index], *rest, **options)
    parallel.module, parallel.src_device_obj = module, device
    if _choice.asked_for:
        module.to(device)


def _is_on_ours(parallel: Any) -> bool:
    return bool(parallel.device_ids) and _choice.is_ours(parallel.src_device_obj)


def _forward_where_the_data_is(original: Function, parallel: Any, /, *inputs: Any, **options: Any) -> Any:
    if _is_on_ours(parallel) and not _choice.asked_for and not _devices_of(parallel.module):
        if not any(_choice.is_ours(getattr(leaf, "device", None)) for leaf in tree_leaves((inputs, options))):
            return parallel.module(*inputs, **options)
        parallel.module.to(parallel.src_device_obj)
    return original(parallel, *inputs, **options)


def _move_inputs(original: Function, parallel: Any, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
    if not _is_on_ours(parallel):
        return original(parallel, inputs, kwargs, device_ids)
    moved = tree_map_only(
        torch.Tensor, lambda tensor: tensor.to(parallel.src_device_obj), (inputs, kwargs or {})
    )
    return (moved[0],), (moved[1],)


def _pin_only_if_used(original: Function, iterator: Any, loader: Any) -> None:
    """Pinning would open a software driver, and copy each batch, for a script that runs on the CPU."""
    original(iterator, loader)
    if iterator._pin_memory and not (
        torch.get_device_module("anygpu").is_initialized() or _choice.is_preferred()
    ):
        iterator._pin_memory = False
