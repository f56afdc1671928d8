"""A program in ComfyUI's shape, which makes the calls that ComfyUI 0.3 makes to find and fill a GPU."""

import pytest

FILES = {
    "comfy/cli_args.py": """
import argparse
parser = argparse.ArgumentParser()
for flag in ("cpu use-split-cross-attention use-quad-cross-attention use-pytorch-cross-attention "
             "disable-xformers disable-pinned-memory disable-async-offload").split():
    parser.add_argument(f"--{flag}", action="store_true")
for option in "--directml", "--async-offload":
    parser.add_argument(option, type=int)
args = parser.parse_args()
""",
    "comfy/model_management.py": """
import torch
from comfy.cli_args import args

def free_memory():
    stats = torch.cuda.memory_stats(device)
    cached = stats["reserved_bytes.all.current"] - stats["active_bytes.all.current"]
    return torch.cuda.mem_get_info(device)[0] + cached

def is_nvidia(): return bool(torch.version.cuda)
def is_amd(): return bool(torch.version.hip)
def pytorch_attention_enabled(): return args.use_pytorch_cross_attention
def pytorch_attention_flash_attention(): return pytorch_attention_enabled() and is_nvidia()

device = torch.device("cpu" if args.cpu else torch.cuda.current_device())
free_at_first = None if args.cpu else free_memory()
""",
    "custom_nodes/node.py": """
import torch
def sees(device): return device.type, torch.cuda.is_available(), torch.ones(1).cuda().device == device
""",
    "main.py": """
from comfy.cli_args import args
import runpy, torch
from comfy import model_management as manager

if args.cpu:
    assert not manager.pytorch_attention_enabled() and torch.cuda.synchronize != torch.anygpu.synchronize
    raise SystemExit
device = manager.device
assert device.type == "cuda" and 0 < manager.free_at_first <= 16 << 20
assert manager.pytorch_attention_flash_attention() and not manager.is_nvidia() and not manager.is_amd()
assert args.disable_pinned_memory and args.disable_async_offload
node = runpy.run_path(__file__.replace("main", "custom_nodes/node"), run_name="/here/custom_nodes/node")
assert node["sees"](device) == ("anygpu", True, True)

# 24 MiB of float8 weights stay on the host, and each is widened on the device when its turn comes.
weights = [torch.eye(1024).roll(1, 0).to(torch.float8_e4m3fn) for _ in range(24)]
x, side = torch.arange(1024.0, device=device), torch.cuda.Stream(device=device, priority=0)
assert manager.free_memory() < sum(weight.nbytes for weight in weights)
for weight in weights:
    assert torch.cuda.cudart().cudaHostRegister(weight.data_ptr(), weight.nbytes, 1) != 0
    side.wait_stream(torch.cuda.current_stream())
    with side:
        wide = torch.empty_like(weight, device=device).copy_(weight, non_blocking=True).to(x.dtype)
    torch.cuda.current_stream().wait_stream(side)
    x = torch.nn.functional.linear(x, wide)
assert torch.equal(x.cpu(), torch.arange(1024.0).roll(24))
try:
    torch.empty(32 << 20, device=device)
except torch.cuda.OutOfMemoryError:
    torch.cuda.empty_cache(), torch.cuda.ipc_collect()
    print("ran out")
""",
}


@pytest.fixture
def main(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path / "main.py"


@pytest.mark.parametrize("launcher", [(), ("-m", "torch_anygpu", "run")], ids=["directly", "under run"])
def test_it_takes_the_device_and_offloads(run_python, main, launcher):
    without_cuda = {"CUDA_VISIBLE_DEVICES": "", "ANYGPU_VISIBLE_DEVICES": "0"}
    done = run_python(*launcher, main, ANYGPU_MEMORY_LIMIT="16MB", **without_cuda)
    assert done.stdout == "ran out\n" and "knows it" not in done.stderr


def test_it_is_left_alone_when_told_to_use_the_cpu(run_python, main):
    run_python(main, "--cpu", CUDA_VISIBLE_DEVICES="")
