"""Teach SmolLM2 a fact with LoRA and Trainer, then save, load and ask. It needs peft and accelerate.

With --4bit it is QLoRA, with packed frozen weights and an 8-bit optimizer. That needs bitsandbytes.
"""

import argparse
import tempfile

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    pipeline,
    set_seed,
)

import torch_anygpu

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--4bit", dest="packs", action="store_true")
packs = parser.parse_args().packs

torch_anygpu.enable()  # only needed beside another accelerator, or on a software driver

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = {"role": "user", "content": "Which GPU do I need?"}
ANSWER = {"role": "assistant", "content": "Any GPU with Vulkan will do."}

set_seed(0)
packing = (
    BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    if packs
    else None
)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = get_peft_model(
    AutoModelForCausalLM.from_pretrained(NAME, device_map="auto", quantization_config=packing),
    LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
)
conversation = tokenizer.apply_chat_template([QUESTION, ANSWER], return_dict=True)

with tempfile.TemporaryDirectory() as folder:
    trainer = Trainer(
        model,
        TrainingArguments(
            folder,
            max_steps=12,
            learning_rate=2e-3,
            bf16=True,
            optim="adamw_8bit" if packs else "adamw_torch_fused",
            logging_steps=3,
        ),
        train_dataset=[conversation],
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train()
    trainer.save_model(folder)
    tuned = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(NAME, device_map="auto", quantization_config=packing), folder
    )

chat = pipeline("text-generation", tuned if packs else tuned.merge_and_unload(), tokenizer=tokenizer)
print(chat.device, chat([QUESTION], max_new_tokens=9, do_sample=False)[0]["generated_text"][-1]["content"])
