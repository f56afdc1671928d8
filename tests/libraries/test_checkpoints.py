"""Checkpoints in MXFP4, float8 and compressed-tensors, against their libraries' expansion on the CPU."""

import checkpoints
import pytest
import tiny
import torch
import transformers
from checkpoints import CLOSE, load, logits, size, words
from parity import DEVICE, assert_same

SIZES = {"vocab_size": 28, "hidden_size": 32, "num_hidden_layers": 1, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "num_experts_per_tok": 2}


def llama():
    return tiny.llama(**SIZES, intermediate_size=64, attention_bias=True)


def test_mxfp4(tmp_path):
    def pack(x):
        if x.dim() == 2:
            return {".weight": x.clone()}
        shape = len(x), x.shape[2], x.shape[1] // 32
        return {
            "_blocks": words(*shape, 4).view(torch.uint8),
            "_scales": torch.randint(120, 124, shape).byte(),
        }

    config = transformers.GptOssConfig(**SIZES, **HEADS, intermediate_size=64, num_local_experts=4)
    checkpoints.save(tmp_path, transformers.GptOssForCausalLM(config), pack, quant_method="mxfp4")
    model = load(tmp_path, DEVICE)
    reference = load(tmp_path, "cpu", quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert_same(logits(model), logits(reference), **CLOSE)
    assert size(model) < size(reference) / 3
    checkpoints.assert_survives_saving_and_moving(model, tmp_path)


def float8(folder, model, block):
    def pack(x):
        scales = torch.rand(len(x) // block[0], x.shape[1] // block[1]) / 8 + 1 / 16
        return {".weight": (x * 8).to(torch.float8_e4m3fn), ".weight_scale_inv": scales}

    checkpoints.save(folder, model, pack, quant_method="fp8", weight_block_size=block)
    return load(folder, DEVICE), load(folder, "cpu")


def test_float8_with_experts(tmp_path):
    config = transformers.Qwen3MoeConfig(**SIZES, **HEADS, moe_intermediate_size=48, num_experts=4)
    model, reference = float8(tmp_path, transformers.Qwen3MoeForCausalLM(config), [8, 16])
    assert_same(logits(model), logits(reference), **CLOSE)
    assert size(model) < size(reference) / 2
    checkpoints.assert_survives_saving_and_moving(model, tmp_path)


def test_float8_with_dora(tmp_path):
    tuned = checkpoints.assert_same_lora_gradients(*float8(tmp_path, llama(), [8, 16]), {"use_dora": True})
    with pytest.raises(ValueError, match="cannot be merged"):
        tuned.merge_and_unload(safe_merge=True)


def compressed(folder, bits, group, symmetric, **more):
    def pack(x):
        rows, groups = len(x), x.shape[1] // group if group else 1
        parts = {
            ".weight_packed": words(rows, x.shape[1] * bits // 32),
            ".weight_scale": torch.rand(rows, groups) / 2**bits,
            ".weight_shape": torch.tensor(x.shape),
        }
        return parts if symmetric else parts | {".weight_zero_point": words(rows * bits // 32, groups)}

    weights = {"num_bits": bits, "symmetric": symmetric, "strategy": "group" if group else "channel"}
    groups = {"all": {"targets": ["Linear"], "weights": weights | {"group_size": group}, **more}}
    config = {"format": "pack-quantized", "quantization_status": "compressed", "ignore": ["lm_head"]}
    checkpoints.save(folder, llama(), pack, quant_method="compressed-tensors", config_groups=groups, **config)
    return load(folder, DEVICE), load(folder, "cpu")


@pytest.mark.parametrize(("bits", "group", "symmetric"), [(4, 16, False), (8, None, True)])
def test_compressed_tensors(tmp_path, bits, group, symmetric):
    model, reference = compressed(tmp_path, bits, group, symmetric)
    assert_same(logits(model), logits(reference), **CLOSE)
    assert size(model) < size(reference) / 2
    checkpoints.assert_survives_saving_and_moving(model, tmp_path)
    if bits == 4:
        checkpoints.assert_same_lora_gradients(model, reference)


def test_quantized_activations_take_the_librarys_way(tmp_path):
    activations = {"num_bits": 4, "strategy": "token", "dynamic": True, "symmetric": False}
    model, reference = compressed(tmp_path, 4, 16, True, input_activations=activations)
    assert_same(logits(model), logits(reference), **CLOSE)
