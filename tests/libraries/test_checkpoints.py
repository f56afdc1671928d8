"""Checkpoints in MXFP4, float8 and compressed-tensors, against their libraries' expansion on the CPU."""

import copy

import checkpoints
import peft
import pytest
import tiny
import torch
import transformers
from checkpoints import CLOSE, load, logits, size, words
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme
from parity import DEVICE, assert_same
from safetensors.torch import load_file, save_file

SIZES = {"vocab_size": 28, "hidden_size": 32, "num_hidden_layers": 1, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "num_experts_per_tok": 2}
UP = "model.layers.0.mlp.up_proj"


def llama():
    return tiny.llama(**SIZES, intermediate_size=64, attention_bias=True)


def qwen_moe():
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**SIZES, **HEADS, moe_intermediate_size=48, num_experts=4)
    return transformers.Qwen3MoeForCausalLM(config)


def mxfp4(folder):
    def pack(x):
        if x.dim() == 2:
            return {".weight": x.clone()}
        shape = len(x), x.shape[2], x.shape[1] // 32
        return {
            "_blocks": words(*shape, 4).view(torch.uint8),
            "_scales": torch.randint(120, 124, shape).byte(),
        }

    config = transformers.GptOssConfig(**SIZES, **HEADS, intermediate_size=64, num_local_experts=4)
    checkpoints.save(folder, transformers.GptOssForCausalLM(config), pack, quant_method="mxfp4")
    expanding = transformers.Mxfp4Config(dequantize=True)
    return load(folder, DEVICE), load(folder, "cpu", quantization_config=expanding)


def test_mxfp4(tmp_path):
    model, reference = mxfp4(tmp_path)
    assert_same(logits(model), logits(reference), **CLOSE)
    assert size(model) < size(reference) / 3
    checkpoints.assert_survives_saving_and_moving(model, tmp_path)


def test_mxfp4_in_trainer(tmp_path):
    checkpoints.assert_trainer_trains_an_adapter(*mxfp4(tmp_path), tmp_path)


def float8(folder, model, block, dtype=torch.float8_e4m3fn, **more):
    def pack(x):
        scales = torch.rand(len(x) // block[0], x.shape[1] // block[1]) / 8 + 1 / 16
        return {".weight": (x * 8).to(dtype), ".weight_scale_inv": scales}

    checkpoints.save(folder, model, pack, quant_method="fp8", weight_block_size=block, **more)
    return load(folder, DEVICE), load(folder, "cpu")


def test_float8_with_experts(tmp_path):
    model, reference = float8(tmp_path, qwen_moe(), [8, 16])
    assert_same(logits(model), logits(reference), **CLOSE)
    assert size(model) < size(reference) / 2
    checkpoints.assert_survives_saving_and_moving(model, tmp_path)


def test_float8_with_dora(tmp_path):
    tuned = checkpoints.assert_same_lora_gradients(*float8(tmp_path, llama(), [8, 16]), {"use_dora": True})
    with pytest.raises(ValueError, match="cannot be merged"):
        tuned.merge_and_unload(safe_merge=True)


def test_other_adapters_that_only_call_the_layer(tmp_path):
    checkpoints.assert_same_with_other_adapters(*float8(tmp_path, llama(), [8, 16]))


def test_float8_blocks_have_the_size_in_the_config(tmp_path):
    """The CPU would cut the 32 inputs into two blocks of 16."""
    scales = torch.tensor([[1.0, 2.0]])

    def pack(x):
        return {".weight": torch.ones_like(x).to(torch.float8_e4m3fn), ".weight_scale_inv": scales.clone()}

    checkpoints.save(
        tmp_path,
        tiny.llama(**SIZES, intermediate_size=32),
        pack,
        quant_method="fp8",
        weight_block_size=[32, 24],
    )
    layer = load(tmp_path, DEVICE).get_submodule(UP)
    assert_same(layer(torch.ones(32, device=DEVICE)), torch.full((32,), 24 + 8 * 2.0))


def test_float8_of_another_kind(tmp_path):
    model, reference = float8(tmp_path, llama(), [8, 16], torch.float8_e5m2)
    assert_same(logits(model), logits(reference), **CLOSE)
    assert model.get_parameter(f"{UP}.weight").dtype == torch.float8_e5m2


def test_float8_codes_that_were_saved_as_wider_floats(tmp_path):
    model, reference = float8(tmp_path, llama(), [8, 16], torch.bfloat16)
    assert_same(logits(model), logits(reference), **CLOSE)


def test_a_cast_leaves_codes_and_scales_alone(tmp_path):
    model, reference = float8(tmp_path, llama(), [8, 16])
    model.to("cpu", torch.float16)
    layer = model.model.layers[0].self_attn.q_proj
    dtypes = {name: one.dtype for name, one in layer.named_parameters() if one.is_cpu}
    assert dtypes == {"bias": torch.float16, "weight": torch.float8_e4m3fn, "weight_scale_inv": torch.float32}
    assert_same(logits(model.to(DEVICE, torch.float32)), logits(reference), rtol=0.02, atol=0.02)


def test_scales_of_a_layer_that_the_config_leaves_out_are_refused(tmp_path):
    with pytest.raises(ValueError, match=f"has scales for {UP}.weight"):
        float8(tmp_path, llama(), [8, 16], modules_to_not_convert=["lm_head", UP])


def test_adapters_that_need_the_weight_are_refused(tmp_path):
    model, _ = float8(tmp_path, llama(), [8, 16])
    for config in (
        peft.AdaLoraConfig(target_modules=["q_proj"], total_step=4),
        peft.HRAConfig(target_modules=["q_proj"]),
        peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="orthogonal"),
        peft.LoraConfig(target_modules=[], target_parameters=["q_proj.weight"]),
        peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"]),
    ):
        with pytest.raises(ValueError, match="dequantize=True"):
            peft.get_peft_model(copy.deepcopy(model), config)
    expanded = load(tmp_path, DEVICE, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    peft.get_peft_model(expanded, config)


def test_an_adapter_for_packed_experts_is_not_dropped_in_silence(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(ValueError, match=r"packed weight of model\.layers\.0\.mlp\.experts"):
        peft.get_peft_model(mxfp4(tmp_path)[0], config)


def save_compressed(folder, model, bits, group, symmetric, **more):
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
    checkpoints.save(folder, model, pack, quant_method="compressed-tensors", config_groups=groups, **config)
    return groups["all"]


def compressed(folder, *scheme, **more):
    save_compressed(folder, llama(), *scheme, **more)
    return load(folder, DEVICE), load(folder, "cpu")


@pytest.mark.parametrize(("bits", "group", "symmetric"), [(4, 16, False), (8, None, True)])
def test_compressed_tensors(tmp_path, bits, group, symmetric):
    model, reference = compressed(tmp_path, bits, group, symmetric)
    assert_same(logits(model), logits(reference), **CLOSE)
    assert size(model) < size(reference) / 2
    checkpoints.assert_survives_saving_and_moving(model, tmp_path)
    if bits == 4:
        checkpoints.assert_same_lora_gradients(model, reference)


def compressed_experts(folder, *scheme):
    """transformers refuses experts with zero points, so the library expands them into a file of floats."""
    plain, file = qwen_moe(), folder / "model.safetensors"
    plain.config.save_pretrained(folder / "floats")
    scheme = QuantizationScheme(**save_compressed(folder, plain, *scheme))
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    for stem in [name.removesuffix("weight_packed") for name in tensors if name.endswith("weight_packed")]:
        parts = {name.removeprefix(stem): tensors.pop(name) for name in [*tensors] if name.startswith(stem)}
        tensors[f"{stem}weight"] = PackedQuantizationCompressor.decompress(parts, scheme)["weight"]
    save_file(tensors, folder / "floats" / file.name)
    return load(folder, DEVICE), load(folder / "floats", "cpu")


@pytest.mark.parametrize(("bits", "group", "symmetric"), [(4, 16, True), (8, None, False)])
def test_compressed_experts(tmp_path, bits, group, symmetric):
    model, reference = compressed_experts(tmp_path, bits, group, symmetric)
    assert_same(logits(model), logits(reference), **CLOSE)
    assert size(model) < size(reference) / 2
    checkpoints.assert_saves_the_same_tensors(model, tmp_path)
    checkpoints.assert_experts_keep_their_names(model, tmp_path)
    if symmetric:
        assert_same(logits(model), logits(load(tmp_path, "cpu")), **CLOSE)
        with pytest.raises(ValueError, match=r"packed weight of model\.layers\.0\.mlp\.experts"):
            peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
        checkpoints.assert_same_lora_gradients(model, reference)


@pytest.mark.parametrize(
    "lost", ["experts.2.down_proj.weight_scale", "experts.3.", "up_proj.weight_zero_point"]
)
def test_compressed_experts_that_lack_a_part_are_refused(tmp_path, lost):
    save_compressed(tmp_path, qwen_moe(), 4, 16, False)
    checkpoints.rewrite(tmp_path, lambda tensors: [tensors.pop(name) for name in [*tensors] if lost in name])
    with pytest.raises(RuntimeError, match=r"ignore_mismatched_sizes|conversion of the weights"):
        load(tmp_path, DEVICE)


def test_zero_points_that_the_config_denies_are_refused(tmp_path):
    save_compressed(tmp_path, llama(), 4, 16, False)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"symmetric": false', '"symmetric": true'))
    with pytest.raises(
        ValueError, match="weight_zero_point, which its quantization config does not describe"
    ):
        load(tmp_path, DEVICE)


def test_quantized_activations_take_the_librarys_way(tmp_path):
    activations = {"num_bits": 4, "strategy": "token", "dynamic": True, "symmetric": False}
    model, reference = compressed(tmp_path, 4, 16, True, input_activations=activations)
    assert_same(logits(model), logits(reference), **CLOSE)


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: float8(folder, llama(), [8, 16]),
        lambda folder: float8(folder, llama(), [8, 16], modules_to_not_convert=["lm_head"]),
        lambda folder: compressed(folder, 4, 16, False),
    ],
    ids=["float8", "float8 with a list", "compressed"],
)
def test_a_new_head_is_floats_and_is_saved(tmp_path, write):
    load_classifier = transformers.AutoModelForSequenceClassification.from_pretrained
    _, reference = write(tmp_path)
    logits(reference)  # which expands it
    model = load_classifier(tmp_path, device_map=DEVICE)
    assert model.score.weight.requires_grad and 0.1 < model.score.weight.std() < 0.3
    want = reference.model(checkpoints.PROMPT).last_hidden_state[:, -1] @ model.score.weight.cpu().T
    assert_same(logits(model), want.detach(), **CLOSE)
    model.save_pretrained(tmp_path / "saved")
    assert_same(logits(load_classifier(tmp_path / "saved", device_map=DEVICE)), want.detach(), **CLOSE)


@pytest.mark.parametrize("write", [compressed, compressed_experts])
def test_offloading_to_disk(tmp_path, write):
    _, reference = write(tmp_path, 4, 16, False)
    places = {"model.layers": "disk"} | checkpoints.OUTSIDE_LAYERS
    assert_same(logits(load(tmp_path, places, offload_folder=tmp_path / "rest")), logits(reference), **CLOSE)


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (mxfp4, "model.layers.0.mlp.experts.down_proj_scales"),
        (lambda folder: float8(folder, llama(), [8, 16]), f"{UP}.weight_scale_inv"),
        (lambda folder: compressed(folder, 4, 16, False), f"{UP}.weight_zero_point"),
    ],
    ids=["mxfp4", "float8", "compressed"],
)
def test_a_part_that_is_short_or_missing_is_refused(tmp_path, write, name):
    write(tmp_path)
    checkpoints.assert_needs(tmp_path, name)
