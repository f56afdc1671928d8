"""PyTorch's own tools: the profiler, DLPack, pickling, DataParallel, and the rest of torch.anygpu."""

import json
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from parity import DEVICE, assert_same
from systems import needs_kineto


@needs_kineto
def test_the_profiler_shows_kernels_and_memory(tmp_path):
    x = torch.randn(64, 64, device=DEVICE, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        (x @ x).relu().sum().backward()
    events = {event.key: event for event in profile.key_averages()}
    assert events["aten::mm"].count == 3 and events["aten::mm"].self_device_time_total > 0
    assert events["aten::mm"].device_memory_usage == 3 * x.nbytes
    assert "contract: aten::mm" in profile.key_averages().table(sort_by="device_time_total")
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    trace = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    products = [event for event in trace if event.get("cat") == "kernel" and "mm" in event["name"]]
    assert len(products) == 3 and all(event["dur"] > 0 for event in products)


@needs_kineto
def test_the_profiler_follows_a_schedule():
    x, counts = torch.ones(8, 8, device=DEVICE), []

    def count(profile):
        counts.append(sum(event.device_type != torch.autograd.DeviceType.CPU for event in profile.events()))

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=2)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=count) as profile:
        for _ in range(8):
            (x @ x).cpu()
            profile.step()
    assert len(counts) == 2 and counts[0] == counts[1] >= 2


def test_dlpack_shares_memory():
    base = torch.arange(30.0, device=DEVICE).view(5, 6)
    window = torch.from_dlpack(base[2:, 1::2])
    assert window.stride() == (6, 2) and window.data_ptr() == base[2:, 1::2].data_ptr()
    window.neg_()
    assert base[2].tolist() == [12, -13, 14, -15, 16, -17]
    del base
    torch.zeros(30, device=DEVICE)
    assert window[0].tolist() == [-13, -15, -17]


def test_tensors_pickled_for_another_process_keep_their_layout():
    base = torch.arange(12.0).view(3, 4)
    ours = base.to(DEVICE)
    view, same, empty, parameter = pickle.loads(
        ForkingPickler.dumps((ours[1:].t(), ours, ours.new_empty(0, 2), torch.nn.Parameter(ours.bfloat16())))
    )
    assert_same((view, same, empty), (base[1:].t(), base, base.new_empty(0, 2)))
    assert view.untyped_storage().data_ptr() == same.untyped_storage().data_ptr()
    assert isinstance(parameter, torch.nn.Parameter) and parameter.requires_grad


def test_data_parallel_moves_the_module_and_its_inputs():
    layer, x = torch.nn.Bilinear(3, 3, 2), torch.randn(5, 3, requires_grad=True)
    expected = layer(x, x)
    (slope,) = torch.autograd.grad(expected.sum(), x)
    actual = torch.nn.DataParallel(layer)(x, input2=x.to(DEVICE))
    assert_same(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), x)[0], slope)


def test_a_memory_fraction_is_a_limit():
    torch.anygpu.empty_cache()
    room = torch.anygpu.memory_reserved() + (64 << 20)
    torch.anygpu.set_per_process_memory_fraction(room / torch.anygpu.get_device_properties().total_memory)
    try:
        torch.empty(16 << 20, dtype=torch.uint8, device=DEVICE)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(room + 1, dtype=torch.uint8, device=DEVICE)
    finally:
        torch.anygpu.set_per_process_memory_fraction(1.0)
    x = torch.empty(room + 1, dtype=torch.uint8, device=DEVICE)
    assert f"{torch.anygpu.memory_allocated(x.device) / 2**20:.1f}" in torch.anygpu.memory_summary()
    with pytest.raises(ValueError, match="Invalid fraction"):
        torch.anygpu.set_per_process_memory_fraction(1.5)


def test_amp_has_the_device_filled_in():
    from torch.anygpu.amp import GradScaler, autocast

    x = torch.ones(2, 2, device=DEVICE)
    with autocast(dtype=torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16
    assert GradScaler(init_scale=8).scale(x.sum()).item() == 32
