"""Try the ways to install as a user of Debian 12 would, in plain venvs with PyPI's PyTorch.

The package comes only from the wheel that `make test-install` builds, or from this clone's last commit.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OLD_TORCH, TORCH, UNBUILT_TORCH = "2.11", "2.14", "2.12"
DEBIAN_PACKAGES = ["libvulkan1", "libvulkan-dev", "spirv-headers", "mesa-vulkan-drivers"]
TRAIN = """
import sys
import torch
import torch_anygpu
if torch.cuda.is_available():  # elsewhere `import torch` must be enough
    torch_anygpu.enable()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).to("anygpu")
optimizer, x = torch.optim.Adam(model.parameters(), 0.03), torch.randn(64, 4).to("anygpu")
for _ in range(200):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(x), x.sum(1, True).sin())
    loss.backward()
    optimizer.step()
assert loss.item() < 0.05, loss
torch_anygpu.export_web(model, (x,), sys.argv[1])
"""


def run(*command: str | Path, **variables: str) -> str:
    environment = os.environ | {"ANYGPU_STRICT": "1"} | variables
    done = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode != 0:
        sys.exit(f"{done.stdout}\nThis failed: {' '.join(map(str, command))}")
    return done.stdout


def unpack_debian_packages() -> dict[str, str]:
    """Unpacks what the system lacks, without changing the system. Returns the variables that find it."""
    root = Path("debian").absolute()
    plan = run(
        "apt-get", "--simulate", "--no-upgrade", "--no-install-recommends", "install", *DEBIAN_PACKAGES
    )
    if not root.exists():
        if missing := re.findall(r"^Inst (\S+) \(", plan, re.MULTILINE):
            run("apt-get", "download", *missing)
        for package in Path().glob("*.deb"):
            run("dpkg-deb", "--extract", package, root)
            package.unlink()
    variables = {"LD_LIBRARY_PATH": f"{root}/usr/lib/x86_64-linux-gnu", "CMAKE_PREFIX_PATH": f"{root}/usr"}
    for description in root.glob("usr/share/vulkan/icd.d/lvp_icd*.json"):
        description.write_text(description.read_text().replace('"/usr/', f'"{root}/usr/'))
        variables["VK_DRIVER_FILES"] = str(description)
    return variables


class Venv:
    """One with this version of PyTorch, and without the package."""

    def __init__(self, torch: str) -> None:
        self.folder = Path(f"torch-{torch}").absolute()
        if not self.folder.exists():
            run(sys.executable, "-m", "venv", self.folder)
            # So that a venv that is kept can be used by hand.
            with (self.folder / "bin/activate").open("a") as script:
                for name in filter(os.getenv, ["LD_LIBRARY_PATH", "VK_DRIVER_FILES"]):
                    print(f"export {name}={shlex.quote(os.environ[name])}", file=script)
        self.pip("uninstall", "--yes", "torch-anygpu")
        self.pip("install", "--no-compile", f"torch=={torch}.*")

    def python(self, *arguments: str | Path, **variables: str) -> str:
        return run(self.folder / "bin/python", *arguments, **variables)

    def pip(self, *arguments: str | Path, **variables: str) -> str:
        return self.python("-m", "pip", *arguments, **variables)

    def install(self, *arguments: str | Path, **variables: str) -> None:
        before = set(self.pip("freeze").splitlines())
        self.pip("install", *arguments, **variables)
        if replaced := before - set(self.pip("freeze").splitlines()):
            sys.exit(f"pip replaced {', '.join(sorted(replaced))}")

    def install_wheel(self, *options: str) -> None:
        wheels = ROOT / f"dist/torch-{OLD_TORCH}-{TORCH}"
        if not any(wheels.glob("*.whl")):
            sys.exit(f'There is no wheel. Run: make wheel TORCH="{OLD_TORCH} {TORCH}"')
        self.pip("download", "--dest", "others", "numpy", "safetensors", "tqdm")
        self.install(*options, "--no-index", "--find-links", wheels, "--find-links", "others", "torch-anygpu")

    def train(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            self.python("-c", TRAIN, Path(folder, "site"))
        return self.python("-m", "torch_anygpu", "info")


def without_library() -> str:
    venv = Venv(TORCH)
    venv.install(f"git+{ROOT.as_uri()}", ANYGPU_NATIVE="0")
    return venv.python("-m", "torch_anygpu", "check", "--device", "cpu")


def source() -> str:
    venv = Venv(TORCH)
    venv.install(f"git+{ROOT.as_uri()}")
    return venv.train()


def other_torch() -> str:
    venv = Venv(UNBUILT_TORCH)
    venv.install_wheel("--no-deps")
    warning = venv.python("-c", "import torch; assert torch.ones(2).sum() == 2")
    if warning.count(f"built for PyTorch {OLD_TORCH}, {TORCH}") != 1:
        sys.exit(f"Expected one message under another PyTorch, not:\n{warning}")
    return warning


def libtorch() -> str:
    venv = Venv(TORCH)
    venv.install_wheel()
    prefix = venv.python("-c", "import torch_anygpu; print(torch_anygpu.__path__[0])").strip()
    run("cmake", "-S", ROOT / "examples/libtorch", "-B", "libtorch", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "libtorch")
    return run("libtorch/train")


def wheel() -> str:
    reports = []
    for version in OLD_TORCH, TORCH:
        venv = Venv(version)
        venv.install_wheel()
        reports.append(venv.train())
    return "\n".join(reports)


# The wheel is last, so that the venvs that are kept have it.
WAYS: dict[str, Callable[[], str]] = {
    way.__name__.replace("_", "-"): way for way in (without_library, source, other_torch, libtorch, wheel)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--ways", nargs="+", choices=WAYS, default=WAYS, help="only source builds the library"
    )
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the venvs there, and reuse them")
    options = parser.parse_args()
    os.environ.pop("PYTHONPATH", None)  # which could hide the installed package
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        os.environ.update(unpack_debian_packages())
        for way in options.ways:
            print(f"{way} works:\n{WAYS[way]()}", flush=True)


if __name__ == "__main__":
    main()
