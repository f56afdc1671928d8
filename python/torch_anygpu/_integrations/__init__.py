"""What libraries need in order to use anygpu. Each file is imported right after its library is."""

import importlib
from pathlib import Path
from types import ModuleType

import torch

from torch_anygpu._imports import after_import

FILE_OF_LIBRARY = {
    "accelerate": "accelerate",
    "bitsandbytes": "bitsandbytes",
    "diffusers": "diffusers",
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


def are_on() -> bool:
    return bool(torch.ops.anygpu.is_on("ANYGPU_INTEGRATIONS", True))


def install() -> None:
    for library in FILE_OF_LIBRARY:
        after_import(library, _integrate)


def _integrate(library: ModuleType) -> None:
    if _is_installed_package(library):
        importlib.import_module(f"{__name__}.{FILE_OF_LIBRARY[library.__name__]}")


def _is_installed_package(library: ModuleType) -> bool:
    """Many projects have a `kernels` or a `lightning` of their own."""
    return Path(library.__file__ or "").stem == "__init__" and hasattr(library, "__version__")
