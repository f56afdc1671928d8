"""What the tests of quantized checkpoints share."""

import copy

import peft
import pytest
import tiny
import torch
import transformers
from parity import DEVICE, assert_same
from safetensors.torch import load_file, save_file

PROMPT = torch.tensor([[3, 9, 4, 17, 5]])
CLOSE = {"rtol": 1e-3, "atol": 1e-3}
OUTSIDE_LAYERS = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), 0)


def load(folder, device, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device, **options)


@torch.no_grad()
def logits(model):
    return model(PROMPT.to(model.device), use_cache=False).logits


def size(model):
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers()))


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def rewrite(folder, change):
    file = folder / "model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    change(tensors)
    file.unlink()
    save_file(tensors, file)


def save(folder, model, pack, **quantization):
    """`pack` gives the tensors that stand for a projection's weight, by their names' endings."""
    model.save_pretrained(folder)  # which also parts the experts, as their checkpoints do
    model.config.quantization_config = quantization
    model.config.save_pretrained(folder)
    tensors, file = {}, folder / "model.safetensors"
    for name, x in transformers.modeling_utils.load_state_dict(str(file)).items():
        stem = name.removesuffix(".weight")
        if stem.endswith("_proj"):
            tensors |= {stem + suffix: part for suffix, part in pack(x).items()}
        else:
            tensors[name] = torch.randn_like(x) / 8 if name.endswith("bias") else x.clone()
    file.unlink()
    save_file(tensors, file)


def assert_same_lora_gradients(model, reference, config=None, **tolerance):
    def gradients(base):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj"], **config or {}))
        trained = [parameter for parameter in tuned.parameters() if parameter.requires_grad]
        for number, parameter in enumerate(trained):
            drawn = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(number))
            if parameter.dim() == 2:
                parameter.data.copy_(drawn / 8)
        tokens = PROMPT.to(base.device)
        return tuned, torch.autograd.grad(tuned(tokens, labels=tokens).loss, trained)

    tuned, got = gradients(model)
    assert_same(got, gradients(reference)[1], **tolerance or CLOSE)
    return tuned


def assert_same_with_other_adapters(*models):
    names = {"target_modules": ["q_proj"]}
    for config in (
        peft.IA3Config(**names, feedforward_modules=[]),
        peft.VeraConfig(**names, r=4),
        peft.OFTConfig(**names, oft_block_size=4),
        peft.BOFTConfig(**names),
    ):
        tuned = [peft.get_peft_model(copy.deepcopy(model), config) for model in models]
        for one in tuned:
            torch.manual_seed(0)
            for parameter in (parameter for parameter in one.parameters() if parameter.requires_grad):
                parameter.data.copy_(torch.randn(parameter.shape) / 8)
        assert_same(*map(logits, tuned), **CLOSE)


def assert_survives_saving_and_moving(model, folder, **tolerance):
    want = logits(model).cpu()
    model.save_pretrained(folder / "saved")
    assert_same(logits(load(folder / "saved", DEVICE)), want, rtol=0, atol=0)
    torch.save(model, folder / "whole.pt")
    assert_same(logits(torch.load(folder / "whole.pt", weights_only=False)), want, rtol=0, atol=0)
    torch.testing.assert_close(logits(model.to("cpu")), want, **tolerance or CLOSE)
    model.to(DEVICE)


def assert_saves_the_same_tensors(model, folder):
    assert_survives_saving_and_moving(model, folder)
    saved, original = (load_file(one / "model.safetensors") for one in (folder / "saved", folder))
    torch.testing.assert_close(saved, original, rtol=0, atol=0)


def assert_experts_keep_their_names(model, folder):
    for saved, options in (model.model, {}), (model, {"save_original_format": False}):
        with pytest.raises(ValueError, match="whole model, in its original format"):
            saved.save_pretrained(folder / "refused", **options)
    model.config.save_pretrained(folder / "by hand")
    torch.save(model.state_dict(), folder / "by hand" / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"has no .*experts.*no place for"):
        load(folder / "by hand", DEVICE)


def assert_needs(folder, name):
    """The checkpoint is refused if that tensor is short or missing."""
    rewrite(folder, lambda tensors: tensors.update({name: tensors[name][1:].clone()}))
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load(folder, DEVICE)
    with pytest.raises(ValueError, match=f"has no {name}"):
        load(folder, DEVICE, ignore_mismatched_sizes=True)
    rewrite(folder, lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match=f"has no {name}"):
        load(folder, DEVICE)


def assert_trainer_trains_an_adapter(model, reference, folder):
    def losses(base):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
        trainer = tiny.trainer(tuned, folder, max_steps=2, logging_steps=1)
        trainer.train()
        return [step[name] for step in trainer.state.log_history[:2] for name in ("loss", "grad_norm")]

    assert losses(model) == pytest.approx(losses(reference.to(DEVICE)), rel=1e-2)
