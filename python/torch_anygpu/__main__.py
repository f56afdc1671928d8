"""The command line: python -m torch_anygpu."""

import argparse
import runpy
import sys
from pathlib import Path

import torch_anygpu


def web_check(directory: Path) -> int:
    from tqdm import tqdm

    from torch_anygpu._cases import all_cases
    from torch_anygpu._web.parity import write_page

    torch_anygpu.enable()
    count = write_page(
        directory, tqdm(list(all_cases()), "recording", unit="check", leave=False, disable=None)
    )
    print(f"Wrote {count} checks. Serve the folder with: python -m http.server --directory {directory}")
    return 0


def run(program: list[str], is_module: bool) -> None:
    """As `python` would run it."""
    sys.argv = program
    if is_module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:
            sys.path[0] = str(Path(program[0]).resolve().parent)
        runpy.run_path(program[0], run_name="__main__")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_anygpu", description="Use any GPU from PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    info = commands.add_parser("info", help="list devices, features, integrations and versions")
    info.add_argument("--patches", action="store_true", help="list what is changed in other packages instead")
    check = commands.add_parser("check", help="test a device against the CPU")
    check.add_argument(
        "--device", help="such as anygpu:1, cuda, mps or xpu; by default, PyTorch's accelerator"
    )
    check.add_argument("--json", action="store_true", help="print the result as JSON")
    tune = commands.add_parser("tune", help="find the quickest kernels for this GPU, and keep the result")
    tune.add_argument("--device", default="anygpu", help="such as anygpu:1")
    tune.add_argument("--seconds", type=float, default=60, help="start nothing new after this long")
    tune.add_argument(
        "--only", default="", metavar="TEXT", help='the kinds whose names have it, such as "product"'
    )
    tune.add_argument("--forget", action="store_true", help="go back to the defaults instead")
    bench = commands.add_parser("bench", help="time workloads on a GPU, beside the CPU and other devices")
    bench.add_argument("--device", action="append", default=[], help="such as anygpu:1, or cuda:1 beside it")
    bench.add_argument("--seconds", type=float, default=60, help="about how long to run; by default, 60")
    bench.add_argument(
        "--only", default="", metavar="TEXT", help='the workloads whose names have it, such as "step"'
    )
    bench.add_argument("--json", action="store_true", help="print the result as JSON")
    page = commands.add_parser("web-check", help="write a page that tests the visitor's GPU on WebGPU")
    page.add_argument("directory", type=Path, metavar="DIR")
    script = commands.add_parser(
        "run",
        help="run a program written for CUDA on anygpu",
        usage="%(prog)s (SCRIPT | -m MODULE) [ARGS ...]",
    )
    script.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    script.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")
    options = parser.parse_args()
    try:
        if options.command == "check":
            from torch_anygpu import _check

            return _check.main(options.device, options.json)
        if options.command == "bench":
            from torch_anygpu._bench import command

            return command.main(options.device, options.seconds, options.only, options.json)
        if options.command == "info":
            from torch_anygpu import _info

            return _info.list_patches() if options.patches else _info.main()
        if options.command == "tune":
            from torch_anygpu import _tune

            return _tune.main(options.device, options.seconds, options.only, options.forget)
        if options.command == "web-check":
            return web_check(options.directory)
        if not options.program:
            script.error("name a script, or a module after -m")
        if not options.is_module:
            Path(options.program[0]).stat()
        torch_anygpu.enable(as_cuda=True)
    except (RuntimeError, ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    run(options.program, options.is_module)
    return 0


if __name__ == "__main__":
    sys.exit(main())
