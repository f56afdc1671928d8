"""Threads share a device, but not their errors or their exports."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from parity import DEVICE

import torch_anygpu


@pytest.fixture
def elsewhere():
    """Runs a function on one other thread, and waits for it."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function: pool.submit(function).result()


def on_device(*values):
    return torch.tensor(values).to(DEVICE)


def test_a_bad_index_is_raised_in_its_own_thread(elsewhere):
    table = on_device(1.0, 2.0, 3.0)[on_device(2, 1, 0)]
    picked = elsewhere(lambda: table[on_device(7)])
    assert table[on_device(0)].item() == 3
    torch.anygpu.synchronize()
    with pytest.raises(IndexError, match="index 7 "):
        elsewhere(picked.cpu)
    assert elsewhere(table.tolist) == [3, 2, 1]


def test_a_thread_that_reads_the_result_hears_of_it_too(elsewhere):
    table = on_device(1.0, 2.0, 3.0)
    picked = elsewhere(lambda: table[on_device(7)])
    with pytest.raises(IndexError, match="index 7 "):
        (picked + 1).sum().item()
    assert (table + 1).sum().item() == 9
    with pytest.raises(IndexError, match="index 7 "):
        elsewhere(torch.anygpu.synchronize)
    assert elsewhere(lambda: table[on_device(1)]).item() == 2


def test_a_backward_pass_reports_to_the_thread_of_its_forward_pass(elsewhere):
    x = on_device(1.0, 2.0).requires_grad_()
    y = x * 2
    y.register_hook(lambda gradient: gradient + gradient[on_device(5)])
    y.sum().backward()
    elsewhere(torch.anygpu.synchronize)
    with pytest.raises(IndexError, match="index 5 "):
        torch.anygpu.synchronize()


def test_more_threads_than_slots():
    table = on_device(1.0, 2.0)

    def request(index):
        try:
            return table[on_device(index)].item()
        except IndexError:
            return None

    for turn in range(80):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(request, turn % 3).result() == [1, 2, None][turn % 3]


def test_messages_are_forgotten_but_not_one_that_is_due(tmp_path):
    holds = on_device(True)
    torch._assert_async(~holds, "the first")
    for step in range(3000):
        torch._assert_async(holds, f"step {step}")
    with pytest.raises(RuntimeError, match="the first"):
        torch.anygpu.synchronize()
    torch._assert_async(~holds, "the last")
    with pytest.raises(RuntimeError, match="the last"):
        torch.anygpu.synchronize()
    torch_anygpu.export_web(torch.neg, (on_device(1.0),), tmp_path)
    assert len(json.loads((tmp_path / "manifest.json").read_text())["faults"]) <= 1024


def test_an_export_leaves_other_threads_alone(elsewhere, tmp_path):
    count, seen = on_device(0.0).double(), []

    def function(x):
        y = x.exp()
        seen.append(elsewhere(lambda: count.add_(on_device(1.0)).item()))
        return y + 1

    for folder, exported in ("busy", function), ("quiet", lambda x: x.exp() + 1):
        torch_anygpu.export_web(exported, (on_device(1.0, 2.0),), tmp_path / folder)
    assert seen == [1, 2, 3] and count.item() == 3
    busy, quiet = (json.loads((tmp_path / name / "manifest.json").read_text()) for name in ("busy", "quiet"))
    assert busy == quiet and len(quiet["functions"][0]["programs"]["next"]["steps"]) > 0


def test_an_export_refuses_what_another_thread_computes(elsewhere, tmp_path):
    with pytest.raises(RuntimeError, match="another thread"):
        torch_anygpu.export_web(lambda x: elsewhere(x.exp) + 1, (on_device(1.0),), tmp_path)
    assert on_device(1.0).neg().item() == -1
