import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accuracy import NAMES, check_specials, samples, worst_error
from parity import DEVICE, ROUNDS
from scipy import special

COUNT = 20_000 * ROUNDS


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", NAMES)
def test_elementary_functions_are_within_4_ulp(name, dtype):
    if dtype == torch.float64 and np.finfo(np.longdouble).bits == 64:
        pytest.skip("this platform has no type wider than float64")
    check_specials(name, dtype)
    assert worst_error(name, dtype, COUNT) <= 4


POSITIVE, ANY = torch.logspace(-3, 2.5, 2000, dtype=torch.float64), torch.linspace(-25.03, 25, 2000).double()
SPECIAL_FUNCTIONS = {
    "gammaln": (special.gammaln, ANY),
    "digamma": (special.digamma, ANY),
    "erfcx": (special.erfcx, POSITIVE - 5),
    "log_ndtr": (special.log_ndtr, ANY),
    "ndtri": (special.ndtri, torch.logspace(-300, -0.01, 2000, dtype=torch.float64)),
    "zeta": (special.zeta, POSITIVE / 10 + 1, POSITIVE.flip(0) + 0.1),
    "gammainc": (special.gammainc, POSITIVE**2 * 4, POSITIVE**2 * 4 + POSITIVE * ANY.sin().abs()),
    "gammaincc": (special.gammaincc, POSITIVE, POSITIVE.flip(0)),
    "airy_ai": (lambda x: special.airy(x)[0], ANY),
    "i0e": (special.i0e, ANY),
    "i1e": (special.i1e, ANY),
    **{f"bessel_{name}": (getattr(special, name), POSITIVE) for name in ("j0", "j1", "y0", "y1")},
    **{f"scaled_modified_bessel_k{n}": (getattr(special, f"k{n}e"), POSITIVE) for n in (0, 1)},
}


@pytest.mark.parametrize("name", SPECIAL_FUNCTIONS)
def test_special_functions_have_double_precision(name):
    reference, *inputs = SPECIAL_FUNCTIONS[name]
    actual = getattr(torch.special, name)(*(x.to(DEVICE) for x in inputs)).cpu()
    torch.testing.assert_close(
        actual, torch.from_numpy(reference(*(x.numpy() for x in inputs))), rtol=1e-13, atol=5e-14
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_division_and_square_root_round_to_nearest(dtype):
    a, b = samples(dtype, 0, COUNT), samples(dtype, 1, COUNT)
    with np.errstate(all="ignore"):
        exact = a.numpy() / b.numpy(), np.sqrt(a.numpy())
    for actual, expected in zip((a.to(DEVICE) / b.to(DEVICE), a.to(DEVICE).sqrt()), exact, strict=True):
        normal = np.abs(expected) >= np.finfo(expected.dtype).tiny
        assert np.array_equal(actual.cpu().numpy()[normal], expected[normal])


def test_results_that_a_float_can_hold_are_exact():
    n = torch.arange(1.0, 200.0, device=DEVICE)
    assert torch.equal(n / n, torch.ones_like(n))
    assert torch.equal((n * n).sqrt(), n)
    assert torch.equal(n ** torch.full_like(n, 3), n * n * n)
    assert (2 ** n[:100]).log2().tolist() == n[:100].tolist()
    assert (10 ** n[:10]).log10().tolist() == n[:10].tolist()


def slope_of(function):
    return lambda x: torch.autograd.grad(function(x.requires_grad_()), x, torch.ones_like(x))[0]


def gelu_by_tanh(x):
    return F.gelu(x, approximate="tanh")


# name: (the function, a formula for it that does not cancel)
ROUGH = {
    "exp": (torch.exp, torch.exp),
    "tanh": (torch.tanh, torch.tanh),
    "sigmoid": (torch.sigmoid, torch.sigmoid),
    "silu": (F.silu, F.silu),
    "gelu": (F.gelu, lambda x: x * torch.erfc(-x / 2**0.5) / 2),
    "gelu by tanh": (
        gelu_by_tanh,
        lambda x: x * torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)),
    ),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ROUGH)
def test_16_bit_results_are_within_1_ulp_for_every_input(name, dtype):
    function, formula = ROUGH[name]
    every = torch.arange(1 << 16).to(torch.int16).view(dtype)
    limits = torch.finfo(dtype)

    def assert_near(actual, exact, floor):
        ulp = (2 ** exact.abs().log2().floor()).clamp(min=limits.tiny) * limits.eps
        near = (actual.double() - exact).abs() <= ulp + floor
        assert (near | (actual == exact.to(dtype)) | (actual.isnan() & exact.isnan())).all()

    # float32's subnormals may be flushed on the way, which an input of up to 128 multiplies.
    assert_near(function(every.to("anygpu")).cpu(), formula(every.double()), 128 * torch.finfo().tiny)
    if "lu" in name:
        # Each slope has a zero, where its terms cancel in float32.
        moderate = every[every.abs() < 1e4]
        assert_near(
            slope_of(function)(moderate.to("anygpu")).cpu(), slope_of(formula)(moderate.double()), 5e-7
        )
