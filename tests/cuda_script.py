"""A program that knows only CUDA. test_as_cuda.py runs it, and each function is one of its habits."""

import io
import sys
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.cuda.amp import GradScaler, autocast

HABITS = []


def habit(function):
    HABITS.append(function)
    return function


def on_gpu(*tensors):
    return all(x.is_cuda and x.device.type == "anygpu" for x in tensors)


@habit
def placing():
    assert torch.cuda.is_available() and torch.cuda.device_count() >= 1
    x = torch.arange(4.0)
    assert not x.is_cuda and torch.zeros(1, device="cpu").device.type == "cpu"
    for device in ("cuda", "cuda:0", torch.device("cuda"), torch.device("cuda", 0), 0):
        assert on_gpu(x.to(device), x.to(device=device, dtype=torch.half), x.cuda(device))
        assert on_gpu(torch.randn(2, device=device), torch.ones_like(x, device=device))
        assert on_gpu(x.new_zeros(2, device=device), torch.as_tensor([1], device=device))
        assert on_gpu(nn.Linear(2, 2).to(device).weight, nn.LayerNorm(2, device=device).weight)
    y = x.cuda(non_blocking=True)
    assert y.to("cuda") is y and y.cuda() is y and y.cpu().tolist() == x.tolist()
    assert on_gpu(nn.Linear(2, 2).cuda().bias, torch.fft.fftfreq(4, device="cuda"), x.pin_memory().cuda())
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.eye(2, device="cuda")))
    thread.start()
    thread.join()
    assert on_gpu(made[0])


@habit
def default_devices():
    with torch.device("cuda"):
        assert on_gpu(torch.ones(1), nn.Linear(2, 2).weight)
    torch.set_default_device("cuda")
    assert on_gpu(torch.tensor([1.0]))
    torch.set_default_device(None)
    assert not torch.ones(1).is_cuda


@habit
def tensor_types():
    x = torch.cuda.FloatTensor(2, 3).fill_(1)
    assert on_gpu(x) and x.shape == (2, 3) and isinstance(x, torch.cuda.FloatTensor)
    for kind in (torch.cuda.LongTensor, "torch.cuda.LongTensor"):
        assert isinstance(torch.ones(2).type(kind), torch.cuda.LongTensor)
    assert torch.ones(2).type() == "torch.FloatTensor" and not x.type(torch.FloatTensor).is_cuda


@habit
def mixed_precision():
    for scope, scaler in (
        (autocast(), GradScaler(init_scale=4)),
        (torch.autocast("cuda"), torch.amp.GradScaler("cuda", init_scale=4)),
        (torch.amp.autocast(device_type="cuda", dtype=torch.float16), torch.GradScaler(init_scale=4)),
    ):
        model = nn.Linear(2, 1).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        with scope:
            y = model(torch.ones(1, 2, device="cuda"))
            assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
        scaler.scale(y.sum()).backward()
        assert y.dtype == torch.float16 and model.bias.grad.item() == 4
        scaler.step(optimizer)
        scaler.update()


@habit
def random_numbers():
    generator = torch.Generator(device="cuda").manual_seed(3)
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    torch.cuda.manual_seed_all(3)
    with torch.random.fork_rng():
        first = torch.rand(3, device="cuda")
    state = torch.cuda.get_rng_state()
    assert torch.equal(torch.rand(3, device="cuda"), first)
    torch.cuda.set_rng_state(state, "cuda:0")
    assert torch.equal(torch.rand(3, device="cuda"), torch.rand(3, device="cuda", generator=generator))


@habit
def checkpoints():
    file = io.BytesIO()
    torch.save(torch.ones(2), file)
    for location in ("cuda", torch.device("cuda:0"), {"cpu": "cuda:0"}, lambda storage, _: storage.cuda(0)):
        assert on_gpu(torch.load(io.BytesIO(file.getvalue()), map_location=location))
    tagged = io.BytesIO()
    torch.serialization.register_package(
        0, lambda storage: "cuda:0" if storage.nbytes() == 28 else None, dict.get
    )
    torch.save(torch.ones(7), tagged)
    torch.serialization._package_registry.pop(0)
    assert on_gpu(torch.load(io.BytesIO(tagged.getvalue())))


@habit
def timing_and_memory():
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_device("cuda:0")
    torch.cuda.reset_peak_memory_stats()
    start, end, side = torch.cuda.Event(enable_timing=True), torch.cuda.Event(True), torch.cuda.Stream()
    start.record()
    with torch.cuda.device(0), torch.cuda.stream(side), torch.cuda.nvtx.range("work"):
        x = torch.ones(1 << 18, device="cuda")
    torch.cuda.current_stream().wait_stream(side)
    end.record()
    torch.cuda.synchronize(torch.device("cuda"))
    assert start.elapsed_time(end) >= 0 and torch.cuda.max_memory_allocated("cuda") >= x.nbytes
    assert torch.cuda.get_device_properties(0).total_memory > 0 and torch.cuda.get_device_capability() >= (
        8,
        0,
    )
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    ) as profile:
        x.sum().item()
    assert any(event.device_time_total > 0 for event in profile.key_averages()) == (sys.platform != "win32")


def shifted(x):
    return x + torch.ones(2, device=x.device)


@habit
def compilers():
    x = torch.ones(2).cuda()
    if hasattr(torch.jit, "script"):  # until PyTorch 2.15
        assert torch.jit.script(shifted)(x).tolist() == [2, 2]

    @torch.compile(fullgraph=True)
    def step(x):
        with torch.autocast("cuda", torch.bfloat16):
            return x.to("cuda") @ torch.ones(2, 2, device="cuda" if torch.cuda.is_available() else "cpu")

    assert on_gpu(step(x)) and step(x).dtype == torch.bfloat16


@habit
def parallelism():
    assert on_gpu(nn.DataParallel(nn.Linear(2, 2)).cuda()(torch.ones(3, 2)))
    assert dist.is_nccl_available()
    dist.init_process_group(
        "nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0")
    )
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).cuda(), device_ids=[0])
    model(torch.ones(3, 2)).sum().backward()
    dist.barrier(device_ids=[0])
    assert model.module.bias.grad.item() == 3
    assert dist.device_mesh.init_device_mesh("cuda", (1,)).device_type == "anygpu"
    dist.destroy_process_group()


def child(rank):
    assert on_gpu(torch.ones(1, device="cuda"))


@habit
def spawning():
    torch.multiprocessing.spawn(child)


@habit
def graphs():
    x, graph = torch.ones(4, 3, device="cuda"), torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.graph(graph, stream=side):
        assert torch.cuda.is_current_stream_capturing()
        y = x * 2
    x.fill_(4)
    graph.replay()
    assert y.sum().item() == 96

    layer = torch.cuda.make_graphed_callables(torch.nn.Linear(3, 2).cuda(), (torch.ones_like(x),))
    layer(x).sum().backward()
    assert layer.weight.grad.tolist() == [[16] * 3] * 2


@habit
def what_needs_cuda_itself():
    from torch.utils._triton import has_triton

    assert not has_triton()
    with pytest.raises(RuntimeError, match="needs CUDA itself"):
        torch.cuda.get_sync_debug_mode()


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*torch-anygpu knows it")
    for function in HABITS:
        function()
    print(len(HABITS), sys.argv[1:])
