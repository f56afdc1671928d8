"""The Python layer over the packed operators, and `F.scaled_mm`, against the expanded weight's products."""

import pytest
import torch
from parity import DEVICE, assert_same
from torch.nn.functional import ScalingType, linear, scaled_mm

from torch_anygpu import _packed
from torch_anygpu._packed import strips

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def weights(*sizes, format="BYTES", device=DEVICE):
    codes = torch.randint(-8, 8, sizes, dtype=torch.int8)
    parts = [codes.flatten(0, -2).to(device)]
    return _packed.Weight(format, parts, sizes, (), lambda w, rows: w.part(0)[rows].float()), codes.float()


def with_gradients(function, device, *inputs):
    inputs = [x.detach().to(device).requires_grad_() for x in inputs]
    result = function(*inputs)
    first = torch.autograd.grad(result.square().mean(), inputs, create_graph=True)
    return result, first, torch.autograd.grad(first[0].sum(), inputs[0])


@pytest.mark.parametrize("format", ["BYTES", "one without a kernel"])
def test_gradients(format, monkeypatch):
    monkeypatch.setattr(strips, "STRIP_ELEMENTS", 5 * 32)
    weight, plain = weights(12, 32, format=format)
    inputs = torch.randn(2, 3, 32), torch.randn(12)
    got = with_gradients(lambda x, bias: _packed.linear(x, weight, bias), DEVICE, *inputs)
    assert_same(got, with_gradients(lambda x, bias: linear(x, plain, bias), "cpu", *inputs), **CLOSE)

    weight, plain = weights(3, 12, 32, format=format)
    x, ends = torch.randn(6, 32), torch.tensor([2, 2, 5], dtype=torch.int32, device=DEVICE)
    want = with_gradients(
        lambda x: torch.cat([x[:2] @ plain[0].T, x[2:5] @ plain[2].T, torch.zeros(1, 12)]), "cpu", x
    )
    assert_same(with_gradients(lambda x: _packed.experts(x, weight, ends), DEVICE, x), want, **CLOSE)


def test_transforms_and_autocast():
    weight, plain = weights(12, 32)
    x = torch.randn(3, 32)

    def ours(x):
        return _packed.linear(x, weight)

    on_device = x.to(DEVICE)
    assert_same(torch.vmap(ours)(on_device), x @ plain.T, **CLOSE)
    assert_same(torch.func.jvp(ours, (on_device,), (on_device,))[1], x @ plain.T, **CLOSE)
    assert_same(torch.func.grad(lambda x: ours(x).sum())(on_device), plain.sum(0).expand(3, 32), **CLOSE)
    with torch.autocast(DEVICE, torch.bfloat16), torch.inference_mode():
        assert_same(ours(on_device), x.bfloat16() @ plain.bfloat16().T)
    with pytest.raises(RuntimeError, match="multiplies floats"):
        ours(on_device.byte())


@pytest.mark.filterwarnings("error:.*without replay")
def test_a_training_step_is_replayed():
    weight, plain = weights(12, 32)

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def loss(x, tokens):
        return _packed.linear(x + _packed.embedding(tokens, weight, x.dtype), weight).mean()

    for _ in range(4):
        x, tokens = torch.randn(3, 32), torch.randint(12, (3,))
        ours = x.to(DEVICE).requires_grad_()
        got = loss(ours, tokens.to(DEVICE))
        got.backward()
        want = [((x + plain[tokens]) @ plain.T).mean(), plain.sum(0).expand(3, 32) / 36]
        assert_same([got, ours.grad], want, **CLOSE)


def scaled(rows, depth, recipe, is_right):
    """A float8 matrix, its scales in CUDA's layout, and their product."""
    down, across = {"TensorWise": (rows, depth), "RowWise": (1, depth), "BlockWise1x128": (1, 128)}.get(
        recipe, (128, 128)
    )
    matrix, grid = torch.randn(rows, depth).to(torch.float8_e4m3fn), torch.rand(rows // down, depth // across)
    expanded = matrix.float() * grid.repeat_interleave(down, 0).repeat_interleave(across, 1)
    if recipe == "BlockWise128x128":
        grid = torch.nn.functional.pad(grid, (0, -grid.shape[1] % 4)).T
    elif recipe == "BlockWise1x128":
        grid = grid.T.contiguous().T
    elif is_right:
        grid = grid.T
    return matrix.to(DEVICE), grid.to(DEVICE), expanded


@pytest.mark.parametrize(
    "recipes",
    [
        ("TensorWise", "TensorWise"),
        ("RowWise", "RowWise"),
        ("BlockWise1x128", "BlockWise128x128"),
        ("BlockWise128x128", "BlockWise1x128"),
    ],
    ids="-".join,
)
def test_scaled_mm(recipes):
    (a, of_a, left), (b, of_b, right) = (
        scaled(128, 256, recipes[0], False),
        scaled(256, 256, recipes[1], True),
    )
    kinds, bias = [getattr(ScalingType, recipe) for recipe in recipes], torch.randn(256).bfloat16()
    got = scaled_mm(a, b.T, of_a, kinds[0], of_b, kinds[1], bias=bias.to(DEVICE))
    assert_same(got, (left @ right.T + bias).bfloat16(), rtol=1e-2, atol=1e-4)
    with pytest.raises((RuntimeError, ValueError)):
        scaled_mm(a, b.T, of_a.repeat(2, 1), kinds[0], of_b, kinds[1])
