"""An export follows the state that its function changes on the host, or is refused."""

import copy
import functools
import itertools
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from parity import DEVICE
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from torch_anygpu import export_web

STEPS = 0


class Training:
    def __init__(self, kind=torch.optim.SGD, lr=0.1, **options):
        self.model = nn.Linear(4, 1).to(DEVICE)
        self.optimizer = kind(self.model.parameters(), lr, **options)
        self.count, self.after = 0, lambda: None

    def step(self, x):
        self.optimizer.zero_grad()
        loss = self.model(x).square().mean()
        loss.backward()
        self.optimizer.step()
        self.after()
        return loss

    def set_rate(self, rate):
        self.optimizer.param_groups[0]["lr"] = rate


@pytest.fixture
def export(tmp_path):
    return lambda function: export_web(function, (torch.ones(2, 4, device=DEVICE),), tmp_path / "site")


def constant(optimizer):
    return lr_scheduler.ConstantLR(optimizer, total_iters=50)


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 10),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 50]),
    "constant": constant,
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10**9),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, 100),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 99 else 0.1),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(optimizer, [constant(optimizer)] * 2, [20]),
    "chain": lambda optimizer: lr_scheduler.ChainedScheduler([constant(optimizer)]),
    "plateau": lr_scheduler.ReduceLROnPlateau,
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_schedule_is_refused_and_goes_on_as_if_nothing_had_happened(name, export, tmp_path):
    def rates(is_exported):
        training = Training()
        scheduler = SCHEDULERS[name](training.optimizer)
        training.after = functools.partial(scheduler.step, *[1.0] * (name == "plateau"))
        if is_exported:
            with pytest.raises(RuntimeError, match="changes from call to call on the host"):
                export(training.step)
        history = [repr(scheduler.state_dict().get("last_epoch")), training.optimizer.state_dict()]
        for _ in range(60):
            training.optimizer.step()
            training.after()
            history.append(training.optimizer.param_groups[0]["lr"])
        return history

    assert rates(True) == rates(False) and not (tmp_path / "site").exists()


@dataclass(slots=True)
class Slotted:
    steps: int = 0


def counters():
    """Functions that return 1, 2, 3 and so on, each with its count in another kind of place."""
    cell, box, slotted, items = 0, SimpleNamespace(n=0), Slotted(), {"n": [0.0]}
    tensor, array, pair = torch.zeros(()), np.zeros(1), (0, "steps")

    class Shared:
        n = 0

    def in_closure():
        nonlocal cell
        cell += 1
        return cell

    def in_global():
        global STEPS
        STEPS += 1
        return STEPS

    def in_tuple():
        nonlocal pair
        pair = (pair[0] + 1, "steps")
        return pair[0]

    def in_attribute(holder, name):
        setattr(holder, name, getattr(holder, name) + 1)
        return getattr(holder, name)

    def in_replaced_list():
        items["n"] = [items["n"][0] + 1]
        return items["n"][0]

    holders = (box, "n"), (slotted, "steps"), (Shared, "n")
    return [
        *(in_closure, in_global, in_tuple, in_replaced_list),
        *(functools.partial(in_attribute, *holder) for holder in holders),
        lambda: tensor.add_(1).item(),
        lambda: np.add(array, 1, out=array)[0],
    ]


DECISIONS = [
    lambda n: n % 8 == 0,
    lambda n: n > 1000,
    lambda n: [0, 0, 0, 0, 1][n if isinstance(n, int) else int(n)],
    lambda n: n in {10, 20},
    lambda n: 0.1 ** (n // 10) < 1,
]


def test_a_counter_that_decides_something_is_refused_and_restored(export, monkeypatch):
    monkeypatch.setitem(globals(), "STEPS", 0)
    for count, decide in zip(counters(), itertools.cycle(DECISIONS)):
        with pytest.raises(RuntimeError, match="changes from call to call on the host"):
            export(lambda x, count=count, decide=decide: x * 2 if decide(count()) else x * 3)
        assert count() == 1


def test_rates_that_are_set_by_hand_are_refused(export):
    def warm_up():
        training.count += 1
        training.set_rate(min(1, training.count / 100))

    def wrap_around():
        if training.count == 0:
            training.set_rate(0.2)
        training.count = (training.count + 1) % 8

    def halve():
        training.set_rate(training.optimizer.param_groups[0]["lr"] / 2)

    rates = [0.1] * 9 + [0.01]
    sources = iter(rates), (rates[i] for i in range(10)), itertools.count(1)
    drawn = [lambda source=source: training.set_rate(min(0.1, next(source))) for source in sources]
    drawn.append(lambda: training.set_rate(rates.pop(0)))
    for after in (warm_up, wrap_around, halve, *drawn):
        training = Training()
        training.after = after
        with pytest.raises(RuntimeError, match="changes from call to call on the host"):
            export(training.step)
        assert (training.count, training.optimizer.param_groups[0]["lr"]) == (0, 0.1)
    assert len(rates) == 10


def test_iterators_that_hide_their_place_are_refused_only_if_advanced(export):
    scales = [1.0] * 9 + [2.0]
    for source in (itertools.cycle(scales), map(float, scales), (scale for scale in scales)):
        state = SimpleNamespace(source=source)
        with pytest.raises(RuntimeError, match="source, which changes"):
            export(lambda x, state=state: x * next(state.source))
        export(lambda x, state=state: x * 2)
        assert state.source is source


def test_random_branches_are_refused_and_draw_nothing(export):
    own, modern, generator = random.Random(0), np.random.default_rng(0), torch.Generator()
    draws = [random.random, np.random.rand, lambda: torch.rand([]), lambda: torch.rand(1).item()]
    draws += [lambda: own.random(), lambda: modern.random(), lambda: torch.rand(1, generator=generator)]

    def seed():
        for reset in (random.seed, np.random.seed, torch.manual_seed, own.seed, generator.manual_seed):
            reset(0)
        modern.bit_generator.state = np.random.PCG64(0).state

    for draw in draws:
        seed()
        with pytest.raises(RuntimeError, match="changes from call to call on the host"):
            export(lambda x, draw=draw: x * 2 if draw() < 1e-9 else x * 3)
        first = draw()
        seed()
        assert first == draw()


def test_averages_that_count_are_refused(export):
    training, norm = Training(), nn.BatchNorm1d(4, momentum=None).to(DEVICE)
    average = swa_utils.AveragedModel(training.model)
    training.after = lambda: average.update_parameters(training.model)
    before = copy.deepcopy([average.state_dict(), norm.state_dict()])
    for function in (training.step, norm):
        with pytest.raises(RuntimeError, match="host"):
            export(function)
    torch.testing.assert_close([average.state_dict(), norm.state_dict()], before, rtol=0, atol=0)


def test_state_that_decides_nothing_is_allowed(export):
    training, log = Training(torch.optim.RMSprop), []

    average = swa_utils.AveragedModel(training.model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn())
    training.model.compile(backend="eager")

    def after():
        average.update_parameters(training.model)
        if training.count == 0 or torch.rand([]) < 0.0:
            log.append("first")
        training.count += 1
        log.extend([f"step {training.count:2d}", training.count * 2])

    training.after = after
    export(training.step)
    assert training.count == 0 and log == ["first", "step  1", 2, "step  2", 4, "step  3", 6]
    assert type(log[-1]) is int and average.n_averaged == 0


@pytest.mark.slow
def test_a_schedule_on_the_device_is_followed(export, page, tmp_path):
    training = Training(lr=torch.tensor(0.1, device=DEVICE), fused=True)
    scheduler = lr_scheduler.ExponentialLR(training.optimizer, 0.7)
    training.after = scheduler.step
    export(training.step)
    assert scheduler.last_epoch == 0 and scheduler.get_last_lr()[0].item() == pytest.approx(0.1)
    with page.showing(tmp_path / "site"):
        page.run("window.model = await (await import('./model.js')).load()")
        for _ in range(12):
            loss = page.run("return (await model.run(new Float32Array(8).fill(1)))[0][0]")
            assert loss == pytest.approx(training.step(torch.ones(2, 4, device=DEVICE)).item(), 1e-4, 1e-7)
