"""What libraries need in order to use anygpu. Each file is imported right after its library is."""

import importlib
import re
import sys
from pathlib import Path
from types import ModuleType

import torch

from torch_anygpu._imports import after_import

FILE_OF_LIBRARY = {
    "accelerate": "accelerate",
    "bitsandbytes": "bitsandbytes",
    "diffusers": "diffusers",
    "gptqmodel": "gptqmodel",
    "kernels": "kernels",
    "lightning": "lightning",
    "lightning_fabric": "lightning",
    "peft": "peft",
    "pytorch_lightning": "lightning",
    "safetensors": "safetensors",
    "sentence_transformers": "sentence_transformers",
    "torchao": "torchao",
    "transformers": "transformers",
}
# These know only CUDA, and are known to work when it means anygpu. Others need `enable()` first.
ASKING_FOR_CUDA = ("stable_baselines3", "ultralytics", "whisper")


def are_on() -> bool:
    return bool(torch.ops.anygpu.is_on("ANYGPU_INTEGRATIONS", True))


def install() -> None:
    for library in (*FILE_OF_LIBRARY, *ASKING_FOR_CUDA):
        after_import(library, _integrate)
    after_import("comfy.cli_args", lambda _: importlib.import_module(f"{__name__}.comfyui"))
    after_import("liger_kernel", lambda _: importlib.import_module(f"{__name__}.liger"))


def is_before(library: str, *release: int) -> bool:
    """Whether `library` has been imported, in an earlier release than this one."""
    numbers = re.findall(r"\d+", getattr(sys.modules.get(library), "__version__", ""))
    return bool(numbers) and tuple(map(int, numbers)) < release


def _integrate(library: ModuleType) -> None:
    if not _is_installed_package(library):
        return
    from torch_anygpu import _as_cuda

    if library.__name__ in ASKING_FOR_CUDA:
        _as_cuda.offer(library.__name__)
    else:
        _as_cuda.offer()
        importlib.import_module(f"{__name__}.{FILE_OF_LIBRARY[library.__name__]}")


def _is_installed_package(library: ModuleType) -> bool:
    """Many projects have a `kernels` or a `lightning` of their own."""
    return Path(library.__file__ or "").stem == "__init__" and hasattr(library, "__version__")
