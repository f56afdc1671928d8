"""A seeded slice of `make conformance`, and the measure's own power to find faults."""

import pytest
import torch
from conformance import judging, other_dtypes
from parity import SEED


def test_a_slice_of_the_operator_database(run_python, tmp_path):
    options = ["--shard", "0/50", "--cap", 4, "--seed", SEED, "--results", tmp_path / "results"]
    run_python("-m", "conformance", *options, PYTHONPATH="tests", VK_INSTANCE_LAYERS="")
    assert len((tmp_path / "results").read_text().splitlines()) > 100


def test_a_slice_of_the_other_dtypes(run_python, tmp_path):
    options = ["--shard", "0/100", "--cap", 2, "--seed", SEED, "--results", tmp_path / "results"]
    run_python("-m", "conformance", "--other-dtypes", *options, PYTHONPATH="tests", VK_INSTANCE_LAYERS="")
    assert len((tmp_path / "results").read_text().splitlines()) > 50


def refuse(message):
    raise RuntimeError(message)


# name: (the dtype, what the device does for histc, the verdict). CUDA has int32, and lacks bool.
OTHER_ANSWERS = {
    "is right": (torch.int32, lambda counts: counts, "pass"),
    "uses one bin": (torch.int32, lambda counts: counts.sort().values, "wrong"),
    "has an odd dtype": (torch.int32, lambda counts: counts.short(), "wrong"),
    "lacks what CUDA has": (torch.int32, lambda counts: refuse("not implemented"), "wrong"),
    "computes on the host": (torch.int32, lambda counts: counts.repeat(9).cpu()[: len(counts)], "wrong"),
    "refuses": (torch.bool, lambda counts: refuse("not implemented"), "refused"),
    "fails inside": (torch.bool, lambda counts: refuse("a kernel mixes types without a conversion"), "wrong"),
}


@pytest.mark.parametrize("answer", OTHER_ANSWERS)
def test_an_answer_in_another_dtype_is_judged(answer, monkeypatch):
    dtype, change, status = OTHER_ANSWERS[answer]

    def histc(x, **keywords):
        return torch.histc(x, **keywords) if x.is_cpu else change(torch.histc(x.int(), **keywords))

    monkeypatch.setattr(judging.ENTRIES["histc"], "op", histc)
    monkeypatch.setattr(judging.ENTRIES["histc"], "supports_out", False)
    assert other_dtypes.judge("histc", dtype, None, 0).status == status


def dense(x):
    return x.as_strided(x.shape, torch.empty(x.shape).stride()) if x.numel() and 0 not in x.stride() else x


def scribble(x):
    if x.storage_offset():
        x.detach().as_strided((), (), 0).fill_(1)
    return x.neg()


def steep(x):
    y = x.neg()
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient * 1.001)
    return y


FAULTS = {
    "ignores strides": lambda x: dense(x).neg(),
    "ignores the offset": lambda x: x.as_strided(x.shape, x.stride(), 0).neg(),
    "drops NaN": lambda x: x.neg().nan_to_num(0, torch.inf, -torch.inf),
    "loses the sign of zero": lambda x: 0 - x,
    "is slightly off": lambda x: x.neg() * (1 + 1e-5),
    "has a wrong gradient": steep,
    "has other strides": lambda x: x.neg().contiguous(),
    "writes outside": scribble,
    "computes on the host": lambda x: x.cpu().neg().to(x.device),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, monkeypatch):
    def faulty(x, **keywords):
        return torch.neg(x, **keywords) if keywords or x.is_cpu else FAULTS[fault](x)

    entry = judging.ENTRIES["neg"]
    small = [
        sample
        for sample in entry.reference_inputs_func(entry, "cpu", torch.float32, True)
        if sample.input.numel() < 20_000
    ]
    monkeypatch.setattr(entry, "op", faulty)
    monkeypatch.setattr(entry, "reference_inputs_func", lambda *_: small)
    monkeypatch.setattr(entry, "error_inputs_func", None)
    status = judging.judge("neg", torch.float32, None, 0).status
    assert status == ("fallback" if fault == "computes on the host" else "wrong")
