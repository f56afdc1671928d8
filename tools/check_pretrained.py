"""Compare four pretrained models on anygpu, in strict mode, with the CPU. It downloads their weights."""

import os
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

import torch_anygpu


def greedy_text(device: str) -> torch.Tensor:
    name = "distilbert/distilgpt2"
    prompt = hf.AutoTokenizer.from_pretrained(name)("The best way to test a program is", return_tensors="pt")
    model: Any = hf.AutoModelForCausalLM.from_pretrained(name)
    return torch.as_tensor(model.to(device).generate(**prompt.to(device), do_sample=False, max_new_tokens=20))


def embeddings(device: str) -> torch.Tensor:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = hf.AutoTokenizer.from_pretrained(name)(
        ["A short one.", "This sentence is rather longer than that."], padding=True, return_tensors="pt"
    ).to(device)
    states = hf.AutoModel.from_pretrained(name).to(device)(**batch).last_hidden_state
    return torch.nn.functional.normalize((states * batch["attention_mask"][..., None]).sum(1))


def image_logits(device: str) -> torch.Tensor:
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-18").to(device)
    return torch.as_tensor(model(torch.randn(1, 3, 224, 224).to(device)).logits)


def speech_tokens(device: str) -> torch.Tensor:
    name = "openai/whisper-tiny"
    seconds = torch.arange(32000) / 16000
    sweep = torch.sin(1500 * seconds * (1 + seconds)) * torch.sin(20 * seconds)
    features = hf.WhisperFeatureExtractor.from_pretrained(name)(
        sweep.numpy(), sampling_rate=16000, return_tensors="pt"
    )
    model: Any = hf.WhisperForConditionalGeneration.from_pretrained(name)
    return torch.as_tensor(
        model.to(device).generate(features.input_features.to(device), min_new_tokens=12, max_new_tokens=12)
    )


@torch.no_grad()
def compare(run: Callable[[str], torch.Tensor]) -> None:
    results = []
    for device in ("anygpu", "cpu"):
        torch.manual_seed(0)
        results.append(run(device).cpu())
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    difference = (results[0] - results[1]).abs().max()
    print(f"{run.__name__}: {results[0].numel()} values, largest difference {difference:.1e}", flush=True)


if __name__ == "__main__":
    os.environ["ANYGPU_STRICT"] = "1"
    torch_anygpu.enable()
    for check in (greedy_text, embeddings, image_logits, speech_tokens):
        compare(check)
