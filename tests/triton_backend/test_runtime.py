"""Triton's launches among the device's own, and what goes wrong with them."""

import inspect

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.errors import OutOfResources

import torch_anygpu

needs_to_be_active = pytest.mark.skipif(
    bool(torch.version.cuda and torch.cuda.device_count()), reason="CUDA's driver is Triton's active one"
)


@triton.jit
def add_one(x, out, shift, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + shift + i, tl.load(x + i) + 1)


def place_of(kernel, words):
    lines, first = inspect.getsourcelines(kernel.fn)
    return f"test_runtime.py:{first + next(i for i, line in enumerate(lines) if words in line)}: "


def assert_usable():
    x = torch.zeros(64, device="anygpu")
    add_one[(1,)](x, x, 0, 64)
    assert x.tolist() == [1] * 64


def test_launches_keep_their_order_among_fused_operators():
    x = torch.arange(64.0, device="anygpu")
    y = x * 2
    for _ in range(3):
        add_one[(2,)](y, x, 0, 32)
        y = x * 2
    add_one[(0,)](y, y, 0, 32)
    assert y.tolist() == [16 * i + 14 for i in range(64)]


@triton.jit
def copy_from(x, out, starts, shift):
    i = tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + tl.multiple_of(tl.load(starts), 16) + i))
    tl.store(out + 1024 + i, tl.load(x + tl.multiple_of(shift, 16) + i))


def test_a_false_promise_of_alignment_changes_nothing():
    x, out = torch.arange(2048.0, device="anygpu"), torch.zeros(2048, device="anygpu")
    copy_from[(1,)](x, out, torch.tensor([3], device="anygpu"), 5)
    assert out.tolist() == [*range(3, 1027), *range(5, 1029)]


def test_a_graph_replays_it():
    x, graph = torch.zeros(64, device="anygpu"), torch.anygpu.Graph()
    with torch.anygpu.graph(graph):
        add_one[(1,)](x, x, 0, 64)
        x *= 2
    graph.replay()
    graph.replay()
    assert x.tolist() == [6] * 64


def test_the_profiler_names_it():
    with torch.profiler.profile() as profile:
        assert_usable()
    assert any("add_one" in event.name for event in profile.events())


def test_torch_compile_calls_it():
    def twice_the_next(x):
        out = torch.empty_like(x)
        add_one[(1,)](x, out, 0, 64)
        return out * 2

    x = torch.arange(64.0, device="anygpu")
    compiled = torch.compile(twice_the_next)
    for _ in range(3):
        assert compiled(x).tolist() == [2 * i + 2 for i in range(64)]


@pytest.mark.parametrize("shift", [32, -32, 2**30, 2**40, -(2**40)])
def test_a_stray_store_is_skipped_and_reported(shift):
    x, out, after = (torch.zeros(64, device="anygpu") for _ in range(3))
    add_one[(1,)](x, out, shift, 64)
    with pytest.raises(RuntimeError, match=place_of(add_one, "tl.store") + ".*`add_one`.*outside"):
        torch.anygpu.synchronize()
    assert x.tolist() == after.tolist() == [0] * 64
    assert out.tolist() == [float(0 <= i - shift < 64) for i in range(64)]
    assert_usable()


@pytest.mark.parametrize("size", [0, 7, 16])
def test_a_stray_load_gives_zero(size):
    x, out = torch.ones(size, device="anygpu"), torch.full((1024,), 5.0, device="anygpu")
    add_one[(1,)](x, out, 0, 1024)
    assert out.tolist() == [2] * size + [1] * (1024 - size)


@triton.jit
def uncovered(x, WHICH: tl.constexpr):
    value = tl.load(x)
    if WHICH == "tt.elementwise_inline_asm":
        value = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.int64, True, 1)
    elif WHICH == "tt.print":
        tl.device_print("value", value)
    elif WHICH == "tt.int_to_ptr":
        value = tl.load(value.to(tl.pointer_type(tl.int64)))
    elif WHICH == "__nv_brevll":
        value = libdevice.brev(value)
    else:
        value = tl.atomic_max(x, value)
    tl.store(x, value)


@pytest.mark.parametrize(
    ("operation", "words"),
    [
        ("tt.elementwise_inline_asm", "mov.b32"),
        ("tt.print", "device_print"),
        ("tt.int_to_ptr", "pointer_type"),
        ("__nv_brevll", "libdevice.brev"),
        ("tt.atomic_rmw", "atomic_max"),
    ],
)
def test_what_is_not_covered_is_named_with_its_line(operation, words):
    for _ in range(2):
        with pytest.raises(NotImplementedError, match=f"{place_of(uncovered, words)}.*`{operation}`"):
            uncovered[(1,)](torch.zeros(1, dtype=torch.int64, device="anygpu"), operation)
    assert_usable()


def test_a_tile_that_does_not_fit_is_named_with_its_line():
    x = torch.zeros(2**20, device="anygpu")
    with pytest.raises(OutOfResources, match=r"test_runtime.py:\d+: .*does not fit.*1048576 elements"):
        add_one[(1,)](x, x, 0, 2**20)
    assert_usable()


def test_a_tensor_on_the_cpu_is_refused():
    with pytest.raises(RuntimeError, match=r"`add_one`.*given a tensor on cpu for `out`"):
        add_one[(1,)](torch.zeros(64, device="anygpu"), torch.zeros(64), 0, 64)


def test_a_wrong_grid_and_a_bare_address_are_named():
    x = torch.zeros(64, device="anygpu")
    with pytest.raises(TypeError, match=r"`add_one` needs a grid of integers, not \(1.0, 1, 1\)"):
        add_one[(64 / 64,)](x, x, 0, 64)
    compiled = add_one[(1,)](x, x, 0, 64)
    with pytest.raises(TypeError, match="`add_one` was given int for `x`"):
        compiled[1, 1, 1](x.data_ptr(), x, 0, 64)
    assert x.tolist() == [1] * 64


@triton.jit
def copy_words(x, out, skipped, shift, count):
    i = tl.arange(0, 4)
    source = (x + skipped).to(tl.pointer_type(tl.int32))
    target = (out + shift).to(tl.pointer_type(tl.int32))
    tl.store(target + i, tl.load(source + i, mask=i < count, other=0), mask=i < count)


@pytest.mark.parametrize(("skipped", "shift", "words"), [(2, 4, "source ="), (4, 3, "target =")])
def test_a_misaligned_address_is_reported(skipped, shift, words):
    x = torch.arange(1, 33, dtype=torch.uint8, device="anygpu")
    out = torch.zeros_like(x)
    copy_words[(1,)](x, out, skipped, shift, 0)
    torch.anygpu.synchronize()
    copy_words[(1,)](x, out, skipped, shift, 4)
    with pytest.raises(RuntimeError, match=place_of(copy_words, words) + ".*misaligned"):
        torch.anygpu.synchronize()
    assert out.tolist() == [0] * 32
    copy_words[(1,)](x, out, 4, 8, 4)
    assert out.tolist() == [0] * 8 + list(range(5, 21)) + [0] * 8


@triton.jit(debug=True)
def checked(x):
    tl.device_assert(tl.load(x + tl.arange(0, 64)) >= 0, 'a "negative" number')


def test_assertions():
    x = torch.zeros(64, device="anygpu")
    checked[(1,)](x)
    torch.anygpu.synchronize()
    x[50] = -1
    checked[(1,)](x)
    with pytest.raises(RuntimeError, match=place_of(checked, "tl.device_assert") + '.*a "negative" number'):
        torch.anygpu.synchronize()


@triton.jit
def count(x, trips):
    total = tl.load(x)
    for i in range(trips):
        total = total * 3 % 1009 + i % 2
    tl.store(x, total)


def test_a_long_loop_is_right_or_reported():
    x, expected = torch.ones(1, dtype=torch.int32, device="anygpu"), 1
    for i in range(70_000):
        expected = expected * 3 % 1009 + i % 2
    count[(1,)](x, 70_000)
    try:
        assert x.item() == expected
    except RuntimeError as error:
        assert "lavapipe cut short" in str(error)


def tuned_add_one():
    configs = [triton.Config({"BLOCK": block}) for block in (2**20, 32, 64)]
    return triton.autotune(configs, key=[], restore_value=["out"])(add_one)


def test_autotuning_skips_what_does_not_fit():
    x, tuned = torch.zeros(64, device="anygpu"), tuned_add_one()
    tuned[lambda meta: (triton.cdiv(64, meta["BLOCK"]),)](x, x, 0)
    assert x.tolist() == [1] * 64 and tuned.best_config.kwargs["BLOCK"] in (32, 64)


@triton.jit
def store_stages(out, num_stages: tl.constexpr):
    tl.store(out, num_stages)


@needs_to_be_active
def test_autotuning_times_each_kernel_once():
    def timed(kernel, choices, *arguments):
        configs = [triton.Config(choices, warps, stages) for warps in (1, 2) for stages in (2, 3)]
        tuned = triton.autotune(configs, key=[], do_bench=lambda call, quantiles: [1.0] * 3)(kernel)
        tuned[(1,)](*arguments)
        return [(config.num_warps, config.num_stages) for config in tuned.configs_timings]

    x = torch.zeros(64, device="anygpu")
    assert timed(add_one, {"BLOCK": 64}, x, x, 0) == [(1, 2), (2, 2)]
    assert timed(store_stages, {}, x) == [(1, 2), (1, 3), (2, 2), (2, 3)]


@pytest.mark.filterwarnings("ignore:warmup, rep, and use_cuda_graph")
def test_autotuning_needs_no_cuda_graph():
    configs = [triton.Config({"BLOCK": block}) for block in (32, 64)]
    x, out = torch.zeros(2, 64, device="anygpu")
    tuned = triton.autotune(configs, key=[], use_cuda_graph=True)(add_one)
    tuned[lambda meta: (64 // meta["BLOCK"],)](x, out, 0)
    assert out.tolist() == [1] * 64


@needs_to_be_active
def test_other_gpus_hints_are_taken_and_not_tuned():
    hints = [{"waves_per_eu": 2, "kpack": 2}, {"matrix_instr_nonkdim": 16}, {"grf_mode": "large"}]
    tuned = triton.autotune([triton.Config({"BLOCK": 64} | one) for one in hints], key=[])(add_one)
    x, out = torch.zeros(2, 64, device="anygpu")
    tuned[(1,)](x, out, 0)
    assert out.tolist() == [1] * 64 and len(tuned.prune_configs({})) == 1


@needs_to_be_active
def test_occupancy_can_be_estimated_as_in_tritons_softmax_tutorial():
    gpu = triton.runtime.driver.active.utils.get_device_properties(0)
    x = torch.zeros(64, device="anygpu")
    kernel = add_one.warmup(x, x, 0, BLOCK=64, num_warps=8, grid=(1,))
    kernel._init_handles()
    by_registers = gpu["max_num_regs"] // (kernel.n_regs * gpu["warpSize"] * 8)
    assert (
        gpu["multiprocessor_count"] * min(by_registers, gpu["max_shared_mem"] // kernel.metadata.shared) > 0
    )
    kernel[1, 1, 1](x, x, 0, 64)
    assert x.tolist() == [1] * 64


@triton.jit
def count_up(out, COUNT: tl.constexpr):
    for i in tl.static_range(COUNT):
        tl.store(out + i, i)


def test_any_copy_of_an_unrolled_store_reports():
    out = torch.zeros(3, device="anygpu")
    count_up[(1,)](out, 4)
    with pytest.raises(RuntimeError, match=place_of(count_up, "tl.store") + ".*outside"):
        torch.anygpu.synchronize()
    assert out.tolist() == [0, 1, 2]


def test_another_gpus_driver_keeps_its_own_tensors(monkeypatch):
    class Other:
        def get_current_device(self):
            raise LookupError("the other driver was asked")

    x, tuned = torch.zeros(64, device="anygpu"), tuned_add_one()
    monkeypatch.setattr(triton.runtime.driver, "_active", other := Other())
    kernel = triton.jit(add_one.fn)
    kernel[(1,)](x=x, out=x, shift=0, BLOCK=64)
    tuned[lambda meta: (triton.cdiv(64, meta["BLOCK"]),)](x, x, 0)
    assert x.tolist() == [2] * 64
    assert triton.runtime.driver.active is other and 0 not in kernel.device_caches and not tuned.cache
    with pytest.raises(LookupError, match="the other driver"):
        kernel[(1,)](x.cpu(), x.cpu(), 0, 64)


def test_triton_is_not_imported_unasked(run_python):
    work = "torch_anygpu.enable(); torch.ones(2, device='anygpu').sum().item()"
    code = f"import sys, torch, torch_anygpu; {work}; print('triton' in sys.modules)"
    assert run_python("-c", code).stdout == "False\n"


def test_triton_imports_no_pytorch_for_our_sake(run_python):
    code = "import sys, triton; print('anygpu' in triton.backends.backends, 'torch' in sys.modules)"
    assert run_python("-c", code).stdout == "True False\n"


@needs_to_be_active
def test_inductor_is_not_told_that_it_can_write_triton():
    from torch.utils._triton import has_triton, has_triton_package

    assert triton.runtime.driver.active.get_active_torch_device() == torch.device("anygpu", 0)
    assert has_triton_package() and has_triton() == torch.cuda.is_available()


def test_the_example(run_python):
    assert "on anygpu" in run_python("examples/triton_softmax.py", "anygpu").stdout
    assert "on cuda" in run_python("-m", "torch_anygpu", "run", "examples/triton_softmax.py").stdout


def test_an_export_is_refused(tmp_path):
    def step(x):
        out = torch.empty_like(x)
        add_one[(1,)](x, out, 0, 64)
        return out

    with pytest.raises(NotImplementedError, match="`add_one` cannot be exported"):
        torch_anygpu.export_web(step, (torch.zeros(64, device="anygpu"),), tmp_path / "page")
    assert_usable()
