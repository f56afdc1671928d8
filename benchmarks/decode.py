"""Tokens a second of greedy decoding, with a Llama of 1.2 billion random weights."""

import argparse
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

import torch_anygpu

PROMPT, TOKENS = 32, 64


def config(is_small: bool) -> LlamaConfig:
    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    sizes = (304, 128, 256, 2, 8) if is_small else (128256, 2048, 8192, 16, 32)
    shared = {"num_key_value_heads": 8, "tie_word_embeddings": True}
    return LlamaConfig.from_dict(dict(zip(names, sizes, strict=True)) | shared)


class Int4Linear(torch.nn.Module):
    """Random weights, with a scale and a zero for each 32."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.tiles = torch._convert_weight_to_int4pack(
            torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8), 8
        )
        self.pairs = torch.randn(inputs // 32, outputs, 2, dtype=torch.bfloat16) / 256

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch._weight_int4pack_mm(x.flatten(0, -2), self.tiles, 32, self.pairs).view(*x.shape[:-1], -1)


def report(name: str, decode: Callable[[], object]) -> None:
    decode()
    decode()
    began = time.perf_counter()
    decode()
    print(f"{name:<28}{TOKENS / (time.perf_counter() - began):8.1f}")


@torch.no_grad()
def main(device: str, is_small: bool, in_4_bits: bool) -> None:
    if device == "anygpu":
        torch_anygpu.enable()
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config(is_small), dtype=torch.bfloat16).eval()
        for name, layer in list(model.named_modules()):
            if in_4_bits and isinstance(layer, torch.nn.Linear):
                model.set_submodule(name, Int4Linear(layer.in_features, layer.out_features))
        prompt = torch.randint(300, (1, PROMPT))
    options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    report("generate", lambda: model.generate(prompt, **options).tolist())
    report(
        "generate, static cache",
        lambda: model.generate(prompt, cache_implementation="static", **options).tolist(),
    )

    cache = StaticCache(model.config, max_cache_len=PROMPT + 3 * TOKENS + 1)
    token = model(prompt, past_key_values=cache).logits[:, -1:].argmax(-1)

    def step() -> None:
        token.copy_(model(token, past_key_values=cache).logits.argmax(-1))

    step()
    module = torch.get_device_module(device)
    graph = module.Graph() if device == "anygpu" else module.CUDAGraph()
    with module.graph(graph):
        step()
    report("a graph of one step", lambda: [(graph.replay(), token.item()) for _ in range(TOKENS)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["anygpu", "cuda"])
    parser.add_argument("--small", action="store_true", help="a model that suits a software driver")
    parser.add_argument("--int4", action="store_true", help="pack the linear layers")
    arguments = parser.parse_args()
    main(arguments.device, arguments.small, arguments.int4)
