import itertools
import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from parity import DEVICE
from systems import hides_drivers
from test_verify import FAULTS, planted

import torch_anygpu
from torch_anygpu import _check, _info
from torch_anygpu._cases import all_cases


@pytest.mark.slow
def test_check_passes_on_this_machine(run_python):
    report = json.loads(run_python("-m", "torch_anygpu", "check", "--json", "--device", DEVICE).stdout)
    assert report["failures"] == report["unsupported"] == []
    assert report["passed"] >= 1500 and report["gpu"] == torch.anygpu.get_device_name()


def test_check_puts_failures_first_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(_check, "all_cases", lambda: itertools.islice(all_cases(), 29))
    with planted(*FAULTS["pow of the base's size"][:2]):
        assert _check.main(DEVICE, as_json=False) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "FAILED founding faults: pow of negative numbers and zero"
    assert lines[2:5] == ["  input: -2.0; -0.5", "  expected: nan", "  actual: 0.7071067690849304"]
    assert lines[-1].startswith("2 failed, 0 unsupported, 27 passed")


@pytest.mark.parametrize(
    "device", ["anygpu:15", "mps" if not torch.mps.is_available() else "xpu", "nonsense"]
)
def test_check_names_a_device_that_it_cannot_use(run_python, device):
    done = run_python("-m", "torch_anygpu", "check", "--device", device, status=2)
    assert f"cannot use the device '{device}'" in done.stderr and "Traceback" not in done.stderr


@hides_drivers
def test_info_lists_devices_or_says_what_to_install(run_python):
    text = run_python("-m", "torch_anygpu", "info", ANYGPU_DISABLE=" Int64 ,Matrices").stdout
    assert f"PyTorch: {torch.__version__}" in text and f"anygpu:0: {torch.anygpu.get_device_name()}" in text
    assert "vectors" in text and "int64" not in text
    text = run_python("-m", "torch_anygpu", "info", VK_DRIVER_FILES="none.json", status=1).stdout
    assert "found no GPU" in text and "On this system: unset VK_DRIVER_FILES" in text


@pytest.mark.parametrize(
    ("system", "release", "words"),
    [
        ("win32", {}, "latest graphics driver"),
        ("darwin", {}, "MoltenVK"),
        ("linux", {"ID": "linuxmint", "ID_LIKE": "ubuntu debian"}, "apt install"),
        ("linux", {"ID": "fedora"}, "dnf install"),
        ("linux", {"ID": "nixos"}, "Mesa's Vulkan drivers"),
    ],
)
def test_what_to_install_depends_on_the_system(monkeypatch, system, release, words):
    monkeypatch.setattr(_info, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(_info.platform, "freedesktop_os_release", lambda: release)
    assert words in _info._advice()


@pytest.fixture
def package(tmp_path):
    return Path(shutil.copytree(torch_anygpu.__path__[0], tmp_path / "torch_anygpu"))


def path_with(package):
    return os.pathsep.join([str(package.parent), *sys.path])


def test_diagnosis_needs_no_native_library(run_python, package):
    (package / torch_anygpu._LIBRARY.name).unlink()
    code = "import torch, torch_anygpu\nwith torch_anygpu.verify(): print(hasattr(torch, 'anygpu'))"
    done = run_python("-c", code, PYTHONPATH=path_with(package))
    assert (done.stdout, done.stderr) == ("False\n", "")
    run_python("-m", "torch_anygpu", "check", "--device", "cpu", PYTHONPATH=path_with(package))
    assert (
        "without its native"
        in run_python("-m", "torch_anygpu", "info", PYTHONPATH=path_with(package), status=1).stdout
    )


def test_a_wheel_for_several_versions_loads_the_library_for_this_pytorch(run_python, package):
    folder = package / f"torch-{(package / 'torch_version.txt').read_text()}"
    folder.mkdir()
    for name in torch_anygpu._LIBRARY.name, "torch_version.txt":
        (package / name).rename(folder / name)
        (package / name).write_text("2.1")
    code = "import torch, torch_anygpu; torch_anygpu.enable(); print(*torch.ops.loaded_libraries)"
    assert str(folder) in run_python("-c", code, PYTHONPATH=path_with(package)).stdout


def test_another_pytorch_gets_one_message_and_still_works(run_python, package):
    (package / "torch_version.txt").write_text("2.1")
    code = """
import torch, torch_anygpu, pytest
assert torch.ones(2).sum() == 2
print(pytest.raises(RuntimeError, torch_anygpu.enable).value)
"""
    done = run_python("-c", code, PYTHONPATH=path_with(package))
    assert "Install torch==2.1.*" in done.stdout
    assert done.stderr.count("built for PyTorch 2.1,") == (not torch.cuda.is_available())
