"""The declarations are PyTorch's, and whatever they leave out is refused."""

import pytest
from declarations import CATALOGUE, REQUIRED, declared, pytorchs

# They take a function or modules, or are no part of PyTorch.
UNDECLARED = """no_grad enable_grad scope Tensor
    nn.Module nn.ModuleList nn.ModuleDict nn.Sequential optim.Optimizer optim.lr_scheduler.Scheduler
    optim.lr_scheduler.LRScheduler Tensor.index Tensor.keep Tensor.dispose Tensor.toString Tensor.laidOut
    Tensor.become Tensor.belongTo Tensor.claimFor Tensor.abandon Tensor.toJSON"""
# Those of the package's own, and those whose signature in PyTorch is *args.
UNCOMPARED = """init stats synchronize empty_cache load save load_export from_image_data to_image_data
    from_gpu_buffer Tensor.to_gpu_buffer nn.Module.to einsum"""
# What the package takes beyond PyTorch's parameters, or states in other words.
EXTRA = {
    "tensor": "shape",
    "eye": "m",
    "nn.functional.gelu": "approximate",
    **dict.fromkeys(["sort", "argsort", "Tensor.sort", "Tensor.argsort"], "stable"),
    "optim.AdamW": "decoupled_weight_decay",
}


def same_default(ours, theirs):
    if REQUIRED in (ours, theirs):
        return True
    if callable(theirs):
        return ours == theirs.__name__
    if isinstance(theirs, list | tuple) and not isinstance(ours, list):
        return set(theirs) == ({ours} - {None})
    return ours == (list(theirs) if isinstance(theirs, tuple) else theirs)


def agrees(ours, theirs):
    by_name = {one.name: one for one in theirs}
    positions = [one.name for one in ours if one.is_positional]
    return positions == [one.name for one in theirs if one.is_positional][: len(positions)] and all(
        one.name in by_name and same_default(one.default, by_name[one.name].default) for one in ours
    )


@pytest.fixture(scope="module")
def declarations(project):
    return declared(project)


def test_everything_is_declared(declarations):
    undeclared = {path.removeprefix("torch.") for path, overloads in declarations.items() if not overloads}
    assert undeclared == set(UNDECLARED.split())


def test_names_positions_and_defaults_are_pytorchs(declarations):
    differing = set()
    for path, overloads in declarations.items():
        name = path.removeprefix("torch.")
        for parameters in overloads:
            ours = [one for one in parameters if one.name != EXTRA.get(name)]
            if not any(agrees(ours, theirs) for theirs in pytorchs(path)):
                differing.add(name)
    assert differing == set(UNCOMPARED.split())


def test_what_is_not_honoured_is_refused_by_name(project, declarations):
    refused = {
        path: sorted(
            {"misspelt", *(one.name for theirs in pytorchs(path) for one in theirs)}
            - {one.name for ours in overloads for one in ours if one.is_honoured}
        )
        for path, overloads in declarations.items()
        if overloads
    }
    project.run(
        CATALOGUE
        + """
        const x = torch.ones([1]), optimizer = new optim.SGD([x]), odd = Symbol("odd");
        const samples = [1, x, [1], [x], "relu", "int8", () => 1, optimizer, optimizer.state_dict(),
          { params: x },
          { last_epoch: 0, _last_lr: [] }, [], true, { mapAsync() {} }, torch.complex(x, x),
          { data: [], width: 0, height: 0 }];
        for (const [path, names] of Object.entries(refused)) {
          for (const signature of catalogue.get(path).signatures) {
            const named = Object.fromEntries(signature.parameters.map((one) =>
              [one.name, one.fallback === undefined ? samples.find((y) => one.takes(y)) : one.fallback]));
            const positional = signature.parameters.filter((one) => one.isPositional).map((one) =>
              named[one.name]);
            const refuses = (given, words) => assert.throws(() => signature.bind(given), (error) =>
              error.message.includes(words) && error.message.includes(`${signature}`), `${path}: ${words}`);
            const keywords = signature.parameters.filter((one) => !one.isPositional).map((one) =>
              [one.name, named[one.name]]);
            signature.bind(keywords.length > 0 ? [...positional, Object.fromEntries(keywords)] : positional);
            for (const name of [...names, ...Object.keys(named)]) {
              const { [signature.parameters[0]?.name]: _, ...others } = named;
              if (name !== signature.parameters[0]?.name) refuses([...positional.slice(0, 1),
                { ...others, [name]: odd }], name);
            }
            if (positional.length > 0) refuses([odd, ...positional.slice(1)], signature.parameters[0].name);
            refuses([...positional, odd], "Symbol(odd)");
          }
        }
        """,
        refused=refused,
    )
