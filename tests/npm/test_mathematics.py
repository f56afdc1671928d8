"""Fourier transforms and linear algebra. Each case is an expression that both languages can run."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

FOURIER = [
    "fft.fft(signal)",
    "fft.fft(z, 7, 0, 'ortho')",
    "fft.ifft(z, {'n': 4, 'norm': 'forward'})",
    "fft.rfft(signal.t(), 16, 0)",
    "fft.rfft(signal, 9).mul(z.real).abs()",
    "fft.irfft(z)",
    "fft.irfft(z, 11, 0)",
    "fft.irfft(fft.rfft(long).mul(fft.rfft(long).conj()), 67, -1, 'ortho').mul(0.01)",
    "fft.fftshift(fft.fft2(signal, {'norm': 'ortho'}))",
    "fft.ifftn(z, [4], [0]).add(2).angle()",
    "fft.rfftn(many, [2, 6])",
    "fft.irfft2(z, [-1, 6])",
    "fft.ifftshift(signal, 0).add(fft.fftfreq(12, 0.5)).add(fft.rfftfreq(23))",
    "fft.ifft(torch.view_as_complex(signal.flatten().narrow(0, 1, 8).clone().view(4, 2)))",
    "torch.polar(signal.abs(), signal).add(torch.complex(signal, signal.sum()))",
    "fft.fft(signal.narrow(0, 0, 1), 1).abs().add(fft.rfft(signal.mul(0)).abs().sum())",
]
# The signs of eigenvectors and singular vectors are arbitrary, so the cases cancel them.
ALGEBRA = [
    "linalg.solve(many, sides)",
    "linalg.solve(many, many.sum(1))",
    "linalg.solve(large, large.sum(0))",
    "linalg.solve(many, sides.t().narrow(0, 0, 1), {'left': False})",
    "linalg.inv(many.flip([1]))",
    "linalg.det(many.flip([1]).roll(1, 1).mul(0.3))",
    "linalg.slogdet(many.roll(1, 2)).logabsdet.mul(linalg.slogdet(many.roll(1, 2)).sign)",
    "linalg.solve_triangular(many, sides, {'upper': True})",
    "linalg.solve_triangular(many.div(3), sides.t(), {'upper': True, 'left': False, 'unitriangular': True})",
    "linalg.cholesky(many.matmul(many.mT))",
    "linalg.cholesky(large.matmul(large.mT), {'upper': True})",
    "linalg.eigvalsh(many, 'U').add(linalg.eigvalsh(many.detach()))",
    "linalg.eigh(many).eigenvectors.square()",
    "linalg.svdvals(sides).add(linalg.svdvals(sides.t().detach()))",
    "linalg.svd(sides.detach()).U.narrow(1, 0, 2).square().matmul(linalg.svd(sides.detach()).Vh.square())",
    "linalg.pinv(sides).add(linalg.pinv(sides.t()).t())",
    "linalg.pinv(sides.detach().repeat(1, 2), {'rtol': 0.001})",
    "linalg.qr(sides.detach(), 'complete').Q",
    "linalg.qr(sides.detach().t()).R.add(linalg.qr(many.detach(), 'r').R.sum())",
    "linalg.det(many.detach().narrow(1, 0, 0).narrow(2, 0, 0))",
    "linalg.inv(many.detach().narrow(0, 0, 0))",
]
RUN = """
const { fft, linalg } = torch, True = true, False = false, results = {};
const inputs = await torch.load("inputs.safetensors"), { signal, long, pairs, many, large, sides } = inputs;
const leaves = Object.entries(inputs).map(([name, x]) => [name, x.requires_grad_()]);
const ramp = (x) => torch.linspace(0.5, 1.5, x.numel()).view(x.shape);
for (const [i, text] of cases.entries()) {
  const value = torch.scope(() => { const z = torch.view_as_complex(pairs); return eval(text); });
  const out = (results[text] = value.dtype === "complex64" ? torch.view_as_real(value) : value);
  if (out.requires_grad) out.backward({ gradient: ramp(out) });
  for (const [name, x] of leaves)
    if (x.grad) (results[`${name} of ${text}`] = x.grad.clone()), (x.grad = null);
}
writeFileSync("results.safetensors", await torch.save(results));
"""


@pytest.mark.parametrize("cases", [FOURIER, ALGEBRA], ids=["fft", "linalg"])
def test_values_and_gradients_are_pytorchs(project, cases):
    inputs = {"signal": torch.randn(3, 12), "long": torch.randn(67), "pairs": torch.randn(3, 5, 2)}
    inputs |= {"many": torch.randn(2, 4, 4) + 4 * torch.eye(4), "sides": torch.randn(4, 2)}
    inputs["large"] = torch.randn(37, 37) / 12 + 2 * torch.eye(37)
    save_file(inputs, project.folder / "inputs.safetensors")
    project.run(RUN, cases=cases)
    expected = {}
    for text in cases:
        leaves = {name: x.clone().requires_grad_() for name, x in inputs.items()}
        names = {"torch": torch, "fft": torch.fft, "linalg": torch.linalg}
        names |= leaves | {"z": torch.view_as_complex(leaves["pairs"])}
        value = eval(re.sub(r", \{", ", **{", text), names)
        out = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        if out.requires_grad:
            out.backward(torch.linspace(0.5, 1.5, out.numel()).view(out.shape))
        expected[text] = out.detach()
        expected |= {f"{name} of {text}": x.grad for name, x in leaves.items() if x.grad is not None}
    torch.testing.assert_close(
        load_file(project.folder / "results.safetensors"), expected, rtol=1e-4, atol=1e-4
    )


def test_mistakes_are_named_and_nothing_leaks(project):
    project.run("""
        const { fft, linalg } = torch, ones = torch.ones([2, 2]), z = fft.rfft(ones);
        const learning = torch.eye(2).requires_grad_();
        for (const [mistake, message] of [
          [() => linalg.inv(torch.ones([2, 3])), /square/],
          [() => linalg.det(ones.half()), /float32/],
          [() => linalg.solve(ones, torch.ones([3])), /no system/],
          [() => linalg.qr(learning).Q.sum().backward(), /no gradient for Q/],
          [() => fft.fft(ones, 0), /0 points/],
          [() => fft.fftn(ones, null, [0, 0]), /twice/],
          [() => fft.rfft(z), /must be Tensor/],
          [() => torch.exp(z), /must be Tensor/],
          [() => z.abs(1), /too many/],
        ]) assert.throws(mistake, message);
        await assert.rejects(linalg.inv(ones).tolist(), /singular/);
        await assert.rejects(linalg.cholesky(ones.neg()).tolist(), /positive-definite/);
        await assert.rejects(linalg.svdvals(ones.mul(NaN)).tolist(), /not finite/);
        const held = [];
        for (let round = 0; round < 40; ++round) {
          const spectrum = fft.rfft(ones), [power, determinant] = torch.scope(() =>
            [spectrum.abs().tolist(), linalg.det(learning.add(round)).item()]);
          spectrum.dispose();
          assert.deepEqual(await power, [[2, 0], [2, 0]]);
          assert(Math.abs((await determinant) - (1 + 2 * round)) < 1e-3);
          held.push(torch.stats().allocated_bytes);
        }
        assert(held.at(-1) <= held[1]);
    """)
