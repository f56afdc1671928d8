"""Random tensors in random layouts, and the comparison of an operation on the device with the CPU's."""

import math
import os
import random
import re

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map_only

DEVICE = "anygpu"
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]
SPECIALS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -3.0, math.inf, -math.inf, math.nan]
UNFRIENDLY = ["equal", "huge", "tiny", "cancelling", "tied", "sparse"]
DTYPE_REFUSAL = re.compile("not (yet )?implemented|support|can't be cast|dtype")

# More rounds and other seeds, for hunting: ANYGPU_TEST_ROUNDS=20 ANYGPU_TEST_SEED=7 pytest
ROUNDS = int(os.environ.get("ANYGPU_TEST_ROUNDS", "1"))
SEED = os.environ.get("ANYGPU_TEST_SEED", "0")


class Sampler(random.Random):
    """Its floats are normal, unless `kind` is set to one of UNFRIENDLY."""

    def __init__(self, name):
        super().__init__(f"{SEED} {name}")
        self.kind = None
        self.generator = torch.Generator().manual_seed(self.getrandbits(32))

    def shape(self, least_rank=0):
        """Mostly small and odd, sometimes empty, of high rank, or long enough for vectors and tiles."""
        kind = self.random()
        if kind < 0.1:
            return [self.choice([1, 2, 3]) for _ in range(self.randint(5, 8))]
        if kind < 0.45:
            return [self.choice([2, 16, 33, 40, 64]) for _ in range(max(2, least_rank))]
        sizes = [0] * (kind > 0.9) + [1, 2, 3, 4, 5, 8, 13]
        return [self.choice(sizes) for _ in range(self.randint(least_rank, 4))]

    def values(self, count, dtype, specials=False):
        if dtype == torch.bool:
            return torch.rand(count, generator=self.generator) < 0.5
        if dtype in INTEGERS:
            return torch.randint(-9 * dtype.is_signed, 10, (count,), generator=self.generator, dtype=dtype)
        values = (
            torch.randn(count, generator=self.generator, dtype=dtype if dtype.is_complex else torch.float64)
            * 2
        )
        if self.kind and dtype.is_complex:
            values = torch.complex(
                *(self.unfriendly(part.double(), dtype) for part in (values.real, values.imag))
            )
        elif self.kind:
            values = self.unfriendly(values, dtype)
        if specials and not dtype.is_complex:
            picks = torch.randint(4 * len(SPECIALS), (count,), generator=self.generator)
            values = torch.where(picks < len(SPECIALS), torch.tensor(SPECIALS)[picks % len(SPECIALS)], values)
        return values.to(dtype)

    def unfriendly(self, normal, dtype):
        """Finite values of this sampler's kind, none of them subnormal, made from normal float64 ones."""
        limits = torch.finfo(dtype)
        chance = torch.rand(normal.shape, generator=self.generator)
        level = self.choice([-1, 1]) * 10 ** self.uniform(-2, 3)
        # From where squares are still in range, to the end of the range.
        reach = self.choice([0.4, 0.5, 0.6, 0.97, 1])
        if self.kind == "equal":
            return torch.full_like(normal, level)
        if self.kind == "huge":
            return (normal * (limits.max**reach / 4)).clamp(-limits.max, limits.max)
        if self.kind == "tiny":
            return (normal.abs() + 1).copysign(normal) * limits.tiny**reach
        if self.kind == "cancelling":
            return normal + torch.where(chance < 0.5, 1.0, -1.0) * limits.eps ** -self.uniform(0.5, 1)
        if self.kind == "tied":
            return (chance * 3).floor().double() * level - level
        assert self.kind == "sparse"
        return torch.where(chance < 0.1, normal, 0)

    def kinds(self):
        """Sets each unfriendly kind in turn."""
        for self.kind in UNFRIENDLY * ROUNDS:
            yield self.kind

    def tensor(self, shape, dtype, specials=False, writable=False):
        """A view into a larger storage: dense, or offset, permuted, gapped or (unless writable) expanded."""
        axes = list(range(len(shape)))
        plain = self.random() < 0.3
        if not plain and self.random() < 0.5:
            self.shuffle(axes)
        strides, step = [0] * len(shape), 1
        for axis in reversed(axes):
            if not plain and not writable and self.random() < 0.1:
                continue
            step = step if plain or self.random() < 0.7 else self.choice([step * 2, step + 1, step + 4])
            strides[axis] = step
            step *= max(shape[axis], 1)
        offset = self.choice([0, 16] if plain else [0, 1, 3, 8])
        return self.values(offset + step + 9, dtype, specials).as_strided(shape, strides, offset)

    def broadcastable(self, shape):
        if self.random() < 0.7:
            return shape
        return [size if self.random() < 0.6 else 1 for size in shape[self.randint(0, len(shape)) :]]


def whole(tensor):
    """All of a tensor's storage."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def twin(tensor, device):
    """A copy with the same strides and offset, and the same elements around it."""
    copy = (
        whole(tensor).to(device, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    )
    return copy.requires_grad_(tensor.requires_grad)


def describe(value):
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)} strides {value.stride()} offset {value.storage_offset()}"
    return repr(value)


def assert_same(actual, expected, context="", **tolerance):
    for got, want in zip(tree_flatten(actual)[0], tree_flatten(expected)[0], strict=True):
        if isinstance(want, torch.Tensor):
            assert got.device.type == DEVICE, context
            got, want = got.detach().cpu(), want.detach()
        inexact = isinstance(want, torch.Tensor) and (want.is_floating_point() or want.is_complex())
        torch.testing.assert_close(
            got, want, equal_nan=True, msg=lambda m: f"{context}\n{m}", **(tolerance if inexact else {})
        )


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def significant_strides(tensor):
    return [
        stride
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if size > 1 and tensor.numel()
    ]


def twins(arguments):
    """The arguments on the CPU, and on the device."""
    return (tree_map_only(torch.Tensor, lambda t, d=d: twin(t, d), arguments) for d in ("cpu", DEVICE))


def check_error(operation, *arguments):
    """The CPU must raise, and the device the same kind of error, by its next synchronisation."""
    context = ", ".join(map(describe, tree_flatten(arguments)[0]))
    on_cpu, on_device = twins(arguments)
    with pytest.raises((RuntimeError, IndexError, TypeError, ValueError)) as expected:
        operation(*on_cpu)
    with pytest.raises(expected.type) as raised:
        operation(*on_device)
        torch.anygpu.synchronize()
    assert "ANYGPU_STRICT" not in str(raised.value), context


def check(operation, *arguments, strides=True, **tolerance):
    """The device must give the CPU's results and strides, and leave every storage as the CPU does."""
    context = ", ".join(map(describe, tree_flatten(arguments)[0]))
    on_cpu, on_device = twins(arguments)
    expected = operation(*on_cpu)
    actual = operation(*on_device)
    assert_same(actual, expected, context, **tolerance)
    for got, want in zip(tree_flatten(actual)[0], tree_flatten(expected)[0], strict=True):
        if strides and isinstance(want, torch.Tensor):
            assert significant_strides(got) == significant_strides(want), context
    storages = (tree_map_only(torch.Tensor, whole, side) for side in (on_device, on_cpu))
    assert_same(*storages, f"storages of {context}", **tolerance)


@pytest.fixture
def check_dtypes():
    """A `check` for calls in drawn dtypes, which is `check_error` where the CPU refuses those.

    Any other error fails, and so does a test that has compared no values.
    """
    compared = []

    def check_or_refuse(operation, *arguments, **options):
        try:
            operation(*next(twins(arguments)))
        except (RuntimeError, TypeError) as error:
            if not DTYPE_REFUSAL.search(str(error)):
                raise
            check_error(operation, *arguments)
        else:
            compared.append(check(operation, *arguments, **options))

    yield check_or_refuse
    assert compared, "the CPU refused every call"


def widened(tensor):
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64))


def check_rounding(operation, *arguments, sizes=None, ulps=8, floor=1):
    """Each result must be the CPU's, or the CPU's in float64, but for rounding.

    `sizes` takes the float64 arguments, and gives for each result the sum of its terms' magnitudes, which
    bounds the rounding in any order. Where that sum overflows, some order does, and any result will do.
    Underflow may cost `floor` times the smallest normal number.
    """
    context = ", ".join(map(describe, tree_flatten(arguments)[0]))

    def results(function, convert):
        return tree_flatten(function(*tree_map_only(torch.Tensor, convert, arguments)))[0]

    actual, plain = (
        results(operation, convert) for convert in (lambda t: t.to(DEVICE), lambda t: twin(t, "cpu"))
    )
    exact = results(operation, lambda t: widened(t.clone()))
    bounds = results(sizes, lambda t: widened(t.clone())) if sizes else [0.0] * len(exact)
    for i, (got, want, wide, size) in enumerate(zip(actual, plain, exact, bounds, strict=True)):
        assert (got.device.type, got.dtype, got.shape) == (DEVICE, want.dtype, want.shape), context
        if not (want.is_floating_point() or want.is_complex()):
            assert_same(got, want, context)
            continue
        stored, computed = (
            torch.finfo(want.dtype),
            torch.finfo(torch.promote_types(want.dtype, torch.float32)),
        )
        got, size = widened(got.cpu()), torch.as_tensor(size, dtype=torch.float64).detach()
        slack = ulps * computed.eps * size + floor * computed.tiny + stored.tiny * stored.eps
        passes = ~(size < computed.max)
        for answer in (widened(want), widened(wide.to(want.dtype))):
            near = (got - answer).abs() <= slack + max(ulps * computed.eps, stored.eps) * answer.abs()
            passes = passes | (near & answer.isfinite()) | (got == answer) | (got.isnan() & answer.isnan())
        wrong = ~passes
        assert not wrong.any(), (
            f"{context}\nresult {i} at {wrong.nonzero()[0].tolist()}, and {int(wrong.sum()) - 1} more: "
            f"{got[wrong][0]}, but the CPU has {want[wrong][0]}, and in float64 {wide[wrong][0]}"
        )


def check_sum(operation, *arguments, **options):
    """`check_rounding` for sums of products of the arguments, with no negative coefficient."""

    def sizes(*wide):
        return operation(*(x.abs() if x.is_floating_point() or x.is_complex() else x for x in wide))

    check_rounding(operation, *arguments, sizes=sizes, **options)


def with_gradients(operation):
    """The operation's result, and the gradients of a fixed weighted sum of it."""

    def run(*arguments):
        leaves = [
            a.requires_grad_()
            for a in arguments
            if isinstance(a, torch.Tensor) and (a.is_floating_point() or a.is_complex())
        ]
        result = operation(*arguments)
        weights = (torch.arange(result.numel()) % 5 - 1.5).to(result.dtype).view(result.shape)
        return result, torch.autograd.grad(result, leaves, weights.to(result.device), allow_unused=True)

    return run


def summed(dtype, terms=1):
    """Tolerances for a result whose terms, of size about 1, are added in another order than on the CPU."""
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.float32
    epsilon = torch.finfo(dtype).eps
    return {"rtol": 8 * epsilon, "atol": 8 * epsilon * math.sqrt(terms)}
