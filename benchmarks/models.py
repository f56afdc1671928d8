"""Whole models from `transformers`, with random weights. Their size does not follow the other groups'."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_anygpu._bench.layers import trained
from torch_anygpu._bench.workloads import FULL_SIDE, Workload


def training_steps(device: str, mixed: bool) -> Iterator[Workload]:
    import transformers as hf

    gpt2 = hf.GPT2LMHeadModel(hf.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    text = torch.randint(gpt2.config.vocab_size, (8, 512))
    yield trained("GPT-2 step, 8 x 512 tokens", gpt2, text, text, device, mixed)
    del gpt2  # or it would count in the next one's peak memory
    resnet = hf.ResNetForImageClassification(hf.ResNetConfig(id2label={i: str(i) for i in range(1000)}))
    images, classes = torch.randn(32, 3, 224, 224), torch.randint(1000, (32,))
    yield trained("ResNet-50 step, 32 images", resnet, images, classes, device, mixed)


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


def training(device: str, side: int) -> Iterator[Workload]:
    """More architectures, under autocast."""
    import transformers as hf

    def step(name: str, head: Any, kind: str, inputs: Tensor, labels: Tensor, **sizes: Any) -> Workload:
        # Without dropout, so that the devices can be compared.
        model = head.from_config(hf.AutoConfig.for_model(kind, **sizes)).eval()
        return trained(name, model, inputs, labels, device, mixed=True)

    batch = max(64 * side // FULL_SIDE, 2)
    images, classes = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    b0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
    for kind, sizes in {"vit": {}, "convnext": {}, "efficientnet": b0, "swin": {}}.items():
        classifier = hf.AutoModelForImageClassification
        yield step(f"{kind} step, 64 images", classifier, kind, images, classes, num_labels=1000, **sizes)
    text = torch.randint(30000, (batch // 2, 256))
    yield step("BERT step, 32 x 256 tokens", hf.AutoModelForMaskedLM, "bert", text, text)
    widths = {"vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
    counts = {"num_hidden_layers": 8, "num_attention_heads": 16, "num_key_value_heads": 8}
    text = torch.randint(32000, (4, 32 * batch))
    yield step(
        "Qwen3 step, 4 x 2048 tokens", hf.AutoModelForCausalLM, "qwen3", text, text, **widths, **counts
    )
