"""Real architectures at tiny sizes, with random weights."""

import copy

import pytest
import torch
import transformers as hf
from parity import DEVICE, assert_same

TOKENS = torch.arange(24).view(2, 12) * 7 % 50 + 3
PADDED = (torch.arange(12) < torch.tensor([[12], [9]])).long()
SMALL = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}

# name: (the model, its inputs)
MODELS = {
    "GPT-2": (
        lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(
                n_positions=256,
                resid_pdrop=0,
                embd_pdrop=0,
                attn_pdrop=0,
                n_embd=32,
                n_layer=2,
                n_head=4,
                **SMALL,
            )
        ),
        {"input_ids": TOKENS, "labels": TOKENS},
    ),
    "Llama": (
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=2, **LAYERS, **SMALL)),
        {"input_ids": TOKENS, "labels": TOKENS},
    ),
    "BERT": (
        lambda: hf.BertForSequenceClassification(
            hf.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **LAYERS, **SMALL)
        ),
        {"input_ids": TOKENS, "attention_mask": PADDED, "labels": torch.tensor([0, 1])},
    ),
    "ResNet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
        ),
        {
            "pixel_values": torch.arange(2 * 3 * 32 * 32.0).square().sin().view(2, 3, 32, 32),
            "labels": torch.tensor([0, 1]),
        },
    ),
    "Whisper": (
        lambda: hf.WhisperForConditionalGeneration(
            hf.WhisperConfig(
                num_mel_bins=8,
                d_model=16,
                max_source_positions=20,
                decoder_start_token_id=1,
                **WHISPER,
                **SMALL,
            )
        ),
        {"input_features": torch.arange(2 * 8 * 40.0).sin().view(2, 8, 40), "labels": TOKENS},
    ),
}

MIXTURES = {
    "Mixtral": lambda **sizes: hf.MixtralConfig(num_local_experts=4, **sizes),
    "Qwen3-MoE": lambda **sizes: hf.Qwen3MoeConfig(num_experts=6, moe_intermediate_size=16, **sizes),
}


def both(name):
    torch.manual_seed(0)
    model = MODELS[name][0]()
    return copy.deepcopy(model).to(DEVICE), model


def assert_same_step(models, inputs):
    seen = []
    for model in models:
        out = model(**{key: value.to(model.device) for key, value in inputs.items()})
        out.loss.backward()
        seen.append(
            (out.logits, [p.grad for p in model.parameters() if p.grad is not None], list(model.buffers()))
        )
    assert_same(*seen, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients(name):
    assert_same_step(both(name), MODELS[name][1])


@pytest.mark.parametrize("experts", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("name", MIXTURES)
def test_mixtures_of_experts(name, experts):
    # With the usual small weights, the experts would hardly move the logits.
    config = MIXTURES[name](
        num_key_value_heads=2,
        num_experts_per_tok=2,
        initializer_range=0.1,
        output_router_logits=True,
        **LAYERS,
        **SMALL,
    )
    model = hf.AutoModelForCausalLM.from_config(config, experts_implementation=experts)
    inputs = {"input_ids": TOKENS, "labels": TOKENS}
    # On any device, batched_mm clamps in place the indices that topk saved for its gradient.
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
        assert_same_step([copy.deepcopy(model).to(DEVICE), model], inputs)


@pytest.mark.parametrize("name", ["GPT-2", "Llama"])
def test_greedy_and_beam_search(name):
    for beams in (1, 2):
        assert_same(
            *(
                model.eval().generate(
                    TOKENS.to(model.device), do_sample=False, num_beams=beams, max_new_tokens=5
                )
                for model in both(name)
            )
        )


@pytest.mark.parametrize("name", ["GPT-2", "Llama"])
def test_a_growing_context_compiles_nothing_new(name):
    model = both(name)[0].eval()

    def sample(count):
        tokens = model.generate(
            TOKENS[:1].to(DEVICE),
            do_sample=True,
            top_k=10,
            top_p=0.9,
            min_new_tokens=count,
            max_new_tokens=count,
        )
        assert tokens.shape == (1, 12 + count)
        return torch.anygpu.stats()["compiles"]

    sample(4)
    assert sample(4) == sample(70)
