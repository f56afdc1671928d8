"""Two processes on loopback share one device. torchrun runs this file, and each rank runs every scenario."""

import copy
import os
import random
import socket
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from parity import DEVICE, assert_same
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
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


@scenario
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


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@scenario
def two_groups_in_opposite_orders(rank):
    groups, both = [dist.new_group(), dist.new_group()], values(rank).repeat(2)
    for parts in (both.chunk(2), (both[::2], both[1::2])):
        for work in [dist.all_reduce(parts[i], group=groups[i], async_op=True) for i in (rank, 1 - rank)]:
            work.wait()
    assert both.tolist() == [20, 24, 28, 32] * 2


@scenario
def a_collective_overlaps_a_message(rank):
    gradient, activation = values(rank), values(rank)
    if rank == 1:
        dist.recv(activation, 0)
    work = dist.all_reduce(gradient, async_op=True)
    if rank == 0:
        assert not work.is_completed() and not work.get_future().done()
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(milliseconds=1))
        dist.send(activation, 1)
    assert work.wait() and work.wait()
    assert_same([*work.result(), activation], [torch.tensor([10.0, 12, 14, 16]), values(0, "cpu")])


@scenario
def progress_without_a_wait(rank):
    x, y = blank(6), values(rank)
    if rank == 0:
        receipt = dist.irecv(x)
        assert not receipt.is_completed()
    dist.all_reduce(y, async_op=True)
    dist.barrier()
    assert y.tolist() == [10, 12, 14, 16]
    if rank == 0:
        eventually(receipt.is_completed)
        assert x.tolist() == [10, 11, 12, 13, -1, -1] and receipt._source_rank() == 1
        dist.irecv(y, 1)
        eventually(lambda: y.tolist() == [10, 11, 12, 13])
    else:
        dist.send(values(rank), 0)
        dist.send(values(rank), 0)


@scenario
def a_collective_follows_the_one_that_writes_its_input(rank):
    part, whole = blank(2), blank()
    dist.reduce_scatter_tensor(part, values(rank), async_op=True)
    dist.all_gather_into_tensor(whole, part, async_op=True)
    dist.all_reduce(whole[1:], async_op=True).wait()
    assert whole.tolist() == [10, 24, 28, 32]


def random_calls(rank, device):
    """Several calls are in flight between kernels, and they are waited for in any order and manner."""
    choices, numbers = random.Random(0), torch.Generator().manual_seed(rank)
    calls = [
        lambda x, y: [dist.all_reduce(x, async_op=True)],
        lambda x, y: [dist.broadcast(y, 1, async_op=True)],
        lambda x, y: [dist.all_gather(list(y.chunk(2)), x[:4], async_op=True)],
        lambda x, y: [dist.all_gather_into_tensor(y, x[4:], async_op=True)],
        lambda x, y: [dist.reduce_scatter_tensor(y[2:6], x, async_op=True)],
        lambda x, y: [dist.all_to_all_single(y, x, async_op=True)],
        lambda x, y: dist.batch_isend_irecv(
            [dist.P2POp(dist.irecv, y, 1 - rank), dist.P2POp(dist.isend, x, 1 - rank)]
        ),
    ]
    state = [torch.randint(99, (8,), generator=numbers).to(device) for _ in range(6)]
    for _ in range(40):
        pairs = zip(state[::2], state[1::2], strict=True)
        works = [work for x, y in pairs for work in choices.choice(calls)(x.add_(1), y)]
        for work in choices.sample(works, len(works)):
            work.wait()
        state = [(x * 3 + state[i - 1]) % 101 for i, x in enumerate(state)]
    return state


@scenario
def random_calls_match_the_cpu(rank):
    assert_same(random_calls(rank, DEVICE), random_calls(rank, "cpu"))


@scenario
def futures_hold_the_outputs(rank):
    x, whole = values(rank), blank(8)
    doubled = dist.all_reduce(x, async_op=True).get_future().then(lambda done: done.value()[0].mul_(2))
    assert doubled.wait().tolist() == x.tolist() == [20, 24, 28, 32]
    parts = dist.all_gather_into_tensor(whole, values(rank), async_op=True).get_future().wait()
    assert_same(torch.cat(parts), torch.cat([values(0, "cpu"), values(1, "cpu")]))


@scenario
def functional_collectives(rank):
    from torch.distributed import _functional_collectives as functional

    group = dist.group.WORLD
    sums = functional.all_reduce_coalesced([values(rank), values(rank) * 2], "sum", group)
    part = functional.reduce_scatter_tensor(values(rank), "sum", 0, group)
    assert (sums[1] - sums[0]).tolist() == [10, 12, 14, 16]
    assert functional.all_gather_tensor(part + 1, 0, group).tolist() == [11, 13, 15, 17]


@scenario
def sparse_sums(rank):
    x = (values(rank) * torch.eye(4, device=DEVICE)[rank + 1]).to_sparse()
    dist.all_reduce(x)
    assert x.to_dense().tolist() == [0, 1, 12, 0]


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
    deaf, x = dist.new_group([0, 1]), blank()
    dist.barrier()
    if rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.irecv(x, 1, deaf).wait(timedelta(milliseconds=1))
        # The timeout has closed the group's connections.
        with pytest.raises(RuntimeError):
            dist.all_reduce(x, group=deaf, async_op=True).get_future().wait()
    assert x.tolist() == [-1] * 4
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


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.heads = nn.Linear(6, 6), nn.ModuleList(nn.Linear(6, 2) for _ in range(3))

    def forward(self, x, head):
        return self.heads[head](self.trunk(x).tanh())


def accumulate(rank, device, hook, as_view):
    """Each rank uses a head of its own, and neither uses the third."""
    torch.manual_seed(0)
    model = DistributedDataParallel(
        Branches().to(device),
        bucket_cap_mb=1e-5,
        find_unused_parameters=True,
        gradient_as_bucket_view=as_view,
    )
    if hook:
        model.register_comm_hook(None, hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for first, second in torch.randn(2, 4, 2, 5, 6)[rank].to(device):
        optimizer.zero_grad()
        with model.no_sync():
            model(first, rank).square().mean().backward()
        model(second, rank).square().mean().backward()
        optimizer.step()
    assert model.module.heads[2].weight.grad is None
    return list(model.parameters())


@scenario
def data_parallel_options_match_the_cpu(rank):
    for options in (
        (None, False),
        (default_hooks.allreduce_hook, True),
        (default_hooks.fp16_compress_hook, True),
    ):
        got, expected = (accumulate(rank, device, *options) for device in (DEVICE, "cpu"))
        assert_same(got, expected, str(options), rtol=1e-3, atol=1e-4)


@scenario
def data_parallel_overlaps_with_backward(rank):
    """Rank 1 starts its backward pass only when rank 0 has gone on past the buckets of its last layers."""
    torch.manual_seed(0)
    network, batch = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.randn(2, 5, 4)
    model = DistributedDataParallel(copy.deepcopy(network).to(DEVICE), bucket_cap_mb=1e-5)
    signals, x = dist.new_group(), batch[rank].to(DEVICE).requires_grad_()
    for _ in range(2):  # the buckets take their final order
        model(x).sum().backward()
    model.zero_grad()
    loss = model(x).sum()
    if rank == 0:
        x.register_hook(lambda _: dist.barrier(signals))
    else:
        dist.barrier(signals)
    loss.backward()
    (network(batch).sum() / 2).backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in network.parameters()])


def leave_calls_unfinished(rank):
    """The process must still end well."""
    dist.irecv(blank(), 1 - rank, tag=1)
    dist.irecv(blank(), tag=2)
    dist.barrier()
    dist.all_reduce(values(rank), async_op=True)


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
        # The ways to name a backend differ only in the devices that a group serves.
        for run_scenario in (
            SCENARIOS if backend is None else (reductions, subgroups_and_cpu_tensors, objects)
        ):
            run_scenario(rank)
        if backend is None:
            leave_calls_unfinished(rank)
        else:
            dist.destroy_process_group()
    assert torch.anygpu.stats()["fallbacks"] == 0
    print("passed")
