"""GPTQ and AWQ checkpoints, against GPTQModel on the CPU. `make test-gptq` installs it."""

import checkpoints
import pytest
import tiny
import torch
from checkpoints import load, logits, words
from parity import DEVICE, assert_same

from torch_anygpu import _packed

pytest.importorskip("gptqmodel")

CLOSE = {"rtol": 0.02, "atol": 0.02}  # the library rounds each weight to float16


@pytest.fixture(autouse=True)
def library_compiles_nothing(monkeypatch):
    """It would compile its expansion, for some seconds in each test."""
    monkeypatch.setattr("gptqmodel.nn_modules.qlinear.torch.torch_compile", lambda function, **_: function)


def write(folder, method, bits, group, groups_of=lambda runs: runs, **options):
    def pack(x):
        rows, depth = x.shape
        length = depth if group == -1 else group
        zeros = words(depth // length, rows * bits // 32)
        parts = {".qzeros": zeros, ".scales": (torch.rand(depth // length, rows) / 2 ** (bits + 1)).half()}
        if method == "awq":
            return parts | {".qweight": words(depth, rows * bits // 32)}
        groups = groups_of(torch.arange(depth) // length).int()
        return parts | {".qweight": words(depth * bits // 32, rows), ".g_idx": groups}

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "initializer_range": 0.1}
    backend = "torch_awq" if method == "awq" else "torch"  # the others compile code for the CPU
    config = {"quant_method": method, "bits": bits, "group_size": group, "backend": backend} | options
    checkpoints.save(folder, tiny.llama(**sizes, attention_bias=True), pack, **config)


def shuffled(runs):
    return runs[torch.randperm(len(runs))]


@pytest.mark.parametrize(
    ("method", "bits", "group", "options"),
    [
        ("gptq", 4, 32, {"sym": False}),
        ("gptq", 4, 16, {"desc_act": True, "groups_of": shuffled, "checkpoint_format": "gptq_v2"}),
        ("gptq", 8, -1, {}),
        ("gptq", 2, 32, {}),
        ("gptq", 3, 32, {}),
        ("awq", 4, 32, {}),
    ],
)
def test_checkpoints(tmp_path, monkeypatch, method, bits, group, options):
    write(tmp_path, method, bits, group, **options)
    model, reference = load(tmp_path, DEVICE), load(tmp_path, "cpu")
    used, linear = [], _packed.linear
    monkeypatch.setattr(
        _packed, "linear", lambda x, weight, bias: used.append(weight) or linear(x, weight, bias)
    )
    want = logits(reference)
    assert_same(logits(model), want, **CLOSE)
    assert len(used) == (0 if bits == 3 else 7)
    assert all((weight.parts[3] is not None) == ("desc_act" in options) for weight in used)
    torch.testing.assert_close(logits(model.to("cpu")), want, **CLOSE)
    if bits == 4:
        checkpoints.assert_same_lora_gradients(model.to(DEVICE), reference, **CLOSE)


@pytest.mark.filterwarnings("error:.*without replay")
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_generating_with_replay(tmp_path, method, replays):
    write(tmp_path, method, 4, 32, backend="auto")
    model, prompt = load(tmp_path, DEVICE), checkpoints.PROMPT.to(DEVICE)
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    want = model.generate(prompt, **options).cpu()
    assert_same(model.generate(prompt, cache_implementation="static", **options), want)
    assert replays


def test_a_group_out_of_range_is_refused(tmp_path):
    write(tmp_path, "gptq", 4, 32, lambda runs: runs + 1)
    with pytest.raises(ValueError, match="g_idx"):
        load(tmp_path, DEVICE)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_part_that_is_short_or_missing_is_refused(tmp_path, method):
    write(tmp_path, method, 4, 32)
    checkpoints.assert_needs(tmp_path, "model.layers.0.mlp.up_proj.scales")


def test_float64_takes_the_librarys_way(tmp_path):
    write(tmp_path, "gptq", 4, 32)
    model, reference = (load(tmp_path, place).double() for place in (DEVICE, "cpu"))
    x, name = torch.randn(3, 64, dtype=torch.float64), "model.layers.0.mlp.up_proj"
    assert_same(model.get_submodule(name)(x.to(DEVICE)), reference.get_submodule(name)(x))
