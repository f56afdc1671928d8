"""Two small networks that need only PyTorch.

Their activations are smooth: where rounding tips a ReLU, two devices' gradients differ though both are right.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import trained
from .workloads import Workload

_WIDTH, _HEADS, _LAYERS, _VOCABULARY = 256, 4, 4, 2048
_CLASSES = 100


class _Output(NamedTuple):
    loss: Tensor


class _Classifier(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, inputs: Tensor, labels: Tensor) -> _Output:
        return _Output(F.cross_entropy(self.layers(inputs).flatten(0, -2), labels.flatten()))


class _Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, self.layers(x))


class _CausalHeads(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        query, key, value = x.unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)


def _step(device: str, layers: list[nn.Module], inputs: Tensor, labels: Tensor) -> Workload:
    model = _Classifier(*layers)
    workload = trained("step", model, inputs, labels, device, mixed=False)

    def step(*batch: Tensor) -> list[Tensor]:
        # An untrained network's loss hides most faults. The first layer's gradient has passed all the others.
        results = workload.results(batch)
        gradient = next(model.parameters()).grad
        assert gradient is not None
        return [*results, gradient]

    return replace(workload, run=step)


def transformer_step(device: str, batch: int, length: int) -> Workload:
    def block(width: int, middle: nn.Module, narrowed: int) -> nn.Module:
        return _Residual(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, width), middle, nn.Linear(narrowed, _WIDTH))

    layers: list[nn.Module] = [nn.Embedding(_VOCABULARY, _WIDTH)]
    for _ in range(_LAYERS):
        layers += block(3 * _WIDTH, _CausalHeads(), _WIDTH), block(4 * _WIDTH, nn.GELU(), 4 * _WIDTH)
    layers += nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _VOCABULARY)
    text, following = torch.randint(_VOCABULARY, (2, batch, length))
    return _step(device, layers, text, following)


def convolutional_step(device: str, batch: int, pixels: int) -> Workload:
    def unit(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU()]

    layers: list[nn.Module] = []
    for inputs, width in (3, 32), (32, 64), (64, 128):
        layers += *unit(inputs, width, stride=2), _Residual(*unit(width, width), *unit(width, width))
    layers += nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, _CLASSES)
    return _step(device, layers, torch.randn(batch, 3, pixels, pixels), torch.randint(_CLASSES, (batch,)))
