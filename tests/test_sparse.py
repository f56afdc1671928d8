"""Sparse tensors: their structure, arithmetic, products, gradients and errors."""

import copy
import io
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, ROUNDS, Sampler, assert_same, twin
from torch import nn
from torch.utils._pytree import tree_map_only

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
LAYOUTS = pytest.mark.parametrize("layout", [COO, CSR, CSC], ids=["coo", "csr", "csc"])
DTYPES = [torch.float32, torch.float64, torch.int64, torch.complex64]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def draw_sparse(draw, shape, dtype=torch.float32, layout=COO, sparse_dim=None):
    """With repeated indices in any order, or coalesced, and sometimes with no element."""
    sparse_dim = len(shape) if sparse_dim is None else sparse_dim
    count = draw.choice([0, 1, 5, 20, 20]) if all(shape[:sparse_dim]) else 0
    indices = torch.tensor([[draw.randrange(n) for _ in range(count)] for n in shape[:sparse_dim]])
    values = draw.values(count * math.prod(shape[sparse_dim:]), dtype).view([count, *shape[sparse_dim:]])
    coo = torch.sparse_coo_tensor(indices.long().view(sparse_dim, count), values, shape)
    if layout == COO:
        return coo.coalesce() if draw.random() < 0.5 else coo
    _, offsets, plain, values = parts(coo.to_sparse(layout=layout))
    index = draw.choice([torch.int32, torch.int64])
    return torch.sparse_compressed_tensor(offsets.to(index), plain.to(index), values, shape, layout=layout)


def sizes(draw, count):
    return [draw.choice([1, 2, 3, 7]) for _ in range(count)]


def parts(x):
    """What a program may rely on. Repeated indices may be stored in any way."""
    form = str((x.layout, x.shape, x.dtype))
    x = x.detach()
    if x.layout == torch.strided:
        return [x]
    if x.layout == COO:
        return [form, x.coalesce().indices(), x.coalesce().values()]
    if x.layout in (CSR, torch.sparse_bsr):
        return [form, x.crow_indices().long(), x.col_indices().long(), x.values()]
    return [form, x.ccol_indices().long(), x.row_indices().long(), x.values()]


def assert_same_parts(actual, expected, **tolerance):
    got, want = (
        tree_map_only(str, hash, tree_map_only(torch.Tensor, parts, side)) for side in (actual, expected)
    )
    assert_same(got, want, **(CLOSE | tolerance))


def compare(operation, *arguments, **tolerance):
    """The results, and what became of the arguments."""
    sides = [
        tree_map_only(torch.Tensor, lambda x, d=d: x.to(d, copy=True), arguments) for d in (DEVICE, "cpu")
    ]
    assert_same_parts(*([operation(*side), side] for side in sides), **tolerance)


def rounds(name):
    draw = Sampler(name)
    return [(draw, dtype) for dtype in DTYPES for _ in range(3 * ROUNDS)]


@LAYOUTS
def test_conversions(layout):
    for draw, dtype in rounds(f"conversions {layout}"):
        shape = sizes(draw, draw.choice([2, 2, 3]))
        x = draw_sparse(draw, shape, dtype, layout, 2)
        compare(lambda x: [x.to_dense(), *(x.to_sparse(layout=to) for to in (COO, CSR, CSC))], x)
        compare(lambda x: [x.clone(), x.to(torch.complex64), torch.zeros_like(x).to_dense()], x)
        dense_dim = len(shape) - 2
        compare(lambda x, n=dense_dim: x.to_sparse(layout=layout, dense_dim=n), x.to_dense())
        assert_same_parts(x.to(DEVICE).cpu().to(DEVICE), x)


def test_parts_that_are_views():
    """The CPU misreads some of these, so dense operators give the answer."""
    draw = Sampler("views")
    for _ in range(8 * ROUNDS):
        count = draw.choice([1, 6])
        indices, values = (
            draw.tensor([2, count], torch.uint8).long().t().contiguous().t(),
            draw.tensor([count, 3], torch.float32),
        )
        x = torch.sparse_coo_tensor(twin(indices, DEVICE), twin(values, DEVICE), [10, 10, 3])
        matrix = torch.sparse_coo_tensor(x._indices(), x._values()[:, 1], [10, 10])
        dense = torch.zeros(10, 10, 3).index_put_(tuple(indices), values, accumulate=True)
        assert_same(
            [x.to_dense(), (x * x).to_dense(), x.coalesce().to_dense()],
            [dense, dense * dense, dense],
            **CLOSE,
        )
        assert_same(matrix @ x.to_dense()[:, 0], dense[..., 1] @ dense[:, 0], **CLOSE)


def test_batches_and_blocks():
    x = torch.randn(2, 3, 4, 6) * (torch.rand(4, 6) < 0.4)
    compare(lambda x: [(y := x.to_sparse_csr()), y.to_dense(), y.to_sparse(), y.to_sparse_csc(), y[1]], x)
    compare(lambda x: [(y := x.to_sparse_bsr((2, 3))), y.to_dense(), y.to_sparse()], x[0, 0])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, *DTYPES])
def test_coalesce(dtype):
    draw = Sampler(f"coalesce {dtype}")
    for _ in range(6 * ROUNDS):
        shape = draw.shape()[:4]
        x = draw_sparse(draw, shape, dtype, sparse_dim=draw.randint(0, len(shape)))
        loose = {"rtol": 0.05, "atol": 0.1} if dtype == torch.bfloat16 else {}
        compare(lambda x: [x.coalesce().is_coalesced(), x.coalesce(), x.to_dense()], x, **loose)


def test_a_shape_too_large_to_be_dense():
    x = torch.sparse_coo_tensor(
        [[1 << 30, 3, 1 << 30], [5, 1 << 31, 5]], [1.0, 2, 4], [1 << 31, (1 << 31) + 1]
    )
    compare(lambda x: [x.coalesce(), x + x, x * x, torch.sparse.sum(x, 0)], x)


@LAYOUTS
def test_pointwise(layout):
    x = (torch.randn(7, 5) * (torch.rand(7, 5) < 0.4)).to_sparse(layout=layout)
    names = "abs asin asinh atan atanh ceil erf expm1 floor frac log1p neg relu round sign sin sqrt tanh"
    for name in names.split():
        compare(getattr(torch, name), x)
    compare(lambda x: [x.t(), x.neg_(), x.tanh_()], x)
    compare(lambda x: [x.isnan(), x.isinf(), x * 3, x.sum(), x.mul_(-2)], x)


def test_arithmetic_of_coo():
    for draw, dtype in rounds("arithmetic"):
        shape = sizes(draw, draw.randint(1, 3))
        sparse_dim = draw.randint(1, len(shape))
        a, b = (draw_sparse(draw, shape, dtype, COO, sparse_dim) for _ in range(2))
        dense = draw.tensor(shape, dtype, writable=True)
        compare(
            lambda a, b: [
                a + b,
                a.sub(b, alpha=3),
                (a * b).to_dense(),
                a.coalesce() * b.coalesce(),
                a.sparse_mask(b),
                (a.coalesce() + b.coalesce()).values(),
            ],
            a,
            b,
        )
        compare(lambda a, b: [a.add_(b), a.add_(a), b.clone().mul_(a).to_dense()], a, b)
        compare(lambda a, d: [d + a, a * d, d.sparse_mask(a), d.add_(a, alpha=-2)], a, dense)
        compare(lambda a, b: [torch.cat([a, b], -1), a.unsqueeze(0), a.narrow_copy(0, 0, 1), a.pow(2)], a, b)
        compare(lambda a, b: [a + b.to(torch.complex64), a / 2], a, b)


STRUCTURAL = {
    "permute": lambda x: x.permute(1, 0),
    "select": lambda x: [x[1], x.to_sparse_csr()[1], torch.select_copy(x.to_sparse_csr(), 1, 2)],
    "broadcast": lambda x: torch._sparse_broadcast_to(x, [2, 4, 6]).to_dense(),
    "stack": lambda x: torch.stack([x, x], 1),
    "norm": lambda x: [x.norm(), torch.norm(x, 1), x.bool().any(), x.sum(0)],
    "divide": lambda x: [x // 0.5, x.div(0.3, rounding_mode="trunc"), x.div_(4)],
    "special values": lambda x: [(y := x / 0).nan_to_num(), y.isposinf(), y.isneginf(), y.signbit()],
    "complex": lambda x: [(z := x * 1j).conj().resolve_conj(), z.sgn(), z.to_sparse_csr().angle()],
    "resize": lambda x: [x.sparse_resize_([5, 9], 2, 0).clone(), x.sparse_resize_and_clear_([2], 1, 0)],
    "overwrite": lambda x: [
        x.to_sparse_csr().fill_(2),
        x.clone().copy_(x * 2),
        x.to_sparse_csr().zero_(),
        x.zero_(),
    ],
    "blocks": lambda x: [
        (y := x.to_sparse_bsr((2, 3))),
        y.to_sparse_bsc((2, 3)),
        x.to_sparse_csr().to_sparse_bsr((2, 2)),
    ],
    "factories": lambda x: [torch.zeros(2, 3, layout=to, device=x.device) for to in (COO, CSR)],
    "relu's gradient": lambda x: torch.autograd.grad(x.requires_grad_().relu().to_dense().sum(), x)[
        0
    ].to_dense(),
}


@pytest.mark.parametrize("name", STRUCTURAL)
def test_pytorchs_own_compositions(name):
    compare(STRUCTURAL[name], (torch.randn(4, 6) * (torch.rand(4, 6) < 0.5)).to_sparse())


def test_arithmetic_of_csr():
    for draw, dtype in rounds("csr arithmetic"):
        shape = sizes(draw, 2)
        a, b = (draw_sparse(draw, shape, dtype, CSR) for _ in range(2))
        dense = draw.tensor(shape, dtype).contiguous()
        compare(lambda a, d: [d + a, a + d, a * d, d.sparse_mask(a), d.add_(a, alpha=2)], a, dense)
        compare(lambda a: [a.sum(0, keepdim=True), a.sum(1, keepdim=True)], a)
        assert_same(a.to(DEVICE).sum((0, 1), keepdim=True).to_dense(), a.sum().view(1, 1), **CLOSE)
        a_there, b_there = a.to(DEVICE), b.to(DEVICE)
        results = [a_there.add(b_there, alpha=2), a_there * b_there]
        assert all(result.layout == CSR for result in results)
        assert results[0].col_indices().dtype == a.col_indices().dtype
        expected = [a.to_dense() + 2 * b.to_dense(), a.to_dense() * b.to_dense()]
        assert_same([result.to_dense() for result in results], expected, **CLOSE)


def test_sums_and_their_gradients():
    draw = Sampler("sums")
    for _ in range(16 * ROUNDS):
        shape = sizes(draw, draw.randint(1, 4))
        x = draw_sparse(draw, shape, sparse_dim=draw.randint(1, len(shape)))
        dims = sorted(draw.sample(range(len(shape)), draw.randint(1, len(shape))))

        def run(x, dims=dims):
            total = torch.sparse.sum(x.requires_grad_(), dims)
            return total, torch.autograd.grad(total.to_dense().square().sum(), x)

        compare(run, x)


@LAYOUTS
def test_products_equal_the_dense_ones(layout):
    for draw, dtype in rounds(f"products {layout}"):
        rows, depth, columns = (draw.choice([0, 1, 3, 3, 8, 8]) for _ in range(3))
        a = draw_sparse(draw, [rows, depth], dtype, layout)
        others = [
            draw.tensor(shape, dtype) for shape in ([depth, columns], [columns, rows], [depth], [columns])
        ]

        def run(a, right, left, vector, bias):
            into = right.new_empty(0)
            torch.addmm(bias, a, right.conj(), beta=2, alpha=-3, out=into)
            return a @ right, left @ a, a @ vector, into

        assert_same(run(a.to(DEVICE), *(x.to(DEVICE) for x in others)), run(a.to_dense(), *others), **CLOSE)


def test_a_product_reads_only_stored_elements_and_ignores_an_addend_of_weight_zero():
    a, right = torch.tensor([[0.0, 2], [0, 0]]).to_sparse(), torch.tensor([[math.nan], [3]])
    compare(lambda a, x: torch.addmm(x, a, x, beta=0), a, right)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *DTYPES])
def test_a_product_whose_elements_crowd_one_row(dtype):
    count, features = 70_000, 4 if dtype.itemsize < 8 else 2
    offsets, columns = torch.tensor([0, 2, count - 1, count - 1, count]), torch.arange(count)
    values, right = (
        (columns % 3 - 1).to(dtype),
        (torch.arange(features * count).view(count, -1) % (3 * features) > 2 * features).to(dtype),
    )
    a = torch.sparse_csr_tensor(offsets, columns, values, [4, count])
    expected = (a.to_dense().to(torch.complex128) @ right.to(torch.complex128)).real.to(dtype)
    assert_same(a.to(DEVICE) @ right.to(DEVICE), expected, rtol=0, atol=0)


@pytest.mark.parametrize("layout", [COO, CSR], ids=["coo", "csr"])
def test_gradients_of_products(layout):
    draw = Sampler(f"gradients {layout}")
    for _ in range(6 * ROUNDS):
        rows, depth, columns = sizes(draw, 3)

        def run(a, right):
            out = torch.sparse.mm(a.requires_grad_(), right.requires_grad_())
            return out, torch.autograd.grad(out.sin().sum(), [a, right])

        compare(
            run, draw_sparse(draw, [rows, depth], layout=layout), draw.tensor([depth, columns], torch.float32)
        )


def test_batched_and_sampled_products():
    draw = Sampler("batches")
    for _ in range(4 * ROUNDS):
        batch, rows, depth, columns = sizes(draw, 4)
        left, right = torch.randn(batch, rows, depth), torch.randn(batch, depth, columns)
        compare(torch.bmm, draw_sparse(draw, [batch, rows, depth]), right)
        pattern = draw_sparse(draw, [rows, columns], layout=CSR)
        for factors in [(left, right), (left[0], right[0])]:
            compare(lambda *x: torch.sparse.sampled_addmm(*x, beta=0.5, alpha=2), pattern, *factors)


def test_learned_edge_weights():
    def run(edges, weights, x):
        adjacency = torch.sparse_coo_tensor(edges, weights.requires_grad_(), [6, 6]).coalesce()
        degrees = torch.sparse.sum(adjacency, 1).to_dense()
        out = torch.sparse.mm(adjacency * adjacency, x) / (1 + degrees[:, None])
        mutual = adjacency.sparse_mask(adjacency.detach().t().coalesce()).coalesce().values()
        return out, torch.autograd.grad(out.square().sum() + mutual.sum(), weights)

    torch.manual_seed(0)
    compare(run, torch.randint(6, (2, 25)), torch.rand(25), torch.randn(6, 3))


OPTIMIZERS = {
    "SGD": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
    "SparseAdam": lambda p: torch.optim.SparseAdam(p, lr=0.1),
    "Adagrad": lambda p: torch.optim.Adagrad(p, lr=0.1),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_embeddings_train(layer, optimizer):
    model, batches = layer(30, 5, sparse=True, padding_idx=2), torch.randint(12, (3, 2, 4, 3))

    def train(batches):
        trained = copy.deepcopy(model).to(batches.device)
        stepper = OPTIMIZERS[optimizer](list(trained.parameters()))
        for halves in batches:
            stepper.zero_grad()
            for half in halves:
                trained(half).sin().sum().backward()
            stepper.step()
        return trained.weight, trained.weight.grad

    compare(train, batches)


def test_weighted_bags_have_sparse_gradients():
    def run(table, members, offsets, factors):
        leaves = table.requires_grad_(), factors.requires_grad_()
        out = F.embedding_bag(members, table, offsets, mode="sum", sparse=True, per_sample_weights=factors)
        return torch.autograd.grad(out.square().sum(), leaves)

    compare(run, torch.randn(6, 3), torch.tensor([1, 4, 1, 0]), torch.tensor([0, 3, 3]), torch.randn(4))


@LAYOUTS
def test_modules_and_files_keep_sparse_tensors(layout):
    module = nn.Module()
    module.register_buffer("mask", (x := torch.randn(4, 6).relu().to_sparse(layout=layout)))
    module.to(DEVICE)
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    with torch.sparse.check_sparse_tensor_invariants():
        assert_same_parts(torch.load(io.BytesIO(file.getvalue()))["mask"], x)
    assert torch.load(io.BytesIO(file.getvalue()), "cpu")["mask"].to_dense().equal(x.to_dense())
    assert_same_parts(pickle.loads(pickle.dumps(module.mask)), x)
    assert f"device='{DEVICE}:0'" in repr(module.mask)


@pytest.mark.filterwarnings("ignore:Validating sparse")
@pytest.mark.parametrize("layout", [COO, CSR, CSC, torch.sparse_bsr, torch.sparse_bsc], ids=str)
def test_the_old_file_format(layout):
    blocks = (2, 3) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    x = torch.randn(4, 6).relu().to_sparse(layout=layout, blocksize=blocks)
    for saved_from, location in ((DEVICE, None), ("cpu", DEVICE)):
        file = io.BytesIO()
        torch.save(x.to(saved_from), file, _use_new_zipfile_serialization=False)
        assert_same_parts(torch.load(io.BytesIO(file.getvalue()), location), x)


@pytest.mark.parametrize("softmax", [torch.sparse.softmax, torch.sparse.log_softmax])
def test_softmax_and_its_gradient(softmax):
    def run(x, upstream, dim):
        # The CPU's gradient is wrong for a negative dim.
        out = softmax(x.requires_grad_(), dim % x.dim() if x.is_cpu else dim)
        return out, torch.autograd.grad(out, x, upstream)

    draw = Sampler("softmax")
    for _ in range(16 * ROUNDS):
        shape, dtype = sizes(draw, draw.randint(1, 3)), draw.choice([torch.float32, torch.float64])
        sparse_dim = draw.randint(1, len(shape))
        x, upstream = (draw_sparse(draw, shape, dtype, COO, sparse_dim) for _ in range(2))
        compare(run, x * draw.choice([1, 100]), upstream, draw.randrange(-len(shape), len(shape)))


def test_index_select():
    for draw, dtype in rounds("index_select"):
        shape = sizes(draw, draw.randint(1, 3))
        x = draw_sparse(draw, shape, dtype, COO, draw.randint(1, len(shape)))
        for dim, size in enumerate(shape):
            lowest = -size if dim < x.sparse_dim() else 0
            index = [draw.randrange(lowest, size) for _ in range(draw.choice([0, 1, 6]))]
            compare(torch.index_select, x, dim, torch.tensor(index, dtype=torch.long))
    with pytest.raises(IndexError, match="contains 3"):
        torch.eye(3).to_sparse().to(DEVICE).index_select(0, torch.tensor([0, 3], device=DEVICE))


def bad_matrices():
    """Each is 2 x 3. Flattened, some of the indices would land on another element."""
    for indices in ([[0, 1], [3, 0]], [[0, 1], [-1, 0]], [[2, 0], [0, 0]], [[0, 1 << 40], [0, 0]]):
        yield torch.sparse_coo_tensor(indices, [1.0, 2], [2, 3], device=DEVICE, check_invariants=False)
    for offsets, columns in [
        ([0, 1, 2], [3, 0]),
        ([0, 1, 2], [0, -1]),
        ([0, 3, 2], [0, 1]),
        ([1, 1, 9], [0, 1]),
    ]:
        yield torch.sparse_csr_tensor(
            offsets, columns, [1.0, 2], [2, 3], device=DEVICE, check_invariants=False
        )


USES = {
    "to_dense": lambda x, ones: x.to_dense(),
    "to_sparse_csc": lambda x, ones: x.to_sparse_csc(),
    "add": lambda x, ones: ones + x,
    "mul": lambda x, ones: x * ones,
    "mask": lambda x, ones: ones.sparse_mask(x),
    "product": lambda x, ones: x @ ones.T,
    "fallback": lambda x, ones: x @ ones.T.to_sparse(layout=x.layout),
}


@pytest.mark.parametrize("use", USES)
def test_bad_indices_are_an_error(use, fallback_allowed):
    ones = torch.ones(2, 3, device=DEVICE)
    for matrix in bad_matrices():
        with pytest.raises((RuntimeError, IndexError), match=r"sparse tensor|out of bounds"):
            USES[use](matrix, ones)
            torch.anygpu.synchronize()
        assert ones.sum().item() == 6


def test_checked_invariants_give_the_cpus_errors():
    with pytest.raises(RuntimeError, match="sorted and distinct"):
        torch.sparse_csr_tensor([0, 2], [1, 0], [1.0, 2], [1, 2], device=DEVICE, check_invariants=True)
    with pytest.raises(RuntimeError, match="size is inconsistent"):
        torch.sparse_coo_tensor([[5]], [1.0], [2], device=DEVICE, check_invariants=True)


def test_bad_arguments_raise():
    x = torch.eye(3).to_sparse().to(DEVICE)
    for other in (torch.ones(2, 2, device=DEVICE), torch.ones(3, 3)):
        for operation in (torch.mm, torch.mul, lambda x, other: other + x):
            with pytest.raises(RuntimeError, match=r"size|device"):
                operation(x, other)


def test_other_operators_fall_back(monkeypatch):
    def run(a):
        into = a.clone()
        torch.hspmm(a, a.to_dense(), out=into)
        return torch.sparse.mm(a, a), into

    a = torch.randn(4, 4).relu().to_sparse()
    with pytest.raises(NotImplementedError, match="ANYGPU_STRICT"):
        run(a.to(DEVICE))
    monkeypatch.setenv("ANYGPU_STRICT", "0")
    before = torch.anygpu.stats()["fallbacks"]
    compare(run, a)
    assert torch.anygpu.stats()["fallbacks"] == before + 2


def test_a_fallback_keeps_what_its_gradient_needs(fallback_allowed):
    def run(a, right):
        out = torch.sparse.mm(a, right.requires_grad_(), "amax")
        return out, torch.autograd.grad(out.sum(), right)

    compare(run, torch.randn(4, 5).relu().to_sparse_csr(), torch.randn(5, 3))
