"""Reductions, scans and sorts, along short, long, inner and outer axes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from .case import INF, NAN, Case, Tolerance, name_of, noise

_case = partial(Case, "reductions")

_SMOOTH: dict[str, Callable[..., Any]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "amax": torch.amax,
    "min": torch.min,
    "var": torch.var,
    "norm": torch.linalg.vector_norm,
    "logsumexp": torch.logsumexp,
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "cumsum": torch.cumsum,
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "argmax": torch.argmax,
    "nansum": torch.nansum,
    "any": lambda x, dim: (x > 2).any(dim),
    "prod": lambda x, dim: (x / 16 + 1).prod(dim),
    "cummax": torch.cummax,
    "sort": partial(torch.sort, stable=True),
}
_SHAPES = [((5, 7), 1), ((5, 7), 0), ((3, 700), 1), ((300, 5), 0), ((4, 6, 3), 1)]
# Long sums are added in another order than the CPU's.
_TOLERANCE = Tolerance(1e-4, 1e-4)


def cases() -> Iterator[Case]:
    for shape, dim in _SHAPES:
        plain = noise(*shape)
        special = plain.clone()
        special[0, 1], special[1, 2], special[2, 0] = NAN, INF, -INF
        for name, function in (_SMOOTH | _OTHERS).items():
            where, along = f"{name} along axis {dim} of {list(shape)}", partial(function, dim=dim)
            case = _case(where, along, (plain,), _TOLERANCE)
            yield case
            yield _case(f"{where}, with NaN and infinities", along, (special,), _TOLERANCE)
            yield _case(f"{where}, sliced", lambda x, along=along: along(x[1:, 1:]), (plain,), _TOLERANCE)
            if name in _SMOOTH and shape == (5, 7):
                yield case.gradient()
    yield _case("sum of 70,001 ones", lambda x: x.expand(70001).contiguous().sum(), (torch.ones(1),))
    for dtype in torch.float16, torch.bfloat16, torch.int64, torch.bool:
        yield _case(f"sum of 4,096 {name_of(dtype)} ones", torch.sum, (torch.ones(4096, dtype=dtype),))
