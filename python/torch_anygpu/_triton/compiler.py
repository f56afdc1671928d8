"""Triton's front end and its first passes give the IR. The native library does the rest, at the launch."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from triton._C.libtriton import ir, passes
from triton.backends.compiler import BaseBackend, GPUTarget

NAME = "anygpu"
_PRECISIONS = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")  # all are computed in float32
# Kernels that were tuned for NVIDIA's, AMD's or Intel's GPUs pass these, which change nothing here.
HINTS = frozenset(
    {
        "num_stages",
        "num_ctas",
        "maxnreg",
        "ptx_options",
        "waves_per_eu",
        "matrix_instr_nonkdim",
        "kpack",
        "schedule_hint",
        "grf_mode",
    }
)
_NOMINAL_SHARED_BYTES = 16  # the true size is known only at a launch, and estimates of occupancy divide by it


@dataclasses.dataclass(frozen=True)
class Options:
    num_warps: int = 4
    debug: bool = False
    sanitize_overflow: bool = True
    # Triton's front end reads these.
    arch: str = NAME
    backend_name: str = NAME
    supported_fp8_dtypes: tuple[str, ...] = ("fp8e4nv", "fp8e4b8", "fp8e5", "fp8e5b16")
    deprecated_fp8_dot_operand_dtypes: tuple[str, ...] = ()
    default_dot_input_precision: str = "ieee"
    allowed_dot_input_precisions: tuple[str, ...] = _PRECISIONS
    max_num_imprecise_acc_default: int = 0
    # Kernels that were written for other GPUs pass these, which change no result.
    num_stages: int = 1
    num_ctas: int = 1
    maxnreg: int | None = None
    ptx_options: str | None = None
    waves_per_eu: int = 0
    matrix_instr_nonkdim: int = 0
    kpack: int = 1
    schedule_hint: str = "none"
    grf_mode: str = "default"
    enable_fp_fusion: bool = False
    enable_reflect_ftz: bool = False
    launch_pdl: bool = False
    launch_cooperative_grid: bool = False
    extern_libs: Any = None
    ir_override: str | None = None
    instrumentation_mode: str = ""

    def __post_init__(self) -> None:
        if self.launch_cooperative_grid:
            raise NotImplementedError("anygpu cannot promise that all programs of a grid run at once")

    def hash(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()


class Backend(BaseBackend):  # type: ignore[misc]
    binary_ext = NAME

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return bool(target.backend == NAME)

    def hash(self) -> str:
        return hashlib.sha256(Path(__file__).read_bytes()).hexdigest()

    def parse_options(self, options: Mapping[str, Any]) -> Options:
        names = (field.name for field in dataclasses.fields(Options))
        return Options(**{name: options[name] for name in names if options.get(name) is not None})

    def add_stages(self, stages: dict[str, Any], options: Options, language: object = None) -> None:
        if getattr(language, "name", "TRITON") != "TRITON":
            raise NotImplementedError("anygpu runs Triton's kernels, but not Gluon's")
        stages["ttir"] = _simplify
        stages[NAME] = _print

    def load_dialects(self, context: object) -> None:
        pass

    def get_module_map(self) -> dict[str, ModuleType]:
        from triton.language.extra.cuda import libdevice  # it only names the functions

        return {"triton.language.extra.libdevice": libdevice}

    def get_codegen_implementation(self, options: Options) -> dict[str, Callable[..., Any]]:
        return {"min_dot_size": lambda left, right: (1, 1, 1)}

    def pack_metadata(self, metadata: Any) -> int:
        return int(metadata.num_warps)


def _simplify(module: Any, metadata: dict[str, Any]) -> Any:
    manager = ir.pass_manager(module.context)
    passes.common.add_inliner(manager)
    if hasattr(passes.ttir, "add_rewrite_tensor_pointer"):  # later front ends do it themselves
        passes.ttir.add_rewrite_tensor_pointer(manager)
    passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
    passes.common.add_canonicalizer(manager)
    passes.ttir.add_combine(manager)
    passes.ttir.add_reorder_broadcast(manager)
    passes.common.add_cse(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "simplify")
    return module


def _print(module: Any, metadata: dict[str, Any]) -> bytes:
    import torch

    text = str(module)
    torch.ops.anygpu.load_triton(text)  # so that what is not covered fails to compile
    metadata.update(name=module.get_entry_func_name(), shared=_NOMINAL_SHARED_BYTES)
    return text.encode()
