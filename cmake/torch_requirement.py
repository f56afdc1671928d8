"""Which PyTorch a build is for. scikit-build-core asks for its requirement, and CMake for its folder."""

import os
import sys
import sysconfig
from collections.abc import Mapping
from importlib.metadata import Distribution, distributions
from typing import Any

SUPPORTED = "torch>=2.11,<2.17"
OTHERS = ["numpy", "safetensors>=0.7", "tqdm"]


def _installed() -> Distribution | None:
    """pip hides the environment from its builds, but its PyTorch is the one that the user wants."""
    return next(iter(distributions(name="torch", path=[*sys.path, sysconfig.get_path("purelib")])), None)


def _is_native() -> bool:
    """pyproject.toml has the same words for no."""
    word = os.environ.get("ANYGPU_NATIVE", "").strip().lower()
    if word in ("0", "false", "no", "off", "f", "n"):
        return False
    if word not in ("", "1", "true", "yes", "on", "t", "y"):
        sys.exit(f"ANYGPU_NATIVE is '{word}', but it takes 1, true, yes or on, or else 0, false, no or off")
    return True


def get_requires_for_dynamic_metadata(settings: Mapping[str, Any]) -> list[str]:
    return [SUPPORTED] if _is_native() and _installed() is None else []


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, list[str]]:
    torch = _installed()
    if torch is None or not _is_native():
        return {"dependencies": ["torch>=2.11", *OTHERS]}
    from packaging.requirements import Requirement

    if not Requirement(SUPPORTED).specifier.contains(torch.version, prereleases=True):
        sys.exit(f"torch-anygpu builds for {SUPPORTED}, but {torch.version} is installed.")
    major, minor = torch.version.split(".")[:2]
    return {"dependencies": [f"torch=={major}.{minor}.*", *OTHERS]}


if __name__ == "__main__":
    found = _installed() or sys.exit("PyTorch is not installed.")
    print(found.locate_file("torch"))
