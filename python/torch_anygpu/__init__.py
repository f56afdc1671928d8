"""A PyTorch device that runs on any GPU and gives the CPU's answers.

Importing this package changes nothing. `import torch` enables the device where no other accelerator is
usable, and `enable()` does anywhere.
"""

# torch imports this package while it loads, so whatever needs torch is imported where it is used.
from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

__all__ = ["ParityError", "enable", "export_web", "verify"]

_SUFFIX = {"darwin": "dylib", "win32": "dll"}.get(sys.platform, "so")
_LIBRARY = Path(__file__).with_name(f"libanygpu.{_SUFFIX}")
_AS_CUDA_VARIABLE = "_ANYGPU_AS_CUDA"  # how a process tells those that it starts


class ParityError(AssertionError):
    """An operator's result on a device is not the CPU's."""

    operator: str
    location: str  # the file and line that called it
    script: str  # a program that shows it again


def enable(*, as_cuda: bool = False) -> None:
    """Register the `anygpu` device and `torch.anygpu`. It starts no GPU, and may be called again.

    Libraries then choose the device even on a software driver, and so do those that ask only for CUDA. With
    `as_cuda`, "cuda" and `torch.cuda` mean anygpu from here on, in this process and in those that it starts.
    """
    _register()
    from torch_anygpu import _as_cuda, _choice, _integrations

    _choice.asked_for = True
    if as_cuda:
        _as_cuda.install()
    elif _integrations.are_on():
        _as_cuda.offer()


def _register() -> None:
    import torch
    from torch.utils import backend_registration

    if hasattr(torch, "anygpu"):
        return
    other = torch._C._get_privateuse1_backend_name()
    if other != "privateuseone":
        raise RuntimeError(f"PyTorch has room for one added device, and '{other}' has taken it")
    torch.ops.load_library(_library_for(torch.__version__))

    from torch_anygpu import (
        _attention,
        _compile,
        _device_module,
        _int4_checkpoints,
        _integrations,
        _old_sparse_files,
        _scaled_mm,
        _torch_tools,
        _traced_strides,
    )
    from torch_anygpu._triton import routing

    backend_registration.rename_privateuse1_backend("anygpu")
    torch._register_device_module("anygpu", _device_module)
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.accelerator.current_device_index()  # runs _lazy_init, which not every way to make a tensor does
    _compile.install()
    if torch.distributed.is_available():
        from torch_anygpu import _distributed

        _distributed.install()
    _torch_tools.install()
    _int4_checkpoints.install()
    _traced_strides.install()
    _old_sparse_files.install()
    _scaled_mm.install()
    _attention.install()
    routing.install()
    if _integrations.are_on():
        _integrations.install()


def export_web(
    fn: Callable[..., Any] | Mapping[str, Callable[..., Any]],
    example_inputs: Sequence[Any] | Mapping[str, Any],
    directory: str | os.PathLike[str],
) -> None:
    """Write a static folder in which `fn`, a function or a module, runs on WebGPU.

    `example_inputs` is a tuple of tensors, a dict of keyword arguments, or a list of either, one a shape.
    For several functions over the same weights and state, both arguments are dicts by the functions' names.

    `fn` may run backward and an optimizer's step. It is called three times, and the tensors that it
    updates are then restored. Python state is frozen, so `fn` is refused if it depends on state that it
    changes there, as a learning-rate scheduler does.
    """
    from torch_anygpu._web.export import export

    export(fn, example_inputs, directory)


def verify(*, collect: bool = False) -> AbstractContextManager[list[ParityError]]:
    """In the block, repeat each operator of any device on the CPU, and raise `ParityError` if they differ.

    With `collect`, nothing is raised: the errors gather in the list that `with` gives.
    """
    from torch_anygpu._verify.mode import verifying

    return verifying(collect)


def _libraries() -> dict[str, Path]:
    """The native libraries in the package, by the minor version of PyTorch that each was built for."""
    libraries = filter(Path.exists, [*_LIBRARY.parent.glob(f"torch-*/{_LIBRARY.name}"), _LIBRARY])
    return {library.with_name("torch_version.txt").read_text(): library for library in libraries}


def _library_for(torch_version: str) -> Path:
    libraries = _libraries()
    if library := libraries.get(".".join(torch_version.split(".")[:2])):
        return library
    if not libraries:
        raise RuntimeError(
            "torch-anygpu was installed without its native library. Install it again, with the build on."
        )
    versions = sorted(libraries)
    raise RuntimeError(
        f"torch-anygpu was built for PyTorch {', '.join(versions)}, but this is {torch_version}, so there is "
        f"no anygpu device. Install torch=={versions[-1]}.*, or build torch-anygpu again for this version."
    )


def _autoload() -> None:
    """An added device becomes the process's accelerator, so it must not displace a usable one."""
    import torch

    other = torch.accelerator.current_accelerator()
    if not _LIBRARY.exists() or torch._C._get_privateuse1_backend_name() != "privateuseone":
        return
    try:
        if _AS_CUDA_VARIABLE in os.environ:
            enable(as_cuda=True)
        elif other is None or torch.get_device_module(other).device_count() == 0:
            _register()
    except (RuntimeError, ValueError, OSError) as error:  # which would make `import torch` fail
        warnings.warn(str(error), stacklevel=1)
