import pytest
import torch
import torch.nn.functional as F
from parity import (
    DTYPES,
    FLOATS,
    ROUNDS,
    SPECIALS,
    Sampler,
    assert_same,
    check,
    check_error,
    whole,
    with_gradients,
)

UNARY = [
    "abs",
    "acos",
    "acosh",
    "angle",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "bitwise_not",
    "ceil",
    "conj_physical",
    "cos",
    "cosh",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "frac",
    "isneginf",
    "isposinf",
    "log",
    "log10",
    "log1p",
    "log2",
    "logical_not",
    "logit",
    "nan_to_num",
    "neg",
    "reciprocal",
    "round",
    "rsqrt",
    "sgn",
    "sigmoid",
    "sign",
    "signbit",
    "sin",
    "sinc",
    "sinh",
    "sqrt",
    "square",
    "tan",
    "tanh",
    "trunc",
]
BINARY = [
    "add",
    "atan2",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "clamp_max",
    "clamp_min",
    "copysign",
    "div",
    "eq",
    "floor_divide",
    "fmax",
    "fmin",
    "fmod",
    "gcd",
    "ge",
    "gt",
    "heaviside",
    "hypot",
    "lcm",
    "le",
    "logaddexp",
    "logaddexp2",
    "logical_and",
    "logical_or",
    "logical_xor",
    "lt",
    "maximum",
    "minimum",
    "mul",
    "ne",
    "nextafter",
    "pow",
    "remainder",
    "sub",
    "xlogy",
]
TERNARY = ["addcmul", "addcdiv", "clamp", "lerp"]
DIVISIONS = ["floor_divide", "fmod", "remainder"]
ARITY = {name: count + 1 for count, names in enumerate([UNARY, BINARY, TERNARY]) for name in names}
ACTIVATIONS = [
    "celu",
    "elu",
    "gelu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "logsigmoid",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
    "softshrink",
    "softsign",
    "tanh",
]


def through_float32(operation, dtype):
    """The CPU rounds to 16 bits inside some operators. Ours round once, as from float32."""
    if dtype not in (torch.float16, torch.bfloat16):
        return operation

    def run(*tensors):
        if not tensors[0].is_cpu:
            return operation(*tensors)
        return operation(*tensors).copy_(operation(*(t.float() for t in tensors)))

    return run


@pytest.mark.parametrize("name", ARITY)
def test_random_dtypes_layouts_and_forms(name, check_dtypes):
    sampler, operation = Sampler(name), getattr(torch, name)
    for dtype in [torch.float32, *sampler.choices(DTYPES, k=4 * ROUNDS)]:
        shape = sampler.shape()
        form = sampler.choice(["new", "out", "in place"])
        others = [
            sampler.tensor(sampler.broadcastable(shape), dtype, specials=True) for _ in range(ARITY[name] - 1)
        ]
        first = sampler.tensor(shape, dtype, specials=True, writable=form == "in place")
        if name in DIVISIONS:
            avoid_integer_zeros(others[0])
        if dtype in (torch.float16, torch.bfloat16) and name in (
            "floor_divide",
            "logit",
            "xlogy",
            "sinc",
            "logaddexp",
            "logaddexp2",
        ):
            check_dtypes(through_float32(operation, dtype), first, *others)
        elif form == "in place" and hasattr(first, name + "_"):
            check_dtypes(lambda x, *rest: getattr(x, name + "_")(*rest), first, *others)
        elif form == "out":
            out = sampler.tensor(shape, sampler.choice([dtype, dtype, torch.float32]), writable=True)
            check_dtypes(
                lambda out, *inputs: operation(*inputs, out=out), out, first, *others, **tolerance_of(dtype)
            )
        else:
            check_dtypes(operation, first, *others)
    # The CPU may have refused all of those.
    dtype = torch.int16 if name.startswith(("bitwise", "gcd", "lcm")) else torch.float32
    check_dtypes(operation, *(sampler.tensor([5, 7], dtype, specials=True) for _ in range(ARITY[name])))


def avoid_integer_zeros(divisor):
    if not (divisor.is_floating_point() or divisor.is_complex()):
        whole(divisor).masked_fill_(whole(divisor) == 0, 3)


def tolerance_of(dtype):
    """A result that is cast to a wider `out` keeps the precision that it was computed in."""
    relative = {torch.float16: 1e-3, torch.bfloat16: 1.6e-2}.get(dtype)
    return {"rtol": relative, "atol": 1e-5} if relative else {}


@pytest.mark.parametrize("name", ["add", "mul", "div", "eq", "lt", "maximum", "pow", "remainder"])
def test_mixed_dtypes_and_scalars(name, check_dtypes):
    sampler, operation = Sampler(name), getattr(torch, name)
    for _ in range(6 * ROUNDS):
        shape = sampler.shape()
        first, second = (sampler.tensor(shape, sampler.choice(DTYPES)) for _ in range(2))
        if name == "pow":
            first = first.abs() if first.dtype != torch.bool else first
            second = second.real.clamp(0, 3) if second.dtype != torch.bool else second
        if name in DIVISIONS:
            avoid_integer_zeros(second)
        check_dtypes(operation, first, second)
        number = sampler.choice([2, 3, 0.5, 0.1, -1.0, True])
        check_dtypes(lambda x, number=number: operation(x, torch.tensor(number)), first)
        if name != "maximum":
            check_dtypes(operation, first, number)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name", [name for name in UNARY + BINARY if not name.startswith(("bitwise", "gcd", "lcm"))]
)
def test_special_values_and_the_sign_of_zero(name, dtype):
    values = torch.tensor(SPECIALS, dtype=dtype)
    grid = [values] if ARITY[name] == 1 else torch.meshgrid(values, values, indexing="ij")
    # Gaps keep the CPU on its scalar path, which rules where its paths differ.
    expected = getattr(torch, name)(*(torch.stack([x, x], -1)[..., 0] for x in grid))
    actual = getattr(torch, name)(*(x.to("anygpu") for x in grid))
    assert_same(actual, expected)
    if expected.is_floating_point():
        # C leaves it open which of two zeros fmax and fmin return.
        zeros = (expected == 0) & ((grid[0] != grid[-1]) if name in ("fmax", "fmin") else True)
        assert torch.equal(actual.cpu().signbit()[zeros], expected.signbit()[zeros])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_and_their_gradients(name):
    sampler = Sampler(name)
    for dtype in [torch.float32, *sampler.choices(FLOATS[2:], k=ROUNDS)]:
        check(with_gradients(getattr(F, name)), sampler.tensor(sampler.shape(), dtype), strides=False)
    dtype = sampler.choice(FLOATS[:2])
    check(through_float32(getattr(F, name), dtype), sampler.tensor(sampler.shape(), dtype), strides=False)


def test_gelu_by_tanh_and_gates():
    sampler = Sampler("gates")
    x = sampler.tensor([5, 6], torch.float32)
    check(with_gradients(lambda x: F.gelu(x, approximate="tanh")), x, strides=False)
    check(with_gradients(F.glu), x, strides=False)
    check(with_gradients(F.prelu), x, sampler.tensor([6], torch.float32), strides=False)


def test_where_and_masked_fill():
    sampler = Sampler("where")
    for dtype in DTYPES * ROUNDS:
        shape = sampler.shape()
        mask = sampler.tensor(sampler.broadcastable(shape), torch.bool)
        x, y = sampler.tensor(shape, dtype, specials=True, writable=True), sampler.tensor(shape, dtype)
        check(torch.where, mask, x, y)
        check(torch.Tensor.masked_fill_, x, mask, 1)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "floor_divide", "remainder", "fmod", "lt", "maximum"])
def test_integers_are_exact_over_their_whole_range(name, dtype):
    generator, limits = torch.Generator().manual_seed(0), torch.iinfo(dtype)
    a, b = torch.randint(limits.min, limits.max, (2, 2000), dtype=dtype, generator=generator)
    check(getattr(torch, name), a, (b >> torch.arange(2000, dtype=dtype) % (limits.bits - 4)) | 2)


@pytest.mark.parametrize("name", DIVISIONS)
def test_an_integer_division_by_zero_is_an_error(name):
    for dtype in torch.uint8, torch.int64:
        check_error(
            getattr(torch, name), torch.tensor([4, 5], dtype=dtype), torch.tensor([2, 0], dtype=dtype)
        )


def test_shifts_by_every_count():
    for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64):
        x, counts = torch.tensor([[-77], [0x1234_5678_9ABC_DE7B]]).to(dtype), torch.arange(-2, 70).to(dtype)
        check(lambda x, counts: (x << counts, x >> counts), x, counts)


def test_subnormals_survive_comparisons_sign_tests_and_log():
    x = torch.tensor([1e-45, -1e-45, 3e-39, -3e-39, 0.0])
    check(
        lambda x: (x > 0, x == 0, x.sign(), -x, x.abs(), x.bool(), x.max(), x.argmin(), x.relu(), x.floor()),
        x,
        rtol=0,
        atol=0,
    )
    check(lambda x: (x.log(), x.sqrt() * 1e20), x)


def test_frexp_gives_infinity_and_nan_the_exponent_zero():
    """As CUDA and the CPU do, except on Windows."""
    x = torch.tensor([torch.inf, -torch.inf, torch.nan, 8], device="anygpu")
    assert x.frexp().exponent.tolist() == [0, 0, 0, 4]
