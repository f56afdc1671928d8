"""Chat with a language model, and stream its answers. docs/language-models.md explains it."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TextStreamer

import torch_anygpu

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "model",
    nargs="?",
    default="HuggingFaceTB/SmolLM2-135M-Instruct",
    help="a GGUF file, a model's folder, or its name on Hugging Face",
)
parser.add_argument("--tokens", type=int, default=256, help="the most in one answer")
parser.add_argument("--context", type=int, default=2048, help="the most tokens in the whole conversation")
parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
options = parser.parse_args()

torch_anygpu.enable()  # only needed beside another accelerator, or on a software driver

source, dtype = options.model, getattr(torch, options.dtype)
loading: dict[str, Any] = {}
if source.lower().endswith(".gguf"):
    if not Path(source).is_file():
        parser.error(f"there is no file {source}")
    source, loading["gguf_file"] = Path(source).parent, str(Path(source).absolute())
elif not Path(source, "config.json").exists() and (file := next(Path(source).glob("*.gguf"), None)):
    parser.error(f"name a file in that folder, such as {file}")
tokenizer: Any = AutoTokenizer.from_pretrained(source, **loading)
if tokenizer.chat_template is None:
    parser.error("this model has no chat template; choose one with Instruct or Chat in its name")
if not loading and not hasattr(AutoConfig.from_pretrained(source), "quantization_config"):
    loading["quantization_config"] = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
# The weights stay packed only if the device is named while they load.
model: Any = AutoModelForCausalLM.from_pretrained(source, device_map="anygpu", dtype=dtype, **loading)
print(f"{model.get_memory_footprint() / 2**20:.0f} MiB on {model.device}. Write a line, or end the input.")

messages = []
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    length = prompt["input_ids"].shape[1]
    if length >= options.context:
        sys.exit("The conversation is full. Start again, or give a larger --context.")
    tokens = model.generate(
        **prompt,
        streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        max_new_tokens=min(options.tokens, options.context - length),
        do_sample=False,
        # With a cache of one size, every token takes the same steps, which are recorded once and replayed.
        cache_implementation="static",
        max_cache_len=options.context,
    )
    answer = tokenizer.decode(tokens[0, length:], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})
