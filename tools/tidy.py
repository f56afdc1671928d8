"""Run clang-tidy on every C++ file of a build: `python tools/tidy.py BUILD_DIRECTORY`."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def tidy(entry: dict[str, str]) -> bool:
    # clang cannot read GCC's precompiled header, so it gets the plain one.
    command = re.sub(r" -Winvalid-pch -include \S+", " -include torch/aten.h", entry["command"])
    flags = shlex.split(command[: command.index(" -o ")])[1:]
    done = subprocess.run(
        ["clang-tidy", "--quiet", entry["file"], "--", *flags], capture_output=True, text=True
    )
    if done.returncode != 0:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    entries = json.loads(Path(sys.argv[1], "compile_commands.json").read_text())
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = list(pool.map(tidy, [entry for entry in entries if entry["file"].endswith(".cpp")]))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} files are clean")
    sys.exit(not all(clean))


if __name__ == "__main__":
    main()
