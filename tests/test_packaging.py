"""Which PyTorch a wheel asks pip for."""

import runpy

import pytest
from packaging.requirements import Requirement


@pytest.fixture
def requirement_for(pytestconfig, tmp_path, monkeypatch):
    metadata = runpy.run_path(pytestconfig.rootpath / "cmake/torch_requirement.py")["dynamic_metadata"]
    monkeypatch.setenv("ANYGPU_TORCH_PATH", str(tmp_path / "*"))

    def requirement(*versions):
        for version in versions:
            folder = tmp_path / version / f"torch-{version}.dist-info"
            folder.mkdir(parents=True)
            (folder / "METADATA").write_text(f"Name: torch\nVersion: {version}\n")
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
