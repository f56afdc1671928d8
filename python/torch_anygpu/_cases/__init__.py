"""The checks of `python -m torch_anygpu check` and of the parity page. They need only PyTorch."""

from collections.abc import Iterator

from . import factorizations, founding, layers, pointwise, reductions, views
from .case import Case


def all_cases() -> Iterator[Case]:
    for module in founding, pointwise, views, reductions, layers, factorizations:
        yield from module.cases()
