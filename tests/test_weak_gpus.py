"""The same tests again, with features turned off."""

import pytest

EVERY_LOWERING = "int64,storage8,storage16,float16,subgroups,float_atomics,fma,vectors,matrices"
SELECTION = " or ".join(
    [
        "integers",
        "shifts",
        "casts",
        "16_bit",
        "nearest",
        "(ulp and (pow or sin or fmod))",
        "axes",
        "larger_products",
        "any_shape",
        "crowd",
        "(float32 and (test_eigh or test_ldl))",
        "(bfloat16 and test_int4)",
    ]
)


# WGSL and Metal compilers may also reassociate, and assume that there is no NaN.
@pytest.mark.parametrize(("fast_math", "more"), [("0", "founding"), ("1", "founding or (ulp and dtype0)")])
def test_parity_with_every_feature_lowered(run_python, fast_math, more):
    files = [
        f"tests/test_{name}.py"
        for name in (
            "founding",
            "accuracy",
            "pointwise",
            "reductions",
            "tensors",
            "matmul",
            "recurrent",
            "sparse",
            "linalg",
            "packed",
        )
    ]
    settings = {"ANYGPU_DISABLE": EVERY_LOWERING, "ANYGPU_TEST_FAST_MATH": fast_math}
    done = run_python("-m", "pytest", "-q", "-k", f"{more} or {SELECTION}", *files, **settings)
    assert " passed" in done.stdout


def test_matrices_without_16_bit_storage(run_python):
    """Their stores are then atomic, which Vulkan's memory model wants declared."""
    arguments = ["-m", "pytest", "-q", "-k", "16_bits and LSTM", "tests/test_recurrent.py"]
    assert " passed" in run_python(*arguments, ANYGPU_DISABLE="storage16").stdout


def test_small_maps_with_a_thread_for_each_place(run_python):
    """The software driver's own row keeps vectors for them, so that the other tests reach those."""
    selection = "where_and_masked_fill or (forms and (add or mul))"
    arguments = ["-m", "pytest", "-q", "-k", selection, "tests/test_pointwise.py"]
    assert " passed" in run_python(*arguments, ANYGPU_TEST_FAMILY="GCN", ANYGPU_DISABLE="storage8").stdout


def test_attention_whose_factors_pass_through_shared_memory(run_python):
    arguments = ["-m", "pytest", "-q", "-k", "rising or (causal and dtype1)", "tests/test_attention.py"]
    assert " passed" in run_python(*arguments, ANYGPU_DISABLE="matrix_layout").stdout


def test_float64_falls_back_where_the_gpu_lacks_it(run_python):
    code = """
import torch, torch_anygpu
torch_anygpu.enable()
x = torch.arange(6.0, dtype=torch.float64).view(2, 3) / 7
moved = x.to("anygpu").t().contiguous()
assert torch.anygpu.stats()["fallbacks"] == 0
assert torch.equal(moved.exp().sum(1).float().cpu(), x.t().exp().sum(1).float())
print(torch.anygpu.stats()["fallbacks"])
square = x @ x.T
assert torch.equal(torch.linalg.inv(square.to("anygpu")).cpu(), torch.linalg.inv(square))
assert torch.equal(torch.linalg.svdvals(moved).cpu(), torch.linalg.svdvals(x.T))
def gradient(x):
    x = x[None].requires_grad_()
    return torch.autograd.grad(torch.conv1d(x, x[..., :2]).sum(), x)[0].cpu()
torch.testing.assert_close(gradient(x.to("anygpu")), gradient(x))
def stepped(device, optimizer):
    parameters = [x.to(device, dtype, copy=True).requires_grad_() for dtype in (torch.float32, torch.float64)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer(parameters, lr=0.5, fused=True).step()
    return [parameter.detach().cpu() for parameter in parameters]
for optimizer in torch.optim.SGD, torch.optim.AdamW:
    torch.testing.assert_close(stepped("anygpu", optimizer), stepped("cpu", optimizer))
def sgd(device):  # the optimizers group their parameters by dtype, but the operator need not
    parameters = [x.to(device, dtype, copy=True) for dtype in (torch.float32, torch.float64)]
    options = {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False, "maximize": False}
    torch._fused_sgd_(parameters, [p.clone() for p in parameters], [], lr=0.5, is_first_step=False, **options)
    return [parameter.cpu() for parameter in parameters]
torch.testing.assert_close(sgd("anygpu"), sgd("cpu"))
"""
    assert run_python("-c", code, ANYGPU_DISABLE="float64", ANYGPU_STRICT="0").stdout == "3\n"


def test_a_float64_fallback_comes_before_any_write(run_python):
    code = """
import torch, torch_anygpu
torch_anygpu.enable()
def batch_norm(x, index):
    mean = x[0].clone()
    torch.nn.functional.batch_norm(x, mean, x[1].clone(), training=True)
    return mean
for change in (
    lambda x, index: x.repeat(30000, 1).index_copy_(0, index + 1, x),
    lambda x, index: x.repeat(30000, 1).view(-1).index_put_((index,), x[0] + 1),
    lambda x, index: x.index_put_((index,), x.clone(), accumulate=True),
    lambda x, index: x.scatter_reduce_(0, index[None], x[:1].clone(), "mean", include_self=False),
    lambda x, index: x.index_reduce_(0, index, x.clone(), "amax", include_self=False),
    lambda x, index: x.t().put_(index, x[0].clone(), accumulate=True),
    lambda x, index: torch.embedding_renorm_(x, index, 0.5, 2),
    lambda x, index: x.addmm_(x.clone(), x.clone()),
    batch_norm,
):
    x, index = torch.arange(9, dtype=torch.float64).view(3, 3), torch.tensor([0, 0, 1])
    torch.testing.assert_close(change(x.to("anygpu"), index.to("anygpu")).cpu(), change(x, index))
"""
    done = run_python("-c", code, ANYGPU_DISABLE="float64", ANYGPU_STRICT="0")
    assert "aten::index_copy_ with these arguments (this GPU has no float64)" in done.stderr
