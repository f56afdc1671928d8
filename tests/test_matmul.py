import math

import pytest
import torch
from parity import DEVICE, DTYPES, ROUNDS, Sampler, check, check_error, summed, whole, with_gradients

SIZES = [0, 1, 1, 3, 8, 20, 33, 64]


def small_integers(sampler, shape, dtype, **options):
    """Their products add up exactly, in any order and in any dtype's accumulator."""
    tensor = sampler.tensor(shape, dtype, **options)
    if dtype.is_floating_point or dtype.is_complex:
        storage = whole(tensor)
        (torch.view_as_real(storage) if dtype.is_complex else storage).div_(2).round_()
    return tensor


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_sizes_and_layouts(dtype):
    sampler, judge = Sampler(str(dtype)), check_error if dtype == torch.bool else check
    for _ in range(ROUNDS * (4 if dtype == torch.float32 else 1)):
        batch, rows, columns, depth = sampler.randint(1, 3), *sampler.choices(SIZES, k=3)
        a, b = (
            small_integers(sampler, [batch, rows, depth], dtype),
            small_integers(sampler, [batch, depth, columns], dtype),
        )
        out = small_integers(sampler, [batch, rows, columns], dtype, writable=True)
        if dtype == torch.bool and 0 in (rows, columns, depth):
            continue
        judge(lambda a, b, out: torch.bmm(a, b, out=out), a, b, out)
        judge(
            lambda c, a, b: torch.addmm(c, a[0], b[0], beta=2, alpha=3),
            small_integers(sampler, [columns], dtype),
            a,
            b,
        )
        judge(torch.mv, a[0], small_integers(sampler, [depth], dtype))


# Each size of tile, their ragged edges, and a split depth.
@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [(256, 512, 128), (250, 383, 77), (60, 520, 64), (20, 24, 5000), (1, 300, 2000)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_larger_products(rows, columns, depth, dtype):
    generator = torch.Generator().manual_seed(0)
    a, b = (
        torch.randint(-4, 5, shape, generator=generator).to(dtype)
        for shape in ((rows, depth), (depth, columns))
    )
    check(torch.mm, a, b, rtol=0, atol=0)
    check(torch.mm, a.t().contiguous().t(), b.t().contiguous().t(), rtol=0, atol=0)


def test_linear_and_its_gradients():
    sampler = Sampler("linear")
    tensors = (sampler.tensor(shape, torch.float32) for shape in ([3, 10, 24], [17, 24], [17]))
    check(with_gradients(torch.nn.functional.linear), *tensors, strides=False, **summed(torch.float32, 400))


def test_lazy_conjugates_are_applied():
    sampler = Sampler("conjugate")
    a, b = (small_integers(sampler, [5, 5], torch.complex64) for _ in range(2))
    check(lambda a, b: (a.mH @ b, a @ b.conj(), torch.vdot(a[0], b[0]), a[0].conj() @ b[1]), a, b)


def test_nan_reaches_only_its_own_row_and_beta_zero_ignores_it():
    a = torch.ones(5, 7)
    a[4, 6] = math.nan
    check(lambda c, a: torch.addmm(c, a, a.t().nan_to_num(), beta=0), torch.full((5,), math.nan), a)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("ends", [[0, 3, 3, 70, 136], [136], [8, 16, 136]])
def test_grouped_products_read_no_offset_on_the_host(ends, dtype):
    def whole_numbers(*shape):
        return torch.randint(-2, 3, shape).to(dtype)

    def grouped(left, right, ends):
        before = torch.anygpu.stats()["reads"]
        result = torch._grouped_mm(left, right, ends)
        assert torch.anygpu.stats()["reads"] == before
        return result

    tokens, experts = whole_numbers(136, 24), whole_numbers(len(ends), 40, 24)
    ends = torch.tensor(ends, dtype=torch.int32)
    for left, right in (tokens, experts.mT), (experts, tokens.T), (tokens.T, whole_numbers(136, 40)):
        check(grouped, left, right, ends, rtol=0, atol=0)


def test_grouped_products_stay_inside_whatever_the_offsets():
    tokens, experts = torch.ones(16, 8, device=DEVICE), torch.ones(3, 8, 8, device=DEVICE)
    ends = torch.tensor([1 << 30, 5, -4], dtype=torch.int32, device=DEVICE)
    assert (torch._grouped_mm(tokens, experts, ends) == 8).all()
