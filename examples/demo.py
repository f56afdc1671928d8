"""Name the device, show five answers that other GPU backends get wrong, and train a network on digits.

The digits are the UCI "Optical Recognition of Handwritten Digits" set, as shipped with scikit-learn.
"""

import math
import os
import sys
import time
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from tqdm import tqdm

import torch_anygpu

EPOCHS = 20
GOAL = 0.95

# What is shown: (the input, the operation)
FAULTS: dict[str, tuple[Tensor, Callable[[Tensor], Tensor]]] = {
    "mean of a slice": (torch.arange(30.0).view(3, 5, 2), lambda x: x[2, :2].mean(0)),
    "max with a NaN": (torch.tensor([1.0, math.nan, 3.0]), torch.max),
    "neg of a view with gaps": (torch.arange(1.0, 10.0).view(3, 3), lambda x: x[:, 1].neg()),
    "complex abs": (torch.tensor([3 - 4j, 3e30 + 4e30j]), torch.abs),
    "pow(-0.5, -0.5), pow(-2, 3)": (torch.tensor([[-0.5, -2], [-0.5, 3]]), lambda x: x[0] ** x[1]),
}


def show_faults() -> None:
    print(f"\n{'':30}{'anygpu':16}CPU")
    for name, (x, operation) in FAULTS.items():
        ours, expected = operation(x.to("anygpu")).cpu(), operation(x)
        cells = (" ".join(f"{value:g}" for value in result.flatten().tolist()) for result in (ours, expected))
        print(f"{name:30}{next(cells):16}{next(cells)}")
        torch.testing.assert_close(ours, expected, equal_nan=True)


def digits() -> list[Tensor]:
    """Training images, held-out images, and the labels of each."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, test_size=0.2, random_state=0)
    return [torch.tensor(part, device="anygpu") for part in parts]


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 128), nn.LayerNorm(128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 10)
    )


def train() -> float:
    """Returns the accuracy on held-out images."""
    train_images, test_images, train_labels, test_labels = digits()
    torch.manual_seed(0)
    model = network().to("anygpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    print()
    progress = tqdm(range(EPOCHS), desc="training", unit="epoch", file=sys.stdout)
    for _ in progress:
        for batch in torch.randperm(len(train_images)).to("anygpu").split(64):
            loss = nn.functional.cross_entropy(model(train_images[batch]), train_labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}")

    model.eval()
    with torch.no_grad():
        return float((model(test_images).argmax(1) == test_labels).float().mean())


def main() -> None:
    os.environ["ANYGPU_STRICT"] = "1"
    torch_anygpu.enable()
    anygpu = torch.get_device_module("anygpu")
    anygpu.init()
    properties = anygpu.get_device_properties()
    print(f"Device: {properties.name}, driver {properties.driver}", flush=True)
    show_faults()
    start = time.perf_counter()
    accuracy = train()
    counts = anygpu.stats()
    print(f"\nAccuracy on held-out images: {accuracy:.1%}, after {time.perf_counter() - start:.1f} s")
    print(
        f"{counts['launches']} launches of {counts['compiles']} kernels, {counts['fallbacks']} CPU fallbacks"
    )
    if accuracy < GOAL:
        sys.exit(f"That is below {GOAL:.0%}.")


if __name__ == "__main__":
    main()
