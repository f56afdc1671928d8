"""Scatters where several places meet, and indices out of range in every family that takes them."""

import pytest
import torch
from parity import DEVICE, DTYPES, Sampler, check, check_error

F = torch.nn.functional


def crowded(sampler, shape, size):
    return torch.randint(size, shape, generator=sampler.generator)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_last_assignment_holds(dtype):
    sampler = Sampler(f"last {dtype}")
    x, values = sampler.tensor([5, 7], dtype, writable=True), sampler.tensor([5, 300], dtype)
    index = crowded(sampler, [5, 300], 5)
    check(lambda x, i, v: x.scatter_(1, i, v), x, index, values)
    check(lambda x, i, v: x.index_put_((i[0], i[1]), v[0]), x, index, values)
    check(lambda x, i, v: x.index_copy_(1, i[0], v), x, index, values)


def test_the_last_assignment_holds_in_a_huge_table():
    table = torch.zeros(1 << 25, dtype=torch.int8, device=DEVICE)
    table[torch.tensor([9, -1, 9, 9], device=DEVICE)] = torch.tensor(
        [1, 2, 3, 4], dtype=torch.int8, device=DEVICE
    )
    assert (table[9].item(), table[-1].item()) == (4, 2)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.complex128])
def test_the_last_of_a_few_assignments_to_a_large_table_holds(dtype):
    sampler = Sampler(f"few {dtype}")
    x, values = sampler.tensor([2, 70000], dtype, writable=True), sampler.tensor([2, 40], dtype)
    index = crowded(sampler, [2, 40], 9) * 8000
    check(lambda x, i, v: x.scatter_(1, i, v), x, index, values)
    check(lambda x, i, v: x.index_copy_(1, i[0], v), x, index, values)
    check(lambda x, i: x.index_copy_(1, i[0], x[:, 1:41]), x, index)


@pytest.mark.parametrize("shape", [[5, 4, 7], [30, 4, 70]])
def test_a_few_flat_indices_into_a_tensor_with_gaps(shape):
    sampler = Sampler("flat")
    x = sampler.tensor(shape, torch.float32, writable=True).permute(2, 0, 1)[::2]
    index, values = torch.tensor([-1, x.numel() - 1]), torch.tensor([1.0, 2.0])
    puts = [lambda x, i, v, adds=adds: x.put_(i, v, adds).sum() for adds in (False, True)]
    for places in index, index // 3:
        check(torch.take, x, places)
        for put in puts:
            check(put, x, places, values, rtol=1e-4, atol=1e-3)
    check_error(torch.take, x, index + 1)
    for put in puts:
        check_error(put, x, index + 1, values)


def test_64_bit_sums_carry():
    values = torch.tensor([2**32 - 1, -3, 2**61, -(2**33)]).repeat(500)
    check(lambda x, i, v: x.index_add_(0, i, v), torch.ones(3).long(), torch.arange(2000) % 3, values)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_deterministic_sums_have_the_bits_of_a_loop(dtype):
    sampler = Sampler("deterministic")
    values, index = sampler.values(3000, dtype).view(1000, 3), crowded(sampler, [1000], 4)
    expected = torch.zeros(4, 3, dtype=dtype)
    for row, value in zip(index, values, strict=True):
        expected[row] += value
    values, index, zeros = values.to(DEVICE), index.to(DEVICE), torch.zeros(4, 3, dtype=dtype, device=DEVICE)
    for total in [
        zeros.index_add(0, index, values),
        zeros.index_put((index,), values, accumulate=True),
        zeros.scatter_add(0, index[:, None].expand(-1, 3), values),
        torch.ops.aten.embedding_dense_backward(values, index, 4, -1, False),
    ]:
        assert torch.equal(total.cpu(), expected)


OUT_OF_RANGE = {
    "gather": lambda x, i: x.gather(1, i[None]),
    "index": lambda x, i: x[:, i],
    "index_select": lambda x, i: x.index_select(1, i),
    "take": lambda x, i: x.take(i),
    "put": lambda x, i: x.put_(i, x[0, :2].clone()),
    "scatter": lambda x, i: x.scatter_(1, i[None], x.clone()),
    "scatter_add": lambda x, i: x.double().scatter_add_(1, i[None], x.double()),
    "scatter_reduce": lambda x, i: x.scatter_reduce_(1, i[None], x.clone(), "amax"),
    "index_add": lambda x, i: x.half().index_add_(1, i, x[:, :2].half()),
    "index_copy": lambda x, i: x.index_copy_(1, i, x[:, :2].clone()),
    "index_fill": lambda x, i: x.index_fill_(1, i, 1),
    "max_unpool2d": lambda x, i: F.max_unpool2d(x[None, :1, :2], i[None, None], 2),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
}


@pytest.mark.parametrize("bad", [10**6, -(2**40)])
@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_the_error_names_the_operator_and_the_device_stays_usable(name, bad):
    x = torch.ones(3, 4, device=DEVICE)
    with pytest.raises((IndexError, RuntimeError), match=f"^{name}: .*out of bounds"):
        OUT_OF_RANGE[name](x, torch.tensor([0, bad], device=DEVICE))
        torch.anygpu.synchronize()
    assert x.sum().item() == 12


def test_the_error_names_the_index():
    with pytest.raises(IndexError, match="index -4294967299 is out of bounds for dimension 1 with size 4"):
        torch.ones(3, 4, device=DEVICE).index_select(1, torch.tensor([-(2**32) - 3], device=DEVICE)).cpu()
