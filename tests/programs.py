"""Random programs over aliasing views, with frees and reads in between.

`python tests/programs.py FIRST END` checks those seeds against the CPU, and prints a digest for each.
"""

import hashlib
import math
import random
import sys

import torch

DTYPES = [torch.float32] * 4 + [torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.uint8]
SHAPES = [(24,), (4, 6), (6, 4), (2, 3, 4), (8, 8), (5, 7), (16, 48), (3, 16, 16), (33, 40), (2, 4100)]


class Program:
    """An exact program keeps to small whole numbers, so every device must give the same values."""

    def __init__(self, seed, device):
        self.random, self.device, self.exact = random.Random(seed), device, seed % 2 == 0
        self.generator = torch.Generator().manual_seed(seed)
        self.shape = self.random.choice(SHAPES)
        self.tensors, self.reads = [], []
        torch.manual_seed(seed)

    def run(self):
        steps = [self.compute] * 6 + [self.update] * 3 + [self.view] * 2 + [self.free] * 2
        steps += [self.reduce] * 2 + [
            self.rearrange,
            self.read,
            self.multiply,
            self.differentiate,
            self.foreach,
        ]
        self.tensors = [self.fresh(self.shape) for _ in range(2)]
        for _ in range(self.random.randint(5, 30)):
            self.random.choice(steps)()
        return self.reads + [x.cpu() for x in self.tensors]

    def fresh(self, shape):
        values = torch.randn(shape, generator=self.generator) * 3
        dtype = self.random.choice(DTYPES)
        return (
            (values.round().abs() if self.exact or dtype == torch.uint8 else values).to(dtype).to(self.device)
        )

    def pick(self):
        return self.tensors[-1] if self.random.random() < 0.5 else self.random.choice(self.tensors)

    def partner(self, x):
        """A tensor that broadcasts to `x`, often a view of another."""
        for y in self.random.sample(self.tensors, len(self.tensors)):
            for form in y, y.permute(list(range(y.dim()))[::-1]), y.unsqueeze(-1):
                pairs = zip(reversed(form.shape), reversed(x.shape), strict=False)
                if (
                    form.dim() <= x.dim()
                    and all(a in (1, b) for a, b in pairs)
                    and self.random.random() < 0.7
                ):
                    return self.unary(form) if self.random.random() < 0.4 else form
        return self.fresh(x.shape[self.random.randint(0, x.dim()) :])

    def bounded(self, x):
        return x.clamp(0, 11) if self.exact else x

    def unary(self, x):
        choices = [torch.neg, torch.abs, torch.clone, lambda x: x + 2, lambda x: x * 3]
        choices.append(lambda x: x.clamp(0, 99).to(self.random.choice(DTYPES)))
        if not self.exact:
            choices += [
                torch.tanh,
                torch.sigmoid,
                lambda x: x / 7,
                lambda x: x * 0.3 + torch.rand_like(x.float()),
            ]
        return self.bounded(self.random.choice(choices)(x))

    def expression(self, x):
        for _ in range(self.random.randint(1, 3)):
            if self.random.random() < 0.5:
                x = self.unary(x)
            else:
                binary = self.random.choice(
                    [torch.add, torch.mul, torch.maximum, lambda a, b: torch.where(a > b, a, b * 2)]
                )
                x = self.bounded(binary(x, self.partner(x)))
            if self.random.random() < 0.2:
                x = self.viewed(x)
        return x

    def viewed(self, x):
        if x.dim() == 0:
            return x.unsqueeze(0)
        axis = self.random.randrange(x.dim())
        size = x.shape[axis]
        start = self.random.randrange(size)
        views = [
            lambda: x.transpose(axis, -1),
            lambda: x.narrow(axis, start, self.random.randint(1, size - start)),
            lambda: x.movedim(axis, 0)[::2],
            lambda: x.select(axis, start),
            lambda: x.reshape(-1),
            lambda: x.unflatten(axis, (math.gcd(size, 4), -1)),
            lambda: x.expand(2, *x.shape) if x.dim() < 4 else x,
        ]
        return self.random.choice(views)()

    def compute(self):
        self.tensors.append(self.expression(self.pick()))

    def view(self):
        self.tensors.append(self.viewed(self.pick()))

    def update(self):
        x = self.viewed(self.pick()) if self.random.random() < 0.5 else self.pick()
        if any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True)):
            return
        y = self.partner(x)
        if y.untyped_storage()._cdata == x.untyped_storage()._cdata:
            y = y.clone()
        y = y if torch.can_cast(y.dtype, x.dtype) else y.clamp(0, 99).to(x.dtype)
        upload = torch.full(x.shape, 5).to(x.dtype)
        updates = [
            x.add_,
            x.mul_,
            x.copy_,
            lambda _: x.fill_(1),
            lambda _: x.add_(x),
            lambda _: x.copy_(upload),
        ]
        self.random.choice(updates)(y)
        if self.exact:
            x.clamp_(0, 11)

    def free(self):
        if len(self.tensors) > 1:
            del self.tensors[self.random.randrange(len(self.tensors))]

    def reduce(self):
        x = self.expression(self.pick())
        axis = self.random.choice([None, *range(x.dim())])
        if self.random.random() < 0.3:
            self.tensors.append(x)
        reductions = [
            lambda: x.float().sum(axis),
            lambda: x.amax(() if axis is None else axis),
            lambda: x.argmax(axis),
        ]
        reductions += [] if self.exact else [lambda: x.float().mean(axis), lambda: x.sum(axis)]
        result = self.random.choice(reductions)()
        self.tensors.append(result % 12 if self.exact else result)

    def rearrange(self):
        x = torch.atleast_1d(self.pick())
        if x.numel() < 20_000:
            self.tensors.append(
                self.random.choice(
                    [lambda: torch.cat([self.unary(x), x], -1), lambda: self.unary(x).flip(0)]
                )()
            )

    def multiply(self):
        x = torch.atleast_2d(self.expression(self.pick())).float()
        if x.shape[-2] < 100:
            self.tensors.append(self.bounded(x @ x.mT))

    def differentiate(self):
        x = self.pick().float().detach().requires_grad_()
        self.tensors.append(self.bounded(torch.autograd.grad((x * x + x).sum(), x)[0]))

    def foreach(self):
        results = torch._foreach_add([self.pick(), self.pick()], 1)
        torch._foreach_mul_(results, 2)
        self.tensors += map(self.bounded, results)

    def read(self):
        x = self.pick()
        self.reads.append(
            x.to("cpu", copy=True) if self.random.random() < 0.5 else torch.tensor(x.flatten()[0].item())
        )


def digest(seed, device="anygpu"):
    """Every NaN counts as the same bits."""
    program = Program(seed, device)
    results = program.run()
    if program.exact:
        torch.testing.assert_close(
            results, Program(seed, "cpu").run(), rtol=0, atol=0, msg=lambda m: f"seed {seed}: {m}"
        )
    total = hashlib.sha256()
    for result in results:
        total.update(torch.where(result.isnan(), math.nan, result.double()).numpy().tobytes())
    return total.hexdigest()[:16]


if __name__ == "__main__":
    import torch_anygpu

    torch_anygpu.enable()
    torch.set_num_threads(1)
    for seed in range(*map(int, sys.argv[1:])):
        # The second run makes plans, and the third follows them.
        (only,) = {digest(seed) for _ in range(3)}
        print(seed, only)
    print(torch.anygpu.stats(), file=sys.stderr)
