import copy
import io
from functools import partial

import pytest
import torch
from parity import DEVICE, assert_same
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "fused SGD": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.1, fused=True),
    "Adam, one by one": partial(optim.Adam, lr=0.01, foreach=False),
    "fused Adam": partial(optim.Adam, lr=0.01, weight_decay=0.1, amsgrad=True, maximize=True, fused=True),
    "AdamW": partial(optim.AdamW, lr=0.01),
    "fused AdamW": partial(optim.AdamW, lr=torch.tensor(0.01), fused=True),
    "RMSprop": optim.RMSprop,
    "Adagrad": optim.Adagrad,
    "fused Adagrad": partial(optim.Adagrad, lr_decay=0.1, weight_decay=0.1, maximize=True, fused=True),
    "fused Adagrad, rate in a tensor": partial(optim.Adagrad, lr=torch.tensor(0.1), eps=0.01, fused=True),
}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0), nn.Linear(16, 8))


def loss_of(model):
    x = torch.linspace(-2, 3, 80).view(10, 8).to(model[0].weight.device)
    return (model(x) - x.sin()).square().mean()


def step(model, optimizer):
    optimizer.zero_grad()
    loss_of(model).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_follow_the_cpu(name, model):
    models = copy.deepcopy(model).to(DEVICE), model
    for one in models:
        optimizer = OPTIMIZERS[name](one.parameters())
        for _ in range(4):
            step(one, optimizer)
    assert_same(*(one.state_dict() for one in models))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_lowers_products_and_keeps_losses_wide(dtype, model):
    expected = loss_of(model)
    with torch.autocast(DEVICE, dtype):
        out = model.to(DEVICE)(torch.ones(8, device=DEVICE))
        assert (out.dtype, out.softmax(0).dtype, out.exp().dtype) == (dtype, torch.float32, torch.float32)
        assert_same(loss_of(model), expected, rtol=2e-2, atol=0)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_overflows_and_grows(fused, model):
    reference = copy.deepcopy(model)
    optimizer, scaler = (
        optim.Adam(model.to(DEVICE).parameters(), fused=fused),
        torch.amp.GradScaler(DEVICE, 64, growth_interval=1),
    )
    scales = []
    for factor in (float("inf"), 1):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [32, 64]
    loss_of(reference).backward()
    optim.Adam(reference.parameters()).step()
    assert_same(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints_replay_dropout(reentrant, model):
    model[2].p = 0.5
    x, gradients = torch.ones(4, 8, device=DEVICE, requires_grad=True), []
    for forward in (model.to(DEVICE), partial(checkpoint, model, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x.grad = None
        forward(x).sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


def test_resuming_continues_bit_for_bit(model):
    model[2].p = 0.5
    optimizer, file = optim.AdamW(model.to(DEVICE).parameters()), io.BytesIO()
    step(model, optimizer)
    torch.save((model.state_dict(), optimizer.state_dict(), torch.anygpu.get_rng_state()), file)
    step(model, optimizer)

    file.seek(0)
    weights, moments, generator = torch.load(file, map_location=DEVICE)
    resumed = copy.deepcopy(model)
    resumed.load_state_dict(weights)
    optimizer = optim.AdamW(resumed.parameters())
    optimizer.load_state_dict(moments)
    torch.anygpu.set_rng_state(generator)
    step(resumed, optimizer)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loader_with_workers_pins_its_batches():
    total = torch.zeros((), device=DEVICE)
    for (batch,) in DataLoader(
        TensorDataset(torch.arange(100.0)), batch_size=16, num_workers=2, pin_memory=True
    ):
        assert batch.is_pinned()
        total += batch.to(DEVICE, non_blocking=True).sum()
    assert total.item() == 4950
