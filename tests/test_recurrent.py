"""nn.LSTM, nn.GRU and nn.RNN over whole sequences."""

import copy
import functools

import pytest
import torch
from parity import DEVICE, ROUNDS, Sampler, assert_same, twin
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.checkpoint import checkpoint

import torch_anygpu

KINDS = {
    "LSTM": nn.LSTM,
    "GRU": nn.GRU,
    "tanh": nn.RNN,
    "relu": functools.partial(nn.RNN, nonlinearity="relu"),
}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(params=KINDS)
def make(request):
    torch.manual_seed(0)
    return KINDS[request.param]


@pytest.fixture
def plain_cpu():
    """oneDNN's LSTM has no forward mode or projections, and its own way with special values."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


def on_both(run, layer, *tensors, **tolerance):
    results = [
        run(copy.deepcopy(layer).to(device), *(twin(x, device) for x in tensors))
        for device in (DEVICE, "cpu")
    ]
    assert_same(*results, repr(layer), **(CLOSE | tolerance))


def outputs_of(layer, x, *states):
    out, last = layer(x, (states if len(states) == 2 else states[0]) if states else None)
    return [out.data if isinstance(out, PackedSequence) else out, *tree_flatten(last)[0]]


def loss_of(outputs):
    return sum((out * out.detach().cos()).sum() for out in outputs)


def test_any_shape_layout_and_length(make):
    draw = Sampler(repr(make(1, 1)))
    for _ in range(8 * ROUNDS):
        steps, batch, inputs, width = (draw.choice([1, 2, 5, 8]) for _ in range(4))
        options = {name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
        dtype = draw.choice([torch.float32, torch.float32, torch.float64])
        layer = make(inputs, width, draw.randint(1, 2), dtype=dtype, **options)
        shape = [batch, steps, inputs] if layer.batch_first else [steps, batch, inputs]
        state_shape = [layer.num_layers * (1 + layer.bidirectional), batch, width]
        states = [draw.tensor(state_shape, dtype) for _ in range(1 + isinstance(layer, nn.LSTM))]
        lengths = [draw.randint(1, steps) for _ in range(batch)] if draw.random() < 0.5 else None

        def run(layer, x, *states, lengths=lengths):
            leaves = [y.requires_grad_() for y in (x, *states, *layer.parameters())]
            x = pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False) if lengths else x
            outputs = outputs_of(layer, x, *states)
            with torch.inference_mode():
                evaluated = outputs_of(layer, x, *states)
            return outputs, evaluated, torch.autograd.grad(loss_of(outputs), leaves)

        on_both(run, layer, draw.tensor(shape, dtype), *states)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_follow_float32(make, dtype):
    layer, x = make(6, 8, 2).to(dtype), torch.randn(7, 3, 6).to(dtype)

    def run(layer, x):
        if x.is_cpu:
            layer, x = layer.float(), x.float()
        outputs = outputs_of(layer, x.requires_grad_())
        assert all(out.dtype == x.dtype for out in outputs)
        return tree_map(torch.Tensor.float, [outputs, torch.autograd.grad(loss_of(outputs), x)])

    on_both(run, layer, x, atol=8 * torch.finfo(dtype).eps)


def test_autocast_keeps_the_states_in_float32(make):
    def run(layer, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            outputs = outputs_of(layer, x if x.is_cpu else x.bfloat16())
        return outputs, torch.autograd.grad(loss_of(outputs), layer.weight_hh_l0)

    on_both(run, make(6, 8, 2), torch.randn(5, 3, 6), rtol=0.03, atol=0.03)


def test_a_step_takes_few_launches(make):
    layer = make(4, 8).to(DEVICE)

    def launches(steps):
        x = torch.randn(steps, 2, 4).to(DEVICE)
        before = torch.anygpu.stats()["launches"]
        layer(x)[0].sum().backward()
        return torch.anygpu.stats()["launches"] - before

    assert (launches(40) - launches(8)) // 32 <= 4


def test_special_values_spread_as_on_the_cpu(make, plain_cpu):
    x = torch.randn(4, 4, 3)
    x[1, 0, 0], x[2, 1, 0], x[0, 2, 1] = torch.nan, torch.inf, -1e30
    on_both(outputs_of, make(3, 4), x)


def test_second_derivatives_when_one_tensor_has_several_roles(make):
    def penalty(layer, x):
        x.requires_grad_()
        states = [x[:2]] * (1 + isinstance(layer, nn.LSTM))
        out = outputs_of(layer, pack_padded_sequence(x, [4, 2, 1]), *states)
        slopes = torch.autograd.grad(
            sum(y.sin().sum() for y in out), [x, layer.weight_hh_l0], create_graph=True
        )
        return slopes, torch.autograd.grad(sum(y.square().sum() for y in slopes), [x, *layer.parameters()])

    on_both(penalty, make(3, 3, bidirectional=True), torch.randn(4, 3, 3))


def test_transforms_and_checkpointing(make, plain_cpu):
    def run(layer, x):
        def last(x):
            return layer(x)[0][-1]

        kept = checkpoint(last, x.requires_grad_(), use_reentrant=False)
        return (
            torch.autograd.grad(kept.relu_().sum(), x),
            torch.autograd.functional.jacobian(last, x, vectorize=True),
            torch.func.jvp(last, (x,), (x.cos(),)),
            torch.func.grad(lambda x: last(x).sum())(x),
        )

    on_both(run, make(2, 3), torch.randn(3, 2, 2))


def test_projections(plain_cpu):
    on_both(outputs_of, nn.LSTM(3, 6, 2, proj_size=2), torch.randn(4, 2, 3))


def test_dropout_acts_between_layers_in_training(make):
    layer, x = make(4, 4, 2, dropout=0.5).to(DEVICE), torch.randn(5, 3, 4).to(DEVICE)
    dropped = outputs_of(layer, x)[1]
    whole = outputs_of(layer.eval(), x)[1]
    assert torch.equal(dropped[0], whole[0])
    assert not torch.equal(dropped[1], whole[1])


def test_verify_follows_the_steps(make):
    layer = make(3, 4).to(DEVICE)
    with torch_anygpu.verify():
        layer(torch.randn(3, 2, 3).to(DEVICE))[0].sum().backward()
    assert layer.weight_hh_l0.grad.abs().sum() > 0


def test_bad_arguments_raise():
    gru, x = nn.GRU(3, 4).to(DEVICE), torch.randn(5, 3).to(DEVICE)
    hidden, weights = torch.zeros(1, 2, 4, device=DEVICE), gru._flat_weights
    for sizes, state, parameters in [
        ([2, 2, 2], hidden, weights),
        ([2, 2, 1], hidden.cpu(), weights),
        ([2, 2, 1], hidden, [weights[0], weights[1][:, :3], *weights[2:]]),
        ([2, 2, 1], hidden.double(), weights),
    ]:
        with pytest.raises(RuntimeError):
            torch.gru(x, torch.tensor(sizes), state, parameters, True, 1, 0.0, False, False)
