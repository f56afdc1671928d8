"""nn.SyncBatchNorm on two ranks, which run this file, against plain batch norm over the joined batch."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from parity import DEVICE, Sampler, assert_same, check
from torch import nn

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def compare_with_joined_batch(
    rank, shares, plain, shape, dtype=torch.float32, layout=torch.contiguous_format
):
    for parameter in plain.parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).to(DEVICE)
    tolerance = CLOSE if dtype == torch.float32 else {"rtol": 4e-3, "atol": 4e-3}
    for _ in range(2):
        x, upstream = ((torch.randn(sum(shares), *shape) * 2 + 3).to(dtype).float() for _ in range(2))
        expected = plain(x.requires_grad_())
        expected.backward(upstream)
        own, own_upstream = (
            t.detach().split(shares)[rank].to(DEVICE, dtype, memory_format=layout) for t in (x, upstream)
        )
        actual = synced(own.requires_grad_())
        actual.backward(own_upstream)
        if shares[rank] > 0:
            assert actual.dtype == dtype and actual.stride() == own.stride()
            mine = [t.split(shares)[rank] for t in (expected, x.grad)]
            assert_same([actual.float(), own.grad.float()], mine, str(shares), **tolerance)
    assert_same(list(synced.buffers()), list(plain.buffers()), **CLOSE)
    for ours, theirs in zip(synced.parameters(), plain.parameters(), strict=True):
        total = torch.zeros_like(ours) if ours.grad is None else ours.grad
        dist.all_reduce(total)
        assert_same(total, theirs.grad, **CLOSE)


def test_two_ranks_normalize_as_one(run_python, tmp_path):
    def run_rank(rank):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        return run_python(__file__, rank, tmp_path / "store", GLOO_SOCKET_IFNAME=loopback).stdout

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run_rank, range(2))) == ["passed\n"] * 2


def test_ranks_with_equal_counts_or_no_elements():
    x = torch.randn(12, 3) + 5
    parts = x.to(DEVICE).view(3, 4, 3)
    means, inverses = map(
        torch.stack, zip(*(torch.batch_norm_stats(part, 1e-3) for part in parts), strict=True)
    )
    expected = x.mean(0), (x.var(0, correction=0) + 1e-3).rsqrt()
    assert_same(torch.batch_norm_gather_stats(parts[0], means, inverses, None, None, 0.1, 1e-3, 4), expected)
    padded = (torch.cat([rows, torch.zeros_like(rows[:1])]) for rows in (means, inverses))
    counts = torch.tensor([4.0, 4, 4, 0], device=DEVICE)
    assert_same(
        torch.batch_norm_gather_stats_with_counts(parts[0], *padded, None, None, 0.1, 1e-3, counts), expected
    )
    with pytest.raises(RuntimeError, match="each of 3 channels"):
        torch.batch_norm_elemt(parts[0], None, None, counts, counts, 1e-3)


def test_updating_statistics_alone():
    draw = Sampler("update")
    for shape in ([5, 3], [2, 3, 4, 5]):
        x = draw.tensor(shape, torch.float32)
        check(torch.batch_norm_update_stats, x, torch.randn(3), torch.rand(3), 0.3, **CLOSE)
        check(torch.batch_norm_update_stats, x, None, None, 0.3, **CLOSE)


if __name__ == "__main__":
    import torch_anygpu

    torch_anygpu.enable()
    torch.manual_seed(0)
    rank = int(sys.argv[1])
    dist.init_process_group("gloo", store=dist.FileStore(sys.argv[2], 2), rank=rank, world_size=2)
    for shares in ([3, 3], [1, 6], [0, 4]):
        compare_with_joined_batch(rank, shares, nn.BatchNorm2d(4), [4, 3, 2])
    compare_with_joined_batch(rank, [5, 2], nn.BatchNorm1d(3, momentum=None, affine=False), [3])
    compare_with_joined_batch(rank, [2, 3], nn.BatchNorm1d(3, track_running_stats=False), [3, 5])
    compare_with_joined_batch(rank, [2, 3], nn.BatchNorm2d(4), [4, 3, 2], torch.float16, torch.channels_last)
    dist.destroy_process_group()
    print("passed")
