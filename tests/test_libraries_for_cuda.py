"""Libraries that know only CUDA, outside `run`. They are made here, with the habits of the real ones."""

import sys

import pytest

LIBRARY = """
import torch
__version__ = "1"

def choose():
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

def load():
    return torch.nn.Linear(2, 2).to(choose())

def predict(model):
    device = choose()
    with torch.autocast("cuda", enabled=device.type == "cuda"):
        y = model(torch.ones(2, device=device))
    torch.cuda.synchronize()
    return y.dtype, y.is_cuda, y.device == device, str(y.device), y.type(), torch.cuda.device_count() > 0
"""


@pytest.fixture
def variables(tmp_path, mock_loader):
    """For a process that has these libraries, no CUDA, and a GPU that is not a software one."""
    for name, more in {
        "site/whisper/__init__.py": "",
        "site/plain/__init__.py": "",
        "site/compiled/__init__.py": "",
        "site/compiled/inner/kernels.so": "",
        "site/tiled/__init__.py": "def fast():\n    import triton",
        "site/plain-1.dist-info/METADATA": "",
        "project/mine/__init__.py": "",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(LIBRARY + more if name.endswith(".py") else more)
    path = ":".join([str(tmp_path / "site"), str(tmp_path / "project"), *sys.path])
    return mock_loader | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "MOCK_GPUS": "discrete:1"}


def test_a_known_library_takes_the_device_and_others_do_after_enable(run_python, variables):
    code = """
import compiled, mine, plain, tiled, whisper
import torch, torch_anygpu
zeros = torch.zeros
assert plain.choose().type == "cpu" and torch.zeros is zeros
assert whisper.choose().type == "anygpu" and plain.choose().type == "cpu"
torch_anygpu.enable()
assert [library.choose().type for library in (compiled, tiled, mine)] == ["cpu"] * 3
for library in whisper, plain:
    model = library.load()
    assert library.predict(model) == (torch.float16, True, True, "cuda:0", "torch.cuda.HalfTensor", True)
x = model.weight
assert (x.device.type, str(x.device), x.type()) == ("anygpu", "anygpu:0", "torch.anygpu.FloatTensor")
assert not x.is_cuda and not torch.cuda.is_available()
ask = lambda x: (x + 1, x.is_cuda, x.device.type, torch.cuda.is_available())
assert torch.compile(ask, backend="eager", fullgraph=True)(x)[1:] == (False, "anygpu", False)
"""
    run_python("-c", code, **variables)


@pytest.mark.parametrize(
    ("start", "setting"),
    [("pass", {"MOCK_GPUS": "software:1"}), ("torch_anygpu.enable()", {"ANYGPU_INTEGRATIONS": "0"})],
)
def test_not_on_a_software_driver_nor_with_the_integrations_off(run_python, variables, start, setting):
    code = f"import whisper, torch_anygpu; {start}; print(whisper.choose())"
    assert run_python("-c", code, **variables | setting).stdout == "cpu\n"


def test_cudas_functions_take_the_device_of_a_tensor():
    import torch

    x = torch.ones(4, device="anygpu")
    assert torch.cuda.default_stream(x.device) == torch.anygpu.default_stream()
    assert torch.cuda.memory_allocated(device=x.device) == torch.anygpu.memory_allocated() > 0
    assert torch.cuda.get_device_name(x.device) == torch.anygpu.get_device_name()
    ask = torch.compile(lambda x: x + torch.cuda.is_available(), backend="eager", fullgraph=True)
    assert ask(x).tolist() == [1 + torch.cuda.is_available()] * 4
