"""The text of a program of scalars, as `src/ops/scalar_program.h` reads it."""

from typing import NamedTuple

import torch

Number = bool | int | float

DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


class Untraceable(Exception):
    """A function does something that a program cannot."""


class Line(NamedTuple):
    number: int
    dtype: torch.dtype
    follows_score: bool


Operand = Line | Number


class Program:
    def __init__(self) -> None:
        self.numbers: list[Number] = []
        self._lines: list[str] = []

    @property
    def text(self) -> str:
        return "\n".join(self._lines)

    def argument(self, position: int, dtype: torch.dtype) -> Line:
        return self._add("argument", dtype, position)._replace(follows_score=dtype.is_floating_point)

    def load(self, table: int, dtype: torch.dtype, indices: list[Line]) -> Line:
        return self._add("load", dtype, table, *indices)

    def cast(self, x: Operand, dtype: torch.dtype) -> Line:
        if isinstance(x, Line):
            return x if x.dtype == dtype else self._add("cast", dtype, x)
        if dtype == torch.bool:
            x = bool(x)
        elif not dtype.is_floating_point and not (
            isinstance(x, int) and torch.iinfo(dtype).min <= x <= torch.iinfo(dtype).max
        ):
            raise Untraceable(f"it converts {x} to {dtype}")
        self.numbers.append(x)
        return self._add("number", dtype, len(self.numbers) - 1)

    def operation(self, name: str, dtype: torch.dtype, *operands: Line) -> Line:
        return self._add(name, dtype, *operands)

    def output(self, name: str, *lines: Line) -> None:
        self._lines.append(" ".join(["output", name, *(str(line.number) for line in lines)]))

    def _add(self, name: str, dtype: torch.dtype, *operands: Line | int) -> Line:
        if dtype not in DTYPES:
            raise Untraceable(f"it uses {dtype}")
        numbers = (x.number if isinstance(x, Line) else x for x in operands)
        self._lines.append(" ".join([name, str(dtype).removeprefix("torch."), *map(str, numbers)]))
        follows_score = any(isinstance(x, Line) and x.follows_score for x in operands)
        return Line(len(self._lines) - 1, dtype, follows_score)
