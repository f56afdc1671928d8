import pytest
import torch
from parity import DEVICE, DTYPES, ROUNDS, Sampler, check, check_error, whole, with_gradients


def indices(sampler, shape, lowest, size):
    index = sampler.tensor(shape, torch.int64)
    whole(index).random_(lowest, size, generator=sampler.generator)
    return index


@pytest.mark.parametrize("dtype", DTYPES)
def test_reading_and_writing_by_index(dtype):
    sampler = Sampler(str(dtype))
    for _ in range(ROUNDS):
        x = sampler.tensor([5, 6, 3], dtype, writable=True)
        check(
            lambda x, i, j: (x[i], x[:, j], x[i, :, 1], x[i, j[:4]]),
            x,
            indices(sampler, [2, 4], -5, 5),
            indices(sampler, [7], -6, 6),
        )
        check(
            lambda x, i: (x.gather(1, i), x.index_select(1, i[0, :, 0])), x, indices(sampler, [4, 9, 2], 0, 6)
        )
        distinct, source = torch.tensor([4, 0, 3]), sampler.tensor([3, 6, 3], dtype)
        check(lambda x, i, source: x.index_put_((i,), source), x, distinct, source)
        check(lambda x, i, source: x.index_copy_(0, i, source).index_fill_(1, i, 1), x, distinct, source)
        check(
            lambda x, i, source: x.scatter_(0, i.view(3, 1, 1).expand(3, 5, 2), source), x, distinct, source
        )


@pytest.mark.filterwarnings("ignore:anygpu has no kernel")
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_repeated_indices_all_count(dtype, request):
    if dtype.itemsize > 4:  # there are no 64-bit atomics
        request.getfixturevalue("fallback_allowed")
    sampler = Sampler(str(dtype))
    x, ones = sampler.tensor([3, 4], dtype, writable=True).zero_(), torch.ones(3, 90, dtype=dtype)
    index = indices(sampler, [3, 90], 0, 4)
    check(lambda x, i, ones: x.scatter_add_(1, i, ones), x, index, ones)
    check(lambda x, i, ones: x.index_add_(1, i[0], ones), x, index, ones)
    check(lambda x, i, ones: x.index_put_((i[0] % 3, i[1]), ones[0], accumulate=True), x, index, ones)


def test_masks():
    sampler = Sampler("masks")
    for _ in range(6 * ROUNDS):
        shape = sampler.shape()
        x, mask = sampler.tensor(shape, torch.float32, writable=True), sampler.tensor(shape, torch.bool)
        check(lambda x, mask: (mask.nonzero(), x[mask], x.masked_select(mask)), x, mask, strides=False)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"scale_grad_by_freq": True}])
def test_embedding(options):
    sampler = Sampler("embedding")
    lookup = with_gradients(lambda table, i: torch.nn.functional.embedding(i, table, **options))
    check(lookup, sampler.tensor([6, 5], torch.float32), indices(sampler, [3, 7], 0, 6))


@pytest.mark.parametrize("bad", [4, -5, 2**32 + 1])
def test_an_index_out_of_range_touches_nothing_and_is_reported(bad):
    canvas, index = torch.zeros(12, device=DEVICE), torch.tensor([1, bad], device=DEVICE)
    canvas[4:8][index] = torch.ones(2, device=DEVICE)
    with pytest.raises(IndexError, match="index_put"):
        torch.anygpu.synchronize()
    assert canvas.nonzero().tolist() == [[5]]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
def test_rows_that_move_as_vectors(dtype):
    table, index = Sampler("rows").values(7 * 3 * 48, dtype).view(7, 3, 48), torch.tensor([[6, 0], [2, -1]])
    check(lambda x, i: (x[i], x[:, i % 3], x[1:, :, 16:][i % 6], x[..., 1:17][i]), table, index)
    check_error(lambda x, i: x[i + 1], table, index)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float64])
def test_many_small_parts_are_joined_in_few_launches(dtype):
    sampler = Sampler(f"parts {dtype}")

    def join(*parts):
        before = torch.anygpu.stats()["launches"]
        whole = torch.cat(parts, 1)
        assert torch.anygpu.stats()["launches"] - before <= 6
        return whole

    parts = [sampler.values(6 * size, dtype).view(3, size, 2) for size in sampler.choices(range(9), k=100)]
    parts[40] = parts[40].mT.contiguous().mT
    check(join, *parts)
