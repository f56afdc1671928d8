"""The five faults of other GPU backends that this project exists to rule out."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from .case import COMPOSED, ELEMENTARY, INF, NAN, Case, grid, name_of, noise, tolerance_for

_case = partial(Case, "founding faults")


def _extremes(x: Tensor) -> list[Tensor]:
    return [x.max(), x.min(), x.argmax(), x.argmin(), *x.max(0), *x.min(0)]


def _into_gaps(x: Tensor, canvas: Tensor) -> tuple[Tensor, Tensor]:
    torch.neg(x, out=canvas[:, 1::2].t())
    x.t()[1::2].exp_()
    return canvas, x


def cases() -> Iterator[Case]:
    for rows in 4, 5, 7:
        for i in range(3):
            yield _case(
                f"mean of x[{i}, :2], with {rows} rows",
                lambda x, i=i: (x[i, :2].mean(0), x[i, :2].mean(1)),
                (noise(3, rows, 2),),
            )
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        for size, place in (3, 1), (1000, 0), (20001, 20000):
            x = (torch.arange(size) % 100).to(dtype)
            x[place] = NAN
            yield _case(
                f"max and min of {size} {name_of(dtype)} with a NaN", _extremes, (x,), tolerance_for(dtype)
            )
    for operation in torch.neg, torch.exp, torch.sqrt, torch.sin:
        yield _case(
            f"{operation.__name__} of a view with gaps",
            lambda x, operation=operation: operation(x.permute(1, 0, 2)[..., 1]),
            (torch.arange(18.0).view(2, 3, 3),),
        )
    yield _case("neg and exp_ into views with gaps", _into_gaps, (noise(4, 6), torch.zeros(6, 9)))
    numbers = torch.tensor(
        [1, 10j, 3 - 4j, 3e30 + 4e30j, 3e-30 + 4e-30j, complex(INF, NAN), complex(NAN, 1), 0]
    )
    yield _case("complex abs", torch.abs, (numbers,), ELEMENTARY)
    yield _case("complex pow(-0.5, -0.5)", lambda z: z.pow(-0.5), (torch.tensor([-0.5 + 0j]),), COMPOSED)
    for binary in torch.pow, torch.xlogy:
        values = grid(torch.tensor([-2, -0.5, 0, 0.3, 1, 3]), 2)
        case = _case(f"{binary.__name__} of negative numbers and zero", binary, values, ELEMENTARY, True)
        yield from (case, case.gradient())
