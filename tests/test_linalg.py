"""Factorizations and solvers. What is not unique is judged by its residual, as LAPACK's own tests do."""

import itertools
import math

import pytest
import torch
from parity import DEVICE, ROUNDS, Sampler, assert_same, check, check_error, twin, widened, with_gradients
from torch import linalg

# Each width and each kind once, unless more rounds are asked for: the driver takes long to compile them.
DTYPES = [torch.float32, torch.complex128] + [torch.float64, torch.complex64] * (ROUNDS > 1)
# Around one thread's block and a panel of reflectors, and odd at each halving.
SIDES = [1, 2, 3, 8, 16, 17, 37, 70]
SHAPES = [(1, 1), (1, 5), (5, 1), (3, 3), (16, 9), (17, 17), (9, 40), (75, 18), (35, 70), (67, 67)]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def noise(sampler, dtype, *shape):
    wide = torch.promote_types(dtype, torch.float64)
    return torch.randn(shape, generator=sampler.generator, dtype=wide)


def spectra(count, dtype):
    eps, steps = torch.finfo(dtype).eps, torch.linspace(0, 1, count, dtype=torch.float64)
    return [
        1 - steps * 0.9,
        eps**steps,
        (eps**3) ** steps,
        torch.ones_like(steps),
        1 + eps * count * steps,
        (steps * 3).floor() + 1,
        (steps < 0.5).double(),
        (steps == 0).double(),
        torch.where(steps == 0, 1, eps),
    ]


def awkward(sampler, dtype, rows, columns, hermitian=False):
    """A batch of ill-conditioned, rank-deficient, clustered, graded, structured and badly scaled matrices."""
    count, limits = min(rows, columns), torch.finfo(dtype)
    matrices = []
    for values in spectra(count, dtype) * ROUNDS:
        left, right = (linalg.qr(noise(sampler, dtype, side, count)).Q for side in (rows, columns))
        signs = noise(sampler, torch.float64, count).sign()
        matrices.append(left * values * signs @ (left if hermitian else right).mH)
    plain, eye = noise(sampler, dtype, rows, columns), torch.eye(rows, columns, dtype=torch.float64)
    grades = limits.eps ** torch.linspace(0, 1, rows, dtype=torch.float64)[:, None]
    band = torch.ones_like(eye).triu(-1).tril(1) - eye
    wilkinson = band + eye * (torch.arange(columns) - columns // 2).abs()
    matrices += [plain, plain * grades, plain * (plain.abs() > 1.5), plain * eye, plain * 0, plain * 0 + 1]
    matrices += [eye, band, wilkinson, eye + band * limits.eps, eye.flip(0)]
    matrices += [plain * limits.max**0.9, plain * limits.tiny**0.7]
    stack = torch.stack([matrix.to(plain.dtype) for matrix in matrices])
    return ((stack + stack.mH) / 2 if hermitian else stack).to(dtype)


def on_device(function, *tensors, **options):
    results = function(*(twin(x, DEVICE) for x in tensors), **options)
    if isinstance(results, torch.Tensor):
        return widened(results.cpu())
    return [widened(x.cpu()) for x in results]


def size(matrices):
    return widened(matrices).abs().sum(-2).amax(-1)


def assert_near(got, want, dtype, scale=None):
    """LAPACK's threshold: 30 rounding errors for each row, in the 1-norm."""
    allowed = 15 * torch.finfo(dtype).eps * max(want.shape[-2:]) * (size(want) if scale is None else scale)
    fails = ~(size(got - widened(want)) <= allowed)
    assert not fails.any(), f"matrices {fails.nonzero().flatten().tolist()} of {list(want.shape)}"


def assert_orthonormal(columns, dtype):
    rows, count = columns.shape[-2:]
    assert_near(columns.mH @ columns, torch.eye(count), dtype, rows / count)


def assert_solves(matrices, solution, sides):
    assert_near(widened(matrices) @ solution, sides, sides.dtype, size(matrices) * size(solution))


def well_conditioned(sampler, dtype, *shape):
    """In a random layout."""
    matrices = sampler.tensor(shape, dtype, writable=True)
    matrices.diagonal(0, -2, -1).add_(6 * max(shape[-2:]) ** 0.5)
    return matrices


def close(dtype):
    return dict.fromkeys(["rtol", "atol"], 200 * torch.finfo(dtype).eps)


@every_dtype
def test_triangular_systems(dtype):
    sampler = Sampler(f"triangular {dtype}")
    for side, (upper, left, unit) in itertools.product(
        [1, 5, 17, 50], itertools.product([False, True], repeat=3)
    ):
        matrices = well_conditioned(sampler, dtype, sampler.choice([1, 2]), side, side).div_(side + 5)
        other = sampler.choice([1, 3, 20])
        sides = sampler.tensor([2, side, other] if left else [2, other, side], dtype)
        view = sampler.choice([torch.conj, torch.positive, torch._neg_view])

        def solve(a, b):
            return linalg.solve_triangular(view(a), b, upper=upper, left=left, unitriangular=unit)  # noqa: B023

        check(solve, matrices, sides, **close(dtype))


@every_dtype
def test_cholesky(dtype):
    sampler = Sampler(f"cholesky {dtype}")
    for side, upper in itertools.product(SIDES, [False, True]):
        roots = widened(awkward(sampler, dtype, side, side)[:-2])
        squares = roots @ roots.mH
        ridge = 8 * side * torch.finfo(dtype).eps * size(squares).clamp(min=1e-3)
        matrices = (squares + ridge[:, None, None] * torch.eye(side)).to(dtype)
        junk = torch.full((side, side), math.nan)
        factor = on_device(
            linalg.cholesky, matrices + (junk.tril(-1) if upper else junk.triu(1)), upper=upper
        )
        lower = factor.mH if upper else factor
        assert torch.equal(lower, lower.tril())
        assert_near(lower @ lower.mH, matrices, dtype)
        sides = noise(sampler, dtype, len(matrices), side, 3).to(dtype)
        assert_solves(matrices, on_device(torch.cholesky_solve, sides, factor.to(dtype), upper=upper), sides)
        check(lambda x, upper=upper: torch.cholesky_inverse(x, upper), factor[3].to(dtype), **close(dtype))


@every_dtype
def test_lu(dtype):
    sampler = Sampler(f"lu {dtype}")
    for shape in SHAPES:
        matrices = awkward(sampler, dtype, *shape)
        order, lower, upper = on_device(linalg.lu, matrices)
        assert_near(order @ lower @ upper, matrices, dtype)
        assert lower.abs().max() <= (1.42 if dtype.is_complex else 1)
        plain = sampler.tensor([2, *shape], torch.promote_types(dtype, torch.float64), writable=True)
        check(linalg.lu_factor_ex, plain, rtol=1e-9, atol=1e-9)


def test_lu_without_pivots_as_on_cuda():
    for shape in (4, 4), (40, 25), (25, 40):
        matrices = well_conditioned(Sampler("no pivots"), torch.float32, 2, *shape)
        matrices[:, 1, 0] = 100
        _, lower, upper = on_device(linalg.lu, matrices, pivot=False)
        assert_near(lower @ upper, matrices, torch.float32)


@every_dtype
def test_solvers(dtype):
    sampler = Sampler(f"solvers {dtype}")
    for side in SIDES:
        matrices, sides = (sampler.tensor([3, side, n], dtype, writable=True) for n in (side, side + 1))
        assert_solves(matrices, on_device(linalg.solve, matrices, sides), sides)
        assert_solves(matrices.mT, on_device(linalg.solve, matrices, sides.mT, left=False).mT, sides)
        factors = linalg.lu_factor(matrices[:1])
        assert_solves(matrices[:1].mH, on_device(linalg.lu_solve, *factors, sides, adjoint=True), sides)
        steady = well_conditioned(sampler, dtype, 2, 1, side, side).div_(6 * side**0.5)
        for function in linalg.inv, linalg.det, linalg.slogdet, lambda x: linalg.matrix_power(x, -2):
            check(function, steady, **close(dtype))
        check(linalg.solve, steady, sides[0, :, 0], **close(dtype))


@every_dtype
def test_ldl(dtype):
    sampler = Sampler(f"ldl {dtype}")
    for side, hermitian in itertools.product([1, 2, 3, 9, 37], [False, True]):
        halves = noise(sampler, dtype, 6, side, side)
        halves[:3].diagonal(0, 1, 2).mul_(0.01)  # which calls for blocks of two
        exact = halves + (halves.mH if hermitian else halves.mT)
        check(
            lambda x, hermitian=hermitian: linalg.ldl_factor_ex(x, hermitian=hermitian),
            exact,
            rtol=1e-8,
            atol=1e-8,
        )
        matrices, sides = exact.to(dtype), noise(sampler, dtype, 6, side, 2).to(dtype)

        def solve(a, b, hermitian=hermitian):
            return linalg.ldl_solve(*linalg.ldl_factor(a, hermitian=hermitian), b, hermitian=hermitian)

        assert_solves(matrices, on_device(solve, matrices, sides), sides)


@every_dtype
def test_qr(dtype):
    sampler = Sampler(f"qr {dtype}")
    for shape, mode in itertools.product(SHAPES, ["reduced", "complete"]):
        matrices = awkward(sampler, dtype, *shape)
        q, r = on_device(linalg.qr, matrices, mode=mode)
        assert torch.equal(r, r.triu())
        assert_orthonormal(q, dtype)
        assert_near(q @ r, matrices, dtype)


@every_dtype
def test_reflectors_are_the_cpus(dtype):
    sampler = Sampler(f"reflectors {dtype}")
    for rows, columns in (4, 3), (9, 9), (50, 40):
        matrices = well_conditioned(sampler, dtype, 2, rows, columns)
        check(torch.geqrf, matrices, **close(dtype))
        vectors, scales = torch.geqrf(matrices)
        check(linalg.householder_product, vectors, scales[:, :-1], **close(dtype))
        for left, adjoint in itertools.product([False, True], repeat=2):
            other = sampler.tensor([2, rows, 5] if left else [2, 5, rows], dtype)
            check(torch.ormqr, vectors, scales, other, left, adjoint, **close(dtype))


@every_dtype
def test_eigh(dtype):
    sampler = Sampler(f"eigh {dtype}")
    for side in SIDES:
        matrices, upper = awkward(sampler, dtype, side, side, hermitian=True), sampler.random() < 0.5
        junk = torch.full((side, side), math.nan)
        given = matrices + (junk.tril(-1) if upper else junk.triu(1))
        values, vectors = on_device(linalg.eigh, given, UPLO="U" if upper else "L")
        assert (values.diff() >= 0).all()
        assert_orthonormal(vectors, dtype)
        assert_near(vectors * values[:, None] @ vectors.mH, matrices, dtype)
        assert torch.equal(on_device(linalg.eigvalsh, given, UPLO="U" if upper else "L"), values)


@every_dtype
def test_svd(dtype):
    sampler = Sampler(f"svd {dtype}")
    for shape in SHAPES:
        matrices, count = awkward(sampler, dtype, *shape), min(shape)
        for full in [False, True][: 1 + (shape[0] != shape[1])]:
            u, values, vh = on_device(linalg.svd, matrices, full_matrices=full)
            assert (values.diff() <= 0).all() and not values.signbit().any()
            assert_orthonormal(u, dtype)
            assert_orthonormal(vh.mH, dtype)
            assert_near(u[..., :count] * values[:, None] @ vh[:, :count], matrices, dtype)
        assert torch.equal(on_device(linalg.svdvals, matrices), values)


def test_roots_that_take_several_launches():
    """Past about 500 rows, one thread cannot settle all the bits of a root."""
    side = 601
    matrix = torch.ones(side, side).triu(-1).tril(1) - 3 * torch.eye(side)
    values, vectors = on_device(linalg.eigh, matrix[None])
    exact = -4 * torch.sin(torch.arange(side, 0, -1).double() * math.pi / (2 * side + 2)) ** 2
    assert (values[0] - exact).abs().max() < 4e-6
    assert_orthonormal(vectors, torch.float32)


def test_the_factors_of_zero_and_of_the_identity_are_the_cpus():
    for matrix in torch.zeros(5, 3), torch.zeros(4, 4):
        check(linalg.svd, matrix)
    check(lambda x: [factor.abs() for factor in (*linalg.svd(x), *linalg.eigh(x))], torch.eye(5))


def test_diagonal_matrices_keep_their_small_values():
    values = torch.tensor([0, 1e-12, 1e-5, 1, 3e4])
    matrix = values.flip(0).diag()
    assert_same(linalg.eigvalsh(matrix.to(DEVICE)), values, rtol=0, atol=0)
    assert_same(linalg.svdvals(matrix.to(DEVICE)), values.flip(0), rtol=3e-7, atol=1e-20)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("driver", [None, "gels", "gelsy", "gelsd", "gelss"])
def test_least_squares(dtype, driver):
    sampler = Sampler(f"lstsq {dtype} {driver}")
    for rows, columns in (7, 3), (3, 7), (5, 5), (45, 20):
        matrices = well_conditioned(sampler, dtype, 2, rows, columns).div_(6)
        if driver != "gels" and sampler.random() < 0.5:
            matrices[0, 2], matrices[0, :, 2] = 0, 0
        for shape in [2, rows], [2, rows, 3]:
            # The CPU's gelsy reads pivots that PyTorch leaves unset, so its rank is not to be relied on.
            def solve(a, b):
                is_gelsy = driver in (None, "gelsy")
                found = linalg.lstsq(a, b, driver="gelsd" if is_gelsy and a.is_cpu else driver)
                return (found.solution, found.rank) if is_gelsy else found

            check(solve, matrices, sampler.tensor(shape, dtype), **close(dtype))


@every_dtype
def test_ranks_and_pseudo_inverses(dtype):
    sampler = Sampler(f"ranks {dtype}")
    for rows, columns, rank in (3, 3, 1), (4, 4, 3), (20, 12, 5), (30, 45, 29):
        left, right = (linalg.qr(noise(sampler, dtype, 20, side, rank)).Q for side in (rows, columns))
        matrices = (left @ right.mH).to(dtype)
        assert on_device(linalg.matrix_rank, matrices).eq(rank).all()
        assert on_device(linalg.matrix_rank, (left @ left.mH).to(dtype), hermitian=True).eq(rank).all()
        assert_near(on_device(linalg.pinv, matrices), matrices.mH, dtype)


def symmetric(x):
    return x @ x.mH


DIFFERENTIABLE = {
    "solve": lambda x: linalg.solve(x, x.mT.cos()),
    "inv": linalg.inv,
    "slogdet": lambda x: linalg.slogdet(x).logabsdet,
    "cholesky": lambda x: linalg.cholesky(symmetric(x)),
    "lu": lambda x: linalg.lu(x).U,
    "qr": lambda x: linalg.qr(x).Q,
    "eigh": lambda x: linalg.eigh(symmetric(x)).eigenvectors.abs().square(),
    "svd": lambda x: torch.matmul(*linalg.svd(x)[::2]),
    "nuclear norm": lambda x: linalg.matrix_norm(x, "nuc"),
    "lstsq": lambda x: linalg.lstsq(x[..., :4], x[..., 4:]).solution,
    "vmap": lambda x: torch.vmap(linalg.inv)(x),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients(name):
    for dtype in torch.float64, torch.complex128:
        matrices = well_conditioned(Sampler(name), dtype, 2, 19, 19).div_(20)
        run = with_gradients(lambda x: DIFFERENTIABLE[name](x).contiguous())
        check(run, matrices, strides=False, rtol=1e-8, atol=1e-8)


OF_SQUARES = [
    linalg.cholesky,
    linalg.inv,
    linalg.det,
    linalg.slogdet,
    linalg.ldl_factor,
    linalg.eigh,
    torch.cholesky_inverse,
    lambda x: linalg.solve(x, x),
    lambda x: linalg.solve_triangular(x, x, upper=True),
    lambda x: torch.cholesky_solve(x, x),
]
OF_ANY_MATRIX = [
    linalg.lu,
    linalg.lu_factor,
    linalg.qr,
    linalg.svd,
    linalg.pinv,
    torch.geqrf,
    lambda x: linalg.lstsq(x, x),
]
FUNCTIONS = OF_SQUARES + OF_ANY_MATRIX


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 0), (3, 0), (0, 3), (2, 0, 20, 20), (4,)])
def test_empty_and_misshapen_matrices(shape):
    for function in FUNCTIONS:
        fits = len(shape) > 1 and (shape[-1] == shape[-2] or function in OF_ANY_MATRIX)
        (check if fits else check_error)(function, torch.ones(shape))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32], ids=str)
def test_other_dtypes_get_the_cpus_error(dtype):
    for function in FUNCTIONS:
        check_error(function, torch.eye(3).to(dtype))


@pytest.mark.parametrize("side", [3, 40])
def test_failures_are_the_cpus(side):
    matrices = torch.eye(side).repeat(4, 1, 1)
    matrices[1, 1, 1], matrices[2, -1, -1], matrices[3] = 0, -1, 0
    for function in linalg.cholesky_ex, linalg.inv_ex, linalg.lu_factor_ex, linalg.ldl_factor_ex:
        check(lambda x, function=function: function(x).info, matrices)
    for function in linalg.det, linalg.slogdet:
        check(function, matrices)
    for function in [
        linalg.cholesky,
        linalg.inv,
        torch.cholesky_inverse,
        lambda x: linalg.solve(x, x),
        lambda x: linalg.lstsq(x, x, driver="gels"),
    ]:
        with pytest.raises(linalg.LinAlgError) as expected:
            function(matrices)
        with pytest.raises(linalg.LinAlgError) as raised:
            function(matrices.to(DEVICE))
        assert str(raised.value) == str(expected.value)


@pytest.mark.parametrize(
    "rows", [[[1, 2, 3], [4, 5, 6], [7, 8, 9]], [[3, 9], [1, 3]], [[0.1, 0.7], [0.1, 0.7]]]
)
def test_textbook_singular_matrices(rows):
    with pytest.raises(linalg.LinAlgError, match="singular"):
        linalg.inv(torch.tensor(rows, dtype=torch.float32, device=DEVICE))


@pytest.mark.parametrize("side", [3, 40])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_matrix_that_is_not_finite_spoils_only_itself(side, bad):
    matrices = symmetric(well_conditioned(Sampler("bad"), torch.float32, 2, side, side))
    matrices[0, -1, 0] = bad
    check(lambda x: linalg.cholesky_ex(x).info, matrices)
    for function in linalg.cholesky_ex, linalg.lu_factor_ex, linalg.qr, linalg.ldl_factor_ex:
        spoilt, whole = function(matrices.to(DEVICE))[0].cpu()
        assert not spoilt.isfinite().all() and whole.isfinite().all()
    with pytest.raises(linalg.LinAlgError, match="Batch element 0"):
        linalg.eigh(matrices.to(DEVICE))
    if math.isnan(bad):
        with pytest.raises(linalg.LinAlgError, match=r"Batch element 0.*non-finite"):
            linalg.svd(matrices.to(DEVICE))
    else:
        assert all(x[0].isnan().all() and x[1].isfinite().all() for x in linalg.svd(matrices.to(DEVICE)))


@pytest.mark.parametrize("pivot", [0, 4, -9, 2**31 - 1])
def test_a_bad_pivot_is_an_error(pivot):
    eye, pivots = torch.eye(3, device=DEVICE), torch.tensor([1, pivot, 3], dtype=torch.int32, device=DEVICE)
    for function in linalg.lu_solve, linalg.ldl_solve, lambda a, p, _: torch.lu_unpack(a, p)[0]:
        with pytest.raises(RuntimeError, match=r"(?i)pivot"):
            function(eye, pivots, eye).cpu()
    assert linalg.inv(eye * 2).trace().item() == 1.5


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
def test_a_matrix_on_the_host_is_an_error():
    for pair in itertools.permutations([torch.eye(3), torch.eye(3, device=DEVICE)]):
        for function in (
            linalg.solve,
            linalg.lstsq,
            torch.cholesky_solve,
            torch.triangular_solve,
            lambda a, b: linalg.solve_triangular(a, b, upper=True),
        ):
            with pytest.raises(RuntimeError, match="same device"):
                function(*pair)


def test_autocast_does_not_reach_inside():
    matrices = symmetric(well_conditioned(Sampler("autocast"), torch.float32, 2, 6, 6)).to(DEVICE) / 200
    newer = [getattr(linalg, name) for name in ("polar", "matrix_sqrth") if hasattr(linalg, name)]
    for function in linalg.matrix_exp, linalg.inv, lambda x: linalg.lstsq(x, x.cos()), *newer:
        with torch.autocast(DEVICE, torch.bfloat16):
            narrowed = function(matrices)
        torch.testing.assert_close(narrowed, function(matrices), rtol=0, atol=0)


def test_the_ex_forms_do_not_wait_for_the_device():
    matrices = torch.eye(40, device=DEVICE)
    before = torch.anygpu.stats()["reads"]
    for function in linalg.cholesky_ex, linalg.inv_ex, linalg.ldl_factor_ex, linalg.qr, linalg.slogdet:
        function(matrices)
    assert torch.anygpu.stats()["reads"] == before


def test_many_small_matrices_take_few_launches():
    matrices = well_conditioned(Sampler("many"), torch.float32, 70_000, 3, 3)
    moved = matrices.to(DEVICE)
    before = torch.anygpu.stats()["launches"]
    assert_same(linalg.inv_ex(moved).inverse, linalg.inv(matrices))
    assert torch.anygpu.stats()["launches"] - before < 15


@pytest.mark.slow
def test_a_kalman_update_in_a_browser(page, tmp_path):
    from test_export import LOAD, call, export  # slow to import

    def update(spread, innovation):
        factor = linalg.cholesky_ex(spread @ spread.T).L
        return torch.cholesky_solve(innovation, factor), linalg.solve_ex(spread, innovation).result

    inputs = torch.randn(20, 20) / 9 + torch.eye(20), torch.randn(20, 2)
    export(update, inputs, tmp_path)
    with page.showing(tmp_path):
        page.run(LOAD)
        for actual, expected in zip(call(page, *inputs), update(*inputs), strict=True):
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("batch", "rows", "columns"),
    [(1, 600, 21), (1, 2100, 9), (1, 4200, 5), (600, 20, 20), (300, 8, 7), (300, 3, 3)],
)
def test_tall_panels_and_large_batches(batch, rows, columns):
    matrices = noise(Sampler(f"panels {rows}"), torch.float32, batch, rows, columns).float()
    order, lower, upper = on_device(linalg.lu, matrices)
    assert lower.abs().max() <= 1
    assert_near(order @ lower @ upper, matrices, torch.float32)
    square = matrices.mT @ matrices + torch.eye(columns)
    factor = on_device(linalg.cholesky, square)
    assert_near(factor @ factor.mT, square, torch.float32)
