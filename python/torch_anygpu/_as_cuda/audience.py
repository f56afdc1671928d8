"""Which modules are told that anygpu is CUDA.

Code that knows only CUDA must be, or it would keep to the CPU. PyTorch and the integrated libraries must not:
they have a path for anygpu, and theirs for CUDA needs the real one.
"""

import functools
import re
import sys
from pathlib import Path

from torch_anygpu import _choice, _integrations

_BELOW_THE_NAMES = {"torch", "triton", "torch_anygpu"}
_KNOW_ANYGPU = _BELOW_THE_NAMES | (set(_integrations.FILE_OF_LIBRARY) if _integrations.are_on() else set())
_NATIVE_SUFFIXES = {".so", ".pyd", ".dll", ".dylib", ".cu"}
_IMPORTS_CUDA = re.compile(rb"^\s*(?:import|from) (?:triton|cupy|pycuda)\b", re.MULTILINE)

# Under `run`. Otherwise only the libraries that have asked for CUDA, and were admitted, are told.
is_whole_program = False
invited: set[str] = set()
_admitted: set[str] = set()


def is_told(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _admitted or (is_whole_program and package not in _KNOW_ANYGPU)


def type_seen_by(module: str) -> str | None:
    """The type of both anygpu's devices and CUDA's, or None where they keep their own."""
    if module.partition(".")[0] in _BELOW_THE_NAMES:
        return None
    # ComfyUI names a plug-in's module by its path. Those are written for any device that ComfyUI hands them,
    # and look for "cuda" before they call Triton or an extension.
    return "cuda" if is_told(module) and "custom_nodes" not in module else "anygpu"


def admit(module: str) -> None:
    """`module` has asked whether there is CUDA."""
    package = module.partition(".")[0]
    is_welcome = package in invited or (
        _choice.asked_for and package not in _KNOW_ANYGPU and _is_plain_library(package)
    )
    if is_welcome and _choice.is_preferred():
        _admitted.add(package)


@functools.cache
def _is_plain_library(package: str) -> bool:
    """Whether it is installed, unlike the user's own code, and has no way to a GPU but PyTorch's."""
    module = sys.modules.get(package)
    roots = [Path(path) for path in getattr(module, "__path__", [getattr(module, "__file__", None)]) if path]
    if package == "__main__" or not any(any(root.parent.glob("*.dist-info")) for root in roots):
        return False
    files = (file for root in roots for file in (root, *root.rglob("*")) if file.is_file())
    return not any(
        file.suffix in _NATIVE_SUFFIXES or (file.suffix == ".py" and _IMPORTS_CUDA.search(file.read_bytes()))
        for file in files
    )
