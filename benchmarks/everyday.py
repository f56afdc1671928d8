"""Operators that models meet now and then. A name's sizes hold at the full `side`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_anygpu._bench.layers import attention, both_ways, convolution, int4_linear, linear
from torch_anygpu._bench.workloads import FULL_SIDE, Workload, noise

# Two devices' random draws are only about as large as each other.
RANDOM = 2.0


def share(count: int, side: int) -> int:
    return max(count * side // FULL_SIDE, 1)


def integers(device: str, end: int, *shape: int) -> Tensor:
    return torch.randint(end, shape).to(device)


def order(device: str, side: int) -> Iterator[Workload]:
    long, rows, scores = noise(
        device, (share(1 << 23, side),), (share(4096, side), 1024), (share(8, side), 151936)
    )
    labels = integers(device, 100_000, share(1 << 22, side))
    yield Workload("sort 8M", torch.msort, [long])
    yield Workload("sort rows of 1024", lambda x: x.sort(1).values, [rows])
    yield Workload("sort 8 vocabularies", lambda x: x.sort(1, descending=True).values, [scores])
    yield Workload("top 50 of a vocabulary", lambda x: x.topk(50).values, [scores])
    yield Workload("top 8 of rows", lambda x: x.topk(8).values, [rows])
    yield Workload("median of rows", lambda x: x.median(1).values, [rows])
    yield Workload("unique 4M", torch.unique, [labels])
    yield Workload("nonzero 8M", torch.nonzero, [long > 0])
    yield Workload("masked select 8M", torch.masked_select, [long, long > 0])
    yield Workload("cumsum 8M", lambda x: x.cumsum(0), [long.abs()])
    yield Workload("bincount 4M", torch.bincount, [labels])
    yield Workload("multinomial", lambda x: x.multinomial(1), [scores.softmax(1)], RANDOM)


def index(device: str, side: int) -> Iterator[Workload]:
    nodes, edges, vocabulary = share(100_000, side), share(1_000_000, side), 50257
    table, features, messages, logits = noise(
        device, (vocabulary, 768), (nodes, 128), (edges, 128), (share(4096, side), vocabulary)
    )
    tokens, targets = integers(device, vocabulary, share(16384, side)), integers(device, nodes, edges)

    def summed(values: Tensor, places: Tensor, count: int = nodes) -> Tensor:
        return values.new_zeros(count, 128).index_add_(0, places, values)

    def largest(values: Tensor, places: Tensor) -> Tensor:
        return values.new_zeros(nodes, 128).scatter_reduce_(
            0, places[:, None].expand_as(values), values, "amax"
        )

    yield Workload("embedding", F.embedding, [tokens, table], calls=10)
    yield both_ways("embedding, both ways", partial(F.embedding, tokens), [table])
    yield Workload("index_select", lambda x, i: x.index_select(0, i), [features, targets], calls=10)
    yield Workload("index_add", summed, [messages, targets], calls=10)
    yield Workload("index_add, bfloat16", summed, [messages.bfloat16(), targets], 3e-2, calls=10)
    yield Workload("index_add into 16 rows", partial(summed, count=16), [messages, targets % 16], calls=10)
    yield Workload("scatter amax", largest, [messages, targets], calls=10)
    yield Workload("cat of 8", lambda *x: torch.cat(x, -1), noise(device, *[(share(64, side), 512, 96)] * 8))
    yield Workload("stack of 256", lambda *x: torch.stack(x), noise(device, *[(256,)] * 256))
    yield both_ways(
        "cross entropy", partial(F.cross_entropy, target=tokens[: len(logits)]), [logits], calls=4
    )
    yield Workload("dropout", lambda x: F.dropout(x, 0.1), [messages], RANDOM, calls=10)
    yield Workload("randn 64M", lambda: torch.randn(share(1 << 26, side), device=device), [], RANDOM)


def conv(device: str, side: int) -> Iterator[Workload]:
    def layer(
        name: str, image: tuple[int, ...], weight: tuple[int, ...], dtype: torch.dtype, **options: Any
    ) -> Workload:
        return convolution(name, device, (share(image[0], side), *image[1:]), weight, dtype, **options)

    for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16)):
        yield layer(f"3 x 3, {name}", (32, 128, 56, 56), (128, 128, 3, 3), dtype, padding=1)
        yield layer(f"1 x 1, {name}", (32, 256, 28, 28), (512, 256, 1, 1), dtype)
        yield layer(f"stem, {name}", (32, 3, 224, 224), (64, 3, 7, 7), dtype, stride=2, padding=3)
        yield layer(
            f"depthwise 3 x 3, {name}", (32, 144, 56, 56), (144, 1, 3, 3), dtype, padding=1, groups=144
        )
        yield layer(
            f"depthwise 7 x 7, {name}", (32, 192, 28, 28), (192, 1, 7, 7), dtype, padding=3, groups=192
        )
        yield layer(f"32 groups, {name}", (32, 256, 28, 28), (256, 8, 3, 3), dtype, padding=1, groups=32)
    upward = partial(F.conv_transpose2d, stride=2, padding=1)
    yield layer("transposed", (16, 256, 32, 32), (256, 128, 4, 4), torch.float32, function=upward)
    yield layer("1-D", (16, 256, 8000), (256, 256, 7), torch.float32, padding=3)
    yield layer("3-D", (2, 32, 64, 64, 64), (32, 32, 3, 3, 3), torch.float32, padding=1)


def layers(device: str, side: int) -> Iterator[Workload]:
    batch = share(32, side)
    maps, grid, latents, tokens, gain = noise(
        device,
        (batch, 128, 56, 56),
        (batch, 56, 56, 2),
        (share(2, side), 320, 128, 128),
        (512 * batch, 768),
        (768,),
    )
    yield both_ways("batch norm", lambda x: F.batch_norm(x, None, None, training=True), [maps])
    yield both_ways("group norm, bfloat16", lambda x: F.group_norm(x, 32), [latents.bfloat16()])
    narrow = [x.bfloat16() for x in (tokens, gain, gain)]
    yield both_ways("layer norm, bfloat16", lambda x, w, b: F.layer_norm(x, [768], w, b), narrow)
    yield both_ways("max pool", lambda x: F.max_pool2d(x, 3, 2, 1), [maps])
    yield both_ways("average pool", lambda x: F.avg_pool2d(x, 2), [maps])
    for mode in ("bilinear", "nearest"):
        yield both_ways(f"{mode} x 2", partial(F.interpolate, scale_factor=2, mode=mode), [maps[:8]])
    yield both_ways("grid sample", partial(F.grid_sample, grid=grid.tanh(), align_corners=False), [maps])
    for kind in (nn.LSTM, nn.GRU):
        network, text = kind(256, 512, 2).to(device), noise(device, (128, batch, 256))
        yield both_ways(
            f"{kind.__name__}, 128 steps", lambda x, network=network: network(x)[0], text, calls=2
        )

    signals, images, audio, points, one = noise(
        device,
        (128 * batch, 1024),
        (share(16, side), 512, 512),
        (share(8, side), 480_000),
        (128 * batch, 3),
        (1,),
    )
    spectrogram = partial(torch.stft, n_fft=400, hop_length=160, window=torch.hann_window(400).to(device))
    yield Workload("rfft of rows", lambda x: torch.view_as_real(torch.fft.rfft(x)), [signals])
    yield Workload("fft2", lambda x: torch.view_as_real(torch.fft.fft2(x)), [images])
    yield Workload("stft", lambda x: spectrogram(x, return_complex=True).abs(), [audio])
    yield Workload("cdist", lambda x: torch.cdist(x, x), [points])
    host = torch.randn(share(1 << 25, side))
    yield Workload("upload 128 MiB", lambda x: x.to(device, copy=True), [host], calls=2)
    yield Workload("download 128 MiB", lambda x: x.to("cpu", copy=True), [host.to(device)], calls=2)
    yield Workload("add and item", lambda x: torch.tensor((x + 1).item()), [one])


def sparse(device: str, side: int) -> Iterator[Workload]:
    nodes, edges = share(100_000, side), share(1_000_000, side)
    # A node's degree falls as the 2/3 power of its rank.
    ends = torch.stack(
        [(torch.rand(edges, dtype=torch.float64) ** 3 * nodes).long(), torch.randint(nodes, (edges,))]
    )
    graph = torch.sparse_coo_tensor(
        ends, torch.rand(edges), (nodes, nodes), check_invariants=True
    ).to_sparse_csr()
    yield Workload(
        "power-law CSR times 128 features", torch.mm, [graph.to(device), *noise(device, (nodes, 128))]
    )


def linalg(device: str, side: int) -> Iterator[Workload]:
    full, half, quarter = (share(count, side) for count in (2048, 1024, 512))
    plain, small = torch.randn(full, full), torch.randn(share(4096, side), 8, 8) + 6 * torch.eye(8)
    definite, plain = (plain @ plain.T / full + torch.eye(full)).to(device), plain.to(device)
    yield Workload("cholesky 2048", torch.linalg.cholesky, [definite], calls=3)
    yield Workload("solve 2048", torch.linalg.solve, [definite, plain], calls=3)
    yield Workload("qr 2048 x 512", lambda x: torch.linalg.qr(x).R.abs(), [plain[:, :quarter]], calls=3)
    yield Workload("eigh 1024", lambda x: torch.linalg.eigh(x)[0], [definite[:half, :half]], calls=3)
    yield Workload("svd 512", lambda x: torch.linalg.svd(x).S, [plain[:quarter, :quarter]], calls=3)
    yield Workload("inv of 4096 8 x 8", torch.linalg.inv, [small.to(device)])


def llm(device: str, side: int) -> Iterator[Workload]:
    def with_one_weight(workload: Workload) -> Workload:
        x, *weight = workload.inputs
        return replace(workload, run=lambda x: workload.run(x, *weight), inputs=[x])

    outputs = 16 * share(896, side)  # the CPU packs 16 at a time
    for rows in (1, 4, 16, 512):
        yield with_one_weight(linear(f"linear, {rows} rows", device, rows, outputs, 4096))
        yield with_one_weight(int4_linear(f"int4, {rows} rows", device, rows, outputs, 4096))
    for features, dtype in (*((n, torch.bfloat16) for n in (64, 128, 256)), (128, torch.float32)):
        shape = 2, share(16, side), share(2048, side), features
        yield attention(f"attention, {features} features, {dtype}", device, shape, dtype)


EVERYDAY_GROUPS = order, index, conv, layers, sparse, linalg, llm
