import numpy as np
import pytest
import torch
from parity import DEVICE, DTYPES, FLOATS
from scipy import stats

COUNT = 20_000
DISTRIBUTIONS = {
    "uniform": (lambda x: x.uniform_(-2, 3), stats.uniform(-2, 5)),
    "normal": (lambda x: x.normal_(1, 2), stats.norm(1, 2)),
    "log_normal": (lambda x: x.log_normal_(0, 0.5), stats.lognorm(0.5)),
    "exponential": (lambda x: x.exponential_(4), stats.expon(scale=0.25)),
    "cauchy": (lambda x: x.cauchy_(1, 3), stats.cauchy(1, 3)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_bits_are_philox():
    # The published answer of Philox-4x32-10 for a zero key and counter starts 6627e8d5 e169c58d.
    bits = torch.empty(1, dtype=torch.int64, device=DEVICE).random_(-(2**63), None)
    assert bits.item() % 2**64 == 0xE169C58D_6627E8D5


@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize("count", [8, 65536])
def test_randn_gives_cudas_numbers(count, dtype):
    on_cuda = torch.tensor(
        [-0.9247, -0.4253, -2.6438, 0.1452, -0.1209, -0.5797, -0.6229, -0.3284]
    )  # for seed 0
    drawn = torch.randn(count, dtype=dtype, device=DEVICE)[:8].cpu().float()
    torch.testing.assert_close(drawn, on_cuda, rtol=torch.finfo(dtype).eps, atol=6e-5)


def test_randn_in_float64_follows_curands_formula():
    words = 0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8  # of Philox, for a zero key and counter
    u, v = ((low ^ high << 21) * 2.0**-53 + 2.0**-54 for low, high in (words[:2], words[2:]))
    expected = np.sqrt(-2 * np.log(u)) * np.sin(2 * np.pi * v)
    assert torch.randn(3, dtype=torch.float64, device=DEVICE)[0].item() == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize("dtype", FLOATS[2:])
@pytest.mark.parametrize("shape", [(65537, 1), (256, 320), (301, 257)])
def test_large_normal_tensors_are_independent_whatever_their_layout(shape, dtype):
    def draw(out):
        torch.manual_seed(1)
        return out.fill_(torch.nan).normal_().cpu()

    x = draw(torch.empty(shape, dtype=dtype, device=DEVICE))
    assert torch.equal(x, draw(torch.empty(shape[::-1], dtype=dtype, device=DEVICE).T))
    x = x.flatten().double()
    assert stats.kstest(x, stats.norm.cdf).pvalue > 1e-3
    # At every distance, of the numbers and of their sizes. Those of one block lie far apart.
    for series in x, x.square().sub(1) / 2**0.5:
        correlations = torch.fft.irfft(torch.fft.rfft(series).abs().square())[1:] / len(x)
        assert correlations.abs().max() < 6 / len(x) ** 0.5


@pytest.mark.parametrize("dtype", FLOATS[2:])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_continuous_distributions(name, dtype):
    fill, distribution = DISTRIBUTIONS[name]
    assert (
        stats.kstest(fill(torch.empty(COUNT, dtype=dtype, device=DEVICE)).cpu(), distribution.cdf).pvalue
        > 1e-3
    )


def test_discrete_distributions():
    x = torch.empty(COUNT, device=DEVICE)
    assert (
        stats.chisquare(torch.randint(-3, 7, (COUNT,), device=DEVICE).cpu().add(3).bincount()).pvalue > 1e-3
    )
    assert x.bernoulli_(0.2).mean().item() == pytest.approx(0.2, abs=0.01)
    assert x.geometric_(0.25).mean().item() == pytest.approx(4, abs=0.1)
    chances = torch.tensor([0, 0.7, 1], device=DEVICE).expand(COUNT, 3)
    assert torch.bernoulli(chances).mean(0).tolist() == [0, pytest.approx(0.7, abs=0.01), 1]


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.is_floating_point or dtype.is_complex])
def test_rand_never_reaches_one(dtype):
    x = torch.rand(COUNT, dtype=dtype, device=DEVICE).real
    assert 0 <= x.min().item() < 0.01 and 0.98 < x.max().item() < 1


def test_seeds_and_states_fix_the_draws():
    def draw(**options):
        return torch.randn(50, device=DEVICE, **options).tolist()

    first, state, second = draw(), torch.anygpu.get_rng_state(), draw()
    torch.anygpu.set_rng_state(state)
    assert first != second == draw()
    assert draw(generator=torch.Generator(DEVICE).manual_seed(0)) == first
    assert state.view(torch.int64).tolist() == [0, 4]
    with pytest.raises(RuntimeError, match="wrong size"):
        torch.anygpu.set_rng_state(torch.get_rng_state())


def test_a_state_stored_by_the_first_release_gives_the_same_draws():
    torch.anygpu.set_rng_state(torch.tensor([0x0123456789ABCDEF, 2**34 + 8]).view(torch.uint8))
    assert (torch.rand(5, device=DEVICE) * 2**24).tolist() == [7858694, 11711182, 9705859, 10393791, 1350184]
    # By cuRAND's formula from the same bits. GPUs round a logarithm and a sine differently.
    assert torch.randn(5, device=DEVICE).tolist() == pytest.approx(
        [-0.0985663, 0.0607496, -0.2339516, 0.4961367, -0.9456176], abs=1e-5
    )
    assert torch.randint(1000, (5,), device=DEVICE).tolist() == [470, 226, 705, 169, 463]
    assert torch.randint(10**12, (3,), device=DEVICE).tolist() == [668529650039, 847153464491, 111174441397]
    assert torch.anygpu.get_rng_state().view(torch.int64).tolist() == [0x0123456789ABCDEF, 2**34 + 24]


def test_a_view_gets_the_values_of_a_dense_tensor_and_no_more():
    canvas = torch.zeros(6, 8, device=DEVICE)
    view = canvas.t()[1::2].normal_()
    torch.manual_seed(0)
    assert torch.equal(view, torch.randn(4, 6, device=DEVICE))
    assert canvas.count_nonzero() == 24


def test_dropout_scales_what_it_keeps_and_its_gradient_follows():
    x = torch.ones(COUNT, device=DEVICE, requires_grad=True)
    y = torch.nn.functional.dropout(x, 0.75)
    y.sum().backward()
    assert set(y.tolist()) == {0, 4} and y.mean().item() == pytest.approx(1, abs=0.05)
    assert torch.equal(x.grad, y)


def fits(samples, distribution):
    """A chi-squared test over the distribution's central counts and its two tails."""
    edges = np.unique(distribution.ppf(np.linspace(0.02, 0.98, 25)))
    observed = np.bincount(np.searchsorted(edges, samples.cpu().numpy()), minlength=len(edges) + 1)
    expected = np.diff([0, *distribution.cdf(edges), 1]) * len(samples)
    possible = expected > 0
    return (
        observed[~possible].sum() == 0
        and stats.chisquare(observed[possible], expected[possible]).pvalue > 1e-4
    )


@pytest.mark.parametrize("dtype", FLOATS[2:])
def test_distributions_with_tensor_parameters(dtype):
    def full(value):
        return torch.full((COUNT,), value, dtype=dtype, device=DEVICE)

    for rate in 0.3, 9.9, 10, 250, 1e6:
        assert fits(torch.poisson(full(rate)), stats.poisson(rate)), rate
    for count, chance in (5, 0.3), (30, 0.9), (40, 0.5), (1000, 0.002), (100_000, 0.7):
        assert fits(torch.binomial(full(count), full(chance)), stats.binom(count, chance)), count
    for shape in 0.2, 1, 7.5, 3000:
        assert fits(torch._standard_gamma(full(shape)), stats.gamma(shape)), shape
    assert fits(torch.distributions.Beta(full(0.5), full(3)).sample(), stats.beta(0.5, 3))
    assert torch.poisson(full(0)).eq(0).all()
    assert torch.binomial(full(7)[:2], torch.tensor([0, 1], dtype=dtype, device=DEVICE)).tolist() == [0, 7]
