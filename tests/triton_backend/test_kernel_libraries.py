"""Liger's and flash-linear-attention's kernels, unedited, against PyTorch on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from triton.runtime.autotuner import Autotuner

from torch_anygpu._triton import launcher

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
# Of the error's norm to the answer's.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def results_and_gradients(function, inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    results = function(*(x.clone() for x in inputs))  # Liger overwrites some
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    slopes = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in results]
    return [y.detach().cpu().double() for y in (*results, *torch.autograd.grad(results, inputs, slopes))]


def check(ours, reference, dtype, *inputs):
    inputs = [x.to(dtype) for x in inputs]
    found = results_and_gradients(ours, [x.to("anygpu") for x in inputs])
    expected = results_and_gradients(reference, [x.double() for x in inputs])
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)]
    assert all(error < TOLERANCES[dtype] for error in errors), errors


@DTYPES
@pytest.mark.parametrize("shape", [(37, 1008), (3, 5, 77)])
def test_rms_norm(dtype, shape):
    check(
        lambda x, weight: LigerRMSNormFunction.apply(x, weight, 1e-6),
        lambda x, weight: F.rms_norm(x, shape[-1:], weight, 1e-6),
        dtype,
        torch.randn(shape),
        torch.randn(shape[-1]),
    )


def test_rms_norm_of_many_short_rows():
    check(
        lambda x, weight: LigerRMSNormFunction.apply(x, weight, 1e-6),
        lambda x, weight: F.rms_norm(x, (16,), weight, 1e-6),
        torch.float32,
        torch.randn(32771, 16),
        torch.randn(16),
    )


ROWS, WEIGHTS = (37, 80), (80,)
NORMS = {
    "rms": (
        lambda x, weight: LigerRMSNormFunction.apply(x, weight, 1e-6),
        lambda x, weight: F.rms_norm(x, WEIGHTS, weight, 1e-6),
        [ROWS, WEIGHTS],
    ),
    "rms of a sum": (
        lambda x, y, weight: LigerFusedAddRMSNormFunction.apply(x, y, weight, 1e-6),
        lambda x, y, weight: (F.rms_norm(x + y, WEIGHTS, weight, 1e-6), x + y),
        [ROWS, ROWS, WEIGHTS],
    ),
    "layer": (
        lambda x, weight, bias: LigerLayerNormFunction.apply(x, weight, bias, 1e-6),
        lambda x, weight, bias: F.layer_norm(x, WEIGHTS, weight, bias, 1e-6),
        [ROWS, WEIGHTS, WEIGHTS],
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_gets_more_than_one_program_for_its_gradients(name, monkeypatch):
    grids, launch = [], launcher._launch
    monkeypatch.setattr(launcher, "_launch", lambda *given: (grids.append(given[0][2]), launch(*given)))
    ours, reference, shapes = NORMS[name]
    check(ours, reference, torch.float32, *map(torch.randn, shapes))
    assert len(grids) == 2 and grids[1] > 1


def test_layer_norm_with_a_frozen_weight():
    ours, reference, shapes = NORMS["layer"]
    x, weight, bias = map(torch.randn, shapes)
    check(
        lambda x, bias: ours(x, weight.to(x), bias),
        lambda x, bias: reference(x, weight.to(x), bias),
        torch.float32,
        x,
        bias,
    )


@pytest.mark.parametrize("compiles", [False, True])
def test_a_llama_with_ligers_layers(compiles, monkeypatch):
    from liger_kernel.transformers import LigerRMSNorm, LigerSwiGLUMLP, liger_rotary_pos_emb
    from transformers.models.llama import modeling_llama as llama

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "vocab_size": 50}
    config, tokens = llama.LlamaConfig(num_hidden_layers=1, **sizes), torch.randint(50, (2, 9))

    def gradients(model, tokens):
        model(tokens, labels=tokens).loss.backward()
        return [weight.grad.cpu() for weight in model.parameters()]

    plain = llama.LlamaForCausalLM(config)
    expected = gradients(plain, tokens)
    monkeypatch.setattr(llama, "LlamaRMSNorm", LigerRMSNorm)
    monkeypatch.setattr(llama, "LlamaMLP", LigerSwiGLUMLP)
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", liger_rotary_pos_emb)
    model = llama.LlamaForCausalLM(config).to("anygpu")
    model.load_state_dict(plain.state_dict())
    if compiles:
        model.model.layers[0].post_attention_layernorm.compile()
        model.model.layers[0].mlp.compile()
    torch.testing.assert_close(gradients(model, tokens.to("anygpu")), expected)


@DTYPES
def test_swiglu(dtype):
    check(LigerSiLUMulFunction.apply, lambda a, b: F.silu(a) * b, dtype, *torch.randn(2, 9, 1376) * 3)


@DTYPES
def test_rope(dtype):
    angles = torch.randn(1, 7, 32).repeat(1, 1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def rotate(x):
        return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin

    check(
        lambda q, k: LigerRopeFunction.apply(q, k, cos.to("anygpu"), sin.to("anygpu")),
        lambda q, k: (rotate(q), rotate(k)),
        dtype,
        torch.randn(2, 12, 7, 64),
        torch.randn(2, 3, 7, 64),
    )


@DTYPES
def test_fused_linear_cross_entropy(dtype):
    target = torch.randint(1003, (24,)).index_fill(0, torch.tensor([2, 11]), -100)
    check(
        lambda x, weight: LigerFusedLinearCrossEntropyFunction.apply(x, weight, target.to("anygpu"))[0],
        lambda x, weight: F.cross_entropy(x @ weight.T, target),
        dtype,
        torch.randn(24, 64),
        torch.randn(1003, 64) / 8,
    )


def delta_rule(q, k, v, decay, strength):
    state, outputs = q.new_zeros(*q.shape[::2], q.shape[-1], v.shape[-1]), []
    for t in range(q.shape[1]):
        state = state * decay[:, t, :, None, None].exp()
        surprise = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", strength[:, t], k[:, t], surprise)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, 1) * q.shape[-1] ** -0.5, state


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_chunked_gated_delta_rule(dtype, monkeypatch):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    # Lavapipe would take minutes to compile every configuration.
    prune = Autotuner.prune_configs
    monkeypatch.setattr(Autotuner, "prune_configs", lambda tuner, options: prune(tuner, options)[:1])
    q, k, v = torch.randn(3, 1, 100, 2, 32)
    check(
        lambda *inputs: chunk_gated_delta_rule(*inputs, output_final_state=True),
        delta_rule,
        dtype,
        F.normalize(q, dim=-1),
        F.normalize(k, dim=-1),
        v,
        F.logsigmoid(torch.randn(1, 100, 2) + 3),
        torch.rand(1, 100, 2),
    )
