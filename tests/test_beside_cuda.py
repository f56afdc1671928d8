import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a usable CUDA device")


def test_a_cuda_program_is_undisturbed(run_python):
    code = """
import torch, torch_anygpu
assert not hasattr(torch, "anygpu") and not torch.cuda.is_initialized()
assert torch.accelerator.current_accelerator().type == "cuda"
data = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randn(64, 1))
model = torch.nn.Linear(4, 1).cuda()
optimizer = torch.optim.Adam(model.parameters())
for x, y in torch.utils.data.DataLoader(data, 16, num_workers=2, pin_memory=True):
    assert x.is_pinned()
    torch.nn.functional.mse_loss(model(x.cuda(non_blocking=True)), y.cuda()).backward()
    optimizer.step()
torch.accelerator.synchronize()
assert torch.accelerator.memory_allocated() == torch.cuda.memory_allocated() > 0
print(model.weight.grad.device)
"""
    assert run_python("-c", code).stdout == "cuda:0\n"


def test_memory_that_cuda_pinned_counts_as_pinned(run_python):
    code = """
import torch, torch_anygpu
torch_anygpu.enable()
print(torch.empty(2, pin_memory=True).is_pinned())
"""
    assert run_python("-c", code).stdout == "True\n"


def test_checkpoints_go_to_cuda_and_back(run_python, tmp_path):
    from safetensors.torch import load_file, save_file

    state = {"x": torch.arange(6.0, device="anygpu").bfloat16()}
    torch.save(state, tmp_path / "a.pt")
    save_file(state, tmp_path / "a.safetensors")
    code = """
import sys, torch
from safetensors.torch import load_file, save_file
a = torch.load(sys.argv[1] + "/a.pt", map_location="cuda")
b = load_file(sys.argv[1] + "/a.safetensors", "cuda")
state = {"x": a["x"] + b["x"]}
assert state["x"].is_cuda
torch.save(state, sys.argv[1] + "/b.pt"), save_file(state, sys.argv[1] + "/b.safetensors")
"""
    run_python("-c", code, tmp_path)
    for x in (
        torch.load(tmp_path / "b.pt", "anygpu")["x"],
        load_file(tmp_path / "b.safetensors")["x"].to("anygpu"),
    ):
        assert torch.equal(x, state["x"] * 2)


def test_verify_raises_no_alarm_on_cuda(run_python):
    code = """
import torch, torch_anygpu
from torch import nn
torch.manual_seed(0)
layers = nn.Conv1d(8, 512, 3), nn.BatchNorm1d(512), nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True)
model, x = nn.Sequential(*layers).cuda(), torch.randn(4, 8, 18).cuda()
with torch_anygpu.verify(collect=True) as errors:
    for mixed in False, True:
        with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
            y = model(x)
        y.backward(torch.randn_like(y))
    x.round().unique(dim=0), x.round().unique_consecutive()
print(errors)
"""
    assert run_python("-c", code).stdout == "[]\n"
