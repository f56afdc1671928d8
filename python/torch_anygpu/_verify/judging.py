"""Tells a wrong result from honest rounding. docs/diagnosis.md states the rule."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_expandable_to

from . import unspecified
from .call import Call
from .reference import is_one_of, on_cpu

_FLOAT32 = torch.finfo(torch.float32).eps
_TF32 = 2.0**-10
# Errors allowed, in units of a type's precision. 16-bit types compute in float32, so they get fewer.
_UNITS, _UNITS_16_BIT = 16, 2
# Sums gather an error at each term, so the inputs of all but pointwise operators are moved further.
_ACCUMULATION = 8
_MOST_DISTURBANCES, _MARGIN = 12, 4
_REFUSALS = (RuntimeError, IndexError, TypeError, ValueError)


class NoReference(Exception):
    """The CPU cannot compute the call."""


@dataclass(frozen=True)
class Disagreement:
    result: str
    detail: str


def _is_inexact(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _widened(x: Any) -> Any:
    if isinstance(x, torch.dtype) and (x.is_floating_point or x.is_complex):
        return torch.complex128 if x.is_complex else torch.float64
    if _is_inexact(x):
        return x.to(_widened(x.dtype), copy=True)
    return x.clone() if isinstance(x, Tensor) else x


def _size(x: Tensor) -> Tensor:
    return x.abs().nan_to_num(0, 0)


def _typical(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()


class Judge:
    def __init__(self, call: Call, device: torch.device) -> None:
        """`call` is on the host, as it was before the device ran it."""
        self._call, self._device = call, device

    def disagreement(self, actual: dict[str, Tensor]) -> Disagreement | None:
        call = self._call
        try:
            expected = on_cpu(call.mirrored())
        except _REFUSALS:  # such as for a mix of types that only GPUs take
            expected = self._exact
        actual, expected = unspecified.in_order(call, actual), unspecified.in_order(call, expected)
        for name in (name for name in expected if name in actual and unspecified.is_defined(call, name)):
            if detail := self._difference(name, actual[name], expected[name]):
                return Disagreement(name, detail)
        return None

    def _difference(self, name: str, actual: Tensor, expected: Tensor) -> str | None:
        # Devices keep statistics in other precisions than the CPU.
        may_differ = (
            _is_inexact(actual)
            and not self._call.is_pointwise
            and actual.is_complex() == expected.is_complex()
        )
        if actual.shape != expected.shape or (actual.dtype != expected.dtype and not may_differ):
            return (
                f"it is {actual.dtype} {list(actual.shape)}, "
                f"but {expected.dtype} {list(expected.shape)} on the CPU"
            )
        if actual.dtype != torch.complex32 and torch.equal(actual, expected):
            return None
        wrong = self._beyond_rounding(name, actual, expected) if _is_inexact(actual) else actual != expected
        if wrong.any() and (free := unspecified.free_places(self._call, actual, expected)) is not None:
            wrong &= ~free
        if not wrong.any():
            return None
        errors = (actual.to(torch.cdouble) - expected.to(torch.cdouble)).abs().nan_to_num(math.inf, math.inf)
        worst = torch.unravel_index(errors.masked_fill(~wrong, -1).argmax(), actual.shape)
        return (
            f"{int(wrong.sum())} of {wrong.numel()} elements differ. "
            f"The worst is at {[int(i) for i in worst]}: "
            f"{actual[worst].item()} on {self._device}, {expected[worst].item()} on the CPU"
        )

    def _beyond_rounding(self, name: str, actual: Tensor, expected: Tensor) -> Tensor:
        dtype, got, wanted = actual.dtype, _widened(actual), _widened(expected)
        unit = self._rounding(dtype)

        def differs(other: Tensor, slack: Tensor) -> Tensor:
            allowed = unit * _size(other) + slack + torch.finfo(dtype).tiny
            same: Tensor = (got == other) | (got.isnan() & other.isnan()) | ((got - other).abs() <= allowed)
            return ~same

        slack = unit * self._scale(wanted)
        wrong = differs(wanted, slack)
        if not wrong.any() or self._exact.get(name, torch.empty(0)).shape != actual.shape:
            return wrong
        exact = _widened(self._exact[name])
        rounded = _widened(exact.to(dtype))
        spread = _size(wanted - exact).clamp(max=_size(exact).max() * unit)
        # Any one disturbance may leave an element almost where it was.
        for other in itertools.chain([self._exact], self._disturbed()):
            if name in other and other[name].shape == exact.shape:
                spread = spread.maximum(_size(other[name] - exact))
            allowed = spread if self._call.is_pointwise else spread.maximum(_typical(spread))
            wrong &= differs(rounded, slack + _MARGIN * allowed)
            if not wrong.any():
                break
        return wrong

    def _scale(self, expected: Tensor) -> Tensor:
        """The size of the terms that may have cancelled in each element."""
        if not self._call.is_pointwise:
            return _typical(_size(expected))
        scale = torch.zeros(expected.shape, dtype=torch.float64, device="cpu")
        for x in filter(_is_inexact, self._call.tensors()):
            if is_expandable_to(x.shape, expected.shape):
                scale = scale.maximum(_size(_widened(x)))
        return scale.clamp(max=_size(expected).max())

    def _rounding(self, dtype: torch.dtype) -> float:
        precision = torch.finfo(dtype).eps
        if self._uses_tf32():
            precision = max(precision, _TF32)
        return precision * (_UNITS_16_BIT if precision > _FLOAT32 else _UNITS)

    def _uses_tf32(self) -> bool:
        backends: Any = torch.backends
        if self._device.type != "cuda" or self._call.is_pointwise:
            return False
        if is_one_of(self._call, "*conv*"):
            return bool(backends.cudnn.conv.fp32_precision == "tf32")
        return (
            is_one_of(self._call, "*mm *attention* linear") and backends.cuda.matmul.fp32_precision == "tf32"
        )

    @functools.cached_property
    def _exact(self) -> dict[str, Tensor]:
        """The results in double precision."""
        try:
            return on_cpu(self._call.changed(_widened))
        except _REFUSALS as error:
            raise NoReference from error

    def _disturbed(self) -> Iterator[dict[str, Tensor]]:
        """Those results for inputs that are moved in their last places."""
        call, generator = self._call, torch.Generator("cpu").manual_seed(0)
        if call.is_pointwise and sum(map(_is_inexact, call.tensors())) < 2:
            return  # nothing can cancel, and sin(1e6) has one right answer

        def moved(x: Any) -> Any:
            if not _is_inexact(x):
                return _widened(x)
            step = self._rounding(x.dtype)
            step *= 1 / _MARGIN if call.is_pointwise or step > _UNITS * _FLOAT32 else _ACCUMULATION
            noise = torch.rand(x.shape, generator=generator, dtype=torch.float64, device="cpu")
            return _widened(x) * (1 + step * (2 * noise - 1))

        with contextlib.suppress(RuntimeError):  # such as for a probability that has passed 1
            for _ in range(_MOST_DISTURBANCES):
                yield on_cpu(call.changed(moved))
