"""What other GPUs' drivers say and do, played by the mock loader."""

import pytest

START = "import os, sys, pytest, torch, torch_anygpu\ntorch_anygpu.enable()\n"
QUICK = {"GALLIVM_PERF": "nopt", "ANYGPU_CHECK_KEYS": "0"}
SHUFFLING = """
import torch.nn.functional as F
torch.manual_seed(0)
x = torch.randn(2, 2, 48, 32)
for work in [
    lambda x: torch.arange(1024, device=x.device).max(),
    lambda x: x.argmin(-1),
    lambda x: x.flatten(0, 2)[:, :3].sum(0),
    lambda x: x.flatten(2).cumsum(-1),
    lambda x: x.flatten(2).softmax(-1),
    lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    lambda x: F.scaled_dot_product_attention(x.half(), x.half(), x.half()) / 100,
    lambda x: x[0, 0].round().half() @ x[1, 0].round().half().T,
]:
    torch.testing.assert_close(work(x.to("anygpu")).cpu(), work(x), rtol=1e-3, atol=1e-4)
print(*torch.ops.anygpu.features(0))
"""


def test_subgroups_that_are_narrower_than_reported(run_python, mock_loader, tmp_path):
    done = run_python(
        "-c", START + SHUFFLING, MOCK_NARROW="1", ANYGPU_CACHE_DIR=str(tmp_path), **QUICK, **mock_loader
    )
    assert "subgroups" in done.stdout and "self-test" not in done.stderr


@pytest.mark.parametrize(
    ("capability", "feature"), [(65, "subgroups"), (6022, "matrices"), (4448, "storage8")]
)
def test_a_feature_that_fails_its_self_test_is_named_and_left_out(
    run_python, mock_loader, tmp_path, capability, feature
):
    variables = {"ANYGPU_CACHE_DIR": str(tmp_path), **QUICK, **mock_loader}
    code = START + (SHUFFLING if feature == "subgroups" else "print(*torch.ops.anygpu.features(0))")
    done = run_python("-c", code, MOCK_BREAK=str(capability), **variables)
    assert feature not in done.stdout and "int64" in done.stdout
    assert done.stderr.count("failed its self-test") == 1 and f"'{feature}'" in done.stderr


def test_the_self_test_runs_once_for_a_driver(run_python, mock_loader, tmp_path):
    code = START + "print(*torch.ops.anygpu.features(0))"
    variables = {"ANYGPU_CACHE_DIR": str(tmp_path), **QUICK, **mock_loader}
    assert "int64" in run_python("-c", code, **variables).stdout
    assert "int64" in run_python("-c", code, MOCK_BREAK="11", **variables).stdout
    assert "int64" not in run_python("-c", code, MOCK_BREAK="11", MOCK_OTHER_DRIVER="1", **variables).stdout


TILES = """
import torch.nn.functional as F
print(torch.ops.anygpu.family(0))
torch.manual_seed(0)
dtype = getattr(torch, sys.argv[1])
for rows, columns in (256, 248), (64, 128):
    a, b = (torch.randint(-2, 3, (size, 72)).to(dtype) for size in (rows, columns))
    assert torch.equal((a.to("anygpu") @ b.to("anygpu").T).cpu(), a @ b.T)
q, k, v, upstream = torch.randn(4, 1, 2, 70, 64).to(dtype)
def results(where):
    leaves = [x.to(where).requires_grad_() for x in (q, k, v)]
    out = F.scaled_dot_product_attention(*leaves, is_causal=True)
    assert "Scaled" in out.grad_fn.name()
    return [x.double().cpu() for x in (out, *torch.autograd.grad(out, leaves, upstream.to(where)))]
tolerance = 2e-5 if dtype == torch.float32 else 1e-2
torch.testing.assert_close(results("anygpu"), results(torch.float64), rtol=tolerance, atol=tolerance)
"""


@pytest.mark.parametrize(
    ("family", "vendor", "dtype"), [("Xe", "0x8086", "float32"), ("other", "1", "float16")]
)
def test_the_tiles_of_families_with_fewer_registers(run_python, mock_loader, family, vendor, dtype):
    done = run_python(
        "-c", START + TILES, dtype, MOCK_GPUS="discrete:1", MOCK_VENDOR=vendor, **QUICK, **mock_loader
    )
    assert done.stdout == f"{family}\n"


def test_each_gpu_is_listed_once_and_software_only_alone(run_python, mock_loader):
    gpus = "software:1 integrated:2 old:3 discrete:4 discrete-again:4"
    done = run_python("-m", "torch_anygpu", "info", MOCK_GPUS=gpus, **QUICK, **mock_loader)
    listed = [line for line in done.stdout.splitlines() if line.startswith("anygpu:") and "," in line]
    assert listed == ["anygpu:0: discrete:4, discrete", "anygpu:1: integrated:2, integrated"]
    assert "old:3 cannot be used: its driver is older than Vulkan 1.2" in done.stdout


def test_a_rejected_gpu_is_named_with_the_reason(run_python, mock_loader):
    code, reason = START + "torch.empty(1, device='anygpu')", "old:1 cannot be used: its driver is older"
    assert reason in run_python("-c", code, status=1, MOCK_GPUS="old:1", **mock_loader).stderr
    assert reason in run_python("-c", code, MOCK_GPUS="old:1 software:2", **QUICK, **mock_loader).stderr


def test_an_integrated_gpu_uses_its_shared_heap(run_python, mock_loader):
    code = """
assert torch.anygpu.get_device_properties().total_memory == (16 + 256) << 20
x = torch.arange(25 << 20, dtype=torch.int32, device="anygpu")
assert x[-3:].tolist() == [(25 << 20) - i for i in (3, 2, 1)]
pytest.raises(torch.OutOfMemoryError, torch.empty, 50 << 20, device="anygpu")
"""
    run_python("-c", START + code, MOCK_GPUS="integrated:1", MOCK_SMALL_HEAP="1", **QUICK, **mock_loader)
