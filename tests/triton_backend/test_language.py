"""Each part of Triton's language, against PyTorch on the CPU."""

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

pytestmark = pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")
SPECIALS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 100.0, -200.0, float("inf"), float("-inf"), float("nan")]


def launch(kernel, grid, *arguments, **options):
    """Runs on copies of the tensors, and returns those."""
    moved = [one.to("anygpu") if isinstance(one, torch.Tensor) else one for one in arguments]
    kernel[grid](*moved, **options)
    return [one.cpu() for one in moved if isinstance(one, torch.Tensor)]


def assert_equal(ours, expected):
    assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def copy(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n - 16, other=1.0), mask=i < n)


@pytest.mark.parametrize("n", [1001, 2000])
@pytest.mark.parametrize(
    ("source", "result"),
    [
        (torch.float32, torch.bfloat16),
        (torch.float16, torch.float64),
        (torch.bool, torch.int64),
        (torch.uint8, torch.float16),
        (torch.float32, torch.int8),
        (torch.float32, torch.float8_e4m3fn),
        (torch.float8_e5m2, torch.float32),
    ],
)
def test_masked_copies_convert(source, result, n):
    x = (torch.randn(2048) * 20).to(torch.int32 if source == torch.uint8 else torch.float32).to(source)
    _, out = launch(copy, (2,), x, torch.zeros(2048).to(result), n, 1024)
    expected = torch.cat([x[: n - 16].to(result).double(), torch.ones(16), torch.zeros(2048 - n)])
    assert_equal(out.double(), expected)


@triton.jit
def float_functions(x, y, out, N: tl.constexpr):
    i = tl.arange(0, N)
    a, b = tl.load(x + i), tl.load(y + i)
    results = (
        a / b, a % b, tl.exp(a), tl.exp2(a), tl.log(a), tl.sqrt(a), tl.rsqrt(a), tl.sin(a), tl.erf(a),
        tl.sigmoid(a), tl.floor(a), tl.maximum(a, b), tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL),
        tl.where(a != b, 1.0, 0.0), tl.where(a >= b, 1.0, 0.0), tl.div_rn(a, b), tl.fma(a, b, a),
        libdevice.tanh(a), libdevice.log1p(a), libdevice.expm1(a), libdevice.pow(a, b), libdevice.atan2(a, b),
        libdevice.rint(a), libdevice.isnan(a).to(tl.float32), libdevice.lgamma(a),
    )  # fmt: skip
    for k in tl.static_range(len(results)):
        tl.store(out + k * N + i, results[k])


def test_float_functions():
    pairs = torch.cartesian_prod(torch.tensor(SPECIALS), torch.tensor(SPECIALS))
    a, b = torch.cat([pairs, torch.randn(256 - len(pairs), 2) * 3]).T.contiguous()
    expected = [a / b, a.fmod(b), a.exp(), a.exp2(), a.log(), a.sqrt(), a.rsqrt(), a.sin(), a.erf()]
    expected += [a.sigmoid(), a.floor(), a.fmax(b), a.minimum(b), a != b, a >= b, a / b, a * b + a]
    expected += [a.tanh(), a.log1p(), a.expm1(), a.pow(b), a.atan2(b), a.round(), a.isnan(), a.lgamma()]
    *_, out = launch(float_functions, (1,), a, b, torch.empty(len(expected), 256), 256, num_warps=8)
    assert_close(out, torch.stack(expected), rtol=1e-5, atol=2e-6, equal_nan=True)


@triton.jit
def narrow_arithmetic(x, y, out):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    a, b = tl.load(x + i), tl.load(y + i)
    tl.store(out + i, (a * b - a) + b)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_step_of_narrow_floats_rounds_to_even(dtype):
    specials = torch.tensor([*SPECIALS, torch.finfo(dtype).max, 1 - torch.finfo(dtype).eps / 2])
    pairs = torch.cartesian_prod(specials, specials)
    a, b = torch.cat([pairs, torch.randn(8192 - len(pairs), 2)]).to(dtype).T.contiguous()
    assert_equal(launch(narrow_arithmetic, (8,), a, b, torch.empty_like(a))[2], (a * b - a) + b)


@triton.jit
def integer_functions(x, y, out, N: tl.constexpr):
    i = tl.arange(0, N)
    a, b = tl.load(x + i), tl.load(y + i)
    results = (a + b, a * b, a // b, a % b, a >> (b & 7), a << (b & 7), tl.minimum(a, b), a < b, ~a | b)
    for k in tl.static_range(len(results)):
        tl.store(out + k * N + i, results[k].to(a.dtype))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
def test_integers_wrap_and_truncate(dtype):
    a, b = torch.randint(torch.iinfo(dtype).min + 1, torch.iinfo(dtype).max, (2, 64), dtype=dtype)
    b = b // 16 | 1
    expected = [a + b, a * b, a.div(b, rounding_mode="trunc"), a.fmod(b), a >> (b & 7), a << (b & 7)]
    expected += [a.minimum(b), a < b, ~a | b]
    *_, out = launch(integer_functions, (1,), a, b, torch.empty(len(expected), 64, dtype=dtype), 64)
    assert_equal(out, torch.stack(expected))


@triton.jit
def product(a, b, out, m, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TURNED: tl.constexpr):
    rows, columns = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    depth = tl.arange(0, K)
    a += (rows % m)[:, None] * k + depth[None, :]
    b += (
        depth[:, None] + (columns % n)[None, :] * k if TURNED else depth[:, None] * n + (columns % n)[None, :]
    )
    sums = tl.zeros((M, N), out.dtype.element_ty)
    for done in range(0, k, K):
        left = tl.load(a, mask=depth[None, :] < k - done, other=0)
        right = tl.load(b, mask=depth[:, None] < k - done, other=0)
        sums = tl.dot(left, right, sums, out_dtype=sums.dtype)
        a += K
        b += K if TURNED else K * n
    tl.store(out + rows[:, None] * n + columns[None, :], sums, (rows[:, None] < m) & (columns[None, :] < n))


@pytest.mark.parametrize(
    ("dtype", "summed_in", "block", "turned"),
    [
        (torch.float16, torch.float32, (64, 128, 32), False),
        (torch.float16, torch.float32, (32, 16, 16), True),
        (torch.bfloat16, torch.float32, (32, 32, 32), False),
        (torch.float32, torch.float32, (64, 64, 128), True),
        (torch.float64, torch.float64, (16, 16, 16), False),
        (torch.int8, torch.int32, (32, 32, 32), False),
    ],
)
def test_products(dtype, summed_in, block, turned):
    m, n, k = 70, 144, 176
    a, b = torch.randint(-9, 10, (m, k)).to(dtype), torch.randint(-9, 10, (k, n)).to(dtype)
    grid = triton.cdiv(m, block[0]), triton.cdiv(n, block[1])
    out = torch.zeros(m, n, dtype=summed_in)
    *_, out = launch(product, grid, a, b.T.contiguous() if turned else b, out, m, n, k, *block, turned)
    assert_equal(out.double(), a.double() @ b.double())


@triton.jit
def batched_product(a, b, out):
    i = tl.arange(0, 512).reshape(2, 16, 16)
    tl.store(out + i, tl.dot(tl.load(a + i), tl.load(b + i).permute(0, 2, 1), tl.load(out + i)))


def test_batched_products():
    a, b, c = torch.randn(3, 2, 16, 16)
    assert_close(launch(batched_product, (1,), a, b, c)[2], a @ b.mT + c)


@triton.jit
def large_tiles(x, scales, turned, sums, products, N: tl.constexpr):
    i, j = tl.arange(0, N)[:, None], tl.arange(0, N)[None, :]
    tile = tl.load(x + i * N + j) * tl.load(scales + i) + tl.load(scales + j)
    tl.store(turned + i * N + j, tile.T)
    tl.store(sums + j, tl.sum(tile, 0, keep_dims=True))
    narrow = tl.reshape(tile, (N // 4, 4 * N)).to(tl.float16)
    k = tl.arange(0, N // 4)
    tl.store(products + k[:, None] * (N // 4) + k[None, :], tl.dot(narrow, narrow.T))


def test_tiles_that_pass_through_shared_memory_in_pieces():
    x, scales = torch.randint(-3, 4, (128, 128)).float(), torch.randint(-3, 4, (128,)).float()
    outputs = torch.empty(128, 128), torch.empty(128), torch.empty(32, 32)
    _, _, turned, sums, products = launch(large_tiles, (1,), x, scales, *outputs, 128)
    tile = x * scales[:, None] + scales
    assert_equal(turned, tile.T)
    assert_equal(sums, tile.sum(0))
    assert_equal(products, tile.view(32, 512) @ tile.view(32, 512).T)


@triton.jit
def narrowing(x, out, bits):
    i = tl.arange(0, 64)
    value = tl.load(x + i)
    tl.store(out + i, value.to(tl.bfloat16, fp_downcast_rounding="rtz"))
    words = value.to(tl.int32, bitcast=True)
    tl.store(bits + i, libdevice.popc(words) + 100 * libdevice.clz(words))


def test_cutting_off_and_counting_bits():
    x = torch.randn(64)
    _, out, bits = launch(narrowing, (1,), x, torch.empty(64), torch.empty(64, dtype=torch.int32))
    words = x.view(torch.int32)
    assert_equal(out, (words & -65536).view(torch.float32))
    unsigned = [word % 2**32 for word in words.tolist()]
    assert bits.tolist() == [word.bit_count() + 100 * (32 - word.bit_length()) for word in unsigned]


@triton.jit
def compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def further_from_zero(a, b):
    if tl.abs(a) > tl.abs(b):
        b = a
    return b


@triton.jit
def folds(x, y, scanned, reduced, ordered, counts, REVERSE: tl.constexpr):
    i = tl.arange(0, 1024).reshape(4, 256)
    a, b = tl.load(x + i), tl.load(y + i)
    tl.store(scanned + i, tl.associative_scan((a, b), 1, compose, reverse=REVERSE)[1])
    tl.store(reduced + tl.arange(0, 4), tl.reduce(b, 1, further_from_zero))
    tl.store(ordered + tl.arange(0, 32), tl.sort(tl.load(y + tl.arange(0, 32)), descending=REVERSE))
    tl.store(counts + tl.arange(0, 4), tl.histogram(tl.ravel(tl.abs(b) * 2).to(tl.int32), 4))


@pytest.mark.parametrize("reverse", [False, True])
def test_folds_take_any_function(reverse):
    a, b, counts = torch.rand(4, 256), torch.randn(4, 256), torch.empty(4, dtype=torch.int32)
    outputs = torch.empty(4, 256), torch.empty(4), torch.empty(32), counts
    _, _, scanned, reduced, ordered, counts = launch(folds, (1,), a, b, *outputs, reverse)
    state, expected = torch.zeros(4), torch.empty(4, 256)
    for i in reversed(range(256)) if reverse else range(256):
        expected[:, i] = state = state * a[:, i] + b[:, i]
    assert_close(scanned, expected)
    assert_equal(reduced, b[range(4), b.abs().argmax(1)])
    assert_equal(ordered, b[0, :32].sort(descending=reverse).values)
    assert counts.tolist() == (b.abs() * 2).int().flatten().bincount()[:4].tolist()


@triton.jit(noinline=True)
def steps_to_one(n):
    if n <= 0:
        return -1
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@triton.jit
def jumps(evens, odds):
    n = tl.program_id(0) + tl.num_programs(0) * (tl.program_id(1) + tl.num_programs(1) * tl.program_id(2))
    if n > 5:  # noqa: SIM102
        if n % 5 == 0:
            return
    total = 0
    for i in range(n, n - 2, -1):
        total += steps_to_one(i)
    tl.store(tl.where(n % 2 == 0, evens, odds) + n // 2, total)


def test_loops_calls_and_early_returns():
    def steps(n):
        return -1 if n <= 0 else 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    evens, odds = launch(jumps, (4, 3, 2), *torch.full((2, 12), 99, dtype=torch.int32))
    expected = [99 if n > 5 and n % 5 == 0 else steps(n) + steps(n - 1) for n in range(24)]
    assert (evens.tolist(), odds.tolist()) == (expected[::2], expected[1::2])


@triton.jit
def wrapped(x, out, shift, n):
    i = tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + 64 + (i - shift) % n))


def test_remainders_of_negative_offsets():
    x = torch.randn(128)
    _, out = launch(wrapped, (1,), x, torch.empty(1024), 512, 48, num_warps=1)
    assert_equal(out, x[64 + (torch.arange(1024) - 512).fmod(48)])


@triton.jit
def by_blocks(x, out, m, n):
    source = tl.make_block_ptr(x, (m, n), (n, 1), (0, 0), (16, 32), (1, 0))
    result = tl.make_block_ptr(out, (n, m), (m, 1), (0, 0), (32, 16), (1, 0))
    for _ in range(0, m, 16):
        block = tl.load(source, boundary_check=(0, 1), padding_option="zero")
        tl.store(result, block.T, boundary_check=(0, 1))
        source, result = tl.advance(source, (16, 0)), tl.advance(result, (0, 16))


@triton.jit
def by_descriptors(source, outputs):
    out, m, n = outputs[0], outputs[1][0], outputs[1][1]
    result = tl.make_tensor_descriptor(out, [n, m], [m, 1], [32, 16])
    for row in range(0, m, 16):
        result.store([0, row], source.load([row, 0]).T)


def test_block_pointers_descriptors_and_tuples():
    x = torch.randn(40, 20)
    assert_equal(launch(by_blocks, (1,), x, torch.empty(20, 40), 40, 20)[1], x.T)
    out = torch.empty(20, 40, device="anygpu")
    by_descriptors[(1,)](TensorDescriptor.from_tensor(x.to("anygpu"), [16, 32]), (out, (40, 20)))
    assert_equal(out.cpu(), x.T)


@triton.jit
def scatter(x, bins, sums, highest):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    values, places = tl.load(x + i), tl.load(bins + i)
    tl.atomic_add(sums + places, values, mask=i % 3 != 0)
    if highest is not None:
        tl.atomic_max(highest + places, values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32, torch.int64])
def test_atomics(dtype):
    x, bins = torch.randint(-20, 9, (256,)).to(dtype), torch.randint(16, (256,))
    lowest = torch.full((16,), -99, dtype=dtype) if dtype.itemsize == 4 else None
    _, _, sums, *highest = launch(scatter, (4,), x, bins, torch.zeros(16, dtype=dtype), lowest)
    assert_equal(sums, torch.zeros(16, dtype=dtype).index_add(0, bins, x * (torch.arange(256) % 3 != 0)))
    if highest:
        assert_equal(highest[0], lowest.scatter_reduce(0, bins, x, "amax"))


@triton.jit
def locked(lock, tickets, total, counter):
    i = tl.arange(0, 256)
    tl.store(tickets + tl.atomic_add(counter, 1) * 256 + i, i)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + i, tl.load(total + 255 - i) + tl.program_id(0))
    tl.atomic_xchg(lock, 0)


def test_a_lock_and_a_counter():
    zeros = [torch.zeros(shape, dtype=torch.int32) for shape in (1, (8, 256), 256, 1)]
    lock, tickets, total, counter = launch(locked, (8,), *zeros)
    assert (lock.item(), counter.item(), total.tolist()) == (0, 8, [28] * 256)
    assert tickets.tolist() == [list(range(256))] * 8


@triton.jit
def rotate(source, result, trips):
    i = tl.arange(0, 1024)
    for _ in range(trips):
        tl.store(result + i, tl.load(source + (i + 301) % 1024))


def test_a_program_sees_its_own_stores_through_any_argument():
    x = torch.arange(1024.0, device="anygpu")
    rotate[(1,)](x, torch.empty_like(x), 3)
    rotate[(1,)](x, x, 3)
    assert_equal(x.cpu(), torch.arange(1024.0).roll(-903))


@triton.jit
def draw(words, uniform, normal, seed):
    i = tl.arange(0, 4096)
    tl.store(words + i, tl.randint(seed, i))
    tl.store(uniform + i, tl.rand(seed, i))
    tl.store(normal + i, tl.randn(seed, i))


def philox(seed, counter):
    words, key, mask = [counter, 0, 0, 0], [seed & 0xFFFFFFFF, seed >> 32], 0xFFFFFFFF
    for _ in range(10):
        first, second = 0xD2511F53 * words[0], 0xCD9E8D57 * words[2]
        words = [
            second >> 32 ^ words[1] ^ key[0],
            second & mask,
            first >> 32 ^ words[3] ^ key[1],
            first & mask,
        ]
        key = [key[0] + 0x9E3779B9 & mask, key[1] + 0xBB67AE85 & mask]
    return words[0]


def test_random_numbers():
    seed = 2**63 + 12345
    words, uniform, normal = launch(
        draw, (1,), torch.empty(4096, dtype=torch.int64), *torch.empty(2, 4096), seed
    )
    assert (words & 0xFFFFFFFF).tolist() == [philox(seed, i) for i in range(4096)]
    assert uniform.min() >= 0 and uniform.max() < 1
    moments = torch.stack([uniform.mean(), normal.mean(), normal.std()])
    assert_close(moments, torch.tensor([0.5, 0, 1]), rtol=0, atol=0.05)
