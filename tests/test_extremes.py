"""Every family of operators on equal, huge, tiny, cancelling, tied and sparse values."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from parity import (
    DEVICE,
    FLOATS,
    ROUNDS,
    Sampler,
    assert_same,
    check,
    check_error,
    check_rounding,
    check_sum,
    with_gradients,
)
from test_pointwise import ACTIVATIONS, ARITY

aten = torch.ops.aten
F32 = torch.float32
# Further rounds, for hunting, also try the dtypes that would cost more kernels.
HUNTING = ROUNDS > 1
# Float64 judges these, and so cannot be one of them.
EACH_DTYPE = pytest.mark.parametrize("dtype", FLOATS[:3] if HUNTING else [F32], ids=str)
WIDE_DTYPES = pytest.mark.parametrize("dtype", [F32, *[torch.float64, torch.complex64] * HUNTING], ids=str)


def draws(name, dtype, *shapes):
    """Dense tensors of each kind in turn, so that all kinds share their kernels."""
    sampler = Sampler(f"{name} {dtype}")
    for _ in sampler.kinds():
        yield [sampler.values(math.prod(shape), dtype).view(shape) for shape in shapes]


def mixture(name, dtype, count):
    """Vectors in which every kind meets itself and the others. Gaps keep the CPU on its scalar path."""
    sampler = Sampler(f"{name} {dtype}")
    vectors = [
        torch.cat([sampler.values(8, dtype) for _ in range(8) for _ in sampler.kinds()]) for _ in range(count)
    ]
    mixed = [torch.cat([x, x[torch.randperm(len(x), generator=sampler.generator)]]) for x in vectors]
    return [torch.stack([x, x], -1)[:, 0] for x in mixed]


@pytest.mark.parametrize("name", [name for name in ARITY if not name.startswith(("bitwise", "gcd", "lcm"))])
def test_pointwise(name):
    sizes = {
        "addcmul": lambda x, a, b: x.abs(),
        "addcdiv": lambda x, a, b: x.abs(),
        "lerp": lambda a, b, weight: a.abs() + b.abs(),
        "logaddexp": lambda a, b: 1,
        "logaddexp2": lambda a, b: 1,
        "logit": lambda x: 1,
        "sinc": lambda x: 1,
    }
    arguments = mixture(name, F32, ARITY[name])
    check_rounding(getattr(torch, name), *arguments, sizes=sizes.get(name))


def test_complex_division_at_the_ends_of_the_range():
    a, b = mixture("division", torch.complex64, 2)
    check_rounding(lambda a, b: (a / b, b.reciprocal(), b.sgn()), a, b + (b == 0), floor=2)


def test_special_functions_at_the_ends_of_the_range():
    x = torch.tensor([1.5e-38, 1e-30, 1e16, 1e18, 1e30])
    check_rounding(lambda x: (torch.special.scaled_modified_bessel_k0(x), x.polygamma(1)), x)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    operation = with_gradients(getattr(F, name))
    check_rounding(operation, *mixture(name, F32, 1), sizes=lambda x: (x.abs().clamp_max(4), 8))


# The inner, split and outer forms of the skeletons.
FORMS = [((5, 300), 1), ((2, 40000), 1), ((300, 8), 0)]
LINES = pytest.mark.parametrize(("shape", "dim"), FORMS if HUNTING else FORMS[:2], ids=str)
ROWS = pytest.mark.parametrize(("shape", "dim"), FORMS if HUNTING else FORMS[:1], ids=str)


@EACH_DTYPE
@ROWS
def test_sums_and_extremes(shape, dim, dtype):
    for (x,) in draws("sums", dtype, shape):
        check_sum(lambda x: (x.sum(dim), x.cumsum(dim)), x, ulps=16, floor=shape[dim])
        check_rounding(lambda x: x.mean(dim), x, sizes=lambda x: x.abs().sum(dim), ulps=16 / shape[dim])
        check(lambda x: (x.max(dim), x.argmin(dim), x.cummax(dim)), x, rtol=0, atol=0)


@EACH_DTYPE
@LINES
def test_variance(shape, dim, dtype):
    for (x,) in draws("variance", dtype, shape):
        check_rounding(lambda x: torch.std_mean(x, dim), x, sizes=lambda x: (0, x.abs().mean(dim)), ulps=16)
        if HUNTING or shape == FORMS[0][0]:
            check_rounding(lambda x: x.var(dim), x, ulps=32)


def test_complex_statistics_and_scans():
    for (x,) in draws("complex", torch.complex64, (3, 40)):
        check_rounding(lambda x: torch.std_mean(x, 1), x, sizes=lambda x: (0, x.abs().mean(1)), ulps=16)
        check_sum(lambda x: x.cumsum(1), x, floor=80)
    check(lambda x: x.cumprod(0), torch.tensor([0] + [10j] * 200))


@WIDE_DTYPES
@LINES
def test_equal_values_have_their_own_mean_and_no_variance(shape, dim, dtype):
    sampler = Sampler("constant")
    for _ in sampler.kinds():
        levels = sampler.values(shape[1 - dim], dtype)
        x = levels.unsqueeze(dim).expand(shape).contiguous().to(DEVICE)
        assert_same(torch.std_mean(x, dim), (torch.zeros_like(levels.real), levels), rtol=0, atol=0)


# name: (the operation on [4, 6, 50], the axes of its statistics)
NORMS = {
    "layer": (lambda x, eps: F.layer_norm(x, [50], eps=eps), [2]),
    "group": (lambda x, eps: F.group_norm(x, 1, eps=eps), [1, 2]),
    "instance": (lambda x, eps: F.instance_norm(x, eps=eps), [2]),
    "batch": (lambda x, eps: F.batch_norm(x, None, None, training=True, eps=eps), [0, 2]),
    "batch, channels last": (
        lambda x, eps: F.batch_norm(x.mT.flatten(0, 1), None, None, training=True, eps=eps).view(4, 50, 6).mT,
        [0, 2],
    ),
}


@EACH_DTYPE
@pytest.mark.parametrize("name", NORMS)
def test_norms(name, dtype):
    norm, dims = NORMS[name]

    def sizes(x):
        # The mean's rounding, in deviations. Where the squares overflow, the CPU's answers are 0 or NaN.
        squares = x.square().sum(dims, keepdim=True).to(torch.promote_types(dtype, F32))
        inverse = (x.var(dims, correction=0, keepdim=True) + 1e-5).rsqrt()
        return torch.where(squares.isinf(), math.inf, x.abs().mean(dims, keepdim=True) * inverse)

    for (x,) in draws(name, dtype, (4, 6, 50)):
        check_rounding(partial(norm, eps=1e-5), x, sizes=sizes, floor=1000)
    shape = [1 if axis in dims else size for axis, size in enumerate((4, 6, 50))]
    for (levels,) in draws(name, dtype, shape):
        x = levels.clamp(-min(1e30, torch.finfo(dtype).max), min(1e30, torch.finfo(dtype).max))
        assert not norm(x.expand(4, 6, 50).contiguous().to(DEVICE), 1e-12).any()


@EACH_DTYPE
def test_rms_norm(dtype):
    for (x,) in draws("rms", dtype, (5, 64)):
        check_rounding(lambda x: F.rms_norm(x, [64]), x)


def test_running_variance_far_below_epsilon():
    def running(x):
        mean, variance = x.new_zeros(3), x.new_ones(3)
        F.batch_norm(x, mean, variance, training=True, momentum=1.0, eps=1e-3)
        return variance

    x = Sampler("running").values(120, F32).view(40, 3) * torch.tensor([1e-8, 0, 1])
    check_rounding(running, x)


@EACH_DTYPE
@ROWS
def test_softmax(shape, dim, dtype):
    def sizes(x):
        gap = 1 + (x - x.amax(dim, keepdim=True)).abs().clamp_max(1e30)
        return gap * x.softmax(dim), gap, 1 + x.amax(dim).abs()

    for (x,) in draws("softmax", dtype, shape):
        check_rounding(lambda x: (x.softmax(dim), x.log_softmax(dim), x.logsumexp(dim)), x, sizes=sizes)


@WIDE_DTYPES
@pytest.mark.parametrize(("shape", "dim"), [((3, 700), 1), ((2, 70000), 1), ((20000, 3), 0)], ids=str)
def test_running_sums_never_move_against_their_terms(shape, dim, dtype):
    sampler = Sampler("monotonic")
    for signs in (lambda x: x.abs(), lambda x: x):
        normal, choice = (sampler.values(math.prod(shape), dtype).view(shape) for _ in range(2))
        terms = signs(normal.real * (normal.real * 3).exp() * (choice.real > 0)).to(dtype)
        terms = terms * (1 - 1j) if dtype.is_complex else terms
        moves = (
            terms.to(DEVICE)
            .cumsum(dim)
            .cpu()
            .diff(dim=dim, prepend=torch.zeros_like(terms.narrow(dim, 0, 1)))
        )
        if dtype.is_complex:
            moves, terms = torch.view_as_real(moves), torch.view_as_real(terms)
        assert ((moves == 0) | (moves.sign() == terms.sign())).all()


@pytest.mark.parametrize("scale", [1, 1e-36])
def test_a_class_of_weight_zero_is_never_drawn(scale):
    count = 50000 if scale == 1 else 4
    weights = (
        (torch.randn(count).mul(3).exp() if scale == 1 else torch.ones(count))
        * (torch.arange(count) % 2)
        * scale
    )
    assert weights[weights.to(DEVICE).multinomial(400000, replacement=True).cpu()].all()


@WIDE_DTYPES
@pytest.mark.parametrize("length", [700, 70000])
def test_products_stay_zero_and_in_range(length, dtype):
    x = torch.full((2, length), 16.0, dtype=dtype)
    x[0, 3] = 0
    # The whole never leaves the range, though runs of it do.
    big = 2.0 ** (1000 if dtype == torch.float64 else 120)
    x[1] = torch.tensor([1 / big, big, big, 1 / big], dtype=dtype).repeat(length // 4)
    expected = x.cumprod(1)
    assert_same((x.to(DEVICE).cumprod(1), x.to(DEVICE).prod(1)), (expected, expected[:, -1]), rtol=0, atol=0)


@EACH_DTYPE
def test_short_products(dtype):
    for (x,) in draws("products", dtype, (40, 7)):
        if dtype != torch.float64:
            check_rounding(lambda x: (x.prod(1), x.cumprod(1)), x)
    x = torch.tensor([[0, 2, math.inf, 3], [-0.0, 2, 2, -2], [math.inf, 1e-3, -1, 2], [1, math.nan, 0, 1]])
    check(lambda x: (x.prod(1), x.cumprod(1), x.cumprod(1).nan_to_num().signbit()), x.to(dtype))


@EACH_DTYPE
@pytest.mark.parametrize("name", ["mse_loss", "smooth_l1_loss", "huber_loss"])
def test_losses_of_differences(name, dtype):
    loss = with_gradients(partial(getattr(F, name), reduction="none"))
    check_rounding(loss, *mixture(name, dtype, 2), floor=8)


def test_cross_entropies():
    labels = torch.arange(12) * 5 % 33
    for (x,) in draws("entropy", F32, (12, 33)):
        loss = with_gradients(partial(F.cross_entropy, reduction="none"))
        check_rounding(loss, x, labels, sizes=lambda x, _: (1, 8))
        targets = (x.flip(0) > 0).float()
        check_rounding(partial(F.binary_cross_entropy, reduction="none"), x.abs().clamp_max(1), targets)
        with_logits = partial(F.binary_cross_entropy_with_logits, reduction="none")
        check_rounding(with_logits, x, targets, sizes=lambda x, _: 1 + x.abs())


@EACH_DTYPE
def test_products_and_convolution(dtype):
    for a, b, c in draws("matmul", dtype, (24, 72), (72, 40), (40,)):
        check_sum(lambda a, b, c: (torch.addmm(c, a, b), b @ c, c @ c), a, b, c, ulps=16, floor=144)
    for x, weight in draws("convolution", dtype, (2, 4, 7, 7), (8, 4, 3, 3)):
        check_sum(partial(F.conv2d, padding=1), x, weight, ulps=16, floor=72)


@WIDE_DTYPES
@pytest.mark.parametrize("size", [3, 8])
def test_a_factor_of_zero_hides_what_it_hides_on_the_cpu(size, dtype):
    def products(c, a, b, **factors):
        return (
            torch.addmm(c, a[0], b[0], **factors),
            torch.baddbmm(c, a, b, **factors),
            torch.addbmm(c, a, b, **factors),
            torch.addmv(c[0], a[0], b[0, 0], **factors),
            torch.addr(c, a[0, 0], b[0, 0], **factors),
        )

    ones = torch.ones(2, size, size, dtype=dtype)
    check(partial(products, alpha=0, beta=2), ones[0], ones * math.nan, ones)
    if size == 8 or HUNTING:
        check(partial(products, alpha=0, beta=0), ones[0] * math.nan, ones, ones)


def test_alpha_comes_before_an_overflow_and_not_before_nothing():
    huge = torch.full((3,), 1e30)
    check(lambda c, x: torch.addr(c, x, x, alpha=1e-30), torch.ones(3, 3), huge)
    check(partial(torch.addmm, alpha=math.inf), torch.ones(3), torch.ones(3, 0), torch.ones(0, 3))


@EACH_DTYPE
def test_attention(dtype):
    # The scores' rounding moves the weights. Once it nears 1, it decides which keys win.
    def sizes(query, key, value):
        scores = (query.abs() @ key.abs().mT).amax(-1, keepdim=True)
        # Cooperative matrices round the weights to 16 bits.
        rounding = scores + max(1, torch.finfo(dtype).eps / torch.finfo(F32).eps)
        total = value.abs().sum(-2, keepdim=True)
        overflows = (scores > 1e5) | total.to(torch.promote_types(dtype, F32)).isinf()
        return torch.where(overflows, math.inf, rounding * total / 8)

    for query, key, value in draws("attention", dtype, *[(1, 2, 40, 16)] * 3):
        for arguments in ((query, key, value), (query, key * 0, value), (query.sign(), key.sign(), value)):
            check_rounding(F.scaled_dot_product_attention, *arguments, sizes=sizes, floor=80)


@EACH_DTYPE
def test_sorting_and_searching(dtype):
    def ordered(x):
        values, indices = x.sort(stable=True)
        return (
            values,
            indices,
            x.topk(7).values,
            x.median(1).values,
            torch.searchsorted(values, x),
            x.unique(),
        )

    for (x,) in draws("sorting", dtype, (3, 200)):
        check(ordered, x, rtol=0, atol=0)


@EACH_DTYPE
def test_scatters_and_pools(dtype):
    index = torch.arange(60) ** 2 % 7
    for x, source in draws("scatter", dtype, (7, 8), (60, 8)):
        if dtype.itemsize > 2:
            check_sum(lambda x, i, source: x.index_add(0, i, source), x, index, source, ulps=16, floor=60)
        check(
            lambda x, i, source: x.scatter_reduce(0, i[:, None].expand(60, 8), source, "amax"),
            x,
            index,
            source,
        )
        check(partial(F.max_pool2d, kernel_size=3, return_indices=True), source[None], rtol=0, atol=0)


OPTIMIZERS = {
    "SGD": torch.optim.SGD,
    "SGD with all": partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "Adam": torch.optim.Adam,
    "Adam with all": partial(torch.optim.Adam, betas=(0.25, 0.5), weight_decay=0.1, amsgrad=True),
    "AdamW": torch.optim.AdamW,
    "AdamW without decay": partial(torch.optim.AdamW, weight_decay=0, betas=(0.0, 0.0)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fused_optimizers(name):
    def trained(parameter, *grads):
        optimizer = OPTIMIZERS[name]([parameter], lr=0.1, fused=True)
        for parameter.grad in grads:
            optimizer.step()
        return parameter

    def sizes(parameter, *grads):
        return parameter.abs().nan_to_num(0, 0) + (
            sum(g.abs() for g in grads).nan_to_num(0, 0) / 8 if "SGD" in name else 1
        )

    check_rounding(trained, *(x.contiguous() for x in mixture(name, F32, 4)), sizes=sizes)
    values = torch.tensor([0, 1, -1e21, 3e38, math.inf, -math.inf])
    parameter, grad = (x.flatten() for x in torch.meshgrid(values, values, indexing="ij"))
    check(trained, parameter, grad, torch.ones(36), torch.ones(36))


def test_gradients_of_another_dtype_are_refused():
    x, labels, one, rows = torch.ones(3, 4), torch.arange(3), torch.ones(()), torch.ones(3, 1)
    image, image_labels, columns = x[..., None, None], labels[:, None, None], torch.ones(4)
    for wide, plain in ((one.double(), one), (one, one.double())):
        check_error(aten.nll_loss_backward, wide, x, labels, None, 1, -100, plain)
        check_error(aten.nll_loss2d_backward, wide, image, image_labels, None, 1, -100, plain)
    wanted = [True, False, False]
    check_error(aten.native_layer_norm_backward, x, x, [4], rows.double(), rows.double(), None, None, wanted)
    check_error(aten.native_group_norm_backward, x, x, rows, rows, columns.double(), 3, 4, 1, 1, wanted)
    check_error(
        aten.native_batch_norm_backward,
        x,
        x,
        None,
        None,
        None,
        columns.double(),
        columns.double(),
        True,
        0.1,
        wanted,
    )


@pytest.mark.parametrize("operation", [torch.round, torch.trunc, torch.floor, torch.ceil, torch.frac])
def test_large_doubles_are_rounded(operation):
    x = (2.0 ** torch.arange(-2, 56).double()[:, None] + torch.arange(8) / 4).flatten()
    x = torch.cat([x, -x])
    assert torch.equal(operation(x.to(DEVICE)).cpu(), operation(x))
