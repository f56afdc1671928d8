"""Kernels that a script registers for CUDA with `torch.library`, which then serve anygpu too."""

import contextlib
from types import SimpleNamespace
from typing import Any

import torch
from torch import DispatchKey

from torch_anygpu._choice import translated
from torch_anygpu._patching import Function, around, extend

from .callers import is_script
from .identity import true_type

# The modules that register on their caller's behalf.
_REGISTRARS = ("torch.library", "torch._library.", "torch._custom_op", "functools")


def install() -> None:
    extend("torch.library", "_impls")(_register_twins)
    around("torch.library", "get_kernel", "op", "dispatch_key")(_get_kernel)
    around("torch._library.custom_ops", "_cast", "value", "device_type", "dtype")(_cast)
    around("torch._library.custom_ops", "CustomOpDef._register_backend_select_dispatcher")(_select_by_device)


def _register_twins(taken: set[str]) -> None:
    @around("torch.library", "Library.impl", "op_name", "fn", "dispatch_key", "allow_override")
    def register(
        original: Function, library: Any, op_name: Any, fn: Function, dispatch_key: str = "", **options: Any
    ) -> None:
        original(library, op_name, fn, dispatch_key, **options)
        key = dispatch_key or library.dispatch_key
        if key.endswith("CUDA") and is_script(_REGISTRARS):
            twin = _twin(original, library, op_name, fn, key, options)
            # A kernel that is written for anygpu later must not find its place taken.
            taken.difference_update(twin._op_impls)
            twin._op_impls.clear()


def _twin(
    original: Function, library: Any, op_name: Any, fn: Function, key: str, options: dict[str, Any]
) -> torch.library.Library:
    if key == "AutocastCUDA" and (getattr(fn, "__module__", None) or "").startswith(_REGISTRARS):
        fn = _below_autocast(fn)
    twin = torch.library.Library(library.ns, "IMPL", key.replace("CUDA", "PrivateUse1"))
    library._registration_handles.append(SimpleNamespace(destroy=twin._destroy))
    # A kernel that was written for anygpu wins. An earlier one makes this raise.
    with contextlib.suppress(RuntimeError):
        original(twin, op_name, fn, **options | {"allow_override": False})
    return twin


def _below_autocast(kernel: Function) -> Function:
    """The kernel of `register_autocast` calls its operator again, with only CUDA's autocast turned off."""
    autocast = torch._C.DispatchKeySet(DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]

    def call(*arguments: Any, **options: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(autocast):
            return kernel(*arguments, **options)

    return call


def _cast(original: Function, value: Any, device_type: str, dtype: torch.dtype) -> Any:
    return original(value, translated(device_type), dtype)


def _get_kernel(original: Function, op: Any, dispatch_key: Any) -> Any:
    name = getattr(dispatch_key, "name", dispatch_key)
    return original(
        op, name.replace("CUDA", "PrivateUse1") if "CUDA" in name and is_script() else dispatch_key
    )


def _select_by_device(original: Function, operator: Any, index: int) -> None:
    """An operator without tensor arguments would look for a kernel under the name of its `device`."""
    if not is_script(_REGISTRARS):
        original(operator, index)
        return

    def select(_: Any, *arguments: Any, **options: Any) -> Any:
        key = getattr(DispatchKey, torch._C._dispatch_key_for_device(true_type(translated(arguments[index]))))
        return operator._opoverload.redispatch(torch._C.DispatchKeySet(key), *arguments, **options)

    operator._lib.impl(operator._name, select, "BackendSelect", with_keyset=True, allow_override=True)
