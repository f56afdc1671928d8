"""How integrations are applied, on libraries made for the purpose. tests/libraries has the real ones."""

import importlib
import sys
import textwrap
import uuid

import pytest

from torch_anygpu._patching import PATCHES, around, briefly, extend, replace


@pytest.fixture
def library(tmp_path, monkeypatch):
    """The name of a package whose `choose` is defined in `devices`, and imported by name into `user`."""
    name = f"library_{uuid.uuid4().hex}"
    files = {
        "__init__": "",
        "devices": "def choose(preferred=None):\n    return 'cpu'",
        "user": "from .devices import choose",
    }
    (tmp_path / name).mkdir()
    for file, text in files.items():
        (tmp_path / name / f"{file}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    return name


def loudly(original, preferred=None):
    return original(preferred).upper()


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_function_is_wrapped_wherever_it_was_imported(library, is_loaded):
    if is_loaded:
        importlib.import_module(f"{library}.user")
    around(f"{library}.devices", "choose", "preferred")(loudly)
    assert (library in sys.modules) == is_loaded
    assert importlib.import_module(f"{library}.user").choose() == "CPU"


@pytest.mark.parametrize(
    "place",
    [("gone", "choose"), ("devices", "gone"), ("devices", "Gone.choose"), ("devices", "choose", "gone")],
)
def test_a_place_that_has_moved_is_reported_once_and_left(library, place):
    with pytest.warns(UserWarning, match=f"This release of {library} has no") as warned:
        for _ in range(2):
            around(f"{library}.{place[0]}", *place[1:])(loudly)
        assert importlib.import_module(f"{library}.user").choose() == "cpu"
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("change", "function", "why"),
    [
        (around, lambda original: "", "too many positional arguments"),
        (around, lambda original, preferred, gone: "", "missing a required argument"),
        (extend, lambda registry: registry.add("anygpu"), "no attribute 'add'"),
        (replace, lambda original: original.gone, "no attribute 'gone'"),
    ],
)
def test_a_place_that_has_changed_is_reported_and_listed(library, change, function, why):
    change(f"{library}.devices", "choose")(function)
    assert PATCHES[-1].state == "waiting"
    with pytest.warns(UserWarning, match=f"no {library}.devices.choose as .*{why}"):
        assert importlib.import_module(f"{library}.user").choose() == "cpu"
    assert [patch.state for patch in PATCHES if patch.package == library] == ["moved"]


def test_a_brief_patch_is_undone_and_guarded(library):
    devices = importlib.import_module(f"{library}.devices")
    with pytest.raises(KeyError, match="CPU"), briefly(__name__, devices.__name__, "choose")(loudly):
        raise KeyError(devices.choose())
    assert devices.choose() == "cpu"
    with pytest.warns(UserWarning, match="has no"), briefly(__name__, devices.__name__, "gone")(loudly):
        assert not hasattr(devices, "gone")


@pytest.fixture
def peft(tmp_path):
    """A path with a package that imports torch halfway through the module that gets wrapped."""
    (tmp_path / "peft/utils").mkdir(parents=True)
    (tmp_path / "peft/__init__.py").write_text("__version__ = '1'\nfrom .utils.other import infer_device")
    (tmp_path / "peft/utils/other.py").write_text("import torch\ndef infer_device():\n    return 'unchanged'")
    return ":".join([str(tmp_path), *sys.path])


ASK = "import peft, torch_anygpu; torch_anygpu.enable(); print(peft.infer_device())"


@pytest.mark.parametrize(("switch", "answer"), [("", "anygpu"), ("off", "unchanged")])
def test_the_switch(run_python, peft, switch, answer):
    assert run_python("-c", ASK, PYTHONPATH=peft, ANYGPU_INTEGRATIONS=switch).stdout == f"{answer}\n"


def test_info_lists_them(run_python):
    assert "transformers (" in run_python("-m", "torch_anygpu", "info").stdout
    assert "integrations: off" in run_python("-m", "torch_anygpu", "info", ANYGPU_INTEGRATIONS="0").stdout


def test_a_script_for_the_cpu_stays_there(run_python, tmp_path):
    (tmp_path / "kernels.py").write_text("")
    script = """
        import torch, kernels
        rows = torch.utils.data.DataLoader(torch.ones(4, 2), 2, pin_memory=True)
        model = torch.nn.DataParallel(torch.nn.Linear(2, 1))
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        torch.distributed.barrier()
        assert not torch.anygpu.is_initialized()
        for x in rows:
            (model(x) - x).sum().backward()
        assert torch.anygpu.is_initialized() != torch.anygpu.get_device_properties().is_software
        assert model(x.to("anygpu")).device.type == "anygpu"
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    assert "torch-anygpu" not in run_python(tmp_path / "script.py", CUDA_VISIBLE_DEVICES="").stderr


def test_the_environments_older_transformers_gives_no_warning(run_python):
    assert "knows it" not in run_python("-c", "import torch, transformers.modeling_utils").stderr
