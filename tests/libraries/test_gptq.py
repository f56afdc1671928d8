"""GPTQ and AWQ checkpoints, against the floats that they stand for.

Also against GPTQModel on the CPU, which `make test-gptq` installs.
"""

import copy
import json
from importlib.util import find_spec

import checkpoints
import peft
import pytest
import tiny
import torch
import transformers
from checkpoints import CLOSE, OUTSIDE_LAYERS, load, logits, rewrite, size
from parity import DEVICE, assert_same
from safetensors.torch import load_file, save_file

SIZES = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "initializer_range": 0.2}
UP = "model.layers.0.mlp.up_proj"
ACT_ORDER = {"desc_act": True, "checkpoint_format": "gptq_v2"}
KINDS = [
    ("gptq", 4, 16, {}),
    ("gptq", 4, 16, ACT_ORDER),
    ("gptq", 8, -1, {}),
    ("gptq", 2, 32, {}),
    ("gptq", 3, 32, {}),
    ("awq", 4, 16, {}),
]

needs_gptqmodel = pytest.mark.skipif(not find_spec("gptqmodel"), reason="make test-gptq installs it")


def llama():
    return tiny.llama(**SIZES, intermediate_size=64, head_dim=32, attention_bias=True)


def model_of(name, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, num_attention_heads=2, **more)
    return transformers.AutoModelForCausalLM.from_config(config)


def mixture(name="qwen3_moe"):
    """With more than ten experts, the files' order is not theirs."""
    sizes = {"intermediate_size": 64, "moe_intermediate_size": 64, "head_dim": 16, "num_key_value_heads": 1}
    return model_of(name, **sizes, num_local_experts=11, num_experts_per_tok=3)


def packed_rows(codes, bits):
    stream = (codes[..., None] >> torch.arange(bits) & 1).flatten(1).unflatten(1, (-1, 32))
    return (stream << torch.arange(32)).sum(-1).int()


def drawn_layer(shape, method, bits, group, desc_act=False, checkpoint_format="gptq", **_):
    """Its tensors, and its weight."""
    rows, depth = shape
    groups = torch.arange(depth) // (depth if group == -1 else group)
    groups = groups[torch.randperm(depth)] if desc_act else groups
    codes, zeros = (torch.randint(2**bits, (count, rows)) for count in (depth, int(groups.max()) + 1))
    scales = (torch.rand(zeros.shape) / 2**bits).half()
    weight = (scales.float()[groups] * (codes - zeros[groups])).T.contiguous()
    if method == "awq":
        order = torch.arange(rows).view(-1, 4, 2).mT.flatten()
        words, zero_words = (packed_rows(x[:, order], bits) for x in (codes, zeros))
        return {"qweight": words, "qzeros": zero_words, "scales": scales}, weight
    if checkpoint_format == "gptq_v2":
        zero_words = packed_rows(zeros, bits)
    elif bits == 3:
        zero_words = packed_rows(zeros - 1, bits)
    else:
        zero_words = packed_rows(zeros, bits) - packed_rows(torch.ones_like(zeros), bits)
    words = packed_rows(codes.T, bits).T.contiguous()
    return {"qweight": words, "qzeros": zero_words, "scales": scales, "g_idx": groups.int()}, weight


def write(folder, model, method="gptq", bits=4, group=16, special=None, **options):
    """Returns the same model in floats. `special` has some layers' own bits and group, or None for floats."""
    model.save_pretrained(folder / "floats")
    packed, layers = {}, {"lm_head": None, "gate": None} | (special or {})
    is_transposed = model.config.model_type == "gpt2"

    def pack(tensors):
        for name, x in tensors.items():
            stem = name.removesuffix(".weight")
            own = layers.get(stem.rpartition(".")[2], (bits, group))
            if x.dim() != 2 or own is None or any(word in name for word in ("embed", "wte", "wpe")):
                packed[name] = tensors[name] = torch.randn_like(x) / 8 if name.endswith("bias") else x
                continue
            parts, weight = drawn_layer(x.T.shape if is_transposed else x.shape, method, *own, **options)
            packed.update({f"{stem}.{part}": tensor for part, tensor in parts.items()})
            tensors[name] = weight.T.contiguous() if is_transposed else weight

    rewrite(folder / "floats", pack)
    save_file(packed, folder / "model.safetensors")
    model.config.quantization_config = {"quant_method": method, "bits": bits, "group_size": group} | options
    model.config.save_pretrained(folder)
    return load(folder / "floats", "cpu")


def assert_saves_what_it_loaded(model, folder):
    checkpoints.assert_saves_the_same_tensors(model, folder)
    places = folder / "saved", folder
    saved, original = (json.loads((one / "config.json").read_text())["quantization_config"] for one in places)
    assert original.items() <= saved.items()


@pytest.mark.parametrize(("method", "bits", "group", "options"), KINDS)
def test_checkpoints(tmp_path, method, bits, group, options):
    reference, model = write(tmp_path, llama(), method, bits, group, **options), load(tmp_path, DEVICE)
    assert_same(logits(model), logits(reference), **CLOSE)
    assert size(model) < size(reference) / 2
    weight = model.get_submodule(UP).packed()
    assert weight.has_kernel() == (bits != 3) and (weight.parts[3] is not None) == ("desc_act" in options)
    assert_saves_what_it_loaded(model, tmp_path)
    if bits == 4:
        checkpoints.assert_same_lora_gradients(model, reference)


@needs_gptqmodel
@pytest.mark.parametrize(("method", "bits", "group", "options"), KINDS)
def test_against_gptqmodel(tmp_path, monkeypatch, method, bits, group, options):
    # It would compile its expansion, and its other backends their code for the CPU.
    monkeypatch.setattr("gptqmodel.nn_modules.qlinear.torch.torch_compile", lambda function, **_: function)
    backend = "torch_awq" if method == "awq" else "torch"
    write(tmp_path, llama(), method, bits, group, backend=backend, **options)
    model = load(tmp_path, DEVICE)
    model.save_pretrained(tmp_path / "saved")
    for folder in tmp_path, tmp_path / "saved":
        # The library rounds each weight to float16.
        assert_same(logits(model), logits(load(folder, "cpu")), rtol=0.02, atol=0.02)


@needs_gptqmodel
def test_quantizing_on_the_device(tmp_path):
    llama().save_pretrained(tmp_path)
    sentences = [" ".join(tiny.WORDS[start:]) for start in range(2, 10)]
    config = transformers.GPTQConfig(4, tiny.tokenizer(), sentences, group_size=32)
    model = load(tmp_path, DEVICE, quantization_config=config, dtype=torch.float16)
    unquantized = logits(load(tmp_path, "cpu"))
    assert (logits(model).cpu() - unquantized).norm() < unquantized.norm() / 5
    model.save_pretrained(tmp_path / "saved")
    assert_same(logits(load(tmp_path / "saved", DEVICE)), logits(model).cpu(), rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("name", "method", "options"),
    [("qwen3_moe", "gptq", {}), ("qwen3_moe", "gptq", ACT_ORDER), ("mixtral", "awq", {})],
)
def test_experts(tmp_path, name, method, options):
    reference, model = write(tmp_path, mixture(name), method, **options), load(tmp_path, DEVICE)
    assert_same(logits(model), logits(reference), **CLOSE)
    assert size(model) < size(reference) / 3
    assert model.model.layers[0].mlp.experts.packed("down_proj").has_kernel() == (not options)
    assert_saves_what_it_loaded(model, tmp_path)
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    with pytest.raises(ValueError, match=r"packed weight of model\.layers\.0\.mlp\.experts"):
        peft.get_peft_model(copy.deepcopy(model), config)
    checkpoints.assert_same_lora_gradients(model, reference)


def test_experts_that_another_library_has_made_layers(tmp_path, monkeypatch):
    """`GPTQModel.load` does that to the class."""
    module = transformers.models.qwen3_moe.modeling_qwen3_moe

    class Layers(torch.nn.ModuleList):
        def __init__(self, config):
            super().__init__(module.Qwen3MoeMLP(config) for _ in range(config.num_experts))

        def forward(self, x, chosen, weights):
            return sum(
                one(x) * (weights * (chosen == at)).sum(1, keepdim=True) for at, one in enumerate(self)
            )

    want = logits(write(tmp_path, mixture()))
    monkeypatch.setattr(module, "Qwen3MoeExperts", Layers)
    monkeypatch.delattr(module.Qwen3MoePreTrainedModel, "_init_weights")
    assert_same(logits(load(tmp_path, DEVICE)), want, **CLOSE)


def test_experts_are_not_lost_under_names_that_no_loader_knows(tmp_path):
    write(tmp_path, mixture())
    checkpoints.assert_experts_keep_their_names(load(tmp_path, DEVICE), tmp_path)


def test_a_config_as_other_tools_write_it(tmp_path):
    options = {"quant_method": "GPTQ", "dataset": "pile", "modules_in_block_to_quantize": [["mlp.up_proj"]]}
    reference = write(tmp_path, llama(), **options)
    assert_same(logits(load(tmp_path, DEVICE)), logits(reference), **CLOSE)
    reference.config.save_pretrained(tmp_path)  # AutoGPTQ once kept its settings in another file
    with pytest.raises(ValueError, match="quantization_config in config"):
        load(tmp_path, DEVICE)


def test_layers_with_settings_of_their_own(tmp_path):
    special = {"lm_head": (4, 16), "down_proj": (8, 32), "o_proj": None}
    dynamic = {"+:.*down_proj": {"bits": 8, "group_size": 32}, "-:.*o_proj": {}}
    reference = write(tmp_path, llama(), special=special, lm_head=True, dynamic=dynamic)
    model = load(tmp_path, DEVICE)
    assert_same(logits(model), logits(reference), **CLOSE)
    assert_saves_what_it_loaded(model, tmp_path)


@pytest.mark.parametrize("name", ["gpt2", "falcon", "bloom"])
def test_layers_that_are_transposed_subclassed_or_read(tmp_path, name):
    reference = write(tmp_path, model_of(name))
    assert_same(logits(load(tmp_path, DEVICE)), logits(reference), **CLOSE)


def test_awq_scales_of_an_activation(tmp_path):
    reference, scales = write(tmp_path, model_of("falcon"), "awq"), torch.rand(128) + 0.5
    rewrite(tmp_path, lambda tensors: tensors.update({"transformer.h.0.mlp.act.scales": scales}))
    reference.transformer.h[0].mlp.dense_4h_to_h.weight.data /= scales
    model = load(tmp_path, DEVICE)
    assert_same(logits(model), logits(reference), **CLOSE)
    assert_saves_what_it_loaded(model, tmp_path)


@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("build", [llama, mixture])
def test_offloading(tmp_path, build, place):
    reference = write(tmp_path, build())
    model = load(tmp_path, OUTSIDE_LAYERS | {"model.layers": place}, offload_folder=tmp_path / "rest")
    assert_same(logits(model), logits(reference), **CLOSE)
    assert all(x.is_meta for x in model.model.layers.state_dict().values())
    with pytest.warns(UserWarning, match="offloaded modules"):
        model.save_pretrained(tmp_path / "saved")
    assert_same(logits(load(tmp_path / "saved", DEVICE)), logits(reference), **CLOSE)


def test_loading_other_tensors_changes_the_order(tmp_path):
    write(tmp_path, llama(), checkpoint_format="gptq_v2")
    model, reference = load(tmp_path, DEVICE), write(tmp_path / "other", llama(), **ACT_ORDER)
    model.load_state_dict(load_file(tmp_path / "other" / "model.safetensors"))
    assert_same(logits(model), logits(reference), **CLOSE)


def test_adapters(tmp_path):
    reference, model = write(tmp_path, llama()), load(tmp_path, DEVICE)
    with pytest.raises(ValueError, match="cannot be trained"):
        peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(modules_to_save=["up_proj"]))
    everywhere = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules="all-linear"))
    assert len(everywhere.targeted_module_names) == 7
    checkpoints.assert_same_with_other_adapters(model, reference)
    checkpoints.assert_same_lora_gradients(model, reference, {"use_dora": True})


@pytest.mark.filterwarnings("error:.*without replay")
@pytest.mark.parametrize(("build", "method"), [(llama, "gptq"), (mixture, "awq")])
def test_generating_with_replay(tmp_path, build, method, replays):
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    want = write(tmp_path, build(), method).generate(checkpoints.PROMPT, **options)
    model, prompt = load(tmp_path, DEVICE), checkpoints.PROMPT.to(DEVICE)
    assert_same(model.generate(prompt, cache_implementation="static", **options), want)
    assert replays


def test_a_group_out_of_range_is_refused(tmp_path):
    write(tmp_path, llama())
    rewrite(tmp_path, lambda tensors: tensors[f"{UP}.g_idx"].add_(1))
    for places in DEVICE, OUTSIDE_LAYERS | {"model.layers": "disk"}:
        with pytest.raises(ValueError, match="g_idx"):
            load(tmp_path, places, offload_folder=tmp_path / "rest")


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_part_that_is_short_or_missing_is_refused(tmp_path, method):
    write(tmp_path, llama(), method)
    checkpoints.assert_needs(tmp_path, f"{UP}.scales")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(f"{UP}.qweight"), f"has no {UP}.qweight"),
        (lambda tensors: tensors.pop(f"{UP}.g_idx"), f"has no {UP}.g_idx"),
        (
            lambda tensors: [
                tensors.update({f"x.{key}": tensors.pop(key)}) for key in [*tensors] if UP in key
            ],
            f"has no {UP}.weight, and the model has no place for its x.{UP}.qweight",
        ),
        (lambda tensors: tensors.update({f"{UP}.qweight": tensors[f"{UP}.qweight"].short()}), "torch.int16"),
    ],
    ids=["codes", "order", "misnamed", "narrow words"],
)
def test_no_weight_is_left_to_chance(tmp_path, change, message):
    write(tmp_path, llama(), **ACT_ORDER)
    rewrite(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, DEVICE)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [("gptq", {"rotation": "hadamard"}, "rotated"), ("awq", {"version": "gemv"}, "format 'gemv'")],
)
def test_other_layouts_are_refused(tmp_path, method, options, message):
    write(tmp_path, llama(), method, **options)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, DEVICE)
