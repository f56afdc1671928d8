"""Try each way to install, in a plain venv outside the checkout: python3 tools/check_install.py

It needs the Debian packages in docs/install.md, and downloads PyTorch. The git install takes the last commit.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH, OTHER_TORCH, UNBUILT_TORCH = "2.14", "2.11", "2.12"
TRAIN = """
import torch
torch.manual_seed(0)
import torch_anygpu
torch_anygpu.enable()
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).to("anygpu")
optimizer, x = torch.optim.Adam(model.parameters(), 0.03), torch.randn(64, 4).to("anygpu")
for _ in range(200):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(x), x.sum(1, True).sin())
    loss.backward()
    optimizer.step()
assert loss.item() < 0.05, loss
torch_anygpu.export_web(model, (x,), "site")
"""


def run(*command: str | Path, **variables: str) -> str:
    environment = os.environ | {"ANYGPU_STRICT": "1"} | variables
    done = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode != 0:
        sys.exit(f"{done.stdout}\nThis failed: {' '.join(map(str, command))}")
    return done.stdout


def index_of(wheel: Path) -> str:
    """The address of a new package index that holds only this wheel."""
    page = Path("index/torch-anygpu/index.html")
    page.parent.mkdir(parents=True)
    shutil.copy(wheel, page.parent)
    page.write_text(f'<!DOCTYPE html><a href="{wheel.name}">{wheel.name}</a>')
    return Path("index").absolute().as_uri()


def main() -> None:
    python, repository = Path("venv/bin/python").absolute(), f"git+{ROOT.as_uri()}"
    pip = (python, "-m", "pip")
    run(sys.executable, "-m", "venv", "venv")
    run("make", "-C", ROOT, "wheel", f"TORCH={OTHER_TORCH} {TORCH}")
    (wheel,) = (ROOT / f"dist/torch-{OTHER_TORCH}-{TORCH}").glob("*.whl")
    index = index_of(wheel)
    for version in OTHER_TORCH, TORCH:
        run(*pip, "uninstall", "--yes", "torch-anygpu")
        run(*pip, "install", f"torch=={version}.*", "numpy", "safetensors", "tqdm")
        # The index has no PyTorch, so this fails if pip wants another.
        run(*pip, "install", "--index-url", index, "torch-anygpu")
        run(python, "-c", TRAIN)
        print(f"The wheel trains:\n{run(python, '-m', 'torch_anygpu', 'info')}", flush=True)

    prefix = run(python, "-c", "import torch_anygpu; print(torch_anygpu.__path__[0])").strip()
    run("cmake", "-S", ROOT / "examples/libtorch", "-B", "libtorch", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "libtorch")
    print(f"The libtorch program trains:\n{run('libtorch/train')}", flush=True)

    run(*pip, "install", f"torch=={UNBUILT_TORCH}.*")
    warning = run(python, "-c", "import torch; assert torch.ones(2).sum() == 2")
    if warning.count(f"built for PyTorch {OTHER_TORCH}, {TORCH}") != 1:
        sys.exit(f"Expected one message under another PyTorch, not:\n{warning}")
    print(f"Under another PyTorch:\n{warning}", flush=True)

    run(*pip, "uninstall", "--yes", "torch-anygpu")
    run(*pip, "install", repository, ANYGPU_NATIVE="0")
    print(
        f"Without the native library:\n{run(python, '-m', 'torch_anygpu', 'check', '--device', 'cpu')}",
        flush=True,
    )

    run(*pip, "uninstall", "--yes", "torch-anygpu")
    run(*pip, "install", repository)
    run(python, "-c", TRAIN)
    print(f"The git install trains:\n{run(python, '-m', 'torch_anygpu', 'info')}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        main()
