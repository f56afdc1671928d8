import gc
import os
import shutil
import threading

import pytest
import torch
from parity import DEVICE
from systems import hides_drivers, needs_fork

anygpu = torch.anygpu


def counted(name, action):
    before = anygpu.stats()[name]
    action()
    return anygpu.stats()[name] - before


def test_the_device_is_the_accelerator():
    assert anygpu.is_available() and torch.accelerator.is_available()
    assert torch.accelerator.current_accelerator().type == DEVICE
    assert torch.accelerator.device_count() == anygpu.device_count() > 0
    assert torch.ones(1).anygpu().device == torch.device(DEVICE, anygpu.current_device())
    properties = anygpu.get_device_properties("anygpu:0")
    assert properties.name == anygpu.get_device_name() != ""
    free, total = anygpu.mem_get_info()
    # A GPU's budget moves between two questions, as other programs run.
    assert (
        0 < free <= total == pytest.approx(properties.total_memory, rel=0 if properties.is_software else 0.02)
    )


def test_a_missing_device_is_named():
    with pytest.raises(RuntimeError, match="no device anygpu:15"):
        torch.ones(1, device="anygpu:15")
    assert torch.ones(1, device=DEVICE).item() == 1


@pytest.mark.parametrize(
    "operation", [torch.add, torch.mm, lambda a, b: torch.cat([a, b]), lambda a, b: torch.mm(b, a)]
)
def test_mixing_devices_is_an_error(operation):
    with pytest.raises(RuntimeError, match="same device"):
        operation(torch.ones(2, 2, device=DEVICE), torch.ones(2, 2))


def test_new_sizes_and_scalars_compile_nothing():
    def work(size):
        x = torch.ones(size, 7, device=DEVICE)
        return (x * (1 / size)).exp().softmax(1).sum()

    work(5)
    assert counted("compiles", lambda: [work(size) for size in (2, 6, 31, 64, 100)]) == 0


def test_only_conflicting_launches_get_barriers():
    def increment(x):
        anygpu.stats()  # launches what is held back, so that nothing fuses
        x.add_(1)

    xs = [torch.ones(100, device=DEVICE) for _ in range(20)]
    increment(xs[-1])
    assert counted("barriers", lambda: [increment(x) for x in xs[:-1]]) == 0
    assert counted("barriers", lambda: [increment(xs[0]) for _ in range(9)]) == 9
    assert counted("launches", lambda: xs.append(xs[0][1::2].neg())) == 1


def test_memory_figures_follow_tensors():
    gc.collect()
    anygpu.empty_cache()
    anygpu.reset_peak_memory_stats()
    allocated, reserved, size = anygpu.memory_allocated(), anygpu.memory_reserved(), 64 << 20
    x = torch.empty(size, dtype=torch.uint8, device=DEVICE)
    assert anygpu.memory_allocated() == allocated + size
    del x
    assert (anygpu.memory_allocated(), anygpu.max_memory_allocated()) == (allocated, allocated + size)
    assert anygpu.memory_reserved() == reserved + size
    anygpu.empty_cache()
    assert anygpu.memory_reserved() == reserved


def test_a_growing_tensor_gives_back_what_it_outgrows(run_python):
    code = """
import torch, torch_anygpu
torch_anygpu.enable()
for mebibytes in range(10, 200, 2):
    x = torch.empty(mebibytes << 18, device="anygpu")
print(torch.anygpu.max_memory_reserved() / torch.anygpu.max_memory_allocated())
"""
    assert float(run_python("-c", code).stdout) < 2


def test_the_accelerator_waits_for_work_however_a_tensor_was_made(run_python):
    code = """
import pytest, torch, torch_anygpu
torch_anygpu.enable()
x = torch.ops.aten.arange(3, device=torch.device("anygpu"))
x // x
pytest.raises(RuntimeError, torch.accelerator.synchronize).match("ZeroDivisionError")
"""
    run_python("-c", code)


@pytest.mark.parametrize("word", ["0", "false", "No", " OFF ", "", "1", "True", "yes", "on", "maybe"])
def test_switches_take_the_usual_spellings(monkeypatch, recwarn, word):
    matrix = torch.eye(2, device=DEVICE)
    monkeypatch.setenv("ANYGPU_STRICT", word)
    if word in ("0", "false", "No", " OFF ", ""):
        assert counted("fallbacks", lambda: torch.linalg.eig(matrix)) == 1
    else:
        with pytest.raises(
            Exception, match="ANYGPU_STRICT " + ("is 'maybe'" if word == "maybe" else "forbids")
        ):
            torch.linalg.eig(matrix)


def test_an_oversized_tensor_is_refused_and_work_goes_on():
    with pytest.raises(torch.OutOfMemoryError, match="at most"):
        torch.empty(anygpu.get_device_properties().max_tensor_bytes + 1, dtype=torch.uint8, device=DEVICE)
    assert torch.ones(3, device=DEVICE).sum().item() == 3


def test_events_order_and_time_work():
    start, end = anygpu.Event(enable_timing=True), anygpu.Event(enable_timing=True, blocking=True)
    plain = anygpu.Event()
    start.record()
    with anygpu.stream(anygpu.Stream()):
        assert anygpu.current_stream() != anygpu.default_stream()
        torch.ones(1 << 20, device=DEVICE).exp()
        plain.record()
    end.record()
    end.synchronize()
    assert plain.query() and anygpu.current_stream().query()
    assert start.elapsed_time(end) > 0


def test_pinned_and_non_blocking_copies():
    source = torch.arange(5000.0).pin_memory()
    assert source.is_pinned() and source[7:].is_pinned() and not torch.ones(3).is_pinned()
    result = (source[8:].to(DEVICE, non_blocking=True) * 2).to("cpu", non_blocking=True)
    anygpu.synchronize()
    assert result.is_pinned() and torch.equal(result, source[8:] * 2)


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: x.T, lambda x: x[3:, ::2], lambda x: x[5].expand(2, -1)]
)
def test_an_upload_waits_for_the_download_that_fills_its_source(form, blocks):
    pairs = [(torch.float32, torch.bfloat16), (torch.float8_e4m3fn, torch.half), (torch.float64, torch.int32)]
    for stored, computed in [*pairs, (torch.float32, torch.float32)]:
        weight = torch.randint(1, 9, (70, 50)).to(stored)
        offloaded = weight.to(DEVICE).clone().to("cpu", non_blocking=True)
        uploaded = form(offloaded).to(DEVICE, computed, non_blocking=not blocks)
        assert torch.equal(uploaded.cpu(), form(weight).to(computed))


@pytest.mark.parametrize("pinned", [False, True])
def test_the_source_of_an_upload_may_be_freed_at_once(pinned):
    uploads = [
        torch.full((257,), float(i), pin_memory=pinned).to(DEVICE, non_blocking=True) for i in range(50)
    ]
    assert torch.stack(uploads).mean(1).tolist() == list(range(50))


def test_transfers_larger_than_a_staging_block():
    x = torch.arange(9_000_001, dtype=torch.int32)
    assert torch.equal(x.to(DEVICE).cpu(), x)


def test_threads_share_the_device():
    results = {}

    def work(index):
        x = torch.full((300,), float(index), device=DEVICE, requires_grad=True)
        for _ in range(30):
            (x * x).sum().backward()
        results[index] = x.grad.mean().item()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {index: 60 * index for index in range(6)}


def test_many_axes_that_cannot_merge():
    x = torch.arange(3.0**10).view([3] * 10)
    corner, backwards = (slice(2),) * 10, list(range(9, -1, -1))
    operation = lambda x: torch.addcmul(x[corner], x[corner].permute(backwards), x.permute(backwards)[corner])  # noqa: E731
    assert torch.equal(operation(x.to(DEVICE) % 7).cpu(), operation(x % 7))


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="reads Linux's list of loaded libraries")
def test_enabling_and_seeding_do_not_start_vulkan(run_python):
    code = """
import torch, torch_anygpu
torch_anygpu.enable(), torch_anygpu.enable(), torch.manual_seed(3)
assert torch.anygpu.initial_seed() == 3 and torch.anygpu.stats()["launches"] == 0
print("libvulkan" in open("/proc/self/maps").read())
torch.ones(1, device="anygpu")
print("libvulkan" in open("/proc/self/maps").read())
"""
    assert run_python("-c", code).stdout.split() == ["False", "True"]


@pytest.mark.parametrize("imports", ["torch", "torch_anygpu, torch"])
def test_import_torch_enables_the_device_unless_cuda_is_usable(run_python, imports):
    assert (
        run_python(
            "-c", f"import {imports}; print(hasattr(torch, 'anygpu') != torch.cuda.is_available())"
        ).stdout
        == "True\n"
    )


@hides_drivers
def test_without_a_driver_the_cpu_still_works(run_python):
    code = """
import torch, torch_anygpu
torch_anygpu.enable()
assert not torch.anygpu.is_available() and torch.anygpu.device_count() == 0
model = torch.nn.Linear(2, 1)
model(torch.ones(2)).backward()
torch.optim.Adam(model.parameters()).step()
try:
    model.to("anygpu")
except RuntimeError as error:
    print(error)
"""
    assert "found no GPU" in run_python("-c", code, VK_DRIVER_FILES="none.json").stdout


def test_a_software_driver_is_announced_once(run_python):
    code = "import torch, torch_anygpu; torch_anygpu.enable(); torch.ones(1, device='anygpu').neg().cpu()"
    assert (
        run_python("-c", code).stderr.count("no GPU was found") == anygpu.get_device_properties(0).is_software
    )


@needs_fork
def test_a_forked_child_gets_a_clear_error(run_python):
    code = """
import os, torch, torch_anygpu
torch_anygpu.enable()
x = torch.ones(2, device="anygpu")
if os.fork() == 0:
    try:
        x + 1
    except RuntimeError as error:
        print(error, flush=True)
    del x
    os._exit(0)
assert os.wait()[1] == 0 and x.sum().item() == 2
"""
    assert "'spawn'" in run_python("-c", code).stdout


def test_kernels_are_cached_on_disk_and_damage_is_a_miss(run_python, tmp_path):
    code = """
import torch, torch_anygpu
torch_anygpu.enable()
assert torch.ones(9, device="anygpu").sum().item() == 9
print(torch.anygpu.stats()["disk_cache_hits"] / torch.anygpu.stats()["compiles"])
"""
    cache = tmp_path / "cache"

    def share_from_disk():
        return float(run_python("-c", code, ANYGPU_CACHE_DIR=str(cache)).stdout)

    assert [share_from_disk(), share_from_disk()] == [0, 1]
    for file in cache.iterdir():
        file.write_bytes(file.read_bytes()[:-3])
    assert share_from_disk() == 0
    shutil.rmtree(cache)
    cache.write_text("a file, so nothing can be stored under it")
    assert share_from_disk() == 0


def test_each_kernel_is_dumped_as_text(run_python, tmp_path):
    code = """
import torch, torch_anygpu
torch_anygpu.enable()
for rows in 3, 5:
    torch.layer_norm(torch.empty(rows, 64, device="anygpu"), [64]).cpu()
print(torch.anygpu.stats()["compiles"])
"""
    compiles = int(run_python("-c", code, ANYGPU_DUMP=str(tmp_path / "new folder")).stdout)
    assert len(list(tmp_path.glob("new folder/*.txt"))) == compiles
    text = next(tmp_path.glob("new folder/rows-*.txt")).read_text()
    assert text.startswith("// 256 threads") and "inverseSqrt(" in text and "\nloop {\n  " in text

    (tmp_path / "file").touch()
    done = run_python("-c", code, status=1, ANYGPU_DUMP=str(tmp_path / "file"))
    assert "ANYGPU_DUMP names" in done.stderr


def test_an_unknown_feature_is_named(run_python):
    code = """
import torch, torch_anygpu, pytest
torch_anygpu.enable()
print(pytest.raises(Exception, torch.ones, 1, device="anygpu").value)
"""
    assert "unknown feature 'int46'" in run_python("-c", code, ANYGPU_DISABLE="subgroups, int46").stdout
