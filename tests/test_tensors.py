"""Creation, copies, casts, views and files."""

import io
import itertools

import pytest
import torch
from parity import DEVICE, DTYPES, FLOATS, ROUNDS, Sampler, assert_same, check, check_error, twin, whole

EXACT = {"rtol": 0, "atol": 0}


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("source", DTYPES)
def test_casts_between_random_layouts(source):
    sampler = Sampler(str(source))
    for target in [source, *sampler.choices(DTYPES, k=5 * ROUNDS)]:
        shape = sampler.shape()
        x = sampler.tensor(sampler.broadcastable(shape), source, specials=target in FLOATS)
        check(torch.Tensor.copy_, sampler.tensor(shape, target, writable=True), x, **EXACT)


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("upwards", [True, False])
def test_transfers_between_random_layouts(upwards):
    sampler = Sampler(str(upwards))
    for _ in range(40 * ROUNDS):
        shape, dtypes = (
            sampler.shape(),
            sampler.choices([torch.uint8, torch.float32, torch.float32, torch.complex64], k=2),
        )
        source, target = (
            sampler.tensor(sampler.broadcastable(shape), dtypes[0]),
            sampler.tensor(shape, dtypes[1], writable=True),
        )
        actual = twin(target, DEVICE if upwards else "cpu").copy_(twin(source, "cpu" if upwards else DEVICE))
        assert_same(whole(actual).to(DEVICE), whole(target.copy_(source)), **EXACT)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_and_every_tie_between_two(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    check(torch.Tensor.float, every, **EXACT)
    ties = ((every[:-1].double() + every[1:].double()) / 2).float()
    near = torch.cat(
        [ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), torch.tensor([65519.0, 65520.0, 3.4e38])]
    )
    check(lambda x: x.to(dtype), near, **EXACT)


def test_wide_casts_round_once_and_keep_subnormals():
    bits = torch.randint(-(2**63), 2**63 - 1, (4000,), generator=torch.Generator().manual_seed(0))
    integers = torch.cat(
        [bits >> torch.arange(4000) % 63, torch.tensor([2**62 + 2**38 + 1, 2**62 + 2**38, -(2**63)])]
    )
    check(
        lambda x: (x.float(), x.double(), (x // 2).float().long(), (x // 2).double().long()),
        integers,
        **EXACT,
    )
    check(
        lambda x: (x.float(), x.float().double()),
        torch.tensor([1e-40, -3e-45, 1.1e-38, 1e-60, 1e300], dtype=torch.float64),
        **EXACT,
    )


def test_conjugate_and_negative_views():
    z = torch.tensor([[1 + 2j, 3 - 4j], [5j, -6]])
    check(lambda z: (z.conj().clone(), z.conj().imag.clone(), z.conj() * z, z.conj().t().contiguous()), z)
    check(lambda a, b: a.conj().copy_(b), z, z * 2)
    assert torch.equal(z.to(DEVICE).conj().cpu(), z.conj())
    assert torch.equal(z.conj().to(DEVICE).cpu(), z.conj())
    assert z.to(DEVICE).conj()[0, 0].item() == 1 - 2j


def test_overlap_and_shape_errors_are_the_cpus():
    x = torch.arange(10.0)
    check_error(lambda x: x[1:].copy_(x[:-1]), x)
    check_error(lambda x: x[1:].add_(x[:-1]), x)
    check_error(lambda x: x[:1].expand(5).copy_(x[5:]), x)
    check_error(lambda x: x[:2].copy_(x.view(5, 2)), x)
    check(lambda x: x.copy_(x), x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_fill_cat_flip_and_triangles(dtype):
    sampler = Sampler(str(dtype))
    for _ in range(ROUNDS):
        shape = sampler.shape(2)
        x, y = (
            sampler.tensor(shape, dtype, writable=True),
            sampler.tensor(shape, sampler.choice([dtype, torch.int8])),
        )
        dim = sampler.randrange(len(shape))
        check(
            lambda x, y, dim=dim: (torch.cat([x, y, x], dim), x.flip(dim), x.tril(1), x.triu(-1)),
            x,
            y,
            **EXACT,
        )
        check(lambda x: x.fill_(3), x)
        check(lambda x: x[:1].zero_(), x)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, *FLOATS[2:]])
def test_factories(dtype):
    for make in (
        lambda **options: torch.arange(-7, 900, 3, **options),
        lambda **options: torch.arange(0, **options),
        lambda **options: torch.linspace(-3, 40, 101, **options),
        lambda **options: torch.eye(4, 7, **options),
        lambda **options: torch.full((2, 3), 5, **options),
        lambda **options: torch.tensor([[1, 2], [3, 4]], **options),
    ):
        assert_same(make(dtype=dtype, device=DEVICE), make(dtype=dtype))


def test_resizing_keeps_the_elements():
    x = torch.arange(6.0, device=DEVICE)
    assert x.resize_(1000)[:6].tolist() == list(range(6))
    out = torch.empty(0, device=DEVICE)
    image = torch.ones(2, 3, 4, 5, device=DEVICE).contiguous(memory_format=torch.channels_last)
    assert torch.cat([image, image], out=out).is_contiguous(memory_format=torch.channels_last)


def test_a_view_beyond_its_storage_is_refused():
    x = torch.ones(100, device=DEVICE)
    x.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="beyond its storage"):
        x + 1


def test_a_lazy_clone_can_be_written():
    x = torch.ones(5, device=DEVICE)
    clone = x._lazy_clone().add_(1)
    assert (x.tolist(), clone.tolist()) == ([1] * 5, [2] * 5)


def test_printing():
    for x in (
        torch.tensor([[1.5, float("nan")], [-2e5, 0]]),
        torch.arange(2000),
        torch.tensor(1j),
        torch.tensor([True]),
    ):
        numbers = ["".join(repr(t).split()) for t in (x.to(DEVICE), x)]
        assert numbers[0].replace(",device='anygpu:0'", "") == numbers[1]


@pytest.mark.parametrize(
    ("saved_on", "loaded_on"), list(itertools.product(["cpu", DEVICE], [None, "cpu", DEVICE]))
)
def test_save_and_load_keep_views_and_sharing(saved_on, loaded_on):
    base = torch.arange(12.0, device=saved_on).view(3, 4)
    file = io.BytesIO()
    torch.save({"base": base, "view": base.t()[1:], "half": base.half(), "empty": base[:0].clone()}, file)
    file.seek(0)
    loaded = torch.load(file, map_location=loaded_on)
    assert {t.device.type for t in loaded.values()} == {loaded_on or saved_on}
    loaded["base"].neg_()
    assert loaded["view"].tolist() == (-base).t()[1:].tolist()
    assert loaded["half"].tolist() == base.tolist()


def test_moving_a_module_keeps_its_weights_tied():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    for device in (DEVICE, "cpu"):
        model.to(device)
        assert model[1].weight is model[0].weight
        assert model[0].weight.device.type == device


@pytest.mark.parametrize("dtype", [*DTYPES, torch.uint16, torch.float8_e5m2], ids=str)
def test_deterministic_mode_fills_new_memory(dtype, monkeypatch):
    def allocate(device):
        x = torch.ones(2, 3).to(device, dtype)
        made = [
            torch.empty(5, dtype=dtype, device=device),
            torch.empty_strided((2, 3), (1, 2), dtype=dtype, device=device),
            torch.empty_permuted((2, 3), (1, 0), dtype=dtype, device=device),
            torch.empty_like(x.T),
            x.new_empty(4),
            x.clone().resize_(11),
            x.new_empty(0).resize_as_(x),
        ]
        return [tensor.to(torch.complex128) for tensor in made]

    torch.use_deterministic_algorithms(True)
    try:
        assert_same(allocate(DEVICE), allocate("cpu"), **EXACT)
        monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
        before = torch.anygpu.stats()["launches"]
        kept = torch.empty(5, dtype=dtype, device=DEVICE).new_empty(0).resize_(9)
        assert (torch.anygpu.stats()["launches"], len(kept)) == (before, 9)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float64])
def test_a_negated_view_is_cast_before_it_is_negated(dtype):
    x = torch.arange(4).to(dtype)
    check(lambda x, to: to.copy_(torch._neg_view(x)), x, torch.zeros(4))
    with pytest.raises(NotImplementedError):
        torch.zeros(4, dtype=torch.bool, device=DEVICE).copy_(torch._neg_view(x.to(DEVICE)))
