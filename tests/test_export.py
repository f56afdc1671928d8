import copy
import gzip
import json

import pytest
import safetensors.torch
import torch
from browser import PageError
from parity import DEVICE
from test_models import MODELS, TOKENS
from torch import nn
from torch.nn import functional

from torch_anygpu import export_web

LOAD = "window.load = (await import('./model.js')).load; window.model = await load();"
ARRAYS = {torch.int64: "BigInt64Array", torch.uint8: "Uint8Array", torch.bool: "Uint8Array"}


def call(page, *inputs):
    given = [[ARRAYS.get(x.dtype, "Float32Array"), x.flatten().tolist()] for x in inputs]
    code = """
        const typed = ([kind, numbers]) => new window[kind](kind[0] == "B" ? numbers.map(BigInt) : numbers);
        const outputs = await model.run(...given.map(typed));
        return outputs.map((values, i) => [model.outputs[i].shape, Array.from(values, Number)]);"""
    return [
        torch.tensor(values, dtype=torch.float32).view(shape) for shape, values in page.run(code, given=given)
    ]


def export(function, inputs, directory):
    export_web(function, tuple(x.to(DEVICE) for x in inputs), directory)
    manifest = json.loads((directory / "manifest.json").read_text())
    assert manifest["format"] == 2
    (run,) = manifest["functions"]
    assert all(len(step["buffers"]) <= 8 for program in run["programs"].values() for step in program["steps"])
    return manifest


def close(actual, expected):
    torch.testing.assert_close(actual, expected.detach().float().cpu(), rtol=1e-4, atol=1e-5)


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, activation="gelu", batch_first=True)
    return nn.Sequential(
        nn.Embedding(64, 16), nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(192, 3)
    )


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 6, 3, stride=2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3)),
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = (
            nn.LSTM(12, 4, batch_first=True, bidirectional=True),
            nn.GRU(8, 6, batch_first=True),
        )

    def forward(self, images):
        return self.gru(self.lstm(images[:, 0])[0])[0][:, -1]


def recurrent():
    return nn.Sequential(Recurrent(), nn.Linear(6, 3))


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(144, 3))


def batch(network):
    x = torch.randint(64, (5, 12)) if network is transformer else torch.randn(5, 1, 12, 12)
    return x, torch.randint(3, (5,))


def training_step(model, optimizer):
    def step(x, labels):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.slow
@pytest.mark.parametrize("network", [transformer, convolutional, recurrent])
def test_a_network_matches_the_cpu(page, tmp_path, network):
    model, (x, _) = network().eval(), batch(network)
    manifest = export(copy.deepcopy(model).to(DEVICE), batch(network)[:1], tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "weights.safetensors")
    assert all(torch.equal(weights[name], value) for name, value in model.named_parameters())
    steps = manifest["functions"][0]["programs"]["next"]["steps"]
    assert len(manifest["buffers"]) - len(manifest["tensors"]) < len(steps)
    with page.showing(tmp_path):
        page.run(LOAD)
        close(call(page, x)[0], model(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GPT-2", "Llama"])
def test_a_language_model_matches_the_cpu(page, tmp_path, name):
    model = MODELS[name][0]().eval()
    twin = copy.deepcopy(model).to(DEVICE)
    export(torch.no_grad()(lambda x: twin(x).logits), [TOKENS * 0 + 3], tmp_path)
    with page.showing(tmp_path):
        page.run(LOAD)
        close(call(page, TOKENS)[0], model(TOKENS).logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "kind", "options", "on_device"),
    [
        (transformer, torch.optim.Adam, {"lr": 3e-3}, {"fused": True}),
        (convolutional, torch.optim.AdamW, {"lr": 1e-2}, {"capturable": True}),
        (recurrent, torch.optim.SGD, {"lr": 0.1}, {}),
        (linear, torch.optim.SGD, {"lr": 0.01, "momentum": 0.9, "dampening": 0.5}, {}),
    ],
)
def test_twenty_steps_follow_the_cpu(page, tmp_path, network, kind, options, on_device):
    model = network()
    twin = copy.deepcopy(model).to(DEVICE)
    optimizer = kind(twin.parameters(), **options, **on_device)
    export(training_step(twin, optimizer), batch(network), tmp_path)
    assert not optimizer.state and all(p.grad is None for p in twin.parameters())
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0, check_device=False)

    step, batches = (
        training_step(model, kind(model.parameters(), **options)),
        [batch(network), batch(network)],
    )
    with page.showing(tmp_path):
        page.run(LOAD)
        for number in range(20):
            close(call(page, *batches[number % 2])[0], step(*batches[number % 2]))
            if number == 9 and network is linear:
                page.run("const weights = await model.save(); model.dispose(); model = await load({weights})")
        last = list(model.state_dict())[-1]
        close(torch.tensor(page.run("return [...(await model.state())[last]]", last=last)), model[-1].bias)
        saved = safetensors.torch.load(bytes(page.run("return [...await model.save()]")))
    close(saved[last], model[-1].bias)
    assert not twin.load_state_dict(saved, strict=False).missing_keys


@pytest.mark.slow
def test_the_generator_carries_on_as_on_the_device(page, tmp_path):
    def draw(x):
        return functional.dropout(x, 0.5) + torch.rand(9, device=DEVICE), torch.randint(
            1000, (3,), device=DEVICE
        )

    x = torch.arange(9.0)
    export(draw, [x], tmp_path)
    with page.showing(tmp_path):
        page.run(LOAD)
        for _ in range(3):
            for actual, expected in zip(call(page, x), draw(x.to(DEVICE)), strict=True):
                close(actual, expected)
        assert (
            page.run("return [...(await model.state()).generator]") == torch.anygpu.get_rng_state().tolist()
        )


@pytest.mark.slow
def test_the_dropout_of_attention_does_not_repeat(page, tmp_path):
    def attend(x):
        return [functional.scaled_dot_product_attention(x, x, x, dropout_p=p) for p in (0, 0.5)]

    x = torch.randn(1, 2, 20, 8)
    export(attend, [x], tmp_path)
    with page.showing(tmp_path):
        page.run(LOAD)
        (plain, first), (_, second) = call(page, x), call(page, x)
    close(plain, attend(x)[0])
    assert not torch.equal(first, second)


@pytest.mark.slow
def test_sorts_transforms_and_thin_convolutions_in_wgsl(page, tmp_path):
    def work(x, kernel):
        signal, image = x.view(-1, 120), x.view(2, 4, 25, 30).detach().requires_grad_()
        kernel = kernel.detach().requires_grad_()
        blurred = functional.conv2d(image, kernel, padding=1, groups=4)
        return (
            *x.sort(stable=True),
            x.topk(9).values,
            torch.view_as_real(torch.fft.rfft(signal, norm="ortho")),
            torch.stack(signal[:40].unbind(), 1),
            blurred,
            *torch.autograd.grad(blurred, (image, kernel), image.detach() / 64),
        )

    inputs = torch.randn(6000), torch.randn(4, 1, 3, 3)
    export(work, inputs, tmp_path)
    with page.showing(tmp_path):
        page.run(LOAD)
        for actual, expected in zip(call(page, *inputs), work(*inputs), strict=True):
            close(actual, expected)


@pytest.mark.slow
def test_narrow_types_uploads_and_odd_outputs(page, tmp_path):
    def function(half, flags, small, total):
        total[1:4] += torch.tensor([1, 2, 3], dtype=torch.uint8, device=half.device)
        small[1:2].copy_(torch.tensor([7], dtype=torch.uint8))
        return {"a": (half.T * 3).bfloat16(), "b": [~flags, small, total, half[:0], half[1, 1]], "c": None}

    inputs = torch.randn(3, 5).half(), torch.tensor([True, False, True]), torch.arange(5, dtype=torch.uint8)
    totals = {device: torch.zeros(5, dtype=torch.uint8, device=device) for device in ("cpu", DEVICE)}
    export(lambda *x: function(*x, totals[DEVICE]), inputs, tmp_path)
    with page.showing(tmp_path):
        page.run(LOAD)
        for _ in range(2):
            expected = function(*(x.clone() for x in inputs), totals["cpu"])
            for actual, wanted in zip(call(page, *inputs), [expected["a"], *expected["b"]], strict=True):
                close(actual, wanted)


@pytest.mark.slow
def test_a_buffer_over_the_default_limit(page, tmp_path):
    export(lambda x: x.expand(2**24 + 1, 2).contiguous()[-3:].cumsum(0), [torch.ones(2)], tmp_path)
    assert max(json.loads((tmp_path / "manifest.json").read_text())["buffers"]) > 2**27
    with page.showing(tmp_path):
        page.run(LOAD)
        assert call(page, torch.tensor([1.0, 5]))[0].tolist() == [[1, 5], [2, 10], [3, 15]]


@pytest.mark.slow
def test_errors_in_the_browser_are_clear(page, tmp_path):
    table = torch.arange(4.0, device=DEVICE)
    export(lambda i: table[i], [torch.tensor([0, 1])], tmp_path)
    with page.showing(tmp_path):
        page.run(LOAD)
        for code, message in {
            "model.run()": "takes 1 inputs, not 0",
            "model.run(new Int32Array(3))": "Input 0 has length 3, but its shape .2. needs 2",
            "model.run(new Float32Array(2))": "must be a BigInt64Array, not Float32Array",
            "model.run(new Int32Array([1, 9]))": "RangeError: .*index 9 is out of bounds",
            "model.run({mask: new Int32Array(2)})": 'no input .?"mask',
            "load({weight: new Uint8Array(20)})": 'no option .?"weight',
            "load({weights: new Uint8Array(20)})": "not a whole safetensors file",
        }.items():
            with pytest.raises(PageError, match=message):
                page.run(f"await {code}")
        assert call(page, torch.tensor([3, -2]))[0].tolist() == [3, 2]
        page.wait_for("!document.querySelector('button').disabled")
        page.run(
            "document.querySelector('textarea').value = '[2, 1]'; document.querySelector('button').click()"
        )
        page.wait_for("document.querySelector('#result').textContent != 'Ready.'")
        assert "float32 [2]\n2, 1" in page.text("#result")
        with pytest.raises(PageError, match="device was lost"):
            page.run("model.dispose(); await model.run(new Int32Array(2))")
        with pytest.raises(PageError, match="no WebGPU"):
            page.run("delete Navigator.prototype.gpu; await load()")
    assert sum(len(gzip.compress(file.read_bytes())) for file in tmp_path.glob("*.js")) < 20_000


@pytest.mark.slow
@pytest.mark.example
def test_the_digits_example_learns_and_reads_a_drawing(page, run_python, tmp_path):
    run_python("examples/digits_web.py", tmp_path)
    drawings = {
        "1": [(112, 30), (112, 110), (112, 190)],
        "0": [(110, 30), (70, 70), (65, 140), (110, 195), (155, 140), (150, 70), (110, 30)],
        "7": [(60, 40), (160, 40), (130, 110), (95, 195)],
        "3": [(70, 45), (120, 30), (150, 65), (105, 108), (155, 145), (125, 190), (65, 180)],
    }
    with page.showing(tmp_path):
        page.wait_for(
            "document.body.dataset.state || /^[^LS]/.test(document.querySelector('#status').textContent)"
        )
        assert float(page.text("#status").partition("and ")[2].partition("%")[0]) >= 95
        for digit, points in drawings.items():
            left, top = page.run(
                "document.querySelector('button').click(); const canvas = document.querySelector('canvas');"
                "canvas.scrollIntoView(); const {x, y} = canvas.getBoundingClientRect(); return [x, y]"
            )
            page.wait_for("!document.querySelector('#answer').textContent")
            kinds = ["mousePressed", *["mouseMoved"] * (len(points) - 1), "mouseReleased"]
            for kind, (x, y) in zip(kinds, [*points, points[-1]], strict=True):
                page.send(
                    "Input.dispatchMouseEvent", type=kind, x=left + x, y=top + y, button="left", buttons=1
                )
            page.wait_for("document.querySelector('#answer').textContent")
            assert page.text("#answer") == digit
        page.screenshot("digits", 760)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * x.sum().item(), "reads a tensor on the host"),
        (lambda x: x[x > 0], "reads a tensor on the host"),
        (lambda x: torch.linalg.eigvals(x), "linalg_eigvals has no kernel .* CPU fallback"),
        (lambda x: x.double().exp().float(), "float64"),
        (lambda x: x.sum(dtype=torch.float64).float(), "float64"),
        (lambda x: x + torch.rand(2).to(DEVICE), "two calls of it differ"),
        (lambda x: x.shape[0], "must return tensors on anygpu:0, not a int"),
    ],
)
@pytest.mark.filterwarnings("ignore:anygpu has no kernel")
def test_a_refusal_names_its_cause_and_loses_nothing(function, cause, tmp_path, fallback_allowed):
    count = torch.zeros(3, device=DEVICE)
    with pytest.raises((RuntimeError, TypeError), match=cause):
        export(lambda x: (count.add_(1), function(x)), [torch.eye(2)], tmp_path / "site")
    assert count.tolist() == [0, 0, 0]
    assert not (tmp_path / "site").exists()


def test_state_that_is_replaced_is_refused(tmp_path):
    state = [torch.zeros(2, device=DEVICE)]
    with pytest.raises(RuntimeError, match="in place"):
        export(lambda x: state.append(state.pop() + x), [torch.ones(2)], tmp_path)


def test_default_adam_is_refused_with_advice_and_keeps_its_state(tmp_path):
    model = nn.Linear(2, 3).to(DEVICE)
    optimizer, inputs = torch.optim.Adam(model.parameters()), (torch.ones(1, 2), torch.tensor([1]))
    training_step(model, optimizer)(*(x.to(DEVICE) for x in inputs))
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], model.bias.grad])
    with pytest.raises(RuntimeError, match="fused=True or capturable=True"):
        export(training_step(model, optimizer), inputs, tmp_path)
    after = [model.state_dict(), optimizer.state_dict()["state"], model.bias.grad]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_inputs_must_be_a_tuple_on_the_device(tmp_path):
    with pytest.raises(TypeError, match="tuple of tensors"):
        export_web(torch.neg, torch.ones(2, device=DEVICE), tmp_path)
    with pytest.raises(ValueError, match="anygpu"):
        export_web(torch.neg, (torch.ones(2),), tmp_path)


def test_exporting_again_keeps_an_edited_page(tmp_path):
    (tmp_path / "index.html").write_text("mine")
    export(torch.neg, [torch.ones(2)], tmp_path)
    assert (tmp_path / "index.html").read_text() == "mine"
    assert "run(input0: Float32Array /* [2] */)" in (tmp_path / "model.d.ts").read_text()
