"""Write a page that continues a text with distilgpt2, in the browser."""

import argparse
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import torch_anygpu

NAME = "distilbert/distilgpt2"
# The page has both numbers too.
CONTEXT = 256
CHUNKS = 16, 4, 1


@torch.no_grad()
def main(directory: Path) -> None:
    torch_anygpu.enable()
    model: Any = AutoModelForCausalLM.from_pretrained(NAME)
    model.to("anygpu")
    cache = StaticCache(model.config, max_cache_len=CONTEXT)

    def feed(tokens: Tensor) -> dict[str, Tensor]:
        """Adds tokens to the text so far, and picks the likeliest next one."""
        return {"next": model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax().int()}

    chunks = [(torch.zeros(1, length, dtype=torch.int64, device="anygpu"),) for length in CHUNKS]
    feed(*chunks[-1])  # makes the cache's tensors, which all lengths share
    cache.reset()
    torch_anygpu.export_web(feed, chunks, directory)
    AutoTokenizer.from_pretrained(NAME).backend_tokenizer.save(str(directory / "tokenizer.json"))
    shutil.copytree(Path(__file__).with_name("generation"), directory, dirs_exist_ok=True)
    print(f"Serve it with: python -m http.server --directory {directory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    main(parser.parse_args().directory)
