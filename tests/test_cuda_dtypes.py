"""Dtypes that CUDA takes and the CPU does not."""

import math

import pytest
import torch
from parity import DEVICE, INTEGERS, ROUNDS, Sampler, assert_same, twin, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")


def exact_histc(x, bins, left, right):
    """In Python's integers, which neither round nor overflow."""
    numbers, counts = x.flatten().tolist(), [0] * bins
    if left == right and numbers:
        left, right = min(numbers), max(numbers)
    if left == right:
        left, right = left - 1, right + 1
    for number in numbers:
        if left <= number <= right:
            counts[min((number - left) * bins // (right - left), bins - 1)] += 1
    return torch.tensor(counts).to(x.dtype)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_histc_of_integers(dtype):
    sampler, limits = Sampler(f"histc {dtype}"), torch.iinfo(dtype)
    for _ in range(12 * ROUNDS):
        x, bins = sampler.tensor(sampler.shape(), dtype), sampler.choice([1, 2, 6, 19, 300])
        bounds = sampler.choice([(0, 0), (3, 3), (0, bins), (-4, 7), (-300, 70_000)])
        assert_same(twin(x, DEVICE).histc(bins, *bounds), exact_histc(x, bins, *bounds), f"{bins} {bounds}")
    # Each number is at the edge of a bin, or just below it.
    edges = [limits.min + -(-i * (limits.max - limits.min) // 7) for i in range(8)]
    x = torch.tensor(edges + [edge - 1 for edge in edges[2:]], dtype=dtype)
    for numbers in x, x[:1], x[7].expand(300), x[:0]:
        for bounds in (0, 0), (limits.min, limits.max), (limits.max - 3, limits.max):
            assert_same(twin(numbers, DEVICE).histc(7, *bounds), exact_histc(numbers, 7, *bounds))


def test_histc_of_integers_reads_nothing_back():
    x = torch.arange(20, device=DEVICE, dtype=torch.int32)
    before = torch.anygpu.stats()["reads"]
    counts = x.histc(4, 0.0, 7.0), x.histc(4)
    assert torch.anygpu.stats()["reads"] == before
    assert [c.tolist() for c in counts] == [[2] * 4, [5] * 4]


def test_histc_of_integers_takes_an_output_and_any_range():
    x = torch.tensor([0, 1, 1, 2, 5], device=DEVICE)
    for out in x.new_empty(0), x.new_ones(6)[::2], x.new_ones(3, dtype=torch.float32):
        assert torch.histc(x, 3, 0, 2, out=out) is out
        assert out.tolist() == [1, 2, 1]
    assert_same(x.histc(2, 0.5, 2.5), torch.tensor([2, 1]))
    for arguments, message in ((0, 0, 1), "bins"), ((2, 3, 1), "larger"), ((2, 0, math.inf), "finite"):
        with pytest.raises(RuntimeError, match=message):
            x.histc(*arguments)


def test_other_histograms_refuse_integers():
    x = torch.arange(6, device=DEVICE).view(3, 2)
    for call in (
        lambda: torch.histogram(x, 3, range=(0, 6)),
        lambda: torch.histogramdd(x, [2, 2]),
        lambda: x.bool().histc(2, 0, 1),
    ):
        with pytest.raises(RuntimeError, match="not implemented"):
            call()


def widened(x):
    return x.to(torch.complex64 if x.is_complex() else torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex32], ids=str)
@pytest.mark.parametrize("kind", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_16_bit_fft(kind, dtype):
    sampler, epsilon = Sampler(f"{kind} {dtype}"), torch.finfo(dtype).eps
    x = sampler.values(3 * 4 * 9, torch.complex64 if dtype.is_complex else torch.float32).to(dtype)
    x = x.view(3, 4, 9)[..., 1:]
    for function in (getattr(torch.fft, kind + rank) for rank in ("", "2", "n")):
        if dtype.is_complex and kind in ("rfft", "ihfft"):
            with pytest.raises((RuntimeError, TypeError), match=r"real|floating-point"):
                function(x.to(DEVICE))
            continue
        want, (want_gradient,) = with_gradients(function)(widened(x))
        narrow = torch.complex32 if want.is_complex() else torch.float16
        got, (gradient,) = with_gradients(function)(twin(x, DEVICE))
        assert (got.dtype, gradient.dtype) == (want.dtype if dtype == torch.bfloat16 else narrow, dtype)
        with torch.inference_mode():
            out = function(x.to(DEVICE), out=got.new_empty(0))
        actual = [widened(got), widened(out), widened(gradient)]
        assert_same(actual, [want, want, want_gradient], rtol=epsilon, atol=1e-4)


def test_a_float16_transform_overflows_only_at_the_end():
    x = torch.full((64,), 4096.0, device=DEVICE, dtype=torch.float16)
    spectrum = torch.fft.rfft(x, norm="forward")
    assert_same(torch.fft.irfft(spectrum, norm="forward"), x.cpu())


def test_float16_stft_and_back():
    x, window = Sampler("stft").values(64, torch.float16), torch.hann_window(16).half()
    spectrum = torch.stft(x.to(DEVICE), 16, window=window.to(DEVICE), return_complex=True)
    assert spectrum.dtype == torch.complex32
    want = torch.stft(x.float(), 16, window=window.float(), return_complex=True)
    assert_same(widened(spectrum), want, rtol=2e-3, atol=1e-2)
    assert_same(torch.istft(spectrum, 16, window=window.to(DEVICE)), x, rtol=4e-3, atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_products_with_a_float32_result(name, dtype):
    sampler, product, batch = Sampler(name), getattr(torch, name), [2] * ("bmm" in name)
    shapes = [[5]] * ("add" in name) + [[*batch, 3, 7], [*batch, 7, 5]]
    scales = {"beta": 0.5, "alpha": 3} if "add" in name else {}
    tensors = [sampler.tensor(shape, dtype) for shape in shapes]
    want, on_device = product(*map(widened, tensors), **scales), [twin(x, DEVICE) for x in tensors]
    for out in {}, {"out": torch.empty(0, device=DEVICE)}:
        assert_same(product(*on_device, out_dtype=torch.float32, **scales, **out), want, rtol=1e-5, atol=1e-4)
    with pytest.raises(RuntimeError, match="out_dtype must be"):
        product(*on_device, out_dtype=torch.float64)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_from_float16_to_float32(name):
    x = Sampler(name).tensor([5, 13], torch.float16)
    want, (want_gradient,) = with_gradients(lambda x: getattr(x, name)(1))(x.float())
    got = with_gradients(lambda x: getattr(torch, "_" + name)(x, 1, True))(twin(x, DEVICE))
    assert_same(got, (want, want_gradient.half()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_dirichlet_samples_stay_inside_the_simplex(dtype):
    samples = torch._sample_dirichlet(
        torch.tensor([0.05, 0.15], dtype=dtype).repeat(4000, 1).to(DEVICE)
    ).cpu()
    assert samples.dtype == dtype and samples.min() > 0 and samples.max() < 1
    torch.testing.assert_close(samples.float().mean(0), torch.tensor([0.25, 0.75]), rtol=0, atol=0.04)


def test_gradients_of_pooling_and_norms_refuse_integers():
    x = torch.ones(1, 2, 2, 2, dtype=torch.int32, device=DEVICE)
    moment = x[:, :, 0, 0].contiguous()
    with pytest.raises(RuntimeError, match="not implemented"):
        torch.ops.aten._adaptive_avg_pool2d_backward(x, x)
    with pytest.raises(RuntimeError, match="not implemented"):
        torch.ops.aten.native_group_norm_backward(
            x, x, moment, moment, None, 1, 2, 4, 2, [True, False, False]
        )


def test_bool_and_complex_reductions():
    flags = torch.tensor([[True, False, True], [True, True, False]])
    assert_same((flags.to(DEVICE).abs(), flags.to(DEVICE).trace()), (flags, torch.tensor(2)))
    z = torch.tensor([1 + 2j, complex(math.nan, 1), 3 - 1j, complex(4, math.nan)], device=DEVICE)
    assert_same((z.nansum(), z.nanmean()), (torch.tensor(4 + 1j), torch.tensor(2 + 0.5j)))


def test_the_gradient_of_a_16_bit_distance_finds_the_largest_gap():
    first, second = torch.tensor([[8.5, 1.0]]).half(), torch.tensor([[0.001, 2.0]]).half()
    got = with_gradients(lambda a, b: torch.cdist(a, b, math.inf))(first.to(DEVICE), second.to(DEVICE))
    assert_same(got[1], (torch.tensor([[-1.5, 0]]).half(), torch.tensor([[1.5, 0]]).half()))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_rounding_to_no_decimals_keeps_integers(dtype):
    x = torch.tensor([0, 7, torch.iinfo(dtype).max], dtype=dtype)
    assert_same(x.to(DEVICE).round(decimals=0), x)


def test_a_compiled_float16_transform():
    x = Sampler("compiled").values(16, torch.float16)
    round_trip = torch.compile(lambda x: torch.fft.irfft(torch.fft.rfft(x)), backend="aot_eager")
    assert_same(round_trip(x.to(DEVICE)), x, rtol=0, atol=1e-2)
