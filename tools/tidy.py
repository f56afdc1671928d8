"""Run clang-tidy on every C++ file of a build: `python tools/tidy.py BUILD_DIRECTORY`."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

GCC_HEADER = re.compile(r" -Winvalid-pch -include \S+")


def flags_of(entry: dict[str, str]) -> list[str]:
    command = GCC_HEADER.sub("", entry["command"])
    return shlex.split(command[: command.index(" -o ")])[1:]


def uses_aten(entry: dict[str, str]) -> bool:
    return "-DANYGPU_BUILDING" in entry["command"]


def apart(entry: dict[str, str]) -> list[dict[str, str]]:
    """Some checks skip included files, so those that the build joins are taken singly where it is cheap."""
    if uses_aten(entry) or Path(entry["file"]).parent.name != "Unity":
        return [entry]
    joined = re.findall(r'#include "(.+)"', Path(entry["file"]).read_text())
    return [entry | {"file": file} for file in joined]


def precompile(entry: dict[str, str], header: Path) -> None:
    """clang cannot read GCC's precompiled header, and parsing ATen would be half of each file's time."""
    options = ["-w", "-c", "-x", "c++-header", "-fpch-instantiate-templates"]
    subprocess.run(["clang++", *flags_of(entry), *options, "src/torch/aten.h", "-o", header], check=True)


def tidy(entry: dict[str, str], header: Path) -> bool:
    flags = flags_of(entry) + (["-include-pch", str(header)] if uses_aten(entry) else [])
    done = subprocess.run(
        ["clang-tidy", "--quiet", "--config-file=.clang-tidy", entry["file"], "--", *flags],
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    entries = json.loads(Path(sys.argv[1], "compile_commands.json").read_text())
    entries = [one for entry in entries if "cmake_pch" not in entry["file"] for one in apart(entry)]
    header = Path(sys.argv[1], "tidy.pch")
    precompile(next(entry for entry in entries if uses_aten(entry)), header)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = list(pool.map(lambda entry: tidy(entry, header), entries))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} files are clean")
    sys.exit(not all(clean))


if __name__ == "__main__":
    main()
