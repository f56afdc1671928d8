import contextlib
import warnings

import pytest
import torch
from parity import DEVICE
from test_models import MODELS, TOKENS, both
from torch.nn import functional

from torch_anygpu import ParityError, verify


@contextlib.contextmanager
def planted(name, kernel):
    """Replaces one of the device's kernels, as a faulty backend would have it."""
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(name, kernel, "PrivateUse1")
        yield


def on_cpu(wrong):
    return lambda *arguments: wrong(*(x.cpu() if torch.is_tensor(x) else x for x in arguments)).to(DEVICE)


def dense(x):
    return x.as_strided([x.numel()], [1]).view(x.shape)


def neg_without_strides(x):
    dense(x).mul_(-1)
    return x


# kind: (operator, its faulty kernel, an input, what a user does with it)
FAULTS = {
    "a mean that forgets the offset": (
        "mean.dim",
        lambda x, dims: x.as_strided(x.shape, x.stride(), 0).sum(dims) / x.size(dims[0]),
        torch.arange(30.0).view(3, 5, 2),
        lambda x: x[2, :2].mean(0),
    ),
    "a max that drops NaN": (
        "max",
        lambda x: x.nan_to_num(-torch.inf).amax(),
        torch.tensor([1, torch.nan, 3]),
        torch.max,
    ),
    "reading without strides": (
        "neg",
        lambda x: dense(x) * -1,
        torch.arange(900.0).view(30, 30),
        lambda x: x[:, 1].neg(),
    ),
    "writing without strides": (
        "neg_",
        neg_without_strides,
        torch.tensor([0.0, 5, 0, 7]),
        lambda x: x[::2].neg_(),
    ),
    "a complex abs that underflows": (
        "abs",
        on_cpu(lambda z: (z.real.square() + z.imag.square()).sqrt()),
        torch.tensor([3 - 4j, 3e-30 + 4e-30j]),
        torch.abs,
    ),
    "pow of the base's size": (
        "pow.Tensor_Tensor",
        on_cpu(lambda x, y: x.abs() ** y),
        torch.tensor([[-0.5, 2], [-0.5, 3]]),
        lambda x: x[0] ** x[1],
    ),
    "a sine that is rough far out": (
        "sin",
        on_cpu(lambda x: (x % 6.2831855).sin()),
        torch.tensor([1e6]),
        torch.sin,
    ),
    "a product in half precision": (
        "mm",
        on_cpu(lambda a, b: a.half().float() @ b.half().float()),
        torch.arange(400.0).sin().view(20, 20),
        lambda x: x @ x,
    ),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_planted_fault_is_caught_and_its_script_shows_it_again(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    name, kernel, x, use = FAULTS[kind]
    with planted(name, kernel):
        with pytest.raises(ParityError) as raised, verify():
            use(x.to(DEVICE))
        assert raised.value.operator.removesuffix(".default") == f"aten.{name}"
        with pytest.raises(ParityError) as again:
            exec(raised.value.script, {})
        assert str(again.value).splitlines()[0] == str(raised.value).splitlines()[0]
    exec(raised.value.script, {})


def test_the_error_says_where_and_what():
    name, kernel, x, _ = FAULTS["a mean that forgets the offset"]
    with planted(name, kernel), pytest.raises(ParityError) as raised, verify():
        x.to(DEVICE)[2, :2].mean(0)
    message = str(raised.value)
    assert f"{__file__}:" in message and "x.to(DEVICE)[2, :2].mean(0)" in raised.value.location
    assert "self: shape [2, 2], strides [2, 1], offset 20, torch.float32" in message
    assert "at [0]: 1.0 on anygpu:0, 21.0 on the CPU" in message


def test_backward_is_checked_and_all_can_be_collected():
    x = torch.linspace(-1, 1, 5, device=DEVICE, requires_grad=True)
    with planted("tanh_backward", lambda grad, y: grad * (1 - y)):
        with pytest.raises(ParityError, match=r"backward\(\) \(in TanhBackward0\)"), verify():
            x.tanh().sum().backward()
        with verify(collect=True) as errors:
            x.tanh().tanh().sum().backward()
    assert [error.operator for error in errors] == ["aten.tanh_backward.default"] * 2


@pytest.mark.filterwarnings("error:verify")
@pytest.mark.parametrize("name", MODELS)
def test_training_a_model_raises_no_alarm(name):
    model = both(name)[0]
    optimizer = torch.optim.AdamW(model.parameters())
    with verify(collect=True) as errors:
        for mixed in False, True:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
                loss = model(**{key: x.to(DEVICE) for key, x in MODELS[name][1].items()}).loss
            loss.backward()
        optimizer.step()
    assert errors == []


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_sampling_ties_repeats_and_cancellation_raise_no_alarm():
    ties = (torch.arange(300, device=DEVICE) % 3).float().view(6, 50)
    model = both("GPT-2")[0].eval()
    with verify(collect=True) as errors:
        with torch.inference_mode():
            model.generate(TOKENS.to(DEVICE), do_sample=True, top_p=0.9, max_new_tokens=2)
        functional.dropout(torch.randn_like(ties))
        ties.topk(7), ties.topk(7, sorted=False), ties.sort(), ties.median(1), ties.mode(1), ties.kthvalue(4)
        ties[0].clone().index_put_((ties[1].long(),), ties[2].cumsum(0))
        noise = torch.randn(100_000, device=DEVICE)
        (noise - noise.mean()).sum()
        noise.chalf()
    assert errors == []


def test_what_a_failed_factorization_leaves_is_no_fault():
    x = torch.randn(3, 20, 20, device=DEVICE)
    matrices = x @ x.mT + torch.eye(20, device=DEVICE)
    matrices[1, 5], matrices[1, :, 5] = 0, 0
    with verify():
        assert torch.linalg.cholesky_ex(matrices).info.tolist() == [0, 6, 0]
        assert torch.linalg.inv_ex(matrices).info.tolist() == [0, 6, 0]
        assert torch.linalg.solve_ex(matrices, x[..., 0]).info.tolist() == [0, 6, 0]
        assert torch.linalg.slogdet(matrices).sign.tolist() == [1, 0, 1]


def test_verifying_changes_no_result_and_names_what_it_cannot_check():
    def work():
        torch.manual_seed(0)
        x = torch.randn(4, 4, device=DEVICE).mul_(torch.rand(4).to(DEVICE))
        return x, torch.linalg.qr(x)

    with pytest.warns(UserWarning, match="no CPU result.*linalg_qr"), verify():
        watched = work()
    torch.testing.assert_close(watched, work(), rtol=0, atol=0)
