"""Chat with a language model in 4 bits, and stream its answers. It needs bitsandbytes and accelerate."""

import argparse
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TextStreamer

import torch_anygpu

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=256, help="the most in one answer")
options = parser.parse_args()

torch_anygpu.enable()  # only needed beside another accelerator, or on a software driver

tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
model: Any = AutoModelForCausalLM.from_pretrained(
    options.model,
    quantization_config=BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    ),
)
print(f"{model.get_memory_footprint() / 2**20:.0f} MiB on {model.device}. Write a line, or end the input.")

messages = []
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    tokens = model.generate(**prompt, streamer=streamer, max_new_tokens=options.tokens, do_sample=False)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})
