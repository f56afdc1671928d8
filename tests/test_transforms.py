"""Derivatives beyond the first reverse one, and vmap."""

import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, assert_same, check
from torch.nn.attention import SDPBackend, sdpa_kernel

CLOSE = {"rtol": 1e-4, "atol": 1e-4, "strides": False}
VARIANTS = {
    "plain": lambda device: {},
    "causal": lambda device: {"is_causal": True, "scale": 0.3},
    "masked": lambda device: {"attn_mask": torch.ones(5, 7, dtype=torch.bool, device=device).tril(-1)},
}


@pytest.fixture(params=VARIANTS)
def attend(request):
    def attention(q, k, v):
        fused = [SDPBackend.FLASH_ATTENTION] * (not q.is_cpu)  # the CPU's has only a first derivative
        with sdpa_kernel([SDPBackend.MATH, *fused]):
            return F.scaled_dot_product_attention(
                q, k, v, enable_gqa=True, **VARIANTS[request.param](q.device)
            )

    return attention


def inputs(*batch):
    torch.manual_seed(0)
    return torch.randn(*batch, 2, 4, 5, 8), torch.randn(*batch, 2, 2, 7, 8), torch.randn(*batch, 2, 2, 7, 8)


def test_attention_under_vmap_and_grad(attend):
    check(torch.vmap(attend), *inputs(3), **CLOSE)
    check(torch.vmap(torch.func.grad(lambda *x: attend(*x).square().sum(), (0, 1, 2))), *inputs(3), **CLOSE)


def test_attention_in_forward_mode(attend):
    check(lambda *x: torch.func.jvp(attend, x, tuple(y.cos() for y in x)), *inputs(), **CLOSE)


def test_attention_differentiates_twice(attend):
    def penalty(*x):
        x = [y.requires_grad_() for y in x]
        slopes = torch.autograd.grad(attend(*x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(sum(slope.square().mean() for slope in slopes), x)

    check(penalty, *inputs(), **CLOSE)


def test_a_differentiable_gradient_drops_what_attention_dropped():
    x = [y.to(DEVICE).requires_grad_() for y in inputs()]
    loss = F.scaled_dot_product_attention(*x, dropout_p=0.4, enable_gqa=True).square().sum()
    composed = torch.autograd.grad(loss, x, create_graph=True)
    assert_same(composed, [y.cpu() for y in torch.autograd.grad(loss, x)], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.float64, 1e-7)])
def test_gradients_of_gamma_and_dirichlet_samples(dtype, tolerance):
    shapes = torch.logspace(-1, 3, 40, dtype=dtype).repeat(30, 1)
    close = {"rtol": tolerance, "atol": tolerance / 100}
    check(torch._standard_gamma_grad, shapes, torch._standard_gamma(shapes), **close)
    pairs = torch.stack([shapes, shapes.flatten()[torch.randperm(1200)].view(30, 40)], -1)
    totals = pairs.sum(-1, True).expand_as(pairs)
    check(torch._dirichlet_grad, torch._sample_dirichlet(pairs), pairs, totals, **close)
