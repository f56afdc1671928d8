import math

import pytest
import torch
from parity import DEVICE, Sampler, assert_same, check, check_error, summed, with_gradients

# Every radix, looped ones, a convolution, and lengths that do not fit in shared memory.
LENGTHS = [1, 2, 6, 35, 64, 400, 2 * 11 * 13, 127, 2 * 131, 4096, 12000, 127 * 127]


@pytest.mark.parametrize("length", LENGTHS)
def test_transforms_along_and_across_memory(length):
    sampler = Sampler(f"fourier {length}")
    for shape, dim in ([3, length], 1), ([length, 9], 0):
        real, spectrum = (sampler.tensor(shape, dtype) for dtype in (torch.float32, torch.complex64))
        for transform, x in (
            (torch.fft.rfft, real),
            (torch.fft.fft, real),
            (torch.fft.ifft, spectrum),
            (torch.fft.irfft, spectrum),
        ):
            actual = transform(x.to(DEVICE), length, dim, "ortho")
            exact = transform(x.to(torch.promote_types(x.dtype, torch.float64)), length, dim, "ortho")
            slack = 6 * torch.finfo().eps * exact.abs().max().item()
            assert_same(actual, exact.to(actual.dtype), transform.__name__, rtol=0, atol=slack)


def test_several_axes_in_double_precision():
    x = Sampler("axes").tensor([6, 3, 20, 9], torch.float64)
    for transform in torch.fft.fftn, torch.fft.rfftn, torch.fft.irfftn, torch.fft.hfftn:
        check(lambda x, f=transform: f(x, dim=(2, 0, 3)), x, **summed(torch.float64, 16 * math.prod(x.shape)))


@pytest.mark.parametrize(
    ("shape", "dim", "norm"),
    [
        ([3, 6, 8], (-2, -1), None),
        ([5, 2, 7], (0, 2), "ortho"),
        ([4, 3, 5], (0, 1), "forward"),
        ([2, 3, 4], None, "backward"),
        ([1, 6], None, None),
        ([6, 2], None, None),
        ([6, 8], (1, 0), None),
    ],
)
def test_the_whole_spectrum_of_a_real_signal(shape, dim, norm):
    x = Sampler(f"real {shape}").tensor(shape, torch.float32).contiguous()
    transform = with_gradients(lambda x: torch.fft.fftn(x, dim=dim, norm=norm))
    check(transform, x, **summed(torch.float32, 16 * math.prod(shape)))


@pytest.mark.parametrize("options", [{"dim": (0, 0)}, {"dim": (0, 2)}, {"dim": (-3, 1)}, {"norm": "both"}])
def test_bad_options_for_a_real_image(options):
    check_error(lambda x: torch.fft.fft2(x, **options), torch.ones(4, 4))


@pytest.mark.parametrize("shape", [(6, 8), (14, 14), (12, 10)])
def test_frequencies_that_are_their_own_negation_are_real(shape):
    spectrum = torch.fft.fft2(torch.randn(20, *shape).to(DEVICE))
    assert (spectrum[:, :: shape[0] // 2, :: shape[1] // 2].imag == 0).all()


def test_the_sum_of_an_infinite_real_signal_is_infinite():
    x = torch.tensor([math.inf, 1, 2, 3], device=DEVICE)
    assert torch.fft.rfft(x)[::2].tolist() == [complex(math.inf, 0)] * 2


def test_an_infinite_pixel_gives_the_cpus_spectrum():
    image = torch.zeros(4, 4)
    image[0, 0] = math.inf
    check(lambda x: torch.view_as_real(torch.fft.fft2(x)), image)


def test_short_time_transforms_take_few_launches():
    def there_and_back(audio, window):
        before = torch.anygpu.stats()["launches"]
        spectrum = torch.stft(audio, 400, 160, window=window, return_complex=True)
        assert torch.anygpu.stats()["launches"] - before <= 4
        return spectrum, torch.istft(spectrum, 400, 160, window=window)

    audio = Sampler("audio").tensor([2, 4000], torch.float32)
    check(there_and_back, audio, torch.hann_window(400), strides=False, **summed(torch.float32, 1600))


@pytest.mark.parametrize("transform", [torch.fft.fft, torch.fft.ifft])
def test_a_sum_of_negative_zeros_stays_negative(transform):
    signal = torch.complex(torch.randn(6), torch.full((6,), -0.0))
    total = transform(signal.to(DEVICE)).cpu()[0]
    assert total.imag == 0 and total.imag.signbit()


@pytest.mark.skipif(torch.__version__ < "2.16", reason="the CPU may refuse it")
@pytest.mark.parametrize("name", ["fft", "ifft2", "rfft2", "irfft2", "ihfft"])
def test_an_empty_batch_of_transforms(name):
    check(getattr(torch.fft, name), torch.ones(0, 3, 4))
