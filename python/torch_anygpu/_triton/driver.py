"""What Triton asks of a device."""

import sys
from collections.abc import Callable
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase

from torch_anygpu._triton.compiler import NAME

_FLUSHED_BYTES = 64 << 20  # more than most GPUs' caches hold, and little enough for a small one
# Vulkan does not tell these. Persistent kernels size their grids by them, and any group must seem to fit.
_NOMINAL_REGISTERS_PER_CORE, _NOMINAL_REGISTERS_PER_THREAD = 65536, 32


def _torch() -> Any:
    import torch

    return torch


class Utilities:
    def get_device_properties(self, device: Any) -> dict[str, int]:
        gpu = _torch().anygpu.get_device_properties(device)
        return {
            "max_num_regs": _NOMINAL_REGISTERS_PER_CORE,
            "max_shared_mem": gpu.shared_memory_per_block,
            "multiprocessor_count": gpu.multi_processor_count,
            "warpSize": gpu.warp_size,
        }

    def load_binary(self, name: str, text: bytes, shared: int, device: Any) -> tuple[int, int, int, int, int]:
        """The module, the function, its registers and spills, and the most threads that it may ask for."""
        number = _torch().ops.anygpu.load_triton(text.decode())
        return number, number, _NOMINAL_REGISTERS_PER_THREAD, 0, sys.maxsize

    def unload_module(self, module: int) -> None:
        pass


class Driver(DriverBase):  # type: ignore[misc]
    def __init__(self) -> None:
        from torch_anygpu._triton.launcher import Launcher

        self.utils = Utilities()
        self.launcher_cls = Launcher
        self._anygpu = _torch().anygpu

    @classmethod
    def is_active(cls) -> bool:
        """Triton allows one active driver, so this one yields to any other. See `routing.py`."""
        from triton.backends import backends

        if any(other.driver.is_active() for name, other in backends.items() if name != NAME):
            return False
        try:
            return hasattr(_torch(), "anygpu") and bool(_torch().anygpu.is_available())
        except ImportError:
            return False

    def get_current_target(self) -> GPUTarget:
        return GPUTarget(NAME, NAME, 32)

    def get_current_device(self) -> Any:
        return self._anygpu.current_device()

    def set_current_device(self, device: Any) -> None:
        self._anygpu.set_device(device)

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return _torch().device(NAME, self._anygpu.current_device())

    def get_device_interface(self) -> Any:
        return self._anygpu

    def map_python_to_cpp_type(self, ty: str) -> str:
        raise NotImplementedError("anygpu does not compile Triton's kernels ahead of time")

    def get_benchmarker(self) -> Callable[..., Any]:
        from triton.testing import do_bench

        return do_bench  # type: ignore[no-any-return]

    def get_empty_cache_for_benchmark(self) -> Any:
        is_software = self._anygpu.get_device_properties(self._anygpu.current_device()).is_software
        return _torch().empty(1 if is_software else _FLUSHED_BYTES // 4, dtype=_torch().int32, device=NAME)

    def clear_cache(self, cache: Any) -> None:
        cache.zero_()
