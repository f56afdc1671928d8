"""ATen's pointwise operators as lines of a program, with the CPU's promotion and rounding."""

from collections.abc import Callable
from typing import Any

import torch

from torch_anygpu._attention.program import Line, Operand, Program, Untraceable

# These have kernel code under the same name, for operands of the result's dtype.
_PLAIN = (
    "neg abs sign minimum maximum remainder fmod floor ceil trunc round "
    "bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift "
    "reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sigmoid tanh sin cos atan erf"
)
_SYNONYMS = {"sgn": "sign", "__lshift__": "bitwise_left_shift", "__rshift__": "bitwise_right_shift"}
_POWERS = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


class Lowering:
    """One call. `dtype` is that of its result, and `common` the one in which it compares."""

    def __init__(self, program: Program, dtype: torch.dtype, common: Callable[[], torch.dtype]) -> None:
        self._program, self._dtype, self._common = program, dtype, common

    def rule_for(self, name: str) -> Callable[..., Line] | None:
        name = _SYNONYMS.get(name, name)
        if name in _PLAIN.split():
            return lambda *operands: self._apply(name, *operands)
        if name in ("eq", "ne", "lt", "le", "gt", "ge"):
            return lambda a, b: self._program.operation(
                name, torch.bool, self._program.cast(a, self._common()), self._program.cast(b, self._common())
            )
        if name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
            return lambda *operands: self._apply(name.replace("logical", "bitwise"), *operands)
        rules: dict[str, Callable[..., Line]] = {
            "_to_copy": self._copy,
            "clone": self._copy,
            "add": lambda a, b, alpha=1: self._apply("add", a, self._times(b, alpha)),
            "sub": lambda a, b, alpha=1: self._apply("sub", a, self._times(b, alpha)),
            "rsub": lambda a, b, alpha=1: self._apply("sub", b, self._times(a, alpha)),
            "mul": lambda a, b: self._scale("mul", a, b),
            "div": self._divide,
            "floor_divide": lambda a, b: self._divide(a, b, "floor"),
            "pow": self._power,
            "where": self._where,
            "masked_fill": lambda x, mask, value: self._where(mask, value, x),
            "relu": lambda x: self._clamp(x, 0),
            "clamp": self._clamp,
            "clamp_min": self._clamp,
            "clamp_max": lambda x, highest: self._clamp(x, None, highest),
        }
        return rules.get(name)

    def _apply(self, name: str, *operands: Operand) -> Line:
        return self._program.operation(name, self._dtype, *map(self._copy, operands))

    def _copy(self, x: Operand, **_: Any) -> Line:
        return self._program.cast(x, self._dtype)

    def _times(self, x: Operand, alpha: Operand) -> Operand:
        if alpha != 1 and self._is_16_bit_float():
            raise Untraceable("it adds 16-bit floats with an alpha")
        return x if alpha == 1 else self._apply("mul", x, alpha)

    def _is_16_bit_float(self) -> bool:
        return self._dtype in (torch.float16, torch.bfloat16)

    def _scale(self, name: str, a: Operand, b: Operand) -> Line:
        """The CPU multiplies and divides 16-bit floats by a number that it has not rounded to 16 bits."""
        if isinstance(b, Line) or not self._is_16_bit_float():
            return self._apply(name, a, b)
        return self._program.operation(name, self._dtype, self._copy(a), self._program.cast(b, torch.float32))

    def _divide(self, a: Operand, b: Operand, rounding_mode: str | None = None) -> Line:
        if rounding_mode is not None:
            return self._scale(f"{rounding_mode}_divide", a, b)
        # A score has already been rounded more than this does, and a division is a long piece of code.
        is_inexact = isinstance(a, Line) and a.follows_score and self._dtype == torch.float32
        if is_inexact and not isinstance(b, Line) and 2**-100 < abs(b) < 2**100:
            return self._apply("mul", a, 1 / b)
        return self._scale("div", a, b)

    def _power(self, base: Operand, exponent: Operand) -> Line:
        if isinstance(exponent, Line):
            return self._apply("pow", base, exponent)
        if exponent in (0, 1):
            return self._copy(base if exponent else 1)
        if exponent == 2:
            return self._apply("mul", base, base)
        if exponent in _POWERS and self._dtype != torch.float16:
            return self._apply(_POWERS[exponent], base)
        if exponent == 3 and not self._is_16_bit_float():
            return self._apply("mul", self._apply("mul", base, base), base)
        return self._apply("pow", base, exponent)

    def _where(self, condition: Operand, a: Operand, b: Operand) -> Line:
        chosen = self._program.cast(condition, torch.bool), self._copy(a), self._copy(b)
        return self._program.operation("where", self._dtype, *chosen)

    def _clamp(self, x: Operand, min: Operand | None = None, max: Operand | None = None) -> Line:
        x = x if min is None else self._apply("maximum", x, min)
        return self._copy(x) if max is None else self._apply("minimum", x, max)
