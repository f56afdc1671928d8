"""Factorizations and solvers, of one thread's block and of several."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, linalg

from .case import Case, Tolerance, noise

_TOLERANCE = Tolerance(1e-4, 1e-4)


def _eigh(x: Tensor) -> tuple[Tensor, ...]:
    values, vectors = linalg.eigh(x + x.mT)
    return values, vectors * values[:, None] @ vectors.mT, vectors.mT @ vectors


def _svd(x: Tensor) -> tuple[Tensor, ...]:
    left, values, right = linalg.svd(x)
    return values, left * values[:, None] @ right, left.mT @ left, right @ right.mT


def _ldl(x: Tensor) -> Any:
    """Reversing the rows moves the large elements off the diagonal, which calls for blocks of two."""
    return linalg.ldl_solve(*linalg.ldl_factor_ex(x.flip(1) + x.flip(1).mT)[:2], x)


_FUNCTIONS: dict[str, Callable[[Tensor], Any]] = {
    "cholesky": lambda x: linalg.cholesky_ex(x @ x.mT),
    "lu": lambda x: linalg.lu_factor_ex(x.flip(1)),
    "inv": linalg.inv_ex,
    "slogdet": linalg.slogdet,
    "ldl": _ldl,
    "qr": linalg.qr,
    "eigh": _eigh,
    "svd": _svd,
}


def cases() -> Iterator[Case]:
    for side in 3, 37:
        matrices = noise(2, side, side) / side**0.5 + 4 * torch.eye(side)
        for name, function in _FUNCTIONS.items():
            where = f"{name}, {side} x {side}"
            yield Case("linalg", where, function, (matrices,), _TOLERANCE, waits=name in ("eigh", "svd"))
