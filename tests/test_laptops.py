"""Little memory, two GPUs, Metal's limits and Intel's PyTorch, played by stand-ins."""

import platform
import re
from pathlib import Path

import pytest
import torch

START = """
import ctypes, os, sys, time, pytest, torch, torch_anygpu
torch_anygpu.enable()
anygpu, MIB, GIB = torch.anygpu, 1 << 20, 1 << 30
block = lambda size: torch.empty(size, dtype=torch.uint8, device="anygpu")
mebibytes_in_heap = ctypes.CDLL(os.environ["LD_PRELOAD"]).mebibytes_in_heap
"""
CARD = {"MOCK_HEAPS": "card", "MOCK_GPUS": "discrete:1"}
APU = {"MOCK_HEAPS": "apu", "MOCK_GPUS": "integrated:1"}
MAC = {"MOCK_HEAPS": "mac", "MOCK_GPUS": "integrated-moltenvk:1"}


@pytest.mark.parametrize("gpu", [CARD, MAC], ids=["card", "mac"])
def test_memory_stays_within_a_budget_that_moves(run_python, mock_loader, gpu):
    code = """
def grant(mebibytes):
    os.environ["MOCK_BUDGET"] = str(mebibytes * MIB)
def fill():
    blocks = []
    with pytest.raises(torch.OutOfMemoryError):
        while True:
            blocks.append(block(6 * MIB))
    return blocks

grant(256)
assert anygpu.get_device_properties().total_memory == anygpu.mem_get_info()[1] == 256 * MIB
kept = torch.arange(5 * MIB, dtype=torch.int32, device="anygpu")
free = anygpu.mem_get_info()[0]
assert 200 * MIB < free <= 236 * MIB
pytest.raises(torch.OutOfMemoryError, block, free + 2 * MIB)
block(free - 2 * MIB)
blocks = fill()
assert anygpu.mem_get_info()[0] < 6 * MIB and mebibytes_in_heap(0) <= 256
kept.copy_(kept.cpu().flip(0), non_blocking=True)
del blocks

# Another program starts, while this one needs nothing new.
grant(100)
time.sleep(1.1)  # the longest that the device goes without asking
assert torch.ones(1, device="anygpu").item() == 1 and mebibytes_in_heap(0) <= 100
assert anygpu.mem_get_info()[1] == 100 * MIB
pytest.raises(torch.OutOfMemoryError, block, 90 * MIB)
grant(16)
assert anygpu.mem_get_info()[0] == 0
assert torch.equal(kept.cpu(), torch.arange(5 * MIB, dtype=torch.int32).flip(0))
grant(512)
assert block(400 * MIB)[-2:].fill_(3).tolist() == [3, 3]
"""
    run_python("-c", START + code, **gpu, **mock_loader)


def test_the_limit_and_the_fraction_are_what_is_reported(run_python, mock_loader):
    code = """
assert anygpu.mem_get_info() == (128 * MIB, 128 * MIB) and not anygpu.is_initialized()
kept = block(32 * MIB)
for fraction, total in (1, 128 * MIB), (0.5, 64 * MIB), (0.75, 96 * MIB), (1.0, 128 * MIB):
    anygpu.set_per_process_memory_fraction(fraction)
    anygpu.empty_cache()
    assert anygpu.mem_get_info() == torch.accelerator.get_memory_info() == (total - 32 * MIB, total)
    assert anygpu.get_device_properties().total_memory == total
    block(total - 32 * MIB)
    pytest.raises(torch.OutOfMemoryError, block, total - 32 * MIB + 1).match(f"of {total // MIB}.0 MiB")
"""
    run_python("-c", START + code, ANYGPU_MEMORY_LIMIT=" 128 Mb", **CARD, **mock_loader)
    done = run_python("-c", START + "block(1)", status=1, ANYGPU_MEMORY_LIMIT="8", **mock_loader)
    assert "ANYGPU_MEMORY_LIMIT is '8', but it takes a size" in done.stderr


COPIES = """
def batches_for(action):
    anygpu.synchronize()
    before = anygpu.stats()["batches"]
    action()
    anygpu.synchronize()
    return anygpu.stats()["batches"] - before

torch.manual_seed(0)
for size in [1, 7, 1000, MIB + 3] * 10:
    # Each upload takes memory that a kernel in the queue has yet to read.
    hosts = torch.randint(100, (3, size), dtype=torch.uint8)
    sums = [host.to("anygpu", non_blocking=index == 1).cumsum(0)[-1] for index, host in enumerate(hosts)]
    x = hosts.to("anygpu").add_(1)
    x[1, size // 2 :].copy_(hosts[0, size // 2 :])
    expected = hosts + 1
    expected[1, size // 2 :] = hosts[0, size // 2 :]
    assert torch.equal(x[1:].cpu(), expected[1:]) and torch.equal(torch.stack(sums).cpu(), hosts.sum(1))
print(batches_for(lambda: hosts.to("anygpu")), batches_for(x.cpu))
"""


def test_an_apu_fills_its_shared_heap_first_and_uploads_straight_into_it(run_python, mock_loader):
    code = """
assert anygpu.get_device_properties().total_memory == 1536 * MIB and mebibytes_in_heap(0) == 0
first = block(800 * MIB)
assert mebibytes_in_heap(0) == 0
second = block(400 * MIB)
assert mebibytes_in_heap(0) == 400 and second[:2].copy_(torch.tensor([4, 5])).tolist() == [4, 5]
pytest.raises(torch.OutOfMemoryError, block, 300 * MIB)
"""
    assert run_python("-c", START + COPIES + code, **APU, **mock_loader).stdout == "0 1\n"


def test_a_mac_copies_without_the_gpu(run_python, mock_loader):
    assert run_python("-c", START + COPIES, **MAC, **mock_loader).stdout == "0 0\n"


def test_a_mac_with_two_drivers_has_one_gpu(run_python, mock_loader):
    code = START + "print(anygpu.device_count(), torch.ops.anygpu.family(0))"
    gpus = "integrated:1 integrated-moltenvk:2"
    assert run_python("-c", code, MOCK_GPUS=gpus, MOCK_DRIVER="28", **mock_loader).stdout == "1 Metal\n"


def test_metals_timers_last_for_many_events_and_a_long_profile(run_python, mock_loader):
    code = """
x = torch.zeros(1, device="anygpu")
events = [anygpu.Event(enable_timing=True) for _ in range(100)]
for event in events:
    event.record()
    x.add_(1)
assert x.item() == 100 and all(a.elapsed_time(b) >= 0 for a, b in zip(events, events[1:]))
torch.ops.anygpu.start_profile(0)
for _ in range(2500):
    x.add_(1)
_, _, starts, durations = torch.ops.anygpu.stop_profile(0)
assert len(starts) == 2500 and starts == sorted(starts) and min(durations) >= 0 and x.item() == 2600
"""
    variables = {"MOCK_TIMER_POOLS": "1", "ANYGPU_FUSION": "0", "ANYGPU_CHECK_KEYS": "0"}
    run_python("-c", START + code, **variables, **mock_loader)


THREE = {"MOCK_GPUS": "integrated:1 discrete:2 discrete:3"}
NAMES = "print(*(anygpu.get_device_name(index) for index in range(torch.accelerator.device_count())))"


def test_an_integrated_gpu_beside_discrete_ones_is_used_only_by_its_index(run_python, mock_loader, tmp_path):
    code = """
assert anygpu.get_device_name(2) == "integrated:1" and len(anygpu.get_rng_state_all()) == 3
x = torch.tensor([1.0, 2], device="anygpu:2", requires_grad=True)
with anygpu.device(2):
    (x * x + torch.ones(2, device="anygpu")).sum().backward()
torch.save(x.grad, sys.argv[1])
loaded = torch.load(sys.argv[1])
assert loaded.device == x.device and loaded.tolist() == [2, 4]
pytest.raises(RuntimeError, torch.load, sys.argv[1], "anygpu:3").match("device_count")
"""
    variables = {"CUDA_VISIBLE_DEVICES": "1", **THREE, **mock_loader}
    done = run_python("-c", START + code + NAMES, tmp_path / "file", **variables)
    assert done.stdout == "discrete:2 discrete:3\n"


def test_fork_rng_restores_an_integrated_gpu_beside_discrete_ones(run_python, mock_loader):
    code = """
torch.manual_seed(0)
def is_restored(**options):
    with torch.random.fork_rng(**options):
        inside = torch.rand(4, device="anygpu:2").tolist()
    return inside == torch.rand(4, device="anygpu:2").tolist()
assert is_restored(device_type="anygpu")
assert not is_restored(device_type="anygpu", devices=[0]) and not is_restored(enabled=False)
torch_anygpu.enable(as_cuda=True)
assert is_restored() and is_restored(device_type="cuda")
"""
    run_python("-c", START + code, **THREE, **mock_loader)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_a_rank_can_train_on_an_integrated_gpu_beside_discrete_ones(run_python, mock_loader):
    code = """
import torch.distributed as dist
def start(backend, device):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=device)
def train(backend, device):
    start(backend, device)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(device), device_ids=[2])
    model(torch.tensor([[1.0, 2]], device="anygpu:0")).sum().backward()
    assert model.module.weight.grad.tolist() == [[1, 2]]
    dist.barrier()
    dist.destroy_process_group()
pytest.raises(ValueError, start, "gloo", 3).match("out of range")
train("gloo", 2)
train(None, torch.device("anygpu:2"))
torch_anygpu.enable(as_cuda=True)
train("nccl", torch.device("cuda", 2))
"""
    run_python("-c", START + code, **THREE, **mock_loader)


def test_a_graph_refuses_work_on_another_gpu(run_python, mock_loader):
    code = """
here, there = torch.ones(4, device="anygpu:0"), torch.ones(4, device="anygpu:1")
for work in lambda: there * 2, lambda: (here * 2, there.sum()), lambda: there.copy_(torch.ones(4)):
    with pytest.raises(RuntimeError, match="another GPU"), anygpu.graph(anygpu.Graph()):
        work()
waiting, graph = here + 1, anygpu.Graph()
with anygpu.device(1), anygpu.graph(graph):
    y = there * 2
there.fill_(4)
graph.replay()
assert y.tolist() == [8] * 4 and waiting.tolist() == [2] * 4
"""
    run_python("-c", START + code, **THREE, **mock_loader)


def test_running_out_of_memory_names_the_sizes_and_has_cudas_words_for_its_scripts(run_python, mock_loader):
    code = """
kept = block(2 * MIB)
error = pytest.raises(torch.OutOfMemoryError, block, 40 * MIB)
error.match("hold 2.0 MiB of 64.0 MiB. Another 30.0 MiB is reserved")
assert "CUDA" not in str(error.value)
torch_anygpu.enable(as_cuda=True)
anygpu.set_per_process_memory_fraction(0)
pytest.raises(torch.OutOfMemoryError, block, 100).match("^CUDA out of memory.* 100 bytes")
"""
    run_python("-c", START + code, ANYGPU_MEMORY_LIMIT="64MB", **CARD, **mock_loader)


def test_variables_pick_and_order_gpus(run_python, mock_loader):
    # A child that is forked before Vulkan has started looks for the GPUs anew.
    code = f"""
cases = [(None, ours) for ours in (" 2 , 0,2,", "1,7,0", "-1", "", "GPU-33")] + [("1", None), ("", "2")]
for cuda, ours in cases:
    if os.fork() == 0:
        if cuda is not None:
            torch_anygpu.enable(as_cuda=True)
            os.environ["CUDA_VISIBLE_DEVICES"] = cuda
        if ours is not None:
            os.environ["ANYGPU_VISIBLE_DEVICES"] = ours
        {NAMES}
        pytest.raises(RuntimeError, anygpu.get_device_name, anygpu.device_count()).match("_DEVICES is")
        sys.stdout.flush()
        os._exit(0)
    assert os.wait()[1] == 0
"""
    done = run_python("-c", START + code, **THREE, **mock_loader)
    expected = ["integrated:1 discrete:2", "discrete:3", "", "", "discrete:3", "discrete:3", "integrated:1"]
    assert done.stdout.splitlines() == expected
    assert done.stderr.count("is ignored from") == done.stderr.count("is ignored from '7' on") == 1


@pytest.mark.skipif(platform.machine() != "x86_64" or torch.xpu._is_compiled(), reason="plays an XPU build")
def test_kernels_are_found_where_an_xpu_build_of_pytorch_looks(run_python, mock_loader):
    code = """
import ctypes, os, torch, torch_anygpu
torch_anygpu.enable()
x = torch.tensor([[4.0, -1], [-1, 3]])
for work in [
    torch.abs,
    torch.linalg.cholesky,
    lambda x: torch.where(x > 0, x, 0),
    lambda x: torch.randn_like(x).isfinite(),
    lambda x: torch.sparse_coo_tensor(x.lt(0).long(), x[0], (2, 2)).coalesce().to_dense(),
    lambda x: torch.nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3),
]:
    torch.testing.assert_close(work(x.to("anygpu")).cpu(), work(x))
print(ctypes.CDLL(os.environ["LD_PRELOAD"]).shifted_lookups())
"""
    stubs = Path(mock_loader["LD_PRELOAD"]).parents[1] / "libxpu_stubs.so"
    assert int(run_python("-c", code, LD_PRELOAD=str(stubs)).stdout) > 6


def test_info_shows_the_variables_and_a_uuid_that_picks_the_gpu(run_python, mock_loader):
    text = run_python("-m", "torch_anygpu", "info", ANYGPU_MEMORY_LIMIT="1gb", **THREE, **mock_loader).stdout
    assert "ANYGPU_MEMORY_LIMIT='1gb'" in text
    uuid = re.findall(r"UUID: GPU-(\w{8}(?:-\w{4}){3}-\w{12})\n", text)[2]
    code = START + "gpu = anygpu.get_device_properties(0); print(gpu.name, gpu.uuid)"
    done = run_python("-c", code, ANYGPU_VISIBLE_DEVICES=f"GPU-{uuid}", **THREE, **mock_loader)
    assert done.stdout == f"integrated:1 {uuid}\n"


def test_info_lists_gpus_that_do_not_open_in_any_code_page(run_python, mock_loader):
    variables = {"MOCK_GPUS": "discrete®:1 integrated:2", "MOCK_MEMORY": "0", "PYTHONIOENCODING": "cp932"}
    text = run_python("-m", "torch_anygpu", "info", status=1, **variables, **mock_loader).stdout
    assert "anygpu:0: discrete\\xae:1" in text and "anygpu:1: integrated:2" in text
    assert text.count("cannot be opened: Vulkan could not allocate") == 2


@pytest.mark.parametrize(("gpus", "status"), [("old:1", 1), ("old:1 software:2", 0)])
def test_info_says_to_upgrade_a_driver_that_is_too_old(run_python, mock_loader, gpus, status):
    text = run_python("-m", "torch_anygpu", "info", status=status, MOCK_GPUS=gpus, **mock_loader).stdout
    assert "If that is installed already, upgrade it" in text
