"""Unpack what a build needs of PyTorch's wheels, which is mostly their headers and two libraries."""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

from torch_requirement import VERSIONS

NEEDED = [
    "*/METADATA",
    "torch/include/*",
    "torch/share/cmake/*",
    "torch/lib/*torch_cpu.*",
    "torch/lib/*c10.*",
]


def fetch(version: str, folder: Path, pip_options: list[str]) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch]
        subprocess.run(
            [sys.executable, "-m", "pip", *download, *pip_options, f"torch=={version}.*"], check=True
        )
        unpacked = Path(scratch, version)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            names = [name for name in wheel.namelist() if any(fnmatch(name, one) for one in NEEDED)]
            wheel.extractall(unpacked, names)
        unpacked.rename(folder / version)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pip.")
    parser.add_argument("folder", type=Path, help="gets a folder for each version")
    parser.add_argument("--versions", nargs="+", choices=VERSIONS, default=VERSIONS)
    options, pip_options = parser.parse_known_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for version in options.versions:
        if not (options.folder / version).exists():
            fetch(version, options.folder, pip_options)


if __name__ == "__main__":
    main()
