"""Times an encoder of MiniLM's shape, and exports it for run.mjs: as ONNX too, if `onnx` is installed."""

import argparse
import importlib.util
import json
import time
from pathlib import Path

import torch
from transformers import BertConfig, BertModel

import torch_anygpu


class Encoder(torch.nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
        config = BertConfig.from_dict(sizes | {"num_hidden_layers": layers})
        self.bert = BertModel(config, add_pooling_layer=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(self.bert(ids).last_hidden_state.mean(1))


@torch.no_grad()
def main(folder: Path, is_small: bool) -> None:
    torch_anygpu.enable()
    layers, shape, calls = (1, (2, 8), 2) if is_small else (6, (32, 128), 100)
    model, ids = Encoder(layers).eval(), torch.randint(30000, shape)
    has_onnx = importlib.util.find_spec("onnx") is not None
    if has_onnx:
        torch.onnx.export(
            model, (ids,), folder / "encoder.onnx", input_names=["ids"], output_names=["means"], dynamo=False
        )
    torch_anygpu.export_web(model.to("anygpu"), (ids.to("anygpu"),), folder / "encoder")
    for _ in range(2):
        began = time.perf_counter()
        value = [model(ids.to("anygpu")).cpu() for _ in range(calls)][-1][-1, -1].item()
    steady = (time.perf_counter() - began) / calls * 1e3
    facts = {
        "shape": shape,
        "tokens": ids.flatten().tolist(),
        "value": value,
        "steady": steady,
        "hasOnnx": has_onnx,
    }
    (folder / "encoder.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true", help="a model that suits a software driver")
    arguments = parser.parse_args()
    main(arguments.folder, arguments.small)
