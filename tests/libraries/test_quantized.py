import copy
import functools

import bitsandbytes
import peft
import pytest
import tiny
import torch
import transformers
from parity import DEVICE, assert_same
from torchao import quantization

PROMPT = torch.arange(2, 22)[None]


def load(folder, device=None, **options):
    tiny.llama(hidden_size=64, intermediate_size=128, initializer_range=0.2).save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(**options)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=device
    )


def logits(model):
    """Of a prompt, which is multiplied by strips, and of one token."""
    with torch.no_grad():
        return [model(tokens.to(model.device)).logits for tokens in (PROMPT, PROMPT[:, :1])]


def dequantized(model, folder):
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, layer in model.named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            weight = copy.deepcopy(layer.weight).cpu()
            expanded = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
            plain.get_submodule(name).weight.data = expanded
    return plain


@pytest.mark.parametrize(("kind", "nested"), [("fp4", False), ("nf4", True)])
def test_4_bits_give_the_logits_of_the_expanded_weights(tmp_path, kind, nested):
    model = load(tmp_path, load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested)
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    assert_same(logits(model), logits(dequantized(model, tmp_path)), rtol=1e-4, atol=1e-4)
    model.save_pretrained(tmp_path / "packed")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    torch.testing.assert_close(logits(reloaded), logits(model), rtol=0, atol=0)


def test_a_4_bit_layer_is_not_expanded():
    layer = bitsandbytes.nn.Linear4bit(1024, 1024, quant_type="nf4").to(DEVICE)
    x = torch.randn(2, 1024, device=DEVICE)
    torch.anygpu.synchronize()
    torch.anygpu.reset_peak_memory_stats()
    with torch.no_grad():
        assert layer(x).isfinite().all()
    assert torch.anygpu.max_memory_allocated() - torch.anygpu.memory_allocated() < layer.weight.nbytes / 4


@pytest.mark.parametrize("nested", [False, True])
def test_a_4_bit_layers_gradients_do_not_expand_it(nested):
    layer = bitsandbytes.nn.Linear4bit(512, 1024, quant_type="nf4", compress_statistics=nested).to(DEVICE)
    x, weights = torch.randn(2, 1, 512, device=DEVICE, requires_grad=True), torch.randn(2, 1, 1024)
    y = layer(x)
    torch.anygpu.synchronize()
    torch.anygpu.reset_peak_memory_stats()
    gradients = torch.autograd.grad(y, [x, layer.bias], weights.to(DEVICE))
    torch.anygpu.synchronize()
    assert torch.anygpu.max_memory_allocated() - torch.anygpu.memory_allocated() < layer.weight.nbytes
    weight = copy.deepcopy(layer.weight).cpu()
    expanded = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
    assert_same(gradients, [weights @ expanded, weights.sum((0, 1))], rtol=1e-4, atol=1e-4)


def test_8_bits(tmp_path):
    model = load(tmp_path, load_in_8bit=True)
    assert_same(logits(model), logits(load(tmp_path, "cpu", load_in_8bit=True)), rtol=0.05, atol=0.2)


def test_qlora_with_an_8_bit_optimizer(tmp_path):
    model = peft.prepare_model_for_kbit_training(load(tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4"))
    model = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules="all-linear"))
    trainer = tiny.trainer(
        model, tmp_path, optim="adamw_8bit", learning_rate=0.01, max_steps=12, logging_steps=4
    )
    trainer.train()
    first, _, last = (step["loss"] for step in trainer.state.log_history[:3])
    assert last < 0.8 * first
    assert any(state["state1"].dtype == torch.uint8 for state in trainer.optimizer.state.values())


def test_8_bit_adam_follows_the_cpu():
    def descend(device):
        weight = torch.nn.Parameter(torch.linspace(-1, 1, 5000).to(device))
        optimizer = bitsandbytes.optim.Adam8bit([weight], 0.01)
        for _ in range(5):
            weight.grad = weight.detach().sin()
            optimizer.step()
        return weight

    assert_same(descend(DEVICE), descend("cpu"), rtol=0, atol=0.005)


def test_torchao_int8():
    layer, x = torch.nn.Linear(512, 256), torch.randn(2, 3, 512)
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig(set_inductor_config=False))
    expected, moved = layer(x), x.to(DEVICE)
    layer.to(DEVICE)
    torch.anygpu.synchronize()
    torch.anygpu.reset_peak_memory_stats()
    assert_same(layer(moved), expected)
    assert torch.anygpu.max_memory_allocated() - torch.anygpu.memory_allocated() < 512 * 256
    assert torch.autograd.grad(layer(moved.requires_grad_()).sum(), moved)[0].any()


def test_torchao_int4():
    layer, x = torch.nn.Linear(256, 100).bfloat16(), torch.randn(3, 256).bfloat16()
    # Each group spans 16 evenly spaced values, so nothing is lost.
    layer.weight.data = (torch.rand(100, 16, 16).argsort().view(100, 256) - 8).bfloat16() / 64
    expected = layer(x)
    quantization.quantize_(layer.to(DEVICE), quantization.Int4WeightOnlyConfig(32, set_inductor_config=False))
    assert layer.weight.qdata.dtype == torch.int32
    assert_same(layer(x.to(DEVICE)), expected, rtol=0.02, atol=0.02)


def test_torchao_int4_checkpoints_are_right_or_refused(tmp_path):
    tiny.llama(hidden_size=256, intermediate_size=256).bfloat16().save_pretrained(tmp_path)
    tiled = quantization.Int4WeightOnlyConfig(
        32, False, int4_packing_format="tile_packed_to_4d", int4_tile_packed_ntile=16
    )
    load_model = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, device_map=DEVICE)
    model = load_model(tmp_path, quantization_config=transformers.TorchAoConfig(tiled))
    model.save_pretrained(folder := tmp_path / "packed")
    torch.testing.assert_close(logits(load_model(folder)), logits(model), rtol=0, atol=0)

    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace('_ntile": 8', '_ntile": 16'))
    with pytest.raises(RuntimeError, match="int4 weights that ROCm packed"):
        load_model(folder)

    # The words of each row, one after another, as MPS has them.
    weight = model.model.layers[0].mlp.up_proj.weight
    rows = weight.qdata.unflatten(2, (8, 4)).permute(0, 2, 1, 4, 3)
    weight.qdata.copy_(rows.reshape(weight.qdata.shape))
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    with pytest.raises(RuntimeError, match="int4 weights that MPS packed"):
        torch.load(tmp_path / "weights.pt")
    model.save_pretrained(folder)
    with pytest.raises(RuntimeError):
        load_model(folder)
