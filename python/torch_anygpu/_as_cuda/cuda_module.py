"""`torch.cuda`, filled with the functions of `torch.anygpu`. What has no counterpart refuses by name."""

import inspect
from types import ModuleType
from typing import Any, NoReturn

import torch

from torch_anygpu._patching import Function, around, replace

from . import questions, tensor_types
from .callers import is_script

anygpu = torch.get_device_module("anygpu")

_ANSWERS: dict[str, object] = {
    "get_allocator_backend": "native",
    "can_device_access_peer": False,
    "is_tf32_supported": False,
    "ipc_collect": None,
    "nvtx.range_push": 0,
    "nvtx.range_pop": 0,
    "nvtx.range_start": 0,
    "nvtx.range_end": None,
    "nvtx.mark": None,
    "profiler.start": None,
    "profiler.stop": None,
}
# These describe PyTorch's build, or only call others.
_KEPT = """
    get_arch_list get_gencode_flags make_graphed_callables memory_cached max_memory_cached
    reset_max_memory_allocated reset_max_memory_cached
"""
_REFUSED_UNLISTED = (
    "_sleep",
    "memory._record_memory_history",
    "memory._dump_snapshot",
    "memory._snapshot",
    "nccl.version",
)
_REFUSED_MODULES = ("nccl", "tunable")


class _Runtime:
    """What `torch.cuda.cudart()` gives. Its functions return a code, which is 0 for success."""

    class cudaError:
        success = 0

    _NOT_SUPPORTED = 801

    def cudaHostRegister(self, address: int, size: int, flags: int) -> int:
        """Memory that exists cannot be pinned. It can still be copied."""
        return self._NOT_SUPPORTED

    def cudaHostUnregister(self, address: int) -> int:
        return self._NOT_SUPPORTED

    def cudaGetErrorString(self, code: int) -> str:
        return "operation not supported" if code else "no error"

    def cudaMemGetInfo(self, device: int) -> Any:
        return anygpu.mem_get_info(device)

    def cudaProfilerStart(self) -> int:
        return 0

    def cudaProfilerStop(self) -> int:
        return 0

    def __getattr__(self, name: str) -> Function:
        if not name.startswith("cuda"):
            raise AttributeError(name)
        return lambda *arguments: _refuse(f"torch.cuda.cudart().{name}")


def install() -> None:
    counterparts = {
        name: ours
        for name, ours in vars(anygpu).items()
        if callable(ours) and not name.startswith("_") and name in vars(torch.cuda)
    } | {
        "CUDAGraph": anygpu.Graph,
        "cudart": lambda: _Runtime(),
        "check_error": _check_error,
        "default_generators": tuple(
            map(torch.ops.anygpu.default_generator, range(torch.ops.anygpu.max_devices()))
        ),
        "_lazy_init": lambda: _refuse("This call"),  # PyTorch calls it on every way into CUDA
    }
    for name, ours in counterparts.items():
        if name not in questions.DENIALS:
            _set(name, ours)
    for name, answer in _ANSWERS.items():
        _answer(name, answer)
    around("torch.cuda", "StreamContext")(lambda original, stream: anygpu.stream(stream))
    served = {"StreamContext", *counterparts, *_ANSWERS, *_KEPT.split(), *tensor_types.NAMES}
    refused = [name for name in _callables(torch.cuda) if name not in served]
    refused += [f"{part}.{name}" for part in _REFUSED_MODULES for name in _callables(vars(torch.cuda)[part])]
    for name in (*refused, *_REFUSED_UNLISTED):
        _refuse_scripts(name)
    around("torch.utils.cpp_extension", "_join_cuda_home")(lambda *arguments: _refuse("A CUDA extension"))


def _set(name: str, ours: object) -> None:
    replace("torch.cuda", name)(lambda _: ours)


def _answer(name: str, answer: object) -> None:
    around("torch.cuda", name)(lambda *arguments, **options: answer)


def _callables(module: ModuleType) -> list[str]:
    """The names of its public functions and classes, apart from errors."""
    values = {name: vars(module).get(name) for name in module.__all__}
    return [
        name
        for name, value in values.items()
        if inspect.isfunction(value) or (isinstance(value, type) and not issubclass(value, BaseException))
    ]


def _refuse_scripts(name: str) -> None:
    """Left alone, it would fail with words about NVIDIA's driver or PyTorch's build, or do nothing."""

    def refuse(original: Function, *arguments: Any, **options: Any) -> Any:
        if is_script():
            _refuse(f"torch.cuda.{name}")
        return original(*arguments, **options)

    # A storage's class also serves as a dtype and in pickles, so it must stay the same object.
    around("torch.cuda", f"{name}.__new__" if name.endswith("Storage") else name)(refuse)


def _check_error(code: int) -> None:
    if code:
        raise RuntimeError(f"{_Runtime().cudaGetErrorString(code)} ({code})")


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(f"{what} needs CUDA itself, and in this process 'cuda' stands for the anygpu device.")
