"""Random training programs, which must do the same eagerly, compiled and replayed.

`python tests/training_programs.py FIRST END` checks those seeds, with and without recomputation.
"""

import random
import re
import sys
import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

DEVICE = "anygpu"
ROWS, WIDTH, STEPS = 4, 8, 14


def noisy(h):
    return F.dropout(h.sin(), 0.4)


def attention(h, p):
    heads = h.reshape(1, 1, ROWS, WIDTH)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3)[0, 0]


def reentrant(h, p):
    return checkpoint(noisy, h * p.bias, use_reentrant=True)


def counted(h, p):
    with torch.no_grad():
        p.total.add_(h.mean(0))
    return h + 1


def added_to_argument(h, p):
    p.into.add_(h)
    return h * 2


def remembered(h, p):
    p.memory.data = h.detach() * 2
    return h.cos()


REPLAYABLE = [
    lambda h, p: h.tanh(),
    lambda h, p: F.linear(h, p.weights[0], p.bias),
    lambda h, p: h @ p.weights[1],
    lambda h, p: h * p.bias + h,
    lambda h, p: noisy(h),
    lambda h, p: h * torch.rand_like(h),
    lambda h, p: (h + p.bias).sigmoid().mul(2).add_(1),
    lambda h, p: F.batch_norm(h, p.mean, p.variance, training=True),
    lambda h, p: h.contiguous().t().contiguous().t(),
    attention,
    counted,
]
OTHERS = [
    lambda h, p: checkpoint(noisy, h * p.bias, use_reentrant=False),
    reentrant,
    lambda h, p: h.tanh().mul_(2),  # its backward pass raises
    added_to_argument,
    remembered,
]


def by_rows(h, p):
    centred = h - h.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 0.1) * p.bias


def changed_after_use(h, p):
    own = h @ p.weights[1]
    bump = ((own * 2).square() + 1).rsqrt() * 2
    return bump + own.mul_(0.5)


def changed_midway(h, p):
    own = h @ p.weights[1]
    doubled = own * 2
    own.add_(1)
    return (doubled.square() + 1).rsqrt() * own


def with_loss(h, p):
    labels = torch.arange(ROWS, device=DEVICE) * 2
    return h * F.cross_entropy(3 * torch.tanh(h / 3), labels, ignore_index=2)


# Chains of cheap operators, whose values a compiled function computes again instead of saving them.
RECOMPUTED = [
    lambda h, p: F.gelu(F.layer_norm(h, [WIDTH], p.bias, eps=0.1)),
    by_rows,
    changed_after_use,
    changed_midway,
    with_loss,
    lambda h, p: F.silu(h @ p.weights[0]) * (h @ p.weights[1]),
    lambda h, p: 0.5 * h * (1 + torch.tanh(h + 0.04 * h.pow(3))),
    lambda h, p: (h + p.bias).softmax(0).square() * 3 + h @ p.weights[0],
    lambda h, p: F.dropout(h.sigmoid().square() * h, 0.3).sigmoid().square(),
]
# What is returned beside the last layer's result `y`, from an earlier one and the input.
REPLAYABLE_EXTRAS = [lambda y, h, x: (), lambda y, h, x: (y.detach().amax(1)[:, None].expand(-1, 3),)]
OTHER_EXTRAS = [
    lambda y, h, x: (h,),
    lambda y, h, x: ((h * 0).square().sum().sqrt(),),  # its slope is not finite
    lambda y, h, x: (y.detach(),),
    lambda y, h, x: (x.contiguous(), y.tanh()),
]


class State:
    def __init__(self):
        self.weights = [(torch.randn(WIDTH, WIDTH) / 3).to(DEVICE).requires_grad_() for _ in range(3)]
        self.bias = torch.randn(WIDTH).to(DEVICE).requires_grad_()
        self.mean, self.total = (torch.zeros(WIDTH, device=DEVICE) for _ in range(2))
        self.variance = torch.ones(WIDTH, device=DEVICE)
        self.into, self.memory = (torch.zeros(ROWS, WIDTH, device=DEVICE) for _ in range(2))

    def parameters(self):
        return [*self.weights, self.bias]


class Program:
    """Even seeds keep to functions that can be replayed. Their callers do all kinds of things, too."""

    def __init__(self, seed, prepare, recomputes=False):
        self.random, self.log = random.Random(seed), []
        torch.manual_seed(seed)
        self.state, is_wild = State(), seed % 2
        layers = self.random.choices(REPLAYABLE + OTHERS * is_wild, k=self.random.randint(1, 4))
        for layer in self.random.sample(RECOMPUTED, 2) if recomputes else ():
            layers.insert(self.random.choice([0, len(layers)]), layer)
        extras = self.random.choice(REPLAYABLE_EXTRAS + OTHER_EXTRAS * is_wild)
        self.form = self.random.choice([self.leaf, self.computed, self.sliced, self.expanded, self.reused])
        self.is_reentrant = reentrant in layers
        self.batch = torch.zeros(ROWS, WIDTH, device=DEVICE)

        def function(x, state):
            h = x
            for layer in layers:
                h = layer(h, state)
            y = h @ state.weights[2]
            return y, *extras(y, h, x)

        self.function = prepare(function)

    def run(self):
        for step in range(STEPS):
            try:
                self.step(is_usual=step < 3 or self.random.random() < 0.4)
            except RuntimeError as error:
                self.log.append(
                    re.search("inplace operation|second time|vmap|$", str(error))[0] or str(error)
                )
            for parameter in self.state.parameters():
                parameter.grad = None
            self.state.into = self.state.into.detach()
            state = self.state
            self.note(state.mean, state.variance, state.total, state.into, state.memory)
            self.note(torch.rand(2, device=DEVICE))
        return self.log

    def note(self, *tensors):
        self.log += [x if x is None else (x.detach().cpu(), x.requires_grad) for x in tensors]

    def step(self, is_usual):
        calls = [
            self.call,
            self.call_twice,
            self.call_in_checkpoint,
            self.call_offloaded,
            self.evaluate_first,
        ]
        meddling = [
            self.hook,
            self.overwrite,
            self.overwrite_data,
            self.update,
            self.replace_data,
            self.add_to,
        ]
        passes = [self.retained, self.repeated, self.none]
        if not self.is_reentrant:  # with which eager mode refuses these, and compiled code takes them
            passes += [self.penalty, self.in_parts, self.asked, self.batched]
        call, meddle, backward = (
            usual if is_usual or self.random.random() < 0.5 else self.random.choice(others)
            for usual, others in ((self.call, calls), (self.none, meddling), (self.backward, passes))
        )
        self.source, self.x = self.form(torch.randn(ROWS, WIDTH).to(DEVICE))
        self.y, *self.extras = call()
        self.note(self.y, *self.extras)
        self.log.append([y.stride() for y in (self.y, *self.extras)])
        self.watched = []
        meddle()
        self.loss = self.y.sin().sum() + self.state.into.sum()
        backward()
        self.note(self.source.grad, *(x.grad for x in self.state.parameters() + self.watched))
        with torch.no_grad():
            for parameter in self.state.parameters():
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad.nan_to_num().clamp(-1, 1), alpha=0.01)

    def leaf(self, values):
        return values.requires_grad_(), values

    def computed(self, values):
        return values.requires_grad_(), values + 1

    def sliced(self, values):
        wide = values.repeat(1, 2).requires_grad_()
        return wide, (wide + 1)[:, WIDTH:]

    def expanded(self, values):
        return values.requires_grad_(), values[:, :1].expand(ROWS, WIDTH)

    def reused(self, values):
        return self.batch.copy_(values), self.batch

    def call(self):
        return self.function(self.x, self.state)

    def call_twice(self):
        first, *_ = self.call()
        second, *extras = self.call()
        return first * second, *extras

    def call_in_checkpoint(self):
        is_reentrant = self.random.random() < 0.5 and self.x.requires_grad
        return (checkpoint(lambda x: self.function(x, self.state)[0], self.x, use_reentrant=is_reentrant),)

    def call_offloaded(self):
        with torch.autograd.graph.save_on_cpu():
            return self.call()

    def evaluate_first(self):
        with torch.no_grad():
            for _ in range(3):
                self.note(*self.call())
        return self.call()

    def none(self):
        pass

    def hook(self):
        self.y.register_hook(lambda grad: None if grad is None else grad * -2)
        self.watched = [y for y in (self.y, self.x, *self.extras) if y.grad_fn is not None]
        for y in self.watched:
            y.retain_grad()

    def overwrite(self):
        self.source.detach().mul_(2)

    def overwrite_data(self):
        self.source.data.mul_(2)
        self.state.weights[2].data.mul_(0.5)

    def update(self):
        self.random.choice(self.state.parameters()).detach().mul_(0.9)

    def replace_data(self):
        parameter = self.random.choice(self.state.parameters())
        parameter.data = parameter.data * 0.9

    def add_to(self):
        self.y = self.x.add_(self.y) if self.form == self.computed else self.y.add_(1)

    def backward(self):
        self.loss.backward()

    def penalty(self):
        wanted = [self.state.weights[2], *[self.source] * self.source.requires_grad]
        slopes = torch.autograd.grad(self.loss, wanted, create_graph=True)
        (self.loss + sum(slope.square().mean() for slope in slopes)).backward()

    def retained(self):
        self.loss.backward(retain_graph=True)
        self.y.mean().backward()

    def repeated(self):
        self.y.sum().backward()
        self.y.mean().backward()

    def in_parts(self):
        first, *others = self.random.sample(self.state.parameters(), 3)
        self.loss.backward(inputs=[first], retain_graph=self.random.random() < 0.5)
        self.y.sum().backward(inputs=others)

    def asked(self):
        wanted = self.state.parameters() + [y for y in (self.source, *self.extras) if y.requires_grad]
        self.note(*torch.autograd.grad(self.loss, wanted, allow_unused=True))

    def batched(self):
        upstream = torch.randn(2, ROWS, WIDTH).to(DEVICE)
        slopes = partial(torch.autograd.grad, self.y, self.state.weights[2])
        is_older = self.random.random() < 0.5
        self.note(*slopes(upstream, is_grads_batched=True) if is_older else torch.vmap(slopes)(upstream))


def assert_same_logs(actual, expected, context):
    for i, (got, want) in enumerate(zip(actual, expected, strict=False)):
        if isinstance(got, tuple) and isinstance(want, tuple):
            scale = max(1, want[0].nan_to_num(0, 0, 0).abs().max().item())
            torch.testing.assert_close(
                got,
                want,
                rtol=0,
                atol=2e-4 * scale,
                equal_nan=True,
                msg=lambda m, i=i: f"{context}, {i}: {m}",
            )
        else:
            assert type(got) is type(want) and got == want, f"{context}, {i}: {got} is not {want}"
    assert len(actual) == len(expected), context


def recomputing_small_tensors():
    return mock.patch("torch_anygpu._recompute.regions.FEWEST_ELEMENTS", 1)


def check_program(seed, recomputes=False):
    with recomputing_small_tensors() if recomputes else nullcontext():
        compare_modes(seed, partial(Program, seed, recomputes=recomputes))


def compare_modes(seed, program):
    expected = program(lambda function: function).run()
    for mode in "default", "reduce-overhead":
        torch.compiler.reset()
        with warnings.catch_warnings() if seed % 2 == 0 else nullcontext():
            if seed % 2 == 0:
                warnings.filterwarnings("error", ".*without replay")
            actual = program(partial(torch.compile, mode=mode)).run()
        assert_same_logs(actual, expected, f"seed {seed}, {mode}")


if __name__ == "__main__":
    import torch_anygpu

    torch_anygpu.enable()
    warnings.simplefilter("ignore")
    for seed in range(*map(int, sys.argv[1:])):
        check_program(seed)
        check_program(seed, recomputes=True)
