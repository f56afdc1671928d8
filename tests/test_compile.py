import contextlib
import copy

import pytest
import torch
from parity import DEVICE, assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def network():
    layers = nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(0.25), nn.Linear(16, 4), nn.Softmax(-1)
    return nn.Sequential(*layers).to(DEVICE)


def observe(model, x):
    """The output and the gradients, and the number of kernels launched for them."""
    torch.manual_seed(1)
    before = torch.anygpu.stats()["launches"]
    output = model(x)
    gradients = torch.autograd.grad(output.square().sum(), list(model.parameters()))
    launches = torch.anygpu.stats()["launches"] - before
    return [tensor.cpu() for tensor in (output, *gradients)], launches


def assert_runs_as_eager(compiled, model, x):
    compiled(x)  # tracing may launch kernels of its own
    (expected, most), (actual, launches), (_, fewest) = (observe(one, x) for one in (model, compiled, model))
    torch.testing.assert_close(actual, expected, **EXACT)
    assert fewest <= launches <= most  # the two differ only if an epilogue has just recurred often enough


@pytest.mark.parametrize(
    "options", [{}, {"fullgraph": True, "dynamic": True}, {"mode": "max-autotune-no-cudagraphs"}]
)
def test_results_gradients_and_launches_are_eagers_as_shapes_change(options):
    model = network()
    compiled = torch.compile(model, **options)
    for rows in (3, 5, 9):
        assert_runs_as_eager(compiled, model, torch.randn(rows, 8, device=DEVICE))


def test_a_mode_that_replays_gives_eagers_results_as_shapes_change():
    model = network()
    compiled = torch.compile(model, mode="max-autotune")
    for rows in (3, 3, 3, 5, 9, 9, 9, 3):
        x = torch.randn(rows, 8, device=DEVICE)
        torch.testing.assert_close(observe(compiled, x)[0], observe(model, x)[0], **EXACT)


def test_a_compiled_training_step():
    def step(model, optimizer, x, labels):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    def train(step, model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for _ in range(3):
            step(model, optimizer, x, labels)
        return list(model.parameters())

    model = network().eval()
    x, labels = torch.randn(6, 8, device=DEVICE), torch.randint(4, (6,), device=DEVICE)
    expected = [parameter.cpu() for parameter in train(step, copy.deepcopy(model))]
    assert_same(train(torch.compile(step), model), expected)


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside):
    model = network()[:3]
    x = torch.randn(3, 8, device=DEVICE)

    def forward(x):
        with torch.autocast(DEVICE, torch.bfloat16) if inside else contextlib.nullcontext():
            return model[0](x), model(x)

    with contextlib.nullcontext() if inside else torch.autocast(DEVICE, torch.bfloat16):
        actual, expected = torch.compile(forward, fullgraph=True)(x), forward(x)
    assert actual[0].dtype == torch.bfloat16
    assert_same(actual, [tensor.cpu() for tensor in expected], **EXACT)


def test_checkpointing():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    model = Checkpointed(network())
    assert_runs_as_eager(torch.compile(model, fullgraph=True), model, torch.randn(3, 8, device=DEVICE))


def test_a_graph_with_no_input_on_the_device():
    @torch.compile(fullgraph=True)
    def round_trip(x):
        return (x.to(DEVICE) + torch.arange(3, device=DEVICE)).cpu()

    assert round_trip(torch.ones(3)).tolist() == [1, 2, 3]


def test_asking_for_the_device_breaks_no_graph():
    @torch.compile(fullgraph=True)
    def count(x):
        return x * torch.anygpu.device_count() if torch.anygpu.is_available() else x - 1

    assert count(torch.ones(1, device=DEVICE)).item() == torch.anygpu.device_count()


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_the_device_module_inside_a_compiled_function():
    @torch.compile
    def double(x):
        if torch.anygpu.is_available():
            with (
                torch.anygpu.device(torch.anygpu.current_device()),
                torch.anygpu.stream(torch.anygpu.Stream()),
            ):
                x = x * 2
            torch.anygpu.synchronize()
        return x

    assert double(torch.ones(2, device=DEVICE)).tolist() == [2, 2]


def test_only_other_devices_reach_inductor(monkeypatch):
    devices = []

    def compile_fx(graph, inputs, **options):
        devices.append(inputs[0].device.type)
        return graph.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    negate = torch.compile(lambda x: -x)
    for device in (DEVICE, "cpu"):
        assert negate(torch.ones(2, device=device)).tolist() == [-1, -1]
    assert devices == ["cpu"]


def test_enabling_loads_no_compiler_starts_no_gpu_and_is_silent(run_python):
    code = """
import sys, torch, torch_anygpu
torch_anygpu.enable()
print(torch.anygpu.is_initialized(), {"torch._dynamo", "torch._inductor"} & set(sys.modules))
"""
    done = run_python("-c", code)
    assert (done.stdout, done.stderr) == ("False set()\n", "")


def test_attention_compiles_with_dynamic_shapes():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True).to("anygpu")
    compiled = torch.compile(layer, dynamic=True)
    for length in (5, 9):
        x = torch.randn(2, length, 16, device="anygpu")
        assert torch.equal(compiled(x), layer(x))
