"""The same tests again, with features turned off."""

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
    ]
)


def test_parity_with_every_feature_lowered(run_python):
    files = [
        f"tests/test_{name}.py"
        for name in ("founding", "accuracy", "pointwise", "reductions", "tensors", "matmul")
    ]
    done = run_python(
        "-m", "pytest", "-q", "-k", f"founding or {SELECTION}", *files, ANYGPU_DISABLE=EVERY_LOWERING
    )
    assert " passed" in done.stdout


def test_float64_falls_back_where_the_gpu_lacks_it(run_python):
    code = """
import torch, torch_anygpu
torch_anygpu.enable()
x = torch.arange(6.0, dtype=torch.float64).view(2, 3) / 7
moved = x.to("anygpu").t().contiguous()
assert torch.anygpu.stats()["fallbacks"] == 0
assert torch.equal(moved.exp().sum(1).float().cpu(), x.t().exp().sum(1).float())
print(torch.anygpu.stats()["fallbacks"])
def gradient(x):
    x = x[None].requires_grad_()
    return torch.autograd.grad(torch.conv1d(x, x[..., :2]).sum(), x)[0].cpu()
torch.testing.assert_close(gradient(x.to("anygpu")), gradient(x))
"""
    assert run_python("-c", code, ANYGPU_DISABLE="float64", ANYGPU_STRICT="0").stdout == "3\n"
