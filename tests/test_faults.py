"""A clear error or a correct result, whatever goes wrong around the device."""

import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from parity import DEVICE
from systems import needs_signals

START = "import os, sys, pytest, torch, torch_anygpu\ntorch_anygpu.enable()\n"


def test_out_of_memory_frees_the_cache_first_and_work_goes_on(run_python, mock_loader):
    code = """
block = lambda mebibytes: torch.ones(mebibytes << 18, device="anygpu")
kept = block(20)
kept.sum().item()
block(60).sum().item()
larger = block(70)  # fits only once the cached 60 have gone back
assert torch.anygpu.memory_stats()["num_alloc_retries"] == 1
for work in (lambda: block(64)), larger.sin, (lambda: torch.nn.Linear(4096, 4096, device="anygpu")):
    print(pytest.raises(torch.OutOfMemoryError, work).value)
assert larger.sum().item() == 70 << 18
del larger
assert (kept + 1).mean().item() == 2
"""
    done = run_python("-c", START + code, MOCK_MEMORY=str(128 << 20), **mock_loader)
    assert done.stdout.count("anygpu is out of memory. Tried to allocate") == 3


def test_a_chain_that_has_no_kernel_yet_survives_scarce_memory(run_python, mock_loader):
    code = """
import itertools
small = torch.ones(4, device="anygpu")
for steps in itertools.product([torch.neg, torch.abs, torch.relu, torch.floor], repeat=4):
    steps[0](steps[1](steps[2](steps[3](small)))).cpu()
x = torch.full((5 << 20,), 0.5, device="anygpu")
def polynomial(degree):
    y = x
    for _ in range(degree):
        y = y * x + 1
    return y
torch.anygpu.synchronize()
torch.anygpu.reset_peak_memory_stats()
assert polynomial(10)[0].item() == 2 - 1.5 / 2**10
assert torch.anygpu.max_memory_allocated() < 4.1 * x.nbytes
y = polynomial(9)
os.environ["MOCK_MEMORY"] = "0"
others = []
with pytest.raises(torch.OutOfMemoryError):
    while True:
        others.append(torch.empty_like(x))
z = others.pop().copy_(x).mul_(2).add_(1).neg_()
assert y[0].item() == 2 - 1.5 / 2**9 and z.cpu().eq(-2).all()
"""
    run_python("-c", START + code, GALLIVM_PERF="nopt", **mock_loader, VK_INSTANCE_LAYERS="")


def test_a_kernel_that_does_not_compile_costs_only_its_result(run_python, mock_loader):
    code = """
x = torch.ones(3).to("anygpu")
os.environ["MOCK_REFUSE"] = "1"
y = x.sin()
assert x.tolist() == [1, 1, 1]
del os.environ["MOCK_REFUSE"]
for read in y.cpu, y.cpu, (lambda: (y + 1).sum().item()):
    pytest.raises(RuntimeError, read).match("could not compile")
assert (x + 1).sum().item() == 6
torch.anygpu.synchronize()
"""
    run_python("-c", START + code, **mock_loader)


@pytest.mark.parametrize("moment", ["submit", "wait"])
def test_a_lost_device_never_gives_an_answer(run_python, mock_loader, moment):
    code = """
x = torch.ones(100, device="anygpu")
pinned = x.cpu().pin_memory()
os.environ["MOCK_LOSE_AT"] = sys.argv[1]
for work in (lambda: (x + 1).sum().item()), x.cpu, torch.anygpu.synchronize, (lambda: pinned.copy_(x)):
    print(pytest.raises(RuntimeError, work).value)
    os.environ.pop("MOCK_LOSE_AT", None)
del x, pinned
assert torch.ones(2).sum() == 2
"""
    done = run_python("-c", START + code, moment, **mock_loader, VK_INSTANCE_LAYERS="")
    assert done.stdout.count("the device was lost") == 4 and "Traceback" not in done.stderr


@pytest.mark.parametrize("timeline", ["largest", "usual", "stuck"])
def test_a_loss_that_the_driver_does_not_report_never_gives_the_previous_answer(
    run_python, mock_loader, timeline
):
    code = """
def poll(x):
    event = torch.anygpu.Event()
    event.record()
    while not event.query():
        pass
def wait(x):
    event = torch.anygpu.Event(enable_timing=True)
    event.record()
    event.synchronize()
def copy_to_pinned(x):
    x.to("cpu", non_blocking=True)
    torch.anygpu.synchronize()
ways = [torch.Tensor.item, copy_to_pinned, wait, lambda x: torch.anygpu.synchronize()]
ways += [] if sys.argv[1] == "stuck" else [poll]
counters = [torch.zeros((), device=f"anygpu:{index}") for index in range(len(ways))]
assert all(x.add_(1).item() == 1 for x in counters)
os.environ["MOCK_LOSE_QUIETLY"] = sys.argv[1]
for learn, x in zip(ways, counters):
    with torch.anygpu.device_of(x):
        pytest.raises(RuntimeError, learn, x.add_(1)).match("the device was lost")
del os.environ["MOCK_LOSE_QUIETLY"]
for x in counters:
    pytest.raises(RuntimeError, x.item).match("the device was lost")
"""
    gpus = " ".join(f"software:{index}" for index in range(5))
    run_python("-c", START + code, timeline, MOCK_GPUS=gpus, **mock_loader, VK_INSTANCE_LAYERS="")


def test_two_devices_in_one_process(run_python, mock_loader):
    code = """
first, second = torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)
def gradient(here, there):
    first.to(here), second.to(there)
    loss = second(first(torch.ones(3, 4, device=here)).tanh().to(there)).sum()
    return torch.autograd.grad(loss, first.weight)[0].cpu()
torch.testing.assert_close(gradient("anygpu:0", "anygpu:1"), gradient("cpu", "cpu"))
a, b = torch.ones(3, device="anygpu:0"), torch.ones(3, device="anygpu:1")
for mixed in torch.add, torch.dot, (lambda a, b: torch.cat([a, b])), (lambda a, b: a.add_(b)):
    pytest.raises(RuntimeError, mixed, a, b).match("same device")
with torch.anygpu.device(1):
    assert torch.rand(2, device="anygpu").device == b.device
print((a + 1).tolist(), (b * 3).tolist())
"""
    assert (
        run_python("-c", START + code, MOCK_GPUS="software:1 software:2", **mock_loader).stdout
        == f"{[2.0] * 3} {[3.0] * 3}\n"
    )


BUSY = START + "x = torch.eye(256, device='anygpu')\nfor _ in range(20): x = (x @ x).sin()\n"


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])
def test_exit_with_work_in_flight(run_python, ending, status):
    assert (
        "Fatal"
        not in run_python(
            "-c", BUSY + "torch.anygpu.current_stream().query()\n" + ending, status=status
        ).stderr
    )


@needs_signals
def test_ctrl_c_with_work_in_flight():
    code = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
def work():
    print("busy", flush=True)
    while True:
        (x @ x).sin_()
try:
    work()
except KeyboardInterrupt:
    assert torch.ones(3, device="anygpu").sum().item() == 3
    work()
"""
    command, pipes = (
        [sys.executable, "-c", BUSY + code],
        {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE},
    )
    with subprocess.Popen(
        command, text=True, env=os.environ | {"VK_INSTANCE_LAYERS": ""}, **pipes
    ) as process:
        for _ in range(2):
            assert process.stdout.readline() == "busy\n"
            process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=300)[1].endswith("KeyboardInterrupt\n")
    assert process.returncode == -signal.SIGINT


def test_eight_threads_train_at_once():
    def train(seed, device=DEVICE):
        generator = torch.Generator().manual_seed(seed)
        x, weight = (torch.randn(5 + seed, 8, generator=generator).to(device) for _ in range(2))
        losses = []
        for step in range(25):
            loss = (x @ weight.requires_grad_().T).softmax(1).square().mean()
            weight = (weight - torch.autograd.grad(loss, weight)[0]).detach()
            losses.append(loss.item())
            if step == seed:
                torch.anygpu.empty_cache()
        return torch.tensor(losses)

    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(list(pool.map(train, range(8))), [train(seed, "cpu") for seed in range(8)])


def test_the_kernel_cache_survives_sharing_damage_and_other_drivers(run_python, mock_loader, tmp_path):
    code = """
assert torch.ones(9, device="anygpu").cumsum(0).sum().item() == 45
print(torch.anygpu.stats()["disk_cache_hits"] / torch.anygpu.stats()["compiles"])
"""
    cache = tmp_path / "cache"

    def share_from_disk(prologue="", **variables):
        return float(
            run_python("-c", START + prologue + code, ANYGPU_CACHE_DIR=str(cache), **variables).stdout
        )

    with ThreadPoolExecutor(3) as pool:
        assert min(pool.map(share_from_disk, [""] * 3)) < 1
    assert share_from_disk() == 1
    assert share_from_disk(MOCK_OTHER_DRIVER="1", **mock_loader) == 0
    for file in cache.iterdir():
        file.write_bytes(file.read_bytes()[:-8] + random.Random(0).randbytes(8))
    assert share_from_disk() == 0

    # Permissions do not bind root, so the child gives that up once it has opened the GPU.
    cache.chmod(0o555)
    before = sorted(cache.iterdir())
    unprivileged = "torch.anygpu.init()\nos.geteuid() or os.seteuid(65534)\n"
    share_from_disk(unprivileged + "assert torch.zeros(1, device='anygpu').exp().item() == 1\n")
    assert sorted(cache.iterdir()) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_safetensors_files_move_between_devices(tmp_path, dtype):
    tensors = {"whole": torch.arange(12).view(3, 4).to(dtype), "empty": torch.zeros(0, 2, dtype=dtype)}
    for saved_on, loaded_on in (DEVICE, "cpu"), ("cpu", DEVICE):
        safetensors.torch.save_file({name: x.to(saved_on) for name, x in tensors.items()}, tmp_path / "file")
        loaded = {name: x.to(loaded_on) for name, x in safetensors.torch.load_file(tmp_path / "file").items()}
        torch.testing.assert_close(loaded, tensors, rtol=0, atol=0, check_device=False)


def test_a_checkpoint_opens_where_the_package_is_absent(run_python, tmp_path):
    torch.save({"x": torch.arange(3.0, device=DEVICE)}, tmp_path / "file")
    code = "import sys, torch; print(torch.load(sys.argv[1], map_location='cpu')['x'].tolist())"
    assert (
        run_python("-c", code, tmp_path / "file", TORCH_DEVICE_BACKEND_AUTOLOAD="0").stdout
        == "[0.0, 1.0, 2.0]\n"
    )


@pytest.mark.skipif(
    torch.anygpu.get_device_properties().max_tensor_bytes < 3 << 30, reason="needs 3 GiB tensors"
)
def test_over_two_billion_elements():
    count = 2**31 + 2**20
    x = torch.ones(count, dtype=torch.uint8, device=DEVICE)
    x[-3], x[2**31 + 5] = 9, 0
    assert (x.sum().item(), x.argmax().item(), x.argmin().item()) == (count + 7, count - 3, 2**31 + 5)
    assert (x * 2)[-4:].tolist() == [2, 18, 2, 2]
    assert x[torch.tensor([0, count - 3, 2**31 + 5], device=DEVICE)].tolist() == [1, 9, 0]
    assert x.flip(0)[:4].tolist() == [1, 1, 9, 1]
    rows = x.view(-1, 1024)
    assert rows.T.contiguous()[-3, -1].item() == 9
    assert (rows.amax(1)[-2:].tolist(), rows.amax(0)[-4:].tolist()) == ([1, 9], [1, 9, 1, 1])
    assert x.cumsum(0, dtype=torch.uint8)[-1].item() == (count + 7) % 256


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of resident pages")
def test_ten_thousand_steps_of_changing_shapes_level_off(run_python):
    code = """
import random
from torch import nn
model = nn.Sequential(nn.Embedding(50, 16), nn.LayerNorm(16), nn.Dropout(0.1), nn.Linear(16, 50)).to("anygpu")
optimizer, shapes = torch.optim.AdamW(model.parameters(), fused=True), random.Random(0)
for step in range(1, 10_001):
    tokens = torch.randint(50, (shapes.randint(1, 6), shapes.randint(1, 24))).to("anygpu")
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    if step % 5000 == 0:
        assert loss.item() < 0.1
        resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        print(resident, torch.anygpu.memory_reserved(), torch.anygpu.stats()["compiles"])
"""
    done = run_python("-c", START + code, VK_INSTANCE_LAYERS="", ANYGPU_CHECK_KEYS="0")
    halfway, end = ([int(word) for word in line.split()] for line in done.stdout.splitlines())
    assert end[0] - halfway[0] < 8 << 20
    assert end[1:] == halfway[1:]
