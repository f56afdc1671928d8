"""Nested tensors in the jagged layout."""

import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, assert_same

LENGTHS = [3, 1, 6, 2]


def jagged(values, lengths=LENGTHS):
    offsets = torch.tensor([0, *lengths]).cumsum(0).to(values.device)
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths)
    )


def compare(operation, *tensors, tolerance=1e-4):
    def run(device):
        leaves = [x.to(device, copy=True).requires_grad_() for x in tensors]
        out = operation(*leaves)
        out = out.values() if out.is_nested else out
        return out, torch.autograd.grad(out.sin().sum(), leaves)

    assert_same(run(DEVICE), run("cpu"), rtol=tolerance, atol=tolerance)


@pytest.fixture
def values():
    torch.manual_seed(0)
    return torch.randn(sum(LENGTHS), 8)


def test_linear_layers_and_norms(values):
    def block(x, weight, gain):
        x = jagged(x)
        return F.rms_norm(x + F.gelu(F.linear(F.layer_norm(x, [8], gain), weight, gain)), [8], gain)

    compare(block, values, torch.randn(8, 8), torch.randn(8))


@pytest.mark.parametrize("lengths", [LENGTHS, [0, 12, 0]])
def test_padding_and_reductions_over_the_ragged_axis(values, lengths):
    compare(lambda x: jagged(x, lengths).to_padded_tensor(-2.0), values)
    compare(lambda x: jagged(x, lengths).to_padded_tensor(0.0, (len(lengths), 14, 8)), values)
    assert_same(jagged(values.to(DEVICE), lengths).sum(1), jagged(values, lengths).sum(1))
    compare(lambda x: jagged(x, lengths).softmax(1), values)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.float16])
def test_extremes_ignore_the_padding(values, dtype):
    x = (values.abs() * 9).to(dtype)
    assert_same(*([jagged(y).amin(1), jagged(y).amax(1)] for y in (x.to(DEVICE), x)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_attention(values, dtype, tolerance):
    def attend(queries, memory):
        q = jagged(queries).unflatten(-1, [2, 4]).transpose(1, 2)
        kv = jagged(memory, [2, 2, 1, 4]).unflatten(-1, [2, 4]).transpose(1, 2)
        return F.scaled_dot_product_attention(q, kv, kv).transpose(1, 2).flatten(-2)

    compare(attend, values.to(dtype), torch.randn(9, 8).to(dtype), tolerance=tolerance)


def test_attention_with_dropout_trains(values):
    x = values.to(DEVICE).requires_grad_()
    heads = jagged(x).unflatten(-1, [2, 4]).transpose(1, 2)
    dropped, whole = (F.scaled_dot_product_attention(heads, heads, heads, dropout_p=p) for p in (0.5, 0))
    dropped.values().sum().backward()
    assert x.grad.isfinite().all()
    assert not torch.equal(dropped.values(), whole.values())


def test_lists_move_to_the_device_and_back(values):
    rows = values.split(LENGTHS)
    moved = torch.nested.nested_tensor(list(rows), layout=torch.jagged).to(DEVICE)
    assert_same(moved.unbind(), rows)
    assert_same(torch.nested.nested_tensor(list(rows), layout=torch.jagged, device=DEVICE).unbind(), rows)


@pytest.mark.parametrize("offsets", [[0, 5, 3], [0, 3, 99], [-1, 2, 4]])
def test_bad_offsets_are_an_error(values, offsets):
    x = values.to(DEVICE)
    with pytest.raises((RuntimeError, IndexError), match=r"offsets|out of bounds"):
        torch.nested.nested_tensor_from_jagged(x, torch.tensor(offsets, device=DEVICE)).to_padded_tensor(
            0.0
        ).cpu()
    assert_same(x + 0, values)
