"""Train a step on anygpu, and compare the new weights with the CPU's."""

import copy
import platform

import torch
from torch import nn

import torch_anygpu

torch_anygpu.enable()
torch.manual_seed(0)
initial = nn.Sequential(nn.Linear(12, 20), nn.LayerNorm(20), nn.GELU(), nn.Linear(20, 3))
inputs, labels = torch.randn(7, 12), torch.randint(3, (7,))


def weights_after_a_step(device: str) -> list[torch.Tensor]:
    model = copy.deepcopy(initial).to(device)
    nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
    with torch.no_grad():
        return [(weight - weight.grad).cpu() for weight in model.parameters() if weight.grad is not None]


torch.testing.assert_close(weights_after_a_step("anygpu"), weights_after_a_step("cpu"))
print(f"{platform.machine()}, PyTorch {torch.__version__}: a step of training gives the CPU's weights")
