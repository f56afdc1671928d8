"""Export the digits network, with its training step, as a page: python examples/digits_web.py DIRECTORY

The digits are the UCI "Optical Recognition of Handwritten Digits" set, as shipped with scikit-learn.
"""

import argparse
import shutil
from pathlib import Path

import torch
from demo import digits, network
from torch import Tensor, nn

import torch_anygpu

BATCH = 64


def main(directory: Path) -> None:
    torch_anygpu.enable()
    torch.manual_seed(0)
    images, test_images, labels, test_labels = digits()
    model = network().to("anygpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)

    def train() -> tuple[Tensor, Tensor]:
        """The data and the generator are part of the export, so a step needs no input."""
        batch = torch.randint(len(images), (BATCH,), device="anygpu")
        loss = nn.functional.cross_entropy(model.train()(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            return loss, (model.eval()(test_images).argmax(1) == test_labels).float().mean()

    @torch.no_grad()
    def classify(image: Tensor) -> Tensor:
        return torch.softmax(model.eval()(image), 0)

    torch_anygpu.export_web(train, (), directory / "train")
    torch_anygpu.export_web(classify, (images[0],), directory / "classify")
    shutil.copytree(Path(__file__).with_name("digits"), directory, dirs_exist_ok=True)
    print(f"Serve it with: python -m http.server --directory {directory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    main(parser.parse_args().directory)
