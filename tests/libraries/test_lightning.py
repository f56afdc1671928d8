import importlib

import pytest
import tiny
import torch
from parity import DEVICE

PRECISIONS = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def package(request):
    return importlib.import_module(request.param)


@pytest.mark.parametrize("accelerator", ["auto", "gpu", DEVICE])
def test_trainer_takes_the_device(package, accelerator):
    ours, plain = (tiny.fit(package, accelerator=name) for name in (accelerator, "cpu"))
    assert (ours.computed[0], plain.computed[0]) == (DEVICE, "cpu")
    torch.testing.assert_close(ours.layer.weight, plain.layer.weight)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_trainer_in_mixed_precision(package, precision):
    assert tiny.fit(package, precision=precision).computed == (DEVICE, PRECISIONS[precision])


@pytest.mark.parametrize("name", ["lightning.fabric", "lightning_fabric"])
def test_fabric_takes_the_device_and_scales_its_loss(name):
    fabric = importlib.import_module(name).Fabric(precision="16-mixed")
    layer = torch.nn.Linear(4, 1, bias=False)
    model, _ = fabric.setup(layer, torch.optim.SGD(layer.parameters(), 0.1))
    fabric.backward(model(torch.ones(1, 4, device=fabric.device)).sum() / 2**10)
    assert layer.weight.device.type == DEVICE and layer.weight.grad.tolist() == [[2**6] * 4]


def test_a_device_that_is_not_there_is_named(package):
    with pytest.raises(ValueError, match=r"devices \[15\]"):
        package.Trainer(devices=[15])
