"""`torch.cuda`, filled with the functions of `torch.anygpu`."""

import contextlib
import sys
from types import FrameType
from typing import Any, NoReturn

import torch

from torch_anygpu import _integrations
from torch_anygpu._patching import Function, around, replace

from . import tensor_types

anygpu = torch.get_device_module("anygpu")

_QUERIES = ("is_available", "is_initialized", "device_count")
_WITHOUT_EFFECT = (
    "ipc_collect",
    "nvtx.range_push",
    "nvtx.range_pop",
    "nvtx.mark",
    "profiler.start",
    "profiler.stop",
)


def install() -> None:
    for name, ours in vars(anygpu).items():
        if callable(ours) and not name.startswith("_") and hasattr(torch.cuda, name):
            replace(torch.cuda, name, _for_scripts(ours) if name in _QUERIES else ours)
    for name in _WITHOUT_EFFECT:
        around("torch.cuda", name)(lambda *arguments, **options: None)
    around("torch.cuda", "nvtx.range")(lambda *arguments, **options: contextlib.contextmanager(_nothing)())
    replace(torch.cuda, "CUDAGraph", anygpu.Graph)
    # PyTorch calls this on every way into CUDA.
    replace(torch.cuda, "_lazy_init", lambda: _unavailable("This call"))
    around("triton.runtime.jit", "JITFunction.run")(
        lambda *arguments, **options: _unavailable("A Triton kernel")
    )
    around("torch.utils.cpp_extension", "_join_cuda_home")(
        lambda *arguments: _unavailable("A CUDA extension")
    )
    tensor_types.install()


def asks_for_real_cuda(caller: FrameType) -> bool:
    """PyTorch and the integrated libraries have a path for anygpu, and theirs for CUDA needs the real one."""
    module = caller.f_globals.get("__name__", "")
    if module.startswith("torch._dynamo.variables"):  # which asks on behalf of the code that it traces
        return False
    package = module.partition(".")[0]
    return package in ("torch", "triton", "torch_anygpu") or (
        package in _integrations.FILE_OF_LIBRARY and _integrations.are_on()
    )


def _for_scripts(query: Function) -> Function:
    def answer() -> Any:
        value = query()
        return type(value)() if asks_for_real_cuda(sys._getframe(1)) else value

    return answer


def _nothing() -> Any:
    yield


def _unavailable(what: str) -> NoReturn:
    raise RuntimeError(f"{what} needs CUDA itself, and in this process 'cuda' stands for the anygpu device.")
