"""PyTorch's functions that take a device, a device type or a backend.

They are wrapped one by one, because a TorchFunctionMode would slow every operator and serve one thread.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.utils._device import _device_constructors

from torch_anygpu._choice import translated
from torch_anygpu._device_module.devices import index_of
from torch_anygpu._patching import Function, around, extend, replace, wrapped

from .audience import type_seen_by
from .callers import is_script

# Those with a `device` that `_device_constructors` leaves out.
_FACTORIES = (
    "empty_like full_like normal ones_like rand_like randint_like randn_like zeros_like from_dlpack Generator"
)
_TENSOR_METHODS = (
    "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros to pin_memory is_pinned"
)
_OTHERS = """
    Stream Event UntypedStorage.__new__ UntypedStorage.to set_default_device get_device_module
    _C._nn._parse_to
"""
_AUTOCAST_QUERIES = "is_autocast_enabled get_autocast_dtype set_autocast_enabled set_autocast_dtype"


def install() -> None:
    _install_factories()
    for name in _TENSOR_METHODS.split():
        _translate("torch", f"Tensor.{name}")
    for name in _OTHERS.split():
        _translate("torch", name)
    _translate("torch.utils._device", "DeviceContext.__init__")
    for owner in ("Tensor", "UntypedStorage"):
        replace("torch", f"{owner}.cuda")(lambda _: _cuda)
    around("torch.accelerator._utils", "_get_device_index")(_translating)
    around("torch.random", "fork_rng")(_fork_rng)
    extend("torch.serialization", "register_package")(lambda add: add(5, lambda _: None, _restore_storage))
    around("torch.serialization", "_get_restore_location", "map_location")(_map_by_cuda_names)
    around("torch.jit._serialization", "validate_map_location")(_translating)
    _install_autocast()
    around("torch.profiler.profiler", "_KinetoProfile.__init__", "activities")(_profile)
    around("torch.autograd.profiler", "profile.__init__")(_autograd_profile)
    if dist.is_available():
        _install_distributed()


def _translating(original: Function, *arguments: Any, **options: Any) -> Any:
    return original(
        *map(translated, arguments), **{name: translated(value) for name, value in options.items()}
    )


def _translate(module: str, name: str) -> None:
    @replace(module, name)
    def translating(original: Any) -> Any:
        replacement = wrapped(original, _translating)
        if operator := _find_builtin(original):
            _register_builtin(replacement, operator)  # or TorchScript would try to compile the wrapper
        return replacement


def _install_factories() -> None:
    # The set is cached, so `with torch.device(...)` goes on knowing the originals, which are what it sees.
    constructors = _device_constructors()
    for module in (torch, torch.fft, torch.nested):
        for name, value in list(vars(module).items()):
            if any(value is constructor for constructor in constructors):
                _translate(module.__name__, name)
    for name in _FACTORIES.split():
        _translate("torch", name)


def _cuda(data: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    return data.to(device=torch.device("anygpu", index_of(device)), non_blocking=non_blocking, **options)


def _restore_storage(storage: Any, location: str) -> Any:
    ours = translated(location)
    return None if ours == location else torch.serialization.default_restore_location(storage, ours)


def _map_by_cuda_names(original: Function, map_location: Any) -> Any:
    """A file that this process saved names anygpu, where the script's dict or function expects CUDA."""
    if isinstance(map_location, dict):
        return original({translated(saved): to for saved, to in map_location.items()} | map_location)
    if callable(map_location) and type_seen_by(getattr(map_location, "__module__", None) or "") == "cuda":
        return original(lambda storage, saved: map_location(storage, saved.replace("anygpu", "cuda")))
    return original(map_location)


def _fork_rng(original: Function, *arguments: Any, **options: Any) -> Any:
    return _translating(original, *arguments, **{"device_type": "anygpu"} | options)


def _install_autocast() -> None:
    for name in _AUTOCAST_QUERIES.split():
        around("torch", name)(_cuda_by_default)
    around("torch", "get_autocast_gpu_dtype")(lambda original: torch.get_autocast_dtype("anygpu"))
    for name in ("autocast.__init__", "custom_fwd", "custom_bwd"):
        _translate("torch.amp", name)
    around("torch.amp", "GradScaler.__init__", "device")(_grad_scaler)


def _cuda_by_default(original: Function, *arguments: Any, **options: Any) -> Any:
    if "device_type" not in options and not (arguments and isinstance(arguments[0], str)):
        arguments = ("anygpu", *arguments)
    return _translating(original, *arguments, **options)


def _grad_scaler(original: Function, scaler: Any, device: Any = "cuda", *rest: Any, **options: Any) -> None:
    original(scaler, translated(device), *rest, **options)


def _profile(original: Function, profiler: Any, *, activities: Any = None, **options: Any) -> None:
    kinds = torch.profiler.ProfilerActivity
    if activities:
        activities = [kinds.PrivateUse1 if kind == kinds.CUDA else kind for kind in activities]
    original(profiler, activities=activities, **options)


def _autograd_profile(original: Function, *arguments: Any, use_cuda: bool = False, **options: Any) -> None:
    _translating(
        original, *arguments, **options | ({"use_device": "anygpu", "use_kineto": True} if use_cuda else {})
    )


def _install_distributed() -> None:
    around("torch.distributed", "init_process_group")(_over_gloo)
    around("torch.distributed", "new_group")(_over_gloo)
    around("torch.distributed.device_mesh", "init_device_mesh")(_translating)
    around("torch.distributed.device_mesh", "DeviceMesh.__init__")(_translating)
    around("torch.distributed", "is_nccl_available")(_nccl_for_scripts)


def _over_gloo(original: Function, *arguments: Any, **options: Any) -> Any:
    def backend(value: Any) -> Any:
        names_nccl = isinstance(value, str) and "://" not in value and "nccl" in value.lower()
        return "gloo" if names_nccl else translated(value)

    return original(*map(backend, arguments), **{name: backend(value) for name, value in options.items()})


def _nccl_for_scripts(original: Function) -> bool:
    return is_script()
