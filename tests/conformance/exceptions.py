"""Every way in which a result may differ from the CPU's, or is not compared, with its reason."""

import dataclasses
import fnmatch
from collections.abc import Callable

import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo
from torch.utils._pytree import tree_leaves

from conformance import comparing, placing

# An element outside the default tolerance goes to the referee, and its entry is counted as "refereed" if
# - the CPU gives the device's value when the same numbers are laid out differently. Its scalar and vector
#   paths disagree on some special values, and a few of its kernels misread gapped tensors; or
# - the device is within `REFEREE_FACTOR` times the CPU's own error of the float64 result. Except for the
#   result of a pointwise operator, that error is the largest over runs whose inputs move in their last
#   places, and an infinity or NaN passes if one of those runs gives it too.
REFEREE_FACTOR = 4
REFEREE_DISTURBANCES = 8

# It exists for the CPU alone, as other entries do for CUDA.
NOT_RUN = "*_for_cpu"

# Direct calls of CUDA's own libraries, and what only CUDA can compile. No other device has them.
CUDA_LIBRARIES = "*._flash_attention_forward *._efficient_attention_forward jiterator_* "


def _nansum(x, *rest, **keywords):
    return torch.where(x.isnan(), 0, x).sum(*rest, **keywords)


def _nanmean(x, *rest, dtype=None, **keywords):
    return _nansum(x, *rest, dtype=dtype, **keywords) / (~x.isnan()).sum(*rest, **keywords)


# References for what the CPU has in no complex dtype.
STAND_INS = {"nansum": _nansum, "nanmean": _nanmean}

# Only shapes and strides are defined.
UNINITIALISED = "empty empty_* new_empty* resize_ resize_as_"


@dataclasses.dataclass(frozen=True)
class Difference:
    entries: str  # shell patterns, with spaces between
    aspect: str  # "values", "zeros" (their signs), "strides", "error", "reads" (by the host) or "sample"
    reason: str
    covers: Callable = lambda *_: True
    dtypes: Callable = lambda _: True
    needed: bool = True  # by the samples that a default run picks


def within(rtol, atol):
    def covers(call, name, actual, expected):
        got, want = comparing.as_wide(actual[name]), comparing.as_wide(expected[name])
        return torch.allclose(got, want, rtol, atol, equal_nan=True)

    return covers


def is_16_bit(dtype):
    return dtype in (torch.float16, torch.bfloat16)


def same_unless_out_of_range(got, want):
    extreme = (got.isinf() & want.isinf()) | ((got == 0) & (want == 0))
    return (extreme | torch.isclose(got, want, 1e-3, 1e-5, equal_nan=True)).all()


def gradient_overflows(call, name, actual, expected):
    got, want = comparing.as_wide(actual[name]), comparing.as_wide(expected[name])
    return name.startswith("gradient") and (~got.isfinite() | torch.isclose(got, want, 0.02, 0.01)).all()


def picks_equal_elements(call, name, actual, expected):
    """The indices lead to the CPU's values, and a gradient only moves between equal elements."""
    first, rest, keywords = call.arguments
    if name.startswith("gradient"):
        return torch.equal(actual[name].flatten().sort()[0], expected[name].flatten().sort()[0])
    if actual[name].dtype != torch.int64 or (name == "output 0" and "output 1" in actual):
        return False
    position = {"topk": 1, "kthvalue": 1}.get(call.entry, 0)
    dim = keywords.get("dim", rest[position] if len(rest) > position else -1)
    got, want = (
        x[name] if x[name].dim() == first.dim() else x[name].unsqueeze(dim) for x in (actual, expected)
    )
    return comparing.differs(first.gather(dim, got), first.gather(dim, want), False).sum() == 0


DIFFERENCES = [
    Difference(
        "topk kthvalue mode sort argsort",
        "values",
        "Which of equal elements is picked is unspecified. The device picks as a stable sort does.",
        lambda call, *rest: not call.arguments[2].get("stable") and picks_equal_elements(call, *rest),
    ),
    Difference(
        "msort",
        "values",
        "Which of equal elements gets which gradient is unspecified.",
        picks_equal_elements,
        needed=False,
    ),
    Difference(
        "fft.*",
        "zeros",
        "The sign of a zero that comes from cancellation depends on the transform's algorithm.",
    ),
    Difference(
        "linalg.cholesky* cholesky",
        "zeros",
        "The sign of the diagonal's zero imaginary part depends on the CPU's LAPACK.",
        dtypes=lambda dtype: dtype.is_complex,
        needed=False,
    ),
    Difference(
        "prod cumprod",
        "zeros",
        "The sign of a zero in a complex product depends on the order of the factors.",
        dtypes=lambda dtype: dtype.is_complex,
    ),
    Difference(
        "pow __rpow__",
        "values",
        "Where a complex power overflows or underflows, a huge exponent leaves its phase to rounding.",
        lambda call, name, actual, expected: same_unless_out_of_range(actual[name], expected[name]),
        lambda dtype: dtype.is_complex,
    ),
    Difference(
        "sinc",
        "values",
        "PyTorch's formula for the gradient cancels near zero, which magnifies the errors of sin and cos.",
        lambda call, name, *results: name.startswith("gradient") and within(1e-5, 2e-3)(call, name, *results),
        lambda dtype: dtype == torch.float32,
    ),
    Difference(
        "nn.functional.linear_cross_entropy.chunked*",
        "values",
        "PyTorch picks a more precise way to accumulate 16-bit floats on the CPU than on other devices.",
        within(0.1, 0.1),
        is_16_bit,
    ),
    Difference(
        "nn.functional.conv_transpose3d",
        "strides",
        "Whether the CPU's result is channels-last depends on the library that it picks for the dtype.",
        dtypes=is_16_bit,
    ),
    Difference(
        "nn.functional.grid_sample",
        "sample",
        "The CPU's kernel corrupts its heap on large images of 16-bit floats, so those are not run.",
        lambda sample: sample.input.shape[2:].numel() > 2**15,
        is_16_bit,
    ),
    Difference(
        "special.bessel_[jy][01]",
        "values",
        "In float64 the CPU is up to 1e-6 from the true value. The device is within 1e-13 of SciPy's.",
        within(0, 1e-6),
        lambda dtype: dtype == torch.float64,
    ),
    Difference(
        "special.airy_ai",
        "values",
        "In float64 the CPU is up to 1e-5 off near -2.1. The device is within 1e-13 of SciPy's.",
        within(0, 1e-5),
        lambda dtype: dtype == torch.float64,
    ),
    Difference(
        "special.zeta",
        "values",
        "For a huge exponent the CPU's series overflows to NaN. The device gives the limit, zero.",
        lambda call, name, actual, expected: torch.isclose(
            actual[name],
            torch.where(expected[name].isnan() & (actual[name] == 0), 0, expected[name]),
            equal_nan=True,
        ).all(),
        lambda dtype: dtype.is_floating_point,
    ),
    Difference(
        "cov",
        "values",
        "With no degrees of freedom, an imaginary part that is zero but for rounding is divided by zero.",
        lambda call, name, actual, expected: not (actual[name].isfinite() | expected[name].isfinite()).any(),
        lambda dtype: dtype.is_complex,
        needed=False,
    ),
    Difference(
        "*",
        "values",
        "PyTorch's formulas for gradients round each step to complex32, as they do for CUDA.",
        lambda call, name, *results: name.startswith("gradient") and within(0.01, 0.01)(call, name, *results),
        lambda dtype: dtype == torch.complex32,
    ),
    Difference(
        "logaddexp pow __rpow__ sinc prod masked.prod",
        "values",
        "A step of PyTorch's formula for the gradient overflows complex32, as it does for CUDA.",
        gradient_overflows,
        lambda dtype: dtype == torch.complex32,
    ),
    Difference(
        "stft",
        "values",
        "PyTorch rounds each frame to 16 bits, and each frame's gradient, as it does for CUDA.",
        within(0.02, 0.1),
        lambda dtype: is_16_bit(dtype) or dtype == torch.complex32,
    ),
    Difference(
        "nn.functional.ctc_loss",
        "reads",
        "PyTorch reads the sequences' lengths on the host, as it does for CUDA.",
    ),
]


def matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


def of(name, dtype):
    return [d for d in DIFFERENCES if matches(name, d.entries) and d.dtypes(dtype)]


def unexpected(verdicts):
    """Each pattern of each difference must be needed by some entry."""
    problems = []
    for difference in DIFFERENCES:
        for pattern in difference.entries.split():
            found = [
                v
                for v in verdicts
                if matches(v.entry, pattern) and difference.dtypes(getattr(torch, v.dtype))
            ]
            if (
                difference.needed
                and found
                and not any(difference.reason in verdict.excused for verdict in found)
            ):
                problems.append(f"{pattern} passes without its exception: {difference.reason}")
    return problems


def draws_in(name, output):
    """How many independent random draws an output surely holds."""
    by_channel = matches(name, "*.dropout2d *.dropout3d *.feature_alpha_dropout*")
    return min(output.numel(), len(output) if output.dim() else 1) if by_channel else output.numel()


def can_take_out(entry, arguments):
    """PyTorch refuses two Python numbers with an output on any device but the CPU."""
    return not isinstance(entry, BinaryUfuncInfo) or any(
        isinstance(x, torch.Tensor) for x in tree_leaves(arguments)
    )


def with_sound_out(entry, layout):
    """The CPU's batch norm scrambles a permuted output, so its plain results are copied there instead."""
    if layout is not placing.permuted or not matches(entry.full_name, "*native_batch_norm*"):
        return entry.op

    def function(first, *rest, out, **keywords):
        if not first.is_cpu:
            return entry.op(first, *rest, out=out, **keywords)
        return [to.copy_(x) for to, x in zip(out, entry.op(first, *rest, **keywords), strict=True)]

    return function


def with_host_arguments(name, arguments, device):
    """PyTorch takes `tensor_split`'s indices from the CPU only."""
    first, rest, keywords = placing.moved(arguments, device)
    return first, arguments[1] if name == "tensor_split" else rest, keywords
