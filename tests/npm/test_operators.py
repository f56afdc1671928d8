"""Each case is an expression that both languages can run. A last object holds the keyword arguments."""

import pytest
import torch
from twins import compare

UNARY = """abs neg sign square frac floor ceil trunc round reciprocal sqrt rsqrt exp exp2 expm1 log log2
    log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sinc erf sigmoid relu deg2rad
    rad2deg"""
BINARY = """add sub mul div pow atan2 hypot copysign xlogy logaddexp logaddexp2 maximum minimum remainder
    fmod"""

# Those of the groups in VALUES_ONLY have no gradients taken.
CASES = {
    "unary": [f"a.mul(0.4).{name}()" for name in UNARY.split()] + ["a.abs().add(1.5).acosh()"],
    "binary": [f"a.abs().{name}(row.abs())" for name in BINARY.split()]
    + [
        "a.sub(b, {'alpha': 3}).add(2, {'alpha': 0.5})",
        "torch.pow(2, a).add(a.pow(2)).add(a.pow(3)).add(a.pow(0)).add(a.abs().pow(1.7))",
        "a.lerp(b, row).lerp(b, 0.8).clamp(-0.5, 0.7)",
        "torch.where(mask, a, row).masked_fill(mask.logical_not(), 2.5).add(a.where(mask, 0))",
        "a.clone().mul_(b).add_(row).relu_()",
        "a.clone().copy_(row).div_(3)",
    ],
    "specials": [f"odd.{name}()" for name in [*UNARY.split(), "isnan", "isinf", "isfinite"]]
    + [f"odd.unsqueeze(1).{name}(odd)" for name in [*BINARY.split(), "eq", "ne", "lt", "le", "gt", "ge"]]
    + ["odd.pow(0.5)", "odd.pow(-0.5)", "odd.sort().values", "odd.argmax()", "odd.clamp(-1, 1)"],
    # The mean of a slice, max with NaN, a unary operator over strides, and pow(-0.5, -0.5).
    # There are no complex dtypes.
    "founding": [
        "cube.narrow(0, 1, 2).narrow(1, 1, 2).mean(1)",
        "odd.max()",
        "odd.flip([0]).unsqueeze(0).max(1).indices",
        "cube.permute(2, 0, 1).select(1, 2).neg()",
        "torch.full([1], -0.5).pow(torch.full([1], -0.5))",
        "odd.hypot(odd.flip([0]))",
    ],
    "dtypes": [
        "whole.add(1).mul(whole).sub(mask.long())",
        "whole.div(2)",
        "whole.mul(0.5)",
        "whole.floor_divide(-3).add(whole.remainder(4))",
        "whole.int().add(whole.sum())",
        "whole.to(torch.uint8).add(whole.to(torch.int8))",
        "mask.add(mask).logical_xor(a)",
        "a.half().mul(3).add(b.half())",
        "a.half().add(b.bfloat16())",
        "a.bfloat16().mul(b.sum())",
        "a.bfloat16().matmul(b.bfloat16().t())",
        "a.mul(9).long()",
        "whole.sin()",
        "[whole.fmod(-4), whole.div(-4, {'rounding_mode': 'trunc'}), whole.bitwise_not().bitwise_xor(5)]",
        "[mask.bitwise_not().bitwise_and(a.gt(0)), whole.bitwise_or(mask), whole.byte().any(0)]",
        "whole.sum(0).add(mask.sum(0)).cumsum(0)",
        "torch.stack([mask.all(1), mask.any(1), a.narrow(1, 0, 0).all(1)])",
        "mask.count_nonzero(0)",
        "whole.t().matmul(whole)",
        "torch.cat([whole, a])",
        "F.one_hot(labels, 6)",
        "torch.arange(3, 20, 4).add(torch.arange(0, 1, 0.21))",
        "torch.linspace(-1, 2, 6).mul(torch.eye(6))",
        "torch.ones_like(whole).add(torch.zeros([6], {'dtype': torch.int16}))",
    ],
    "scalars": [
        "a.mul(1e-3).half().mul(torch.tensor(1e5)).div(torch.tensor(2e5))",
        "a.mul(1e-3).half().mul(1e5).div(2e5)",
        "a.sum().argmax(-1).add(a.sum().max(0).indices).add(a.sum().sort().indices)",
        "a.sum().softmax(0).add(a.sum().cumsum(-1)).add(a.sum().transpose(0, -1))",
    ],
    "in place": [
        "a.mul(2).max(1).values.mul_(row.sum())",
        "F.relu(F.dropout(a.mul(b).contiguous(), 0.5, false), true)",
        "[(c := a.mul(b)), c.float().mul_(row)]",
        "[(c := torch.ones([6])), c.float().add_(row)]",
        "F.group_norm(images, 3).add_(images)",
        "F.embedding(labels, a.t()).add_(a.matmul(b.t())).tril_().exp_()",
        "a.clone().index_put_([mask], row.sum()).fill_(b.sum()).addcmul_(a, b)",
    ],
    "einsum": [
        *(
            f"torch.einsum('{equation}', a, b)"
            for equation in ["ij,kj->ik", "ij,ij", "ij,kl", "...j,...j->..."]
        ),
        *(f"torch.einsum('{equation}', a.mm(b.t()))" for equation in ["ii", "ii->i", "ji", "ij->", "Ba"]),
        "torch.einsum('bhqd, bhkd -> bhqk', images, images.cos())",
        "torch.einsum('...ij,...jk', images.narrow(0, 0, 1), images.transpose(2, 3))",
        "torch.einsum('ij,j,kj,mkn->nim', [a, row, b, cube])",
        "torch.einsum('ij,ij->j', a.narrow(1, 0, 1), b)",
        "torch.einsum('ij,kj->k', whole, whole)",
    ],
    "views": [
        "cube.permute(2, 0, 1).reshape(5, -1).t().contiguous()",
        "cube.transpose(0, 2).flatten(1).unflatten(1, [2, -1]).unsqueeze(-1).squeeze()",
        "row.expand(2, 3, -1).repeat(2, 1, 2).flip([0, 2])",
        "torch.cat(cube.split([1, 3], 1), 1).add(torch.stack(cube.unbind(0)))",
        "torch.cat([a, b.narrow(1, 2, 0), a.chunk(4, 1)[2]], -1).tril(1).add(1).triu(-1)",
        "a.gather(1, labels.view(-1, 1))",
        "a.index_select(1, labels)",
        "a.scatter(1, labels.view(-1, 1), b.narrow(1, 0, 1))"
        ".add(a.scatter_add(1, labels.expand(4, 4), b.narrow(1, 2, 4)))",
        "a.index_add(1, labels, b.narrow(1, 0, 4))",
        "F.embedding(labels.view(2, 2), a.t())",
        "F.pad(cube, [1, 2, 0, 1], {'value': 3})",
        *(
            f"F.pad(cube, [-1, 3, 2, -2], '{mode}')"
            for mode in ["constant", "reflect", "replicate", "circular"]
        ),
    ],
    "reductions": [
        *(
            f"cube.{name}([0, 2], true).add(cube.{name}(1).{name}())"
            for name in ["sum", "mean", "amax", "amin"]
        ),
        "a.mul(mask).narrow(1, 0, 3).prod(1)",
        "cube.logsumexp(1).add(cube.var(1)).add(cube.std(1, {'correction': 0}))",
        "a.norm().add(a.norm(1, 0)).add(a.norm(3, 0)).add(a.norm(Infinity, 0))",
        "cube.max(1).values.add(cube.min(1).values).add(cube.argmin(1))",
        "cube.cumsum(1).softmax(0).add(cube.log_softmax(-1))",
        "cube.sort(1, true).values.topk(2).values",
        "a.argsort(0)",
    ],
    "products": [
        "a.mm(b.t()).matmul(a).matmul(row)",
        "cube.matmul(cube.select(0, 1).t()).bmm(cube)",
        "cube.unsqueeze(1).matmul(cube.transpose(1, 2))",
        "row.matmul(a.t()).outer(row).add(row.dot(row))",
        "F.linear(images, b, b.sum(1))",
        "F.conv2d(images, filters, filters.sum([1, 2, 3]), {'stride': 2, 'padding': 1})",
        "F.conv2d(images, filters.narrow(1, 0, 1), null, {'groups': 3, 'dilation': [2, 1]})",
        "F.conv_transpose2d(images, filters.transpose(0, 1), null, {'stride': 2, 'output_padding': 1})",
        "F.conv1d(images.select(2, 0), filters.select(2, 0))",
        "F.scaled_dot_product_attention(images, images.cos(), images.sin(), {'is_causal': true})",
        "F.scaled_dot_product_attention(a, b, b, {'attn_mask': mask.narrow(1, 0, 4).tril(-1)})",
        "F.scaled_dot_product_attention(images.narrow(2, 0, 4), images.cos(), images, "
        "{'attn_mask': mask.repeat(1, 2).narrow(1, 0, 7)})",
        "F.scaled_dot_product_attention(images.repeat(1, 1, 6, 2), images.repeat(1, 1, 1, 2), "
        "images.cos().repeat(1, 1, 1, 2), {'scale': 0.05})",
    ],
    "layers": [
        "F.gelu(a).add(F.gelu(b, {'approximate': 'tanh'})).add(F.silu(a)).add(F.leaky_relu(b, 0.2))"
        ".add(F.softplus(a))",
        "F.layer_norm(images, [6], row, row.cos()).add(F.rms_norm(images, [6], row))",
        "F.group_norm(a.view(2, 6, 2), 2, row, row.sin())",
        "F.batch_norm(a, null, null, row, row.cos(), {'training': true})",
        "F.batch_norm(a, row.detach(), row.detach().exp(), row, row.cos())",
        "F.max_pool2d(images, 3, {'stride': 2, 'padding': 1})",
        "F.avg_pool2d(images, [2, 3]).add(F.adaptive_avg_pool2d(images, [3, 2]))",
        "F.interpolate(images, {'scale_factor': 2})",
        "F.interpolate(images, {'size': [5, 9], 'mode': 'bilinear'})",
        "F.cross_entropy(a, labels, {'weight': row.detach().abs(), 'ignore_index': 5})",
        "F.cross_entropy(a, labels, {'reduction': 'none'})",
        "F.mse_loss(a, b).add(F.l1_loss(a, b, {'reduction': 'sum'})).add(F.smooth_l1_loss(a, b))",
        "F.binary_cross_entropy_with_logits(a, b.sigmoid())",
    ],
}
VALUES_ONLY = {"specials", "founding", "dtypes"}


@pytest.mark.parametrize("group", CASES)
def test_results_and_gradients_are_the_cpus(project, group):
    compare(project, CASES[group], differentiates=group not in VALUES_ONLY)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="PyTorch has changed this gradient")
def test_the_gradient_of_clamp_on_its_bounds(project):
    x, zeros = "a.detach().round().add(a.sub(a.detach()))", "row.sub(row.detach())"
    bounds = ["0, 1", zeros, f"null, {zeros}", f"{zeros}, b.sub(b.detach()).add(whole.remainder(3).sub(1))"]
    compare(project, [f"{x}.clamp({pair})" for pair in bounds])
