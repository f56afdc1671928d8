"""Whether the device's values are the CPU's."""

import math

import torch
from torch.testing._comparison import default_tolerances


class Mismatch(AssertionError):
    pass


def is_inexact(value):
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def significant_strides(tensor):
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return []
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def as_wide(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).resolve_conj().resolve_neg()


def _parts(wide):
    return torch.view_as_real(wide) if wide.is_complex() else wide.unsqueeze(-1)


def far_apart(got, want, dtype, slack=0.0):
    """The elements that are outside `torch.testing`'s default tolerance, widened by `slack`.

    Infinities must match part by part. As in PyTorch, a complex number is NaN if either part is.
    """
    rtol, atol = default_tolerances(dtype)
    got, want = _parts(as_wide(got)), _parts(as_wide(want))
    allowed = atol + rtol * want.nan_to_num(0, 0, 0).abs().amax(-1) + slack
    near = (got - want).abs() <= allowed.unsqueeze(-1)
    return ~((near | (got == want)).all(-1) | (got.isnan().any(-1) & want.isnan().any(-1)))


def differs(got, want, signs):
    if not is_inexact(want):
        return got != want
    apart = far_apart(got, want, want.dtype)
    return apart | zeros_differ(got, want) if signs else apart


def zeros_differ(got, want):
    got, want = _parts(as_wide(got)), _parts(as_wide(want))
    return ((got == 0) & (want == 0) & (got.signbit() != want.signbit())).any(-1) & ~want.isnan().any(-1)


def same_bits(got, want):
    def bits(tensor):
        return tensor.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format).view(-1)

    return got.numel() == 0 or torch.equal(bits(got).view(torch.uint8), bits(want).view(torch.uint8))


def complain(what, wrong, got, want):
    place = tuple(wrong.nonzero()[0].tolist())
    raise Mismatch(
        f"{what}: {int(wrong.sum())} of {wrong.numel()} elements; at {list(place)}"
        f" the device has {got[place].item()!r} and the CPU {want[place].item()!r}"
    )


def check_same_distribution(what, got, want, draws):
    """A two-sample Kolmogorov-Smirnov test that a right sampler fails once in 10^8, and rounding never."""
    rtol, atol = default_tolerances(want.dtype)
    got, want = (_parts(as_wide(x)).flatten().nan_to_num(1e300, 1e300, -1e300).sort()[0] for x in (got, want))
    if len(want) == 0:
        return
    for a, b in (got, want), (want, got):
        below_b = torch.searchsorted(b, a + atol + 4 * rtol * a.abs(), right=True)
        gap = ((torch.searchsorted(a, a, right=True) - below_b) / len(a)).max().item()
        if gap > math.sqrt(math.log(2e8) / draws):
            raise Mismatch(f"{what}: the distributions of {draws} draws are {gap:.3f} apart")
