"""Exports with names, several functions and shapes, and `load`'s options."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from browser import PageError
from parity import DEVICE
from test_export import LOAD, close, training_step
from test_models import MODELS, TOKENS
from torch import nn

from torch_anygpu import export_web


def on_device(*shape):
    return torch.zeros(shape, device=DEVICE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["BERT", "Llama"])
def test_a_stock_model_takes_its_mask_by_name(page, tmp_path, name):
    torch.manual_seed(0)
    model = MODELS[name][0]().eval().requires_grad_(False)
    mask = torch.ones_like(TOKENS)
    example = transformers.BatchEncoding({"input_ids": TOKENS, "attention_mask": mask.clone()}).to(DEVICE)
    export_web(copy.deepcopy(model).to(DEVICE), example, tmp_path)
    mask[:, 2] = 0
    key, expected = next(iter(model(input_ids=TOKENS, attention_mask=mask).items()))
    with page.showing(tmp_path):
        page.run(LOAD)
        code = """
            const outputs = await model.run({attention_mask: new Int32Array(mask),
              input_ids: new Int32Array(ids)});
            return [...outputs[key]]"""
        actual = page.run(code, mask=mask.flatten().tolist(), ids=TOKENS.flatten().tolist(), key=key)
        close(torch.tensor(actual).view(expected.shape), expected)
        with pytest.raises(PageError, match="Input input_ids must be a BigInt64Array, not undefined"):
            page.run("await model.run({})")


@pytest.mark.slow
def test_buckets_share_a_cache_that_can_be_reset(page, tmp_path):
    torch.manual_seed(0)
    model = MODELS["Llama"][0]().eval().requires_grad_(False)
    twin, tokens = copy.deepcopy(model).to(DEVICE), TOKENS[:1, :6]
    cache = transformers.StaticCache(twin.config, max_cache_len=24)
    twin(tokens.to(DEVICE), past_key_values=cache)
    cache.reset()
    export_web(
        lambda x: twin(x, past_key_values=cache).logits[0, -1],
        [(tokens[:, :length].to(DEVICE),) for length in (4, 1)],
        tmp_path,
    )
    expected = model(tokens).logits[0]
    with page.showing(tmp_path):
        page.run(LOAD)
        for parts in [(0, 4), (4, 5), (5, 6)], [(0, 1), (1, 5)]:
            for begin, end in parts:
                ids = tokens[0, begin:end].tolist()
                actual = page.run("return [...(await model.run(new Int32Array(ids)))[0]]", ids=ids)
                close(torch.tensor(actual), expected[end - 1])
            page.run("await model.reset()")
        with pytest.raises(PageError, match=r"run takes lengths \[4\] or \[1\], not \[3\]"):
            page.run("await model.run(new Int32Array(3))")


@pytest.mark.slow
def test_functions_share_weights_and_an_optimizers_state(page, tmp_path):
    torch.manual_seed(0)
    model, x, labels = nn.Linear(2, 3), torch.randn(4, 2), torch.tensor([0, 1, 2, 0])
    twin = copy.deepcopy(model).to(DEVICE)
    step, twin_step = (
        training_step(m, torch.optim.SGD(m.parameters(), 0.1, 0.9, dampening=0.5)) for m in (model, twin)
    )
    batches = [(x[:rows].to(DEVICE), labels[:rows].to(DEVICE)) for rows in (4, 2)]
    export_web({"train": twin_step, "guess": twin}, {"train": batches, "guess": (on_device(2),)}, tmp_path)
    assert '"guess"(input0: Float32Array /* [2] */)' in (tmp_path / "model.d.ts").read_text()

    def train(rows):
        code = "await model.functions.train(new Float32Array(x), new Int32Array(labels))"
        page.run(code, x=x[:rows].flatten().tolist(), labels=labels[:rows].tolist())

    def guess():
        return torch.tensor(
            page.run("return [...(await model.functions.guess(new Float32Array([1, 1])))[0]]")
        )

    untrained = model(torch.ones(2))
    with page.showing(tmp_path):
        page.run(LOAD)
        with pytest.raises(PageError, match=r"Call train with lengths \[8,4\] first"):
            train(2)
        train(4)
        page.run("await model.reset()")
        close(guess(), untrained)
        for rows in 4, 2, 4:
            train(rows)
            step(x[:rows], labels[:rows])
            page.run("const weights = await model.save(); model.dispose(); model = await load({weights})")
            close(guess(), model(torch.ones(2)))


@pytest.mark.slow
def test_packed_weights_stay_packed_and_load_from_a_url(page, tmp_path):
    torch.manual_seed(0)
    x, bytes_, nibbles = torch.randn(2, 256), torch.randint(-9, 9, (64, 256)), torch.randint(16, (64, 256))
    int8, scales = bytes_.to(DEVICE, torch.int8), torch.ones(64, device=DEVICE)
    pairs = (nibbles[:, ::2] << 4 | nibbles[:, 1::2]).to(DEVICE, torch.uint8)
    int4 = torch._convert_weight_to_int4pack(pairs, 8)
    groups = torch.tensor([1.0, 0], device=DEVICE).repeat(2, 64, 1)

    def products(x):
        return torch._weight_int8pack_mm(x, int8, scales), torch._weight_int4pack_mm(x, int4, 128, groups)

    export_web(products, (x.to(DEVICE),), tmp_path / "model")
    assert max(json.loads((tmp_path / "model/manifest.json").read_text())["buffers"]) == int8.nbytes
    (tmp_path / "index.html").write_text("")
    shutil.copytree(
        tmp_path / "model", tmp_path / "code", ignore=lambda _, names: [n for n in names if n[-3:] != ".js"]
    )
    with page.showing(tmp_path):
        code = """
            window.load = (await import('./code/model.js')).load;
            const seen = [], model = await load({url: 'model', onProgress: (progress) =>
              seen.push(progress)});
            return [seen.at(-1), (await model.run(new Float32Array(x))).map((values) => [...values])];"""
        progress, actual = page.run(code, x=x.flatten().tolist())
        with pytest.raises(PageError, match=r"no export at .*code/manifest.json. Give load the URL"):
            page.run("await load()")
    assert int8.nbytes * 1.5 <= progress["loaded"] == progress["total"] < int8.nbytes * 1.7
    expected = torch.stack([x @ bytes_.float().T, x @ (nibbles.float() - 8).T])
    torch.testing.assert_close(torch.tensor(actual).view(2, 2, 64), expected, rtol=1e-4, atol=1e-3)


def test_names_of_nested_and_repeated_keys(tmp_path):
    def function(x, batch):
        return x, [{"box": x + 1}, {"box": batch["y"], "more": (x, x), "cache": object()}]

    export_web(function, (on_device(2), {"y": on_device(3), "flag": True}), tmp_path)
    (run,) = json.loads((tmp_path / "manifest.json").read_text())["functions"]
    assert [port.get("name") for port in run["inputs"]] == [None, "y"]
    assert [port.get("name") for port in run["outputs"]] == [None, "1.box", "2.box", "more.0", "more.1"]


def test_a_growing_cache_is_named_as_the_cause(tmp_path):
    model, cache = MODELS["Llama"][0]().eval().to(DEVICE), transformers.DynamicCache()
    with pytest.raises(RuntimeError, match=r"grow from call to call.*StaticCache") as refusal:
        export_web(torch.no_grad()(lambda x: model(x, past_key_values=cache)), (TOKENS.to(DEVICE),), tmp_path)
    assert "fused" not in str(refusal.value)


@pytest.mark.parametrize(
    ("shapes", "dtypes", "cause"),
    [
        ([(2, 3), (3, 2)], [torch.float32] * 2, "two names"),
        ([(2,), (3,)], [torch.int32, torch.bool], "shape only"),
    ],
)
def test_shapes_that_javascript_cannot_tell_apart_are_refused(tmp_path, shapes, dtypes, cause):
    examples = [(on_device(*shape).to(dtype),) for shape, dtype in zip(shapes, dtypes, strict=True)]
    with pytest.raises(ValueError, match=cause):
        export_web(torch.clone, examples, tmp_path)
    with pytest.raises(TypeError, match="functions' names"):
        export_web({"a": torch.clone}, {"b": examples}, tmp_path)


@pytest.mark.slow
@pytest.mark.example
def test_the_generation_example_gives_the_cpus_tokens(page, run_python, tmp_path):
    run_python("examples/generate_web.py", tmp_path, VK_INSTANCE_LAYERS="")
    prompt, name = "Zoë's café opens at 7, and", "distilbert/distilgpt2"
    words = transformers.AutoTokenizer.from_pretrained(name)
    given = words(prompt, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    expected = words.decode(model.generate(**given, max_new_tokens=8, do_sample=False)[0])
    with page.showing(tmp_path):
        page.wait_for("!document.querySelector('#status').textContent.startsWith('Loading')")
        assert page.text("#status") == "Ready"
        code = "const [f] = document.forms; f.prompt.value = text; f.count.value = 8; f.requestSubmit()"
        page.run(code, text=prompt)
        page.wait_for("!document.querySelector('button').disabled")
        page.screenshot("generation", 400)
        assert page.text("#text") == expected, page.text("#status")
