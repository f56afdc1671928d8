"""Runs expressions in both languages, and compares their results and gradients.

A last object holds the keyword arguments. `make(Class, ...)` constructs; `through(module, ...)` gives a
module's results and its state; `descend(optimizer)` and `rates(scheduler)` take some steps.
"""

import json
import math
import re
import warnings

import torch
from parity import SPECIALS
from safetensors.torch import load_file, save_file
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR, StepLR

SCRIPT = """
const wave = (x, phase) =>
  torch.arange(x.numel()).mul(7).add(phase).remainder(11).sub(5).div(8).view(x.shape);
const flat = (result) => [result].flat(Infinity).filter((x) => x != null).map((x) =>
  (x instanceof torch.Tensor ? x : torch.tensor(x)));
let leaves;
const helpers = {
  torch, nn, F, optim, schedulers: optim.lr_scheduler,
  make: (Class, ...given) => new Class(...given),
  through(module, ...given) {
    for (const [i, [name, parameter]] of module.named_parameters().entries()) {
      torch.no_grad(() => parameter.copy_(wave(parameter, i)));
      leaves.push([name, parameter]);
    }
    const [like] = module.parameters(), input = (x) => (like && x?.is_floating_point?.() ? x.to(like) : x);
    const call = () => module.call(...given.map(input));
    return [call(), module.eval() && call(), Object.values(module.state_dict()).map((x) => x.detach())];
  },
  descend(optimizer) {
    const [weight] = optimizer.param_groups[0].params;
    for (let step = 0; step < 4; ++step) {
      optimizer.zero_grad();
      optimizer.step(() => weight.mul(3 ** (1 - step)).square().sum().backward());
      optimizer.load_state_dict(optimizer.state_dict());
    }
    return weight.detach();
  },
  halved: (step) => 0.5 ** step,
  warmed_up(optimizer) {
    const { LinearLR, CosineAnnealingLR, StepLR, SequentialLR } = optim.lr_scheduler;
    const phases = [new LinearLR(optimizer), new CosineAnnealingLR(optimizer, 5), new StepLR(optimizer, 2)];
    return new SequentialLR(optimizer, phases, [3, 7]);
  },
  rates(scheduler, ...metrics) {
    return Array.from({ length: 12 }, (_, step) => {
      scheduler.step(...metrics.map((list) => list[step % list.length]));
      scheduler.load_state_dict(JSON.parse(JSON.stringify(scheduler.state_dict())));
      return [...scheduler.get_last_lr(), scheduler.optimizer.param_groups[0].momentum];
    });
  },
};
const results = {}, errors = {}, originals = torch.load(readFileSync("inputs.safetensors"));
for (const [number, source] of cases.entries()) {
  try {
    torch.scope(() => {
      const used = Object.entries(originals).filter(([name]) => RegExp(`\\\\b${name}\\\\b`).test(source));
      const inputs = used.map(([name, x]) => [name, x.clone()]);
      leaves = inputs.filter(([, x]) => x.dtype === "float32");
      for (const [, leaf] of leaves) leaf.requires_grad = differentiates;
      const names = { ...helpers, ...Object.fromEntries(inputs) };
      const outputs = flat(new Function(...Object.keys(names), `return ${source}`)(...Object.values(names)));
      for (const [i, y] of outputs.entries()) results[`${number} ${i}`] = y.detach().keep();
      for (const [i, y] of outputs.entries())
        if (y.requires_grad) y.backward(wave(y, i).add(0.25).to(y.dtype), true);
      for (const [name, leaf] of leaves) if (leaf.grad) results[`${number} ${name}`] = leaf.grad.keep();
    });
  } catch (error) {
    errors[source] = error.message;
  }
}
assert.deepEqual(errors, {});
writeFileSync("results.safetensors", await torch.save(results));
"""


def inputs():
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "a": [4, 6],
        "b": [4, 6],
        "row": [6],
        "cube": [3, 4, 5],
        "images": [2, 3, 7, 6],
        "filters": [6, 3, 3, 2],
    }
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()} | {
        "odd": torch.tensor(SPECIALS),
        "whole": torch.randint(-9, 10, (4, 6), generator=generator),
        "mask": torch.rand(4, 6, generator=generator) < 0.6,
        "labels": torch.tensor([2, 0, 5, 2]),
    }


def wave(x, phase):
    return (((torch.arange(x.numel()) * 7 + phase) % 11 - 5) / 8).view(x.shape)


def flat(result):
    if isinstance(result, list | tuple):
        return [x for part in result if part is not None for x in flat(part)]
    if isinstance(result, torch.Tensor):
        return [result]
    return [torch.tensor(result if isinstance(result, bool) else float(result))]


class Helpers:
    def __init__(self, leaves):
        self.leaves = leaves

    def through(self, module, *given, **named):
        for i, (name, parameter) in enumerate(module.named_parameters()):
            parameter.detach().copy_(wave(parameter, i))
            self.leaves[name] = parameter
        like = next(module.parameters(), None)
        floats = [like is not None and isinstance(x, torch.Tensor) and x.is_floating_point() for x in given]
        given = [x.to(like) if is_float else x for x, is_float in zip(given, floats, strict=True)]
        return module(*given, **named), module.eval()(*given, **named), list(module.state_dict().values())

    @staticmethod
    def descend(optimizer):
        (weight,) = optimizer.param_groups[0]["params"]
        for step in range(4):
            optimizer.zero_grad()
            weight.mul(3 ** (1 - step)).square().sum().backward()
            optimizer.step()
        return weight.detach()

    @staticmethod
    def halved(step):
        return 0.5**step

    @staticmethod
    def warmed_up(optimizer):
        phases = [LinearLR(optimizer), CosineAnnealingLR(optimizer, 5), StepLR(optimizer, 2)]
        return SequentialLR(optimizer, phases, [3, 7])

    @staticmethod
    def rates(scheduler, *metrics):
        rows = []
        for step in range(12):
            scheduler.step(*(values[step % len(values)] for values in metrics))
            rows.append([*scheduler.get_last_lr(), scheduler.optimizer.param_groups[0]["momentum"]])
        return rows


def on_the_cpu(source, differentiates=True):
    tensors = {
        name: x.requires_grad_(differentiates and x.is_floating_point()) for name, x in inputs().items()
    }
    helpers = Helpers(dict(tensors))
    names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "optim": torch.optim}
    names |= {"schedulers": torch.optim.lr_scheduler, "make": lambda kind, *all, **named: kind(*all, **named)}
    names |= {"true": True, "false": False, "null": None, "Infinity": math.inf}
    names |= {name: getattr(helpers, name) for name in ("through", "descend", "halved", "warmed_up", "rates")}
    with warnings.catch_warnings(action="ignore"):
        outputs = flat(eval(source.replace("{", "**{"), names | tensors))
        for i, y in enumerate(outputs):
            if y.requires_grad:
                y.backward((wave(y, i) + 0.25).to(y.dtype), retain_graph=True)
    gradients = {name: x.grad for name, x in helpers.leaves.items() if x.grad is not None}
    return {str(i): y.detach() for i, y in enumerate(outputs)} | gradients


def compare(project, sources, differentiates=True):
    save_file(inputs(), project.folder / "inputs.safetensors")
    dtype = r"torch\.(u?int\d+|b?float\d+|bool)\b"
    cases = [re.sub(dtype, lambda found: json.dumps(found[1]), one).replace(":=", "=") for one in sources]
    project.run(SCRIPT, cases=cases, differentiates=differentiates)
    results, faults = load_file(project.folder / "results.safetensors"), []
    for number, source in enumerate(sources):
        for name, expected in on_the_cpu(source, differentiates).items():
            is_rough = "float16" in source and expected.is_floating_point()
            tolerance = 2e-2 if is_rough else 2e-5 if expected.dtype == torch.float32 else None
            try:
                actual = results.pop(f"{number} {name}")
                torch.testing.assert_close(actual, expected, equal_nan=True, rtol=tolerance, atol=tolerance)
            except (AssertionError, KeyError) as error:
                faults.append(f"{source}, {name}: {error!r}")
    faults += [f"{sources[int(key.split()[0])]} also gives {key}" for key in results]
    assert not faults, "\n".join(faults)
