"""Continue a text with distilgpt2: `python examples/generate.py "Once upon a time"`."""

import sys
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import torch_anygpu

torch_anygpu.enable()  # only needed beside a usable CUDA, XPU or MPS device

name = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(name)
model: Any = AutoModelForCausalLM.from_pretrained(name)
model.to("anygpu")
prompt = tokenizer(" ".join(sys.argv[1:]) or "The graphics card", return_tensors="pt").to("anygpu")
model.generate(
    **prompt,
    max_new_tokens=30,
    do_sample=True,
    top_p=0.9,
    pad_token_id=tokenizer.eos_token_id,
    streamer=TextStreamer(tokenizer),
)
