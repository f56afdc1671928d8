"""The command line: python -m torch_anygpu."""

import argparse
import sys
from pathlib import Path

from tqdm import tqdm

import torch_anygpu
from torch_anygpu import _check, _info
from torch_anygpu._cases import all_cases


def web_check(directory: Path) -> int:
    from torch_anygpu._web.parity import write_page

    torch_anygpu.enable()
    count = write_page(
        directory, tqdm(list(all_cases()), "recording", unit="check", leave=False, disable=None)
    )
    print(f"Wrote {count} checks. Serve the folder with: python -m http.server --directory {directory}")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_anygpu", description="Diagnose a GPU for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list devices, features and versions")
    check = commands.add_parser("check", help="test a device against the CPU")
    check.add_argument(
        "--device", help="such as anygpu:1, cuda, mps or xpu; by default, PyTorch's accelerator"
    )
    check.add_argument("--json", action="store_true", help="print the result as JSON")
    page = commands.add_parser("web-check", help="write a page that tests the visitor's GPU on WebGPU")
    page.add_argument("directory", type=Path, metavar="DIR")
    options = parser.parse_args()
    try:
        if options.command == "check":
            return _check.main(options.device, options.json)
        return _info.main() if options.command == "info" else web_check(options.directory)
    except (RuntimeError, ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
