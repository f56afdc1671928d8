"""Sends each launch to the backend of its tensors.

Triton has one active driver for the process. Where that is another GPU's, ours stands in for it, in one
thread, while a kernel runs on anygpu's tensors.
"""

import copy
import functools
import sys
import threading
from collections.abc import Iterable
from typing import Any

import torch

from torch_anygpu._patching import Function, around, replace


class _Visit(threading.local):
    driver: Any = None


_visit = _Visit()


def install() -> None:
    replace("triton.runtime.driver", "DriverConfig.active")(_unless_visiting)
    around("triton.runtime.jit", "JITFunction.run")(_run)
    around("triton.runtime.autotuner", "Autotuner.run")(_tune)
    around("triton.runtime.autotuner", "Autotuner.prune_configs")(_distinct)
    around("triton.runtime.autotuner", "Autotuner.do_bench")(_timer)


def _unless_visiting(active: property) -> property:
    return property(lambda config: _visit.driver or active.__get__(config))


def _run(original: Function, kernel: Any, *arguments: Any, **options: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():  # without CUDA, Dynamo would trace Triton's own launcher
        return torch.compiler.disable(_run)(original, kernel, *arguments, **options)
    if not _is_guest(arguments, options):
        return original(kernel, *arguments, **options)
    _visit.driver = _guest_driver()
    try:
        return original(kernel, *arguments, **options)
    finally:
        _visit.driver = None


def _tune(original: Function, tuner: Any, *arguments: Any, **options: Any) -> Any:
    """A tuner keeps its timer and its choices whatever the device, so a guest gets a copy of its own."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_tune)(original, tuner, *arguments, **options)
    if not _is_guest(arguments, options):
        return original(tuner, *arguments, **options)
    if "_for_anygpu" not in vars(tuner):
        tuner._for_anygpu = copy.copy(tuner)
        tuner._for_anygpu.cache = {}
        vars(tuner._for_anygpu).pop("do_bench", None)
    result = _run(original, tuner._for_anygpu, *arguments, **options)
    tuner.best_config = tuner._for_anygpu.best_config
    return result


def _distinct(original: Function, tuner: Any, *arguments: Any, **options: Any) -> Any:
    """Configurations that give the same kernel are compiled and timed once."""
    configs = original(tuner, *arguments, **options)
    if not _is_ours():
        return configs
    from torch_anygpu._triton.compiler import HINTS

    ignored = HINTS.difference(tuner.arg_names)
    firsts: dict[tuple[str, int], Any] = {}
    for config in configs:
        used = {name: value for name, value in config.all_kwargs().items() if name not in ignored}
        firsts.setdefault((repr(used), id(config.pre_hook)), config)
    return list(firsts.values())


def _timer(original: Function, tuner: Any) -> Any:
    """`use_cuda_graph` would time a kernel with `torch.cuda`."""
    return _guest_driver().get_benchmarker() if tuner.use_cuda_graph and _is_ours() else original(tuner)


def _is_ours() -> bool:
    return _visit.driver is not None or _is_at_home()


def _is_guest(arguments: Iterable[Any], options: dict[str, Any]) -> bool:
    if _visit.driver is not None:
        return False
    tensor = _first_tensor(arguments)
    tensor = _first_tensor(options.values()) if tensor is None else tensor
    return tensor is not None and tensor.is_anygpu and not _is_at_home()


def _first_tensor(values: Iterable[Any]) -> Any:
    for value in values:
        if isinstance(value, torch.Tensor):
            return value
        inner = _first_tensor(value) if isinstance(value, tuple) else getattr(value, "base", None)
        if isinstance(inner, torch.Tensor):
            return inner
    return None


def _is_at_home() -> bool:
    """Asking Triton for its active driver would start another GPU's, which takes a C compiler."""
    active = sys.modules["triton.runtime.driver"].driver._active
    if active is None:
        return _is_default()
    return type(active).__module__ == "torch_anygpu._triton.driver"


@functools.cache
def _is_default() -> bool:
    return bool(_guest_driver().is_active())


@functools.cache
def _guest_driver() -> Any:
    from torch_anygpu._triton.driver import Driver

    class Guest(Driver):
        def get_current_device(self) -> Any:
            """Triton keeps compiled kernels by this, and a number would be the other driver's too."""
            return self.get_active_torch_device()

    return Guest()
