"""GGUF files, against the gguf package and against the expanded model on the CPU."""

import checkpoints
import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from checkpoints import CLOSE, PROMPT, load, logits, size
from parity import DEVICE, Sampler, assert_same
from test_packed_formats import GGUF, gguf_blocks

from torch_anygpu._integrations.checkpoints.gguf_layers import (
    Blocks,
    GgufEmbedding,
    GgufLinear,
    replace_layers,
)

Kind = gguf.GGMLQuantizationType
ATTENTION = {"attn_q": (32, 32), "attn_k": (16, 32), "attn_v": (16, 32), "attn_output": (32, 32)}
MLP = {"ffn_gate": (64, 32), "ffn_up": (64, 32), "ffn_down": (32, 64)}
NORMS = {"attn_norm": (32,), "ffn_norm": (32,)}
HEAD_NORMS = {"attn_q_norm": (16,), "attn_k_norm": (16,)}
EXPERTS = {"ffn_gate_exps": (4, 768, 32), "ffn_up_exps": (4, 768, 32), "ffn_down_exps": (4, 32, 768)}
FUSED = {"attn_qkv": (96, 32), "attn_output": (32, 32), "ffn_up": (128, 32), "ffn_down": (32, 128)}
UNTIED = {"output": (32, 32), "output_norm": (32,)}
# Qwen 3.5's files have these heads in another order than the model.
DELTA_NET = {"attn_qkv": (64, 32), "attn_gate": (32, 32), "ssm_alpha": (4, 32), "ssm_beta": (4, 32)}
DELTA_NET |= {"ssm_conv1d": (64, 4), "ssm_norm": (8,), "ssm_out": (32, 32), "post_attention_norm": (32,)}
# The tensors of a block, and the others.
ARCHITECTURES = {
    "llama": (ATTENTION | MLP | NORMS, UNTIED),
    "lfm2": (ATTENTION | MLP | NORMS | HEAD_NORMS, {"token_embd_norm": (32,)}),
    "qwen3moe": (ATTENTION | EXPERTS | NORMS | HEAD_NORMS | {"ffn_gate_inp": (4, 32)}, UNTIED),
    "gemma3": (
        ATTENTION | MLP | NORMS | HEAD_NORMS | {"post_attention_norm": (32,), "post_ffw_norm": (32,)},
        {"output_norm": (32,)},
    ),
    "qwen35": (DELTA_NET | MLP | {"attn_norm": (32,)}, UNTIED),
    "gpt2": (FUSED | NORMS, UNTIED | {"position_embd": (1024, 32)}),
}


def write(folder, architecture):
    writer = gguf.GGUFWriter(folder / "tiny.gguf", architecture)
    numbers = {"context_length": 64, "embedding_length": 32, "block_count": 1, "vocab_size": 32}
    numbers |= {"feed_forward_length": 128 if architecture == "gpt2" else 64}
    numbers |= {"head_count": 2, "head_count_kv": [1] if architecture == "lfm2" else 1, "key_length": 16}
    numbers |= {"expert_count": 4, "expert_used_count": 2, "shortconv_l_cache": 3, "rope_dimension_count": 16}
    numbers |= {"layer_norm_rms_eps": 1e-5, "rope_freq_base": 1e4, "tokenizer_model": "gpt2"}
    if architecture == "qwen35":
        numbers |= {"ssm_conv_kernel": 4, "ssm_state_size": 8, "ssm_group_count": 2, "ssm_inner_size": 32}
        numbers |= {
            "ssm_time_step_rank": 4,
            "full_attention_interval": 2,
            "rope_dimension_sections": [4, 2, 2],
        }
        writer.add_tensor("blk.0.ssm_a", -torch.rand(4).numpy())
        writer.add_tensor("blk.0.ssm_dt.bias", torch.randn(4).numpy())
    for name, value in (numbers | {"token_list": [str(number) for number in range(32)]}).items():
        getattr(writer, f"add_{name}")(value)
    block, others = ARCHITECTURES[architecture]
    for name, shape in (
        {f"blk.0.{k}": v for k, v in block.items()} | others | {"token_embd": (32, 32)}
    ).items():
        values = torch.randn(shape).numpy() / 4
        if len(shape) == 1 or "conv" in name:
            writer.add_tensor(f"{name}.weight", values + 1)
        else:
            writer.add_tensor(f"{name}.weight", gguf.quantize(values, Kind.Q4_0), raw_dtype=Kind.Q4_0)
        if architecture == "gpt2" and name not in ("output", "token_embd", "position_embd"):
            writer.add_tensor(f"{name}.bias", torch.randn(shape[0]).numpy() / 4)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def models(folder, architecture, device=DEVICE):
    write(folder, architecture)
    expanding = transformers.GgufConfig(dequantize=True)
    reference = load(folder, "cpu", gguf_file="tiny.gguf", quantization_config=expanding)
    return load(folder, device, gguf_file="tiny.gguf"), reference


@pytest.mark.parametrize("kind", GGUF)
def test_block_types(kind):
    blocks = gguf_blocks(Sampler(kind), kind, 8, 256)
    layer = GgufEmbedding(Blocks(kind, *gguf.GGML_QUANT_SIZES[Kind[kind]]), torch.nn.Embedding(8, 256))
    layer.load_state_dict({"weight": blocks}, assign=True)
    rows, want = torch.tensor([[7, 0], [2, 7]]), torch.from_numpy(gguf.dequantize(blocks.numpy(), Kind[kind]))
    torch.testing.assert_close(layer(rows), want[rows])
    assert_same(layer.to(DEVICE)(rows.to(DEVICE)), want[rows])


@pytest.mark.parametrize("kind", [Kind.TQ2_0, Kind.IQ2_XXS], ids=lambda kind: kind.name)
def test_block_types_without_a_kernel(kind):
    sizes = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(48, (8, sizes[1]), dtype=torch.uint8)  # so that every scale is small
    layer, x = GgufLinear(Blocks(kind.name, *sizes), 8, 256, None), torch.randn(3, 256)
    layer.load_state_dict({"weight": blocks}, assign=True)
    want = x @ torch.from_numpy(gguf.dequantize(blocks.numpy(), kind)).T
    assert_same(layer.to(DEVICE)(x.to(DEVICE)), want, **CLOSE)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architectures(tmp_path, architecture):
    model, reference = models(tmp_path, architecture)
    assert_same(logits(model), logits(reference), **CLOSE)
    assert size(model) < size(reference) / 4
    torch.testing.assert_close(logits(model.to("cpu")), logits(reference), **CLOSE)


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_offloading(tmp_path, architecture):
    places = {
        "model.embed_tokens": 0,
        "model.rotary_emb": 0,
        "model.layers": "cpu",
        "model.norm": 0,
        "lm_head": 0,
    }
    model, reference = models(tmp_path, architecture, places)
    assert_same(logits(model), logits(reference), **CLOSE)


@pytest.mark.filterwarnings("error:.*without replay")
def test_generating_with_replay_and_then_lora(tmp_path, replays):
    model, reference = models(tmp_path, "llama")
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    whole = transformers.CompileConfig(fullgraph=True)
    got = model.generate(PROMPT.to(DEVICE), cache_implementation="static", compile_config=whole, **options)
    assert_same(got, reference.generate(PROMPT, **options))
    assert replays
    checkpoints.assert_same_lora_gradients(model, reference)


def test_trainer(tmp_path):
    checkpoints.assert_trainer_trains_an_adapter(*models(tmp_path, "llama"), tmp_path)


def test_what_needs_the_embeddings_as_floats_is_refused(tmp_path):
    model, reference = models(tmp_path, "llama")
    model.resize_token_embeddings(32)
    with pytest.raises(ValueError, match="cannot be resized"):
        model.resize_token_embeddings(pad_to_multiple_of=64)
    with pytest.raises(ValueError, match="packed weight of"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["embed_tokens"], use_dora=True))
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["embed_tokens"]))
    with pytest.raises(ValueError, match="cannot be merged"):
        tuned.merge_and_unload()
    assert_same(logits(tuned), logits(reference), **CLOSE)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_of_the_embeddings_holds_no_blocks(tmp_path):
    (tmp_path / "other").mkdir()
    (model, reference), (other, expanded) = models(tmp_path, "llama"), models(tmp_path / "other", "llama")
    config = peft.LoraConfig(target_modules=["embed_tokens", "lm_head"])
    tuned = peft.get_peft_model(model, config)
    for parameter in (parameter for parameter in tuned.parameters() if parameter.requires_grad):
        parameter.data.normal_(std=0.2)
    tuned.save_pretrained(tmp_path / "packed")
    loaded = [peft.PeftModel.from_pretrained(x, tmp_path / "packed") for x in (other, expanded, reference)]
    assert_same(logits(loaded[0]), logits(loaded[1]), **CLOSE)
    assert_same(logits(tuned), logits(loaded[2]), **CLOSE)
    loaded[2].save_pretrained(tmp_path / "floats")
    with pytest.raises(ValueError, match=r"its own lm_head\.weight"):
        tuned.load_adapter(tmp_path / "floats", "second")


def test_a_layer_whose_weight_the_model_reads_is_expanded():
    with torch.device("meta"):
        model = transformers.T5EncoderModel(transformers.T5Config(num_layers=1))
    stem, blocks = "encoder.block.0.layer.1.DenseReluDense", Blocks("Q4_0", 32, 18)
    plan = {f"{stem}.wi.weight": blocks, f"{stem}.wo.weight": blocks}
    assert list(replace_layers(model, plan)) == [f"{stem}.wi.weight"]


def test_diffusers():
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    blocks = gguf.quantize(np.random.default_rng(0).standard_normal((1024, 256), np.float32), Kind.Q4_0)
    layer, x = GGUFLinear(256, 1024, bias=True, compute_dtype=torch.float32), torch.randn(2, 256)
    layer.weight = GGUFParameter(torch.from_numpy(blocks), quant_type=Kind.Q4_0)
    want = x @ torch.from_numpy(gguf.dequantize(blocks, Kind.Q4_0)).T + layer.bias
    layer, x = layer.to(DEVICE), x.to(DEVICE)
    torch.anygpu.synchronize()
    torch.anygpu.reset_peak_memory_stats()
    assert_same(layer(x), want, **CLOSE)
    assert torch.anygpu.max_memory_allocated() - torch.anygpu.memory_allocated() < blocks.nbytes
