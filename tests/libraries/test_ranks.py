"""Two ranks, with no device named, must end where one process with all the data ends."""

import sys

import accelerate
import lightning
import tiny
import torch
from parity import DEVICE


def with_trainer(folder, ranks):
    run = tiny.trainer(tiny.llama(), folder, per_device_train_batch_size=8 // ranks)
    run.train()
    assert tiny.place_of(run.model) == DEVICE
    return run.model.lm_head.weight


def descend(model, optimizer, batches, backward):
    for _ in range(3):
        for x in batches:
            assert x.device.type == DEVICE
            optimizer.zero_grad()
            backward(model(x).square().mean())
            optimizer.step()
    return next(model.parameters())


def parts(ranks):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    return (
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        torch.utils.data.DataLoader(tiny.rows(), 8 // ranks),
    )


def with_accelerate(folder, ranks):
    accelerator = accelerate.Accelerator()
    weight = descend(*accelerator.prepare(*parts(ranks)), accelerator.backward)
    accelerator.wait_for_everyone()
    return weight


def with_lightning(folder, ranks):
    model = tiny.fit(lightning, 8 // ranks)
    assert model.computed[0] == DEVICE
    return model.layer.weight


def with_fabric(folder, ranks):
    fabric = lightning.Fabric()
    fabric.launch()
    model, optimizer, batches = parts(ranks)
    return descend(*fabric.setup(model, optimizer), fabric.setup_dataloaders(batches), fabric.backward)


def train_all(folder, ranks):
    ways = (with_lightning, with_fabric, with_trainer, with_accelerate)
    return {train.__name__: train(folder, ranks).detach().cpu() for train in ways}


def test_ranks_synchronise(run_python, tmp_path):
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    )
    run_python(*launcher, __file__, tmp_path, PYTHONPATH=":".join(sys.path), GLOO_SOCKET_IFNAME="lo")
    expected = train_all(tmp_path, 1)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    import torch_anygpu

    torch_anygpu.enable()
    torch.save(train_all(sys.argv[1], 2), f"{sys.argv[1]}/{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()
