"""Softmax and the negative log-likelihood as pointwise operators and reductions.

The probabilities are then cheap values, which follow from the scores and two numbers for each row.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .primitives import cast, contiguous, reshape, wide
from .values import Value, aten

_MEAN = 1  # ATen's number for that reduction
# A view's operator and its other arguments.
_Step = tuple[Any, tuple[Any, ...]]


class Softmax:
    """The decompositions for one trace, whose values they look into."""

    def __init__(self, value_of: Callable[[Tensor], Value]) -> None:
        self._value_of = value_of
        # For a gradient that is zero but at each row's label: what it is there.
        self._slopes: dict[Value, Tensor] = {}

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        return {
            aten._softmax.default: self._softmax,
            aten._log_softmax.default: self._log_softmax,
            aten._softmax_backward_data.default: self._softmax_backward,
            aten._log_softmax_backward_data.default: self._log_softmax_backward,
            aten.nll_loss_forward.default: self._nll_loss,
            aten.nll_loss_backward.default: self._nll_loss_backward,
        }

    def _softmax(self, x: Tensor, dim: int, widens: bool) -> Tensor:
        powers = aten.exp.default(self._below_peak(x, dim))
        scale = aten.reciprocal.default(_sum(powers, dim))
        return contiguous(aten.mul.Tensor(powers, scale), torch.float32 if widens else x.dtype)

    def _log_softmax(self, x: Tensor, dim: int, widens: bool) -> Tensor:
        shifted = self._below_peak(x, dim)
        log_sum = aten.log.default(_sum(aten.exp.default(shifted), dim))
        return contiguous(aten.sub.Tensor(shifted, log_sum), torch.float32 if widens else x.dtype)

    def _softmax_backward(self, grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
        grad, result = wide(grad), wide(result)
        expected = _sum(aten.mul.Tensor(result, grad), dim)
        return contiguous(aten.mul.Tensor(result, aten.sub.Tensor(grad, expected)), dtype)

    def _log_softmax_backward(self, grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
        slopes = self._slopes_of(self._value_of(grad)) if dim in (1, -1) else None
        total = _sum(wide(grad), dim) if slopes is None else wide(slopes)
        spread = aten.mul.Tensor(aten.exp.default(wide(result)), total)
        return contiguous(aten.sub.Tensor(wide(grad), spread), dtype)

    def _nll_loss(self, scores: Tensor, target: Tensor, *options: Any) -> Any:
        """The operator itself still checks, weighs and sums, but on rows that repeat their label's score."""
        value = self._value_of(scores)
        if scores.dim() != 2 or not value.base.is_pointwise or scores.stride(1) == 0:
            return NotImplemented
        picked = _gather(value, _labels(target, scores))
        return aten.nll_loss_forward.default(aten.expand.default(picked, scores.shape), target, *options)

    def _nll_loss_backward(
        self,
        grad: Tensor,
        scores: Tensor,
        target: Tensor,
        weight: Tensor | None,
        reduction: int,
        ignored: int,
        total_weight: Tensor,
    ) -> Any:
        if scores.dim() != 2:
            return NotImplemented
        labels, zero = _labels(target, scores), aten.new_zeros.default(grad, [])
        slopes = aten.neg.default(aten.div.Tensor(grad, total_weight) if reduction == _MEAN else grad)
        slopes = aten.view.default(slopes, [-1, 1])
        if weight is not None:
            weights = aten.gather.default(aten.expand.default(weight, scores.shape), 1, labels)
            slopes = aten.mul.Tensor(weights, slopes)
        counts = aten.ne.Scalar(aten.unsqueeze.default(cast(target, torch.int64), 1), ignored)
        slopes = aten.where.self(counts, slopes, zero)
        classes = aten.arange.default(scores.size(1), dtype=torch.int32, device=scores.device)
        result = aten.where.self(aten.eq.Tensor(classes, cast(labels, torch.int32)), slopes, zero)
        self._slopes[self._value_of(result)] = slopes
        return result

    def _slopes_of(self, value: Value) -> Tensor | None:
        if value.operator is aten._to_copy.default:
            slopes = self._slopes_of(value.operands[0])
            return None if slopes is None else cast(slopes, value.example.dtype)
        return self._slopes.get(value)

    def _below_peak(self, x: Tensor, dim: int) -> Any:
        return aten.sub.Tensor(wide(x), wide(_peak(self._value_of(x), dim)))


def _peak(value: Value, dim: int) -> Any:
    """An increasing function need only be applied to the greatest of each row."""
    if not _is_increasing(value):
        return aten.amax.default(value.example, [dim], True)
    return value.operator(_peak(value.args[0], dim), *value.args[1:], **value.kwargs)


def _is_increasing(value: Value) -> bool:
    if value.operator in (aten.mul.Tensor, aten.div.Tensor):
        x, factor = value.args
        is_scaled = isinstance(x, Value) and isinstance(factor, int | float) and factor > 0
        return is_scaled and x.example.is_floating_point()
    is_monotonic = value.operator in (aten._to_copy.default, aten.tanh.default)
    return is_monotonic and value.args[0].example.is_floating_point() and value.example.is_floating_point()


def _gather(matrix: Value, columns: Tensor) -> Any:
    """One element of each row, computed from just the elements that it depends on."""

    @cache
    def elements(value: Value, steps: tuple[_Step, ...]) -> Any:
        """`steps` lead from the value's shape to the matrix's."""
        if value.is_view and value.base.is_pointwise:
            options = tuple(tuple(x) if isinstance(x, list) else x for x in value.args[1:])
            return elements(value.args[0], ((value.operator, options), *steps))
        if value.is_pointwise and value.elements == matrix.elements:
            spread = (aten.expand.default, (tuple(value.example.shape),)), *steps
            # A tensor with no axes counts for less in type promotion, and must stay one.
            args, kwargs = tree_map_only(
                Value,
                lambda x: elements(x, spread) if x.example.dim() else x.example,
                (value.args, value.kwargs),
            )
            return value.operator(*args, **{name: x for name, x in kwargs.items() if name != "memory_format"})
        x = value.example
        if x.shape == columns.shape and all(operator is aten.expand.default for operator, _ in steps):
            return x
        for operator, options in steps:
            x = reshape(x, *options) if operator is aten.reshape.default else operator(x, *options)
        return aten.gather.default(x, 1, columns)

    return elements(matrix, ())


def _labels(target: Tensor, scores: Tensor) -> Any:
    """A column that can be read at, whatever is ignored or out of range."""
    return aten.unsqueeze.default(aten.clamp.default(cast(target, torch.int64), 0, scores.size(1) - 1), 1)


def _sum(x: Tensor, dim: int) -> Any:
    return aten.sum.dim_IntList(x, [dim], True)
