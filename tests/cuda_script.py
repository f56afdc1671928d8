"""A program that knows only CUDA. test_as_cuda.py runs it, and each function is one of its habits."""

import copy
import io
import pickle
import re
import sys
import threading
import types
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.cuda.amp import GradScaler, autocast
from torch.utils.checkpoint import checkpoint

HABITS = []


def habit(function):
    HABITS.append(function)
    return function


def on_gpu(*tensors):
    return all(x.is_cuda and x.is_anygpu for x in tensors)


@habit
def asking_before_any_tensor():
    stats = torch.cuda.memory_stats(torch.cuda.current_device())
    assert stats["reserved_bytes.all.current"] == stats["active_bytes.all.peak"] == stats["num_ooms"] == 0
    assert torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["current"] == 0
    assert torch.cuda.memory.memory_allocated() == 0 and not torch.cuda.is_initialized()
    assert torch.cuda.get_allocator_backend() == "native" and not torch.cuda.is_tf32_supported()
    assert torch.cuda.cudart().cudaMemGetInfo(0)[1] == torch.cuda.get_device_properties(0).total_memory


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


def questions(x, device, gpu):
    """What scripts ask about where a tensor is. `gpu` is the name of the kind of device that they want."""
    first, kind = torch.device(gpu, 0), x.device.type
    return (
        (x.device == first, first == x.device, x.device != first, x.device == torch.device(gpu)),
        (x.device in [first], x.device in {first}, {first: 1}.get(x.device), {x.device: 1}.get(first)),
        (kind == gpu, kind in (gpu, "mps"), {gpu: 1}.get(kind), kind.startswith(gpu), device.type == gpu),
        (str(x.device) == f"{gpu}:0", gpu in f"{x.device}", gpu in repr(x.device), gpu in x.type()),
        (torch.device(kind, x.device.index) == x.device, device == x.device, x.device == f"{gpu}:0"),
        (x.is_cuda, torch.cuda.is_available()),
    )


ON_CUDA = (
    (True, True, False, False),
    (True, True, 1, 1),
    (True, True, 1, True, True),
    (True, True, True, True),
    (True, True, False),
    (True, True),
)


@habit
def asking_where_a_tensor_is():
    x = torch.ones(2, device="cuda")
    for fullgraph in (True, False):
        torch.compiler.reset()
        compiled = torch.compile(
            lambda x, device: (x + 1, questions(x, device, "cuda")), fullgraph=fullgraph, backend="eager"
        )
        for _ in range(40):
            for tensor in (x, x.cpu()):
                eager = questions(tensor, tensor.device, "cuda")
                assert (eager == ON_CUDA) == (tensor is x), eager
                assert (answers := compiled(tensor, tensor.device)[1]) == eager, answers
    assert x.device != torch.device("cuda:1") and x.device != torch.device("cpu", 0)
    for twin in (copy.deepcopy(x.device), pickle.loads(pickle.dumps(x.device)), torch.device(str(x.device))):
        assert questions(x, twin, "cuda") == ON_CUDA and on_gpu(torch.ones(1, device=twin))
    assert x.untyped_storage().is_cuda and torch.Generator("cuda").device.type == "cuda"
    assert on_gpu(torch.ones(1).type(x.type()), torch.ops.aten.ones([1], device=x.device))


@habit
def libraries_see_the_true_device():
    source = "def ask(x): return x + 1, (x.device.type, str(x.device), x.is_cuda, torch.cuda.is_available())"
    for module, expected in (
        ("peft.asker", ("anygpu", "anygpu:0", True, False)),
        ("mine", ("cuda", "cuda:0", True, True)),
    ):
        library = sys.modules[module] = types.ModuleType(module)  # Dynamo may import it
        library.torch = torch
        exec(source, vars(library))
        for ask in (library.ask, torch.compile(library.ask, fullgraph=True)):
            assert ask(torch.ones(1, device="cuda"))[1] == expected


def train(device, **options):
    """The name of the device goes back into PyTorch."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).to(device)
    kind = model[0].weight.device.type
    optimizer, scaler = torch.optim.AdamW(model.parameters(), **options), torch.amp.GradScaler(kind, 4)
    for x in torch.utils.data.DataLoader(torch.randn(6, 4), 2, pin_memory=kind == "cuda"):
        optimizer.zero_grad()
        with torch.autocast(kind, torch.bfloat16):
            y = checkpoint(model, x.to(kind), use_reentrant=False)
        assert y.dtype == torch.bfloat16
        scaler.scale(y.float().square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    file = io.BytesIO()
    torch.save([copy.deepcopy(model).state_dict(), optimizer.state_dict(), y.device], file)
    weights, state, saved_device = torch.load(io.BytesIO(file.getvalue()))
    optimizer.load_state_dict(state)
    assert saved_device == y.device == weights["0.bias"].device
    return weights


@habit
def training_by_the_name_of_the_device():
    for options in ({"fused": True}, {"foreach": True}):
        got, expected = train("cuda", **options), train("cpu", **options)
        torch.testing.assert_close(got, expected, rtol=0, atol=2e-4, check_device=False)
    torch.accelerator.synchronize(torch.device("cuda:0"))


@habit
def custom_operators():
    @torch.library.custom_op("script::triple", mutates_args=(), device_types="cuda")
    def triple(x: torch.Tensor) -> torch.Tensor:
        assert x.device.type == "cuda"
        return x * 3

    @torch.library.custom_op("script::sevens", mutates_args=(), device_types="cuda")
    def sevens(device: torch.device) -> torch.Tensor:
        return torch.full((2,), 7, device=device)

    triple.register_fake(torch.empty_like)
    triple.register_autograd(lambda _, gradient: gradient * 3)
    triple.register_autocast("cuda", torch.float16)
    x = torch.ones(2, device="cuda", requires_grad=True)
    for function in (triple, torch.compile(lambda x: triple(x), fullgraph=True)):
        assert function(x).tolist() == torch.autograd.grad(function(x).sum(), x)[0].tolist() == [3, 3]
        with torch.autocast("cuda"):
            assert function(x).dtype == torch.float16
    with pytest.raises(NotImplementedError):
        triple(torch.ones(2))
    triple.register_kernel("cuda")(lambda x: x * 4)
    assert triple(x).tolist() == [4, 4] and on_gpu(sevens(x.device), sevens(torch.device("cuda")))

    library, for_cuda = (
        torch.library.Library("script", "FRAGMENT"),
        torch.library.Library("script", "IMPL", "CUDA"),
    )
    registrations = [
        lambda name, kernel: library.impl(name, kernel, "CUDA"),
        lambda name, kernel: library.impl(name, kernel, "AutogradCUDA"),
        for_cuda.impl,
        lambda name, kernel: torch.library.impl(library, name, "CUDA")(kernel),
        lambda name, kernel: torch.library.impl(f"script::{name}", "cuda", kernel),
        lambda name, kernel: torch.library.register_kernel(f"script::{name}", ["cpu", "cuda"], kernel),
    ]
    for number, register in enumerate(registrations):
        library.define(f"negate{number}(Tensor x) -> Tensor")
        register(f"negate{number}", lambda x: -x)
        assert getattr(torch.ops.script, f"negate{number}")(x.detach()).tolist() == [-1, -1]
    torch.library.register_autocast("script::negate0", "cuda", torch.bfloat16)
    with torch.autocast("cuda"):
        assert torch.ops.script.negate0(x.detach()).dtype == torch.bfloat16
    for name, keys in (("before", ["PrivateUse1", "CUDA"]), ("after", ["CUDA", "PrivateUse1"])):
        library.define(f"{name}(Tensor x) -> str")
        for key in keys:
            library.impl(name, lambda x, key=key: key, key)
        assert getattr(torch.ops.script, name)(x) == "PrivateUse1"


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
    assert torch.equal(torch.cuda.default_generators[0].get_state(), state)
    assert torch.equal(torch.rand(3, device="cuda"), first)
    torch.cuda.set_rng_state(state, "cuda:0")
    assert torch.equal(torch.rand(3, device="cuda"), torch.rand(3, device="cuda", generator=generator))


@habit
def checkpoints():
    file = io.BytesIO()
    torch.save(torch.ones(2), file)
    for location in ("cuda", torch.device("cuda:0"), {"cpu": "cuda:0"}, lambda storage, _: storage.cuda(0)):
        assert on_gpu(torch.load(io.BytesIO(file.getvalue()), map_location=location))
    own, scripted = io.BytesIO(), io.BytesIO()
    torch.save(torch.ones(2).pin_memory("cuda").cuda().new([1.0], device="cuda"), own)
    for location in ({"cuda:0": "cpu"}, lambda storage, saved: storage if saved == "cuda:0" else None):
        assert torch.load(io.BytesIO(own.getvalue()), map_location=location).is_cpu
    torch.jit.save(torch.jit.script(nn.Linear(2, 2)), scripted)
    assert on_gpu(torch.jit.load(io.BytesIO(scripted.getvalue()), map_location="cuda").weight)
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


@habit
def streams_by_the_name_of_the_device():
    x = torch.ones(2, device="cuda")
    stream, event = torch.Stream(x.device.type), torch.Event(device=x.device.type)
    assert stream.device == x.device and torch.UntypedStorage(4, device=x.device.type).device == x.device
    with torch.cuda.StreamContext(stream):
        assert torch.cuda.current_stream() == stream
        event.record()
    x.record_stream(stream)
    torch.cuda.set_stream(None)
    event.synchronize()
    assert event.query() and isinstance(event, torch.Event) and isinstance(event, torch.cuda.Event)
    assert isinstance(torch.cuda.current_stream(), torch.cuda.Stream) and isinstance(stream, torch.Stream)
    assert not isinstance(torch.Stream("cpu"), torch.cuda.Stream)

    class Mine(torch.Stream):
        pass

    assert type(Mine(x.device)) is Mine and issubclass(Mine, torch.Stream) and not isinstance(stream, Mine)
    with torch.cuda.profiler.profile():
        torch.cuda.nvtx.range_end(torch.cuda.nvtx.range_start("work"))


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
    for call in (
        "get_sync_debug_mode",
        "utilization",
        "memory_snapshot",
        "memory._record_memory_history",
        "MemPool",
        "FloatStorage",
        "nccl.version",
        "cudart().cudaMalloc",
    ):
        with pytest.raises(RuntimeError, match=rf"torch\.cuda\.{re.escape(call)}\S* needs CUDA itself"):
            eval(f"torch.cuda.{call}()")
    with pytest.raises(RuntimeError, match="not supported"):
        torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(0))


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*torch-anygpu knows it")
    for function in HABITS:
        function()
    print(len(HABITS), sys.argv[1:])
