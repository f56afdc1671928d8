"""Reading, writing and indexing through offsets, gaps, transposes and broadcasts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .case import Case, name_of, noise, tolerance_for

_case = partial(Case, "views")

_VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "x[1]": lambda x: x[1],
    "x[1:]": lambda x: x[1:],
    "x[:, 3:9]": lambda x: x[:, 3:9],
    "x[:, ::2]": lambda x: x[:, ::2],
    "x[..., 5]": lambda x: x[..., 5],
    "x[..., 1::3]": lambda x: x[..., 1::3],
    "x[2, 1:, 1:]": lambda x: x[2, 1:, 1:],
    "x[1].T": lambda x: x[1].T,
    "x[2, 7, 3]": lambda x: x[2, 7, 3],
    "x[:, :0]": lambda x: x[:, :0],
    "x.flatten()[7:-2]": lambda x: x.flatten()[7:-2],
    "x.permute(2, 0, 1)": lambda x: x.permute(2, 0, 1),
    "x.diagonal(1, 1, 2)": lambda x: x.diagonal(1, 1, 2),
}
_OVERLAPPING: dict[str, Callable[[Tensor], Tensor]] = {
    "x[:, 4:5].expand_as(x)": lambda x: x[:, 4:5].expand_as(x),
    "x[1, 2].unfold(0, 4, 2)": lambda x: x[1, 2].unfold(0, 4, 2),
}
_INDEXING: dict[str, Callable[[Tensor, Tensor], Any]] = {
    "x[i]": lambda x, i: x[i],
    "x[i, i]": lambda x, i: x[i, i],
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(0, i.expand(3, -1)),
    "index_add": lambda x, i: x.index_add(0, i, x[: len(i)]),
    "scatter_add": lambda x, i: x.scatter_add(1, i.expand(4, -1), x[:4, :5]),
    "embedding": lambda x, i: torch.embedding(x, i),
    "cat": lambda x, _: torch.cat([x, x[:, 1:4]], 1),
    "flip": lambda x, _: x.flip(0),
    "roll": lambda x, _: x.roll(3, 1),
    "tril": lambda x, _: x.tril(),
    "pad": lambda x, _: torch.nn.functional.pad(x, (1, 2, 0, 1)),
}


def _written(view: Callable[[Tensor], Tensor], write: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    """All of `x`, so that a stray write shows."""
    write(view(x))
    return x


def cases() -> Iterator[Case]:
    for dtype in torch.float32, torch.float16, torch.int64, torch.uint8:
        x, tolerance, kind = (noise(3, 13, 14, dtype=dtype),), tolerance_for(dtype), name_of(dtype)
        for name, view in (_VIEWS | _OVERLAPPING).items():
            yield _case(f"a copy of {name}, {kind}", lambda x, view=view: view(x).clone(), x, tolerance)
            yield _case(f"{name} * 3, {kind}", lambda x, view=view: view(x) * 3, x, tolerance)
            if dtype == torch.float32:
                yield _case(f"the sum of {name}", lambda x, view=view: view(x).sum(), x)
                yield _case(f"{name}.exp()", lambda x, view=view: view(x).exp(), x).gradient()
        for name, view in _VIEWS.items():
            yield _case(
                f"{name}.fill_(7), {kind}", partial(_written, view, lambda x: x.fill_(7)), x, tolerance
            )
            yield _case(f"{name}.mul_(3), {kind}", partial(_written, view, lambda x: x.mul_(3)), x, tolerance)
    inputs = (noise(9, 9), torch.tensor([5, 0, 7, 5, 2]))
    for name, function in _INDEXING.items():
        case = _case(name, function, inputs)
        yield from (case, case.gradient())
        yield _case(f"{name} of a transposed slice", lambda x, i, f=function: f(x[1:, 1:].T, i), inputs)
