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
    with pytest.raises(ValueError, match="-2 devices"):
        package.Trainer(devices=-2)


QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)


class Greedy:
    """Each row of a batch takes a tenth of the largest tensor, but only a batch that fails asks for it."""

    batch_size = 2

    def on_train_batch_start(self, batch, index):
        size = len(batch) * torch.anygpu.get_device_properties().max_tensor_bytes // 10
        if len(batch) > 10:
            torch.empty(size, dtype=torch.uint8, device=self.device)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(tiny.rows().repeat(8, 1), self.batch_size)


@pytest.mark.parametrize("mode", ["power", "binsearch"])
def test_the_search_for_a_batch_size_survives_running_out_of_memory(package, tmp_path, mode):
    model = tiny.regression(type("Base", (Greedy, package.LightningModule), {}))
    tuner = importlib.import_module(f"{package.__name__}.tuner").Tuner
    trainer = package.Trainer(default_root_dir=tmp_path, max_epochs=1, **QUIET)
    assert 8 <= tuner(trainer).scale_batch_size(model, mode=mode, steps_per_trial=1) <= 10


def test_the_sanity_check_does_not_change_what_training_draws(package):
    class Drawing(package.LightningModule):
        def validation_step(self, x):
            torch.rand_like(x)

        def on_train_start(self):
            self.drawn = torch.rand(4, device=self.device).tolist()

    def drawn_after(steps):
        model, rows = tiny.regression(Drawing), torch.utils.data.DataLoader(tiny.rows(), 8)
        package.Trainer(max_steps=1, num_sanity_val_steps=steps, **QUIET).fit(model, rows, rows)
        return model.drawn

    assert drawn_after(1) == drawn_after(0)
