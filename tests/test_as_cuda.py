from pathlib import Path

import torch

RUN = ("-m", "torch_anygpu", "run")


def test_a_script_for_cuda_runs_unedited(run_python):
    done = run_python(*RUN, Path(__file__).with_name("cuda_script.py"), "-m", "--help", "a b")
    assert done.stdout.endswith("18 ['-m', '--help', 'a b']\n")


def test_a_script_is_run_as_python_would(run_python, tmp_path):
    (tmp_path / "beside.py").write_text("import sys\nprint(__name__, sys.argv[1:])")
    (tmp_path / "script.py").write_text("import beside\nraise SystemExit(7)")
    assert run_python(*RUN, tmp_path / "script.py", "-x", status=7).stdout == "beside ['-x']\n"
    assert run_python(*RUN, "-m", "calendar", "2000", "2").stdout.split()[:2] == ["February", "2000"]
    assert "missing.py" in run_python(*RUN, "missing.py", status=2).stderr


def test_one_call_does_the_same(run_python):
    code = """
import torch, torch_anygpu
from torch import zeros
from torch.cuda import is_available
early = torch.device("cuda:0")
ask = torch.compile(lambda x: x + x.is_cuda + torch.cuda.is_available(), backend="eager", fullgraph=True)
torch_anygpu.enable(as_cuda=True)
torch_anygpu.enable(as_cuda=True)
assert zeros(1, device=early).device == early and ask(zeros(1, device=early)).item() == 2
print(is_available(), zeros(1, device="cuda").device)
"""
    assert run_python("-c", code).stdout == "True cuda:0\n"


def test_it_is_off_by_default():
    assert torch.device("anygpu") != torch.device("cuda") and torch.device("anygpu").type == "anygpu"
    assert (
        not torch.ones(1, device="anygpu").is_cuda and torch.cuda.synchronize is not torch.anygpu.synchronize
    )
