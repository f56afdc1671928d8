"""Whole models from `transformers`, with random weights. Their size does not follow the other groups'."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from workloads import Workload


def training(name: str, model: Any, inputs: Tensor, labels: Tensor, device: str, mixed: bool) -> Workload:
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-6)

    def step(inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=mixed):
            loss: Tensor = model(inputs, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Workload(
        name, step, [inputs.to(device), labels.to(device)], 0.1 if mixed else 0.01, calls=2, trains=True
    )


def training_steps(device: str, mixed: bool) -> Iterator[Workload]:
    import transformers as hf

    gpt2 = hf.GPT2LMHeadModel(hf.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    text = torch.randint(gpt2.config.vocab_size, (8, 512))
    yield training("GPT-2 step, 8 x 512 tokens", gpt2, text, text, device, mixed)
    resnet = hf.ResNetForImageClassification(hf.ResNetConfig(id2label={i: str(i) for i in range(1000)}))
    images, classes = torch.randn(32, 3, 224, 224), torch.randint(1000, (32,))
    yield training("ResNet-50 step, 32 images", resnet, images, classes, device, mixed)


def models(device: str, side: int) -> Iterator[Workload]:
    import transformers as hf

    yield from training_steps(device, mixed=False)
    sizes: dict[str, Any] = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    llama: Any = hf.LlamaForCausalLM(
        hf.LlamaConfig(vocab_size=49152, num_attention_heads=9, num_key_value_heads=3, **sizes)
    )
    llama.to(device).eval()

    @torch.inference_mode()
    def decode(text: Tensor) -> Tensor:
        state = llama(text[:, :-8])
        for token in text[:, -8:].split(1, 1):
            state = llama(token, past_key_values=state.past_key_values)
            int(state.logits.argmax())  # as a sampling loop would
        return torch.as_tensor(state.logits)

    yield Workload(
        "Llama, 30 layers, 8 tokens", decode, [torch.randint(49152, (1, 40)).to(device)], 0.01, calls=2
    )


def models16(device: str, side: int) -> Iterator[Workload]:
    yield from training_steps(device, mixed=True)
