"""Which PyTorch a build is for. scikit-build-core asks for its requirement, and CMake for its folders."""

import glob
import os
import site
import sys
import sysconfig
from collections.abc import Mapping
from importlib.metadata import Distribution, distributions
from typing import Any

MINORS = range(11, 17)
VERSIONS = [f"2.{minor}" for minor in MINORS]
OTHERS = ["numpy", "safetensors>=0.7", "tqdm"]


def _requirement(minors: list[int]) -> str:
    first, last = min(minors), max(minors)
    if first == last:
        return f"torch==2.{first}.*"
    gaps = (f",!=2.{minor}.*" for minor in range(first, last) if minor not in minors)
    return f"torch>=2.{first},<2.{last + 1}{''.join(gaps)}"


SUPPORTED = _requirement(list(MINORS))


def _site_folders() -> list[str]:
    """pip hides these from its builds, but their PyTorch is the one that the user wants."""
    # Python from the Microsoft Store installs into the user's folder, which a plain venv does not see.
    users = [site.getusersitepackages()] if sys.base_prefix in site.PREFIXES else []
    return [sysconfig.get_path("purelib"), *users, *site.getsitepackages()]


def _matches(pattern: str) -> list[str]:
    """The name of a folder can have brackets in it."""
    return [pattern] if os.path.isdir(pattern) else sorted(glob.glob(pattern))


def _torches() -> list[Distribution]:
    """Those in the folders that ANYGPU_TORCH_PATH lists or matches, or else the installed one."""
    if path := os.environ.get("ANYGPU_TORCH_PATH", "").strip():
        folders = [folder for pattern in path.split(os.pathsep) for folder in _matches(pattern)]
        found = list(distributions(name="torch", path=[os.path.abspath(folder) for folder in folders]))
        return found or sys.exit(f"ANYGPU_TORCH_PATH is '{path}', but no PyTorch is there.")
    return list(distributions(name="torch", path=[*sys.path, *_site_folders()]))[:1]


def _minor(torch: Distribution) -> int:
    major, minor = torch.version.split(".")[:2]
    if f"{major}.{minor}" not in VERSIONS:
        sys.exit(f"torch-anygpu builds for {SUPPORTED}, but found {torch.version}.")
    return int(minor)


def _is_native() -> bool:
    """pyproject.toml has the same words for no."""
    word = os.environ.get("ANYGPU_NATIVE", "").strip().lower()
    if word in ("0", "false", "no", "off", "f", "n"):
        return False
    if word not in ("", "1", "true", "yes", "on", "t", "y"):
        sys.exit(f"ANYGPU_NATIVE is '{word}', but it takes 1, true, yes or on, or else 0, false, no or off")
    return True


def get_requires_for_dynamic_metadata(settings: Mapping[str, Any]) -> list[str]:
    return [SUPPORTED] if _is_native() and not _torches() else []


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, list[str]]:
    minors = [_minor(torch) for torch in _torches()] if _is_native() else []
    return {"dependencies": [_requirement(minors) if minors else f"torch>={VERSIONS[0]}", *OTHERS]}


if __name__ == "__main__":
    torches = _torches() or sys.exit("PyTorch is not installed.")
    folders = ";".join(str(torch.locate_file("torch")).replace(os.sep, "/") for torch in torches)
    sys.stdout.buffer.write(os.fsencode(folders))  # UTF-8 on Windows, where `print` would use a code page
