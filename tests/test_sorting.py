import pytest
import torch
from parity import DEVICE, FLOATS, INTEGERS, Sampler, assert_same, check

EXACT = {"strides": False, "rtol": 0, "atol": 0}
# Around a tile of 2,048, with several rows to a tile and several tiles to a row.
SHAPES = [[700, 3], [9, 33], [5, 1000], [2, 2048], [3, 2049], [1, 70001]]


def whole_range(sampler, shape, dtype):
    """Any bits, with ties and, for floats, special values."""
    if dtype == torch.bool:
        return sampler.tensor(shape, dtype)
    size = [*shape[:-1], shape[-1] * dtype.itemsize]
    bits = torch.randint(256, size, dtype=torch.uint8, generator=sampler.generator).view(dtype)
    return torch.where(sampler.tensor(shape, torch.bool), bits, sampler.tensor(shape, dtype, specials=True))


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS, *FLOATS])
def test_sorts_are_stable_over_all_bits(dtype):
    sampler = Sampler(f"sort {dtype}")
    for shape in SHAPES:
        x, descending = whole_range(sampler, shape, dtype), sampler.random() < 0.5
        check(lambda x, d=descending: x.sort(stable=True, descending=d), x, **EXACT)
    check(lambda x: x.sort(stable=True, dim=0), whole_range(sampler, [2100, 3], dtype), **EXACT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64])
@pytest.mark.parametrize("k", [0, 1, 50, 1024, 1025])
def test_the_top_of_long_rows_is_the_start_of_their_sort(dtype, k):
    sampler = Sampler(f"topk {dtype} {k}")
    for length in 2049, 9000:
        x = whole_range(sampler, [2, length], dtype)
        for largest in True, False:
            values, indices = x.sort(stable=True, descending=largest)
            assert_same(
                x.to(DEVICE).topk(k, largest=largest), (values[:, :k], indices[:, :k]), rtol=0, atol=0
            )
        assert_same(x.to(DEVICE).kthvalue(k + 1), (values[:, k], indices[:, k]), rtol=0, atol=0)


def test_a_sort_into_its_own_input():
    x = Sampler("in place").tensor([3, 3000], torch.float32, writable=True)
    check(lambda x: torch.sort(x, stable=True, out=(x, torch.empty_like(x, dtype=torch.long))), x, **EXACT)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_many_labels_of_any_extent(dtype):
    limits = torch.iinfo(dtype)
    for low, high in (5, 6), (-300, 300), (limits.max - 70000, limits.max), (limits.min, limits.max):
        labels = torch.randint(low, high, (70000,), dtype=dtype)
        check(lambda x: x.unique(return_inverse=True, return_counts=True), labels)
    check(lambda x: x.bincount(minlength=400), torch.randint(300, (70000,), dtype=dtype))


@pytest.mark.parametrize("shape", [[], [0], [31], [32], [5, 77], [3, 50, 901]])
def test_masks_of_any_length(shape):
    sampler = Sampler(f"masks {shape}")
    for dtype in torch.bool, torch.float16, torch.complex64:
        x, mask = sampler.tensor(shape, dtype, specials=True), sampler.tensor(shape, torch.bool)
        check(lambda x, mask: (x.nonzero(), x[mask], x.contiguous()[mask], x.masked_select(mask)), x, mask)
        check(lambda x, mask: x.masked_scatter(mask, x.flatten().flip(0)), x, mask)
