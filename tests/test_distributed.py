"""Two processes on loopback share one device. torchrun runs this file, and each rank runs every scenario."""

import copy
import os
import socket
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from parity import DEVICE, assert_same
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_anygpu

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def values(rank, device=DEVICE):
    return torch.arange(4.0, device=device) + 10 * rank


def blank(size=4):
    return torch.full((size,), -1.0, device=DEVICE)


@scenario
def reductions(rank):
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.complex64):
        x = values(rank).to(dtype)
        dist.all_reduce(x)
        assert x.tolist() == [10, 12, 14, 16]
    x = values(rank)
    dist.all_reduce(x, dist.ReduceOp.MAX)
    assert x.tolist() == [10, 11, 12, 13]
    x = values(rank)
    dist.reduce(x, dst=1)
    assert rank == 0 or x.tolist() == [10, 12, 14, 16]
    part = blank(2)
    dist.reduce_scatter_tensor(part, values(rank))
    assert part.tolist() == [[10, 12], [14, 16]][rank]


def sharded_training(rank):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3))
    sharded, x = copy.deepcopy(whole).to(DEVICE), torch.randn(6, 4)
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2,))
    for module in (sharded[0], sharded[2], sharded):
        fully_shard(module, mesh=mesh)
    for model, rows in ((whole, x), (sharded, x[rank::2].to(DEVICE))):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(rows).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    assert_same([part.full_tensor() for part in sharded.parameters()], list(whole.parameters()))


@scenario
def rearrangements(rank):
    both = [[0, 1, 2, 3], [10, 11, 12, 13]]
    x = values(rank)
    dist.broadcast(x, src=1)
    assert x.tolist() == both[1]
    parts = [blank(), blank()]
    dist.all_gather(parts, values(rank))
    assert [part.tolist() for part in parts] == both
    x = blank(8)
    dist.all_gather_into_tensor(x, values(rank))
    assert x.view(2, 4).tolist() == both
    parts = [blank(), blank()] if rank == 1 else None
    dist.gather(values(rank), parts, dst=1)
    assert rank == 0 or [part.tolist() for part in parts] == both
    x = blank()
    dist.scatter(x, [values(1), values(0)] if rank == 0 else None, src=0)
    assert x.tolist() == both[1 - rank]
    dist.all_to_all_single(x, values(rank))
    assert x.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][rank]


@scenario
def calls_in_quick_succession(rank):
    """gloo's thread needs the GIL to free one call's tensors while the next call is being queued."""
    x = values(rank)
    for _ in range(300):
        dist.broadcast(x, src=1)
    assert x.tolist() == [10, 11, 12, 13]


@scenario
def views_and_autograd_modes(rank):
    x = values(rank)
    dist.all_reduce(x[1::2])
    assert x.tolist() == [10 * rank, 12, 10 * rank + 2, 16]
    x = values(0).view(2, 2)
    x = x.t().contiguous().t() if rank else x
    dist.all_reduce(x)
    assert x.tolist() == [[0, 2], [4, 6]]
    weight = nn.Parameter(values(rank))
    dist.broadcast(weight, src=0)
    assert weight.tolist() == [0, 1, 2, 3]
    x = values(rank)
    with torch.inference_mode():
        y = values(rank)
        dist.all_reduce(x)
        dist.all_reduce(y)
    assert x.tolist() == y.tolist() == [10, 12, 14, 16]


@scenario
def asynchronous_calls(rank):
    x, y = values(rank), values(rank)
    first, second = dist.all_reduce(x, async_op=True), dist.broadcast(y, src=0, async_op=True)
    assert second.wait(timedelta(seconds=60)) and second.is_completed()
    assert y.tolist() == [0, 1, 2, 3]
    assert_same(first.get_future().wait(), [torch.tensor([10.0, 12, 14, 16])])
    assert dist.barrier(async_op=True).wait()
    dist.barrier(device_ids=[0])


@scenario
def point_to_point(rank):
    other = 1 - rank
    for source in (0, None):
        x = values(rank)
        if rank == 0:
            dist.send(x, dst=1)
        else:
            assert dist.recv(x, src=source) == 0
        assert x.tolist() == [0, 1, 2, 3]
    # Both ranks receive first, which would hang if a receive blocked.
    x = blank()
    operations = [dist.P2POp(dist.irecv, x, other), dist.P2POp(dist.isend, values(rank), other)]
    assert all(work.wait() for work in dist.batch_isend_irecv(operations))
    assert x.tolist() == values(other).tolist()


@scenario
def objects(rank):
    gathered = [None, None]
    dist.all_gather_object(gathered, {"rank": rank})
    assert gathered == [{"rank": 0}, {"rank": 1}]
    message = [f"from {rank}", values(rank)]
    dist.broadcast_object_list(message, src=1, device=torch.device(DEVICE))
    assert message[0] == "from 1"
    assert_same(message[1], values(1, "cpu"))


@scenario
def subgroups_and_cpu_tensors(rank):
    for group in (None, dist.new_group([0, 1])):
        for device in ("cpu", DEVICE):
            x = values(rank, device)
            dist.all_reduce(x, group=group)
            assert x.tolist() == [10, 12, 14, 16]


@scenario
def inside_a_compiled_function(rank):
    @torch.compile(fullgraph=True)
    def mean(x):
        dist.all_reduce(x)
        return x / 2

    assert mean(values(rank)).tolist() == [5, 6, 7, 8]


@scenario
def errors(rank):
    with pytest.raises(RuntimeError, match="invalid root rank"):
        dist.group.WORLD.broadcast(values(rank), 5)
    impatient = dist.new_group([0, 1])
    dist.distributed_c10d._set_pg_timeout(timedelta(milliseconds=100), impatient)
    if rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.all_reduce(values(rank), group=impatient, async_op=True).wait()
    dist.barrier()


def train(model, inputs, targets):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return list(model.parameters())


@scenario
def data_parallel_matches_one_process(rank):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))
    batch = torch.randn(8, 6), torch.randn(8, 2)
    expected = train(copy.deepcopy(network), *batch)
    share = [tensor.chunk(2)[rank].to(DEVICE) for tensor in batch]
    for options in (
        {},
        {"device_ids": [0]},
        {"find_unused_parameters": True, "gradient_as_bucket_view": True},
    ):
        replica = copy.deepcopy(network).to(DEVICE)
        replica[0].bias.data += rank  # the wrapper must start every rank from rank 0's weights
        assert_same(train(DistributedDataParallel(replica, **options), *share), expected, str(options))
    compiled = torch.compile(DistributedDataParallel(copy.deepcopy(network).to(DEVICE)))
    assert_same(train(compiled, *share), expected, "compiled")


@pytest.fixture
def torchrun(run_python):
    def run(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        return run_python(*launcher, f"--master-port={port}", *arguments, GLOO_SOCKET_IFNAME=loopback).stdout

    return run


def test_every_scenario_passes_on_both_ranks(torchrun):
    assert torchrun(__file__).count("passed") == 2


def test_the_example_learns(torchrun):
    losses = [float(line.split()[-1]) for line in torchrun("examples/ddp.py").splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 2


if __name__ == "__main__":
    torch_anygpu.enable()
    rank = int(os.environ["RANK"])
    store, _, _ = next(dist.rendezvous("env://"))
    for backend in ("gloo", "anygpu:gloo", None):
        own_keys = dist.PrefixStore(str(backend), store)
        dist.init_process_group(
            backend, store=own_keys, rank=rank, world_size=2, timeout=timedelta(minutes=2)
        )
        for run_scenario in SCENARIOS:
            run_scenario(rank)
        if backend is None:  # once, since DTensor remembers meshes whose group is gone
            sharded_training(rank)
        dist.destroy_process_group()
    assert torch.anygpu.stats()["fallbacks"] == 0
    print("passed")
