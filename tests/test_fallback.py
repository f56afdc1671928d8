"""Operators without a kernel run on the CPU, and that changes no result."""

import pytest
import torch
from parity import DEVICE, Sampler, check, check_error, with_gradients

pytestmark = [
    pytest.mark.filterwarnings("ignore:anygpu has no kernel"),
    pytest.mark.usefixtures("fallback_allowed"),
]

# An operator of our own stays without a kernel, however many of PyTorch's get one.
library = torch.library.Library("fallback_test", "DEF")
library.define("remember(Tensor x, Tensor history) -> Tensor")
library.impl("remember", lambda x, history: history.add_(x)[1:] * 2, "CPU")
library.define("layout(Tensor a, Tensor b) -> (int[], int, bool)")
library.impl("layout", lambda a, b: (a.stride(), a.storage_offset(), torch._C._is_alias_of(a, b)), "CPU")
library.define("twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
library.impl("twice.out", lambda x, *, out: torch.add(x, x, out=out), "CPU")
ops = torch.ops.fallback_test


def test_it_warns_once_by_name_and_is_counted(run_python):
    code = """
import torch, torch_anygpu, warnings
torch_anygpu.enable()
warnings.simplefilter("always")
for _ in range(3):
    torch.linalg.eig(torch.eye(2, device="anygpu"))
print(torch.anygpu.stats()["fallbacks"])
"""
    done = run_python("-c", code, ANYGPU_STRICT="0")
    assert done.stderr.count("no kernel for aten::linalg_eig") == 1
    assert done.stdout == "3\n"


def test_strict_mode_refuses_and_writes_nothing(monkeypatch):
    monkeypatch.setenv("ANYGPU_STRICT", "1")
    history = torch.zeros(3, device=DEVICE)
    with pytest.raises(NotImplementedError, match=r"fallback_test::remember.*ANYGPU_STRICT"):
        ops.remember(torch.ones(3, device=DEVICE), history)
    assert history.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (torch.linalg.eig, "the operator is not implemented"),
        (
            lambda x: torch.nn.functional.interpolate(x.byte()[None, None], size=3, mode="bilinear"),
            "it does not compute in Byte",
        ),
        (lambda x: torch.ops.aten.hardswish.out(x, out=x), "an output overlaps an input"),
    ],
)
def test_it_says_why(monkeypatch, call, reason):
    monkeypatch.setenv("ANYGPU_STRICT", "1")
    with pytest.raises(NotImplementedError, match=rf"\({reason}\)"):
        call(torch.ones(2, 2, device=DEVICE))


def test_writes_that_the_schema_hides_come_back():
    check(ops.remember, torch.ones(4), torch.arange(12.0)[2:10:2])


def test_strides_offsets_and_aliasing_reach_the_cpu():
    x = torch.ones(5, 6, device=DEVICE)
    assert ops.layout(x.t()[2:], x[0]) == ([1, 6], 2, True)
    assert not ops.layout(x, x.clone())[2]


def test_overlap_and_mixed_devices_are_errors():
    check_error(lambda x: ops.twice(x[1:], out=x[:-1]), torch.arange(9.0))
    with pytest.raises(RuntimeError, match="same device"):
        ops.remember(torch.ones(3, device=DEVICE), torch.ones(3))


def test_out_keeps_its_view_or_takes_the_cpus_layout():
    sampler = Sampler("fallback")
    for _ in range(10):
        shape = sampler.shape()
        check(
            lambda x, out: ops.twice(x, out=out),
            sampler.tensor(shape, torch.int32),
            sampler.tensor(shape, torch.int32, writable=True),
        )
    image = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    check(lambda x: ops.twice(x, out=x.new_empty(0)), image)


def test_a_factorization_and_its_gradient():
    x = Sampler("eig").tensor([4, 4], torch.float64, writable=True)
    check(with_gradients(lambda x: torch.linalg.eigvals(x).abs()), x, strides=False)


def test_random_operators_draw_on_the_devices_generator():
    rates, draws = torch.full((200,), 9.0, device=DEVICE), []
    cpu_state = torch.get_rng_state()
    for seed in (1, 1, 2):
        torch.anygpu.manual_seed(seed)
        draws.append([torch.poisson(rates).tolist() for _ in range(2)])
    assert draws[0] == draws[1] != draws[2] and draws[0][0] != draws[0][1]
    assert torch.equal(torch.get_rng_state(), cpu_state)
