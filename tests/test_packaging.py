"""Which PyTorch a build finds, and which a wheel asks pip for."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement


def plant_torch(folder, version="2.14.1"):
    metadata = folder / f"torch-{version}.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    return folder / "torch"


@pytest.fixture
def requirement_for(pytestconfig, tmp_path, monkeypatch):
    metadata = runpy.run_path(pytestconfig.rootpath / "cmake/torch_requirement.py")["dynamic_metadata"]
    monkeypatch.setenv("ANYGPU_TORCH_PATH", str(tmp_path / "*"))

    def requirement(*versions):
        for version in versions:
            plant_torch(tmp_path / version, version)
        return Requirement(metadata({}, {})["dependencies"][0])

    return requirement


@pytest.mark.parametrize("minors", [[11], [11, 14], [12, 13], [11, 12, 13, 14, 15, 16]])
def test_a_wheel_accepts_every_build_of_the_versions_that_it_serves_and_no_other(requirement_for, minors):
    accepted = requirement_for(*(f"2.{minor}.1" for minor in minors)).specifier
    for build in "0", "1", "0+cpu", "1+rocm7.2", "0+xpu":
        assert [minor for minor in range(9, 19) if f"2.{minor}.{build}" in accepted] == minors


@pytest.mark.parametrize(
    "versions, message", [([], "no PyTorch is there"), (["2.10.0"], "builds for torch>=2.11")]
)
def test_a_build_names_a_missing_or_unsupported_pytorch(requirement_for, versions, message):
    with pytest.raises(SystemExit, match=message):
        requirement_for(*versions)


@pytest.fixture
def folder_for_cmake(pytestconfig):
    def ask(python, **variables):
        script = pytestconfig.rootpath / "cmake/torch_requirement.py"
        environment = os.environ | {"PYTHONPATH": ""} | variables
        done = subprocess.run([python, script], env=environment, capture_output=True)
        return Path(done.stdout.decode()) if done.returncode == 0 else done.stderr.decode(errors="replace")

    return ask


@pytest.mark.parametrize("name", ["Zoë Smith", "张", "work [old]"])
def test_cmake_is_told_any_folder_in_utf8(folder_for_cmake, tmp_path, name):
    torch = plant_torch(tmp_path / name)
    # Windows' Python writes to a pipe in the system's code page, and cmd keeps the space before `&&`.
    variables = {"PYTHONIOENCODING": "cp1252", "ANYGPU_TORCH_PATH": f"{torch.parent} "}
    assert folder_for_cmake(sys.executable, **variables) == torch


@pytest.mark.parametrize("sees_users_folder", [True, False])
def test_a_build_finds_a_pytorch_in_the_users_folder(folder_for_cmake, tmp_path, sees_users_folder):
    venv.create(tmp_path / "venv", system_site_packages=sees_users_folder, symlinks=os.name != "nt")
    python = Path(sysconfig.get_path("scripts", "venv", {"base": tmp_path / "venv"}), "python")
    variables = {"PYTHONUSERBASE": str(tmp_path / "user"), "PYTHONNOUSERSITE": "1"}  # pip sets the second
    code = "import site; print(site.getusersitepackages())"
    users = subprocess.check_output([python, "-c", code], env=os.environ | variables, text=True)
    torch = plant_torch(Path(users.strip()))
    # As pip does, this takes the system's folder off the path.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.path = [x for x in sys.path if 'site-p' not in x]"
    )
    found = folder_for_cmake(python, PYTHONPATH=str(tmp_path), **variables)
    assert found == torch if sees_users_folder else "PyTorch is not installed" in found


@pytest.mark.skipif(os.name == "nt" or not shutil.which("make"), reason="needs make and a shell script")
def test_make_finds_conda_in_a_folder_with_a_space(pytestconfig, tmp_path):
    conda = tmp_path / "Zoë Smith/conda"
    conda.parent.mkdir()
    conda.touch(0o755)
    command = [shutil.which("make"), "--dry-run", "--always-make", "build/actionlint/environment.yml"]
    for variables in {"PATH": str(conda.parent)}, {"PATH": str(tmp_path), "CONDA_EXE": str(conda)}:
        done = subprocess.run(command, cwd=pytestconfig.rootpath, env=variables, capture_output=True)
        assert f'"{conda}" env create' in done.stdout.decode()


def test_the_stand_in_for_the_library_in_wine_still_lets_the_device_register(run_python):
    code = "import runpy, torch; runpy.run_path('tools/platforms/without_library.py'); "
    code += "import torch_anygpu._packed; torch.anygpu.get_device_name()"
    run_python("-c", code, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
