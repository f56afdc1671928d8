"""What a check is, and the inputs that checks share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

INF, NAN = math.inf, math.nan


@dataclass(frozen=True)
class Tolerance:
    """For floats. Infinities and NaN must match, and integers be equal."""

    relative: float
    absolute: float
    signed_zeros: bool = False


# GPUs may flush subnormal results to zero.
ELEMENTARY = Tolerance(2e-6, 2e-38, signed_zeros=True)
COMPOSED = Tolerance(1e-4, 1e-5)


def tolerance_for(dtype: torch.dtype) -> Tolerance:
    if dtype in (torch.float16, torch.bfloat16):
        return Tolerance(2 * torch.finfo(dtype).eps, 1e-4)
    return COMPOSED


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    function: Callable[..., Any]  # it makes its own views, and may write to its inputs
    inputs: tuple[Tensor, ...]
    tolerance: Tolerance = COMPOSED
    is_pointwise: bool = False
    waits: bool = False  # for a value on the host, so that it cannot be recorded for a browser

    def results(self, *inputs: Tensor) -> list[Tensor]:
        """Complex numbers come as pairs."""
        outputs = (x.detach().resolve_conj() for x in tree_leaves(self.function(*inputs)))
        return [torch.view_as_real(x) if x.is_complex() else x for x in outputs]

    def results_on(self, device: torch.device) -> list[Tensor]:
        # Gaps keep the CPU on its scalar path, which rules where its paths differ.
        if self.is_pointwise and device.type == "cpu":
            return self.results(*(torch.stack([x, x], -1)[..., 0] for x in self.inputs))
        return [x.cpu() for x in self.results(*(x.to(device, copy=True) for x in self.inputs))]

    def expected(self) -> list[Tensor]:
        return self.results_on(torch.device("cpu"))

    def gradient(self) -> "Case":
        """The check of the gradients of a weighted sum of the first result."""

        def function(*inputs: Tensor) -> tuple[Tensor, ...]:
            leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
            result = tree_leaves(self.function(*inputs))[0]
            weights = (torch.arange(result.numel()) % 5 - 1.5).view(result.shape).to(result)
            return torch.autograd.grad(result, leaves, weights)

        tolerance = tolerance_for(self.inputs[0].dtype)
        return replace(self, name=f"gradient of {self.name}", function=function, tolerance=tolerance)


def noise(*shape: int, seed: int = 0, dtype: torch.dtype = torch.float32) -> Tensor:
    """Normal numbers, small integers or coin flips."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=generator, dtype=dtype)
    low, high = (0, 2) if dtype == torch.bool else (-9 * dtype.is_signed, 10)
    return torch.randint(low, high, shape, generator=generator, dtype=dtype)


def grid(values: Tensor, count: int) -> tuple[Tensor, ...]:
    """Every combination of `count` of the values."""
    return tuple(x.flatten().clone() for x in torch.meshgrid(*[values] * count, indexing="ij"))


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
