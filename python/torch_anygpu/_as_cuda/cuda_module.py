"""`torch.cuda`, filled with the functions of `torch.anygpu`."""

import contextlib
from typing import Any, NoReturn

import torch

from torch_anygpu._patching import Function, around, replace

from . import tensor_types
from .callers import is_script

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
    generators = map(torch.ops.anygpu.default_generator, range(torch.ops.anygpu.max_devices()))
    vars(torch.cuda)["default_generators"] = tuple(generators)
    # PyTorch calls this on every way into CUDA.
    replace(torch.cuda, "_lazy_init", lambda: _unavailable("This call"))
    around("triton.runtime.jit", "JITFunction.run")(
        lambda *arguments, **options: _unavailable("A Triton kernel")
    )
    around("torch.utils.cpp_extension", "_join_cuda_home")(
        lambda *arguments: _unavailable("A CUDA extension")
    )
    tensor_types.install()


def _for_scripts(query: Function) -> Function:
    def answer() -> Any:
        value = query()
        return value if is_script() else type(value)()

    # So that Dynamo calls it, and does not trace it.
    answer._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return answer


def _nothing() -> Any:
    yield


def _unavailable(what: str) -> NoReturn:
    raise RuntimeError(f"{what} needs CUDA itself, and in this process 'cuda' stands for the anygpu device.")
