"""Modules, optimizers and autograd, where a call's result is more than tensors."""

import json

import pytest
import torch
from parity import DEVICE
from safetensors.torch import load_file
from torch import nn
from twins import compare


def test_traversal_gives_pytorchs_names_in_its_order(project):
    net, shared = nn.Module(), nn.Linear(2, 2)
    net.body = nn.Sequential(shared, nn.BatchNorm1d(2), shared)
    net.heads = nn.ModuleDict(
        {"left": nn.GRU(2, 2, bidirectional=True), "right": nn.MultiheadAttention(2, 1, kdim=3)}
    )
    net.scale = nn.Parameter(torch.ones(1))
    net.register_buffer("cache", torch.ones(1), persistent=False)
    visited = []
    net.heads.apply(lambda module: visited.append(len(module.state_dict())))
    calls = [
        "named_parameters()",
        "named_parameters('net', false)",
        "named_parameters({'remove_duplicate': false})",
        "named_buffers()",
        "named_children()",
        "named_modules({'prefix': 'net'})",
        "get_submodule('heads.right').named_modules()",
    ]
    printed = project.run(
        """
        const net = new nn.Module(), shared = new nn.Linear(2, 2), visited = [];
        net.body = new nn.Sequential([shared, new nn.BatchNorm1d(2), shared]);
        net.heads = new nn.ModuleDict({ left: new nn.GRU(2, 2, { bidirectional: true }),
          right: new nn.MultiheadAttention(2, 1, { kdim: 3 }) });
        net.scale = new nn.Parameter(torch.ones(1));
        torch.scope(() => net.register_buffer("cache", torch.ones(1), false));
        assert.equal(await net.cache.item(), 1);
        net.heads.apply((module) => visited.push(Object.keys(module.state_dict()).length));
        const names = calls.map((call) => eval(`net.${call}`).map(([name]) => name));
        console.log(JSON.stringify([names, Object.keys(net.state_dict({ prefix: "x." })), visited]));
        """,
        calls=calls,
    )
    names = [
        [name for name, _ in eval(f"net.{call}".replace("{", "**{"), {"net": net, "false": False})]
        for call in calls
    ]
    assert json.loads(printed) == [names, list(net.state_dict(prefix="x.")), visited]


def test_layers_are_found_in_any_holder_and_cast_in_place(project):
    project.run("""
        const net = new nn.Module(), linear = () => new nn.Linear(1, 1, false), cache = torch.ones(1);
        Object.assign(net, { plain: { deep: [linear()], cache, owner: net }, map: new Map([["a", linear()]]),
          set: new Set([linear()]) });
        assert.deepEqual(Object.keys(net.state_dict()),
          ["plain.deep.0.weight", "map.a.weight", "set.0.weight"]);
        assert.ok(net.eval().modules().every((module) => !module.training));

        const layer = net.map.get("a"), { weight } = layer, optimizer =
          new optim.SGD(net.parameters(), 0.5, 0.5);
        net.set.values().next().value.weight = weight;
        net.load_state_dict(new Map([["plain.deep.0.weight", torch.ones(1, 1)],
          ["map.a.weight", torch.ones(1, 1)]]));
        const step = () => optimizer.step(() => (optimizer.zero_grad(), weight.sum().backward()));
        step(), net.half(), step();
        assert.deepEqual([layer.weight === weight, weight.dtype, await weight.item()],
          [true, "float16", -0.25]);

        const source = torch.full([1, 1], 3);
        layer.load_state_dict({ weight: source }, { assign: true });
        source.add_(1), source.dispose();
        assert.deepEqual([weight.dtype, weight instanceof nn.Parameter, await weight.item()],
          ["float32", true, 4]);
        const dropout = Object.assign(new nn.Dropout(0), { p: 1 });
        assert.equal(await dropout.call(cache).item(), 0);
    """)


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "RMSprop"])
def test_training_resumes_exactly_from_a_file(project, kind):
    project.run(
        """
        const x = torch.randn(8, 3), { LinearLR, CosineAnnealingLR, SequentialLR } = optim.lr_scheduler;
        function start() {
          const model = new nn.Sequential(new nn.Linear(3, 4), new nn.Dropout(0.3), new nn.Linear(4, 3));
          const groups = [{ params: model[0].parameters(), lr: 0.05 }, { params: model[2].parameters() }];
          const optimizer = new optim[kind](groups, 0.02, kind === "AdamW" ? {} : { momentum: 0.5 });
          const phases = [new LinearLR(optimizer, 0.1, 1, 3), new CosineAnnealingLR(optimizer, 40)];
          return { model, optimizer, scheduler: new SequentialLR(optimizer, phases, [3]) };
        }
        async function train({ model, optimizer, scheduler }, steps) {
          for (let step = 0; step < steps; ++step) torch.scope(() => {
            optimizer.zero_grad(), F.mse_loss(model.call(x), x).backward(), optimizer.step(),
              scheduler.step();
          });
          return torch.save(model.state_dict());
        }
        const first = start(), second = start();
        await train(first, 5);
        const states = Object.entries(first).map(([name, part]) => [name, part.state_dict()]);
        const notes = { random: torch.get_rng_state(), best: Infinity, "a.b": [null, "text", {}] };
        const file = await torch.save({ ...Object.fromEntries(states), notes });
        const expected = await train(first, 35), checkpoint = torch.load(file);
        for (const [name, part] of Object.entries(second)) part.load_state_dict(checkpoint[name]);
        assert.deepEqual(checkpoint.notes, notes);
        torch.set_rng_state(checkpoint.notes.random);
        assert.deepEqual(await train(second, 35), expected);
        assert.throws(() => new optim[kind]([x]).load_state_dict(checkpoint.optimizer), /groups of/);
        """,
        kind=kind,
    )


def test_composed_schedules_and_recurrent_states(project):
    optimizer = "make(optim.SGD, [a], 1, 0.9)"
    state = "cube.narrow(0, 0, 2).narrow(2, 0, 2)"
    compare(
        project,
        [
            f"through(make(nn.LSTM, 5, 2, 2), cube, [{state}, {state}.cos()])",
            f"through(make(nn.GRU, 5, 2, 2), cube, {state})",
            "through(make(nn.LSTMCell, 6, 6), a, [b, b.cos()])",
            "through(make(nn.GRUCell, 6, 6), a, b)",
            "through(make(nn.MultiheadAttention, 6, 2, {'kdim': 4, 'vdim': 1}), a, b.t(), row.view(6, 1))",
            "through(make(nn.Conv3d, 3, 2, [2, 1, 2], {'padding': 'same'}), cube.view(3, 4, 1, 5))",
            "through(make(nn.ConvTranspose1d, 4, 2, 3, 2), cube)",
            "through(make(nn.PixelShuffle, 2), a.view(4, 2, 3))",
            "through(make(nn.Unflatten, 1, [2, -1]), a)",
            "through(make(nn.AdaptiveAvgPool1d, 2), cube)",
            f"rates(make(schedulers.LambdaLR, {optimizer}, halved))",
            f"rates(warmed_up({optimizer}))",
        ],
    )


def test_gradients_on_request(project):
    compare(
        project,
        [
            "torch.autograd.grad(a.mul(row).square().sum(), [row, a])",
            "torch.autograd.grad([a.exp(), a.mul(b)], a, [b, b.cos()])",
            "torch.autograd.grad(a.sum(), [a, b], {'allow_unused': true})",
            "torch.autograd.grad(a.sum(), [a, b], {'materialize_grads': true})",
            "[a.mul(b).sum().backward({'inputs': [b]}), b.grad]",
            "[a.square().sum().backward(), nn.utils.clip_grad_norm_(a, 0.5, Infinity)]",
            "[a.square().sum().backward(), nn.utils.clip_grad_value_([a], 0.5)]",
        ],
    )
    project.run("""
        const w = torch.tensor([1, 2], { requires_grad: true }), hidden = w.exp();
        const [ofHidden] = torch.autograd.grad(hidden.mul(3).sum(), hidden);
        assert.deepEqual([await ofHidden.tolist(), w.grad], [[3, 3], null]);
        hidden.sum().backward();

        const returned = torch.scope(() => torch.scope(() => new Map([[0, w.grad]]))).get(0);
        torch.scope(() => void torch.scope(() => w.grad));
        w.grad = null;
        assert.ok(await returned.allclose(hidden));
        const own = torch.scope(() => {
          const x = torch.ones(2, { requires_grad: true });
          return x.mul(3).sum().backward(), x.grad;
        });
        assert.deepEqual(await own.tolist(), [3, 3]);
        w.sum().backward();
        const unclaimed = w.grad.mul_(2);
        torch.scope(() => void torch.scope(() => w.grad));
        assert.equal(unclaimed.is_disposed, false);
        w.grad = null;
        assert.equal(unclaimed.is_disposed, true);
    """)


def test_several_tensors_index_as_in_python(project):
    x = torch.arange(120).view(2, 3, 4, 5)
    rows, columns = torch.tensor([[1], [-2]]), torch.tensor([0, 2, -1])
    cases = ["rows, columns", "':', rows, columns", "rows, ':', columns", "0, rows, '1:', columns"]
    cases += ["null, rows, '...', [4, 0]", "'...', columns, null, rows"]
    printed = project.run(
        """
        const x = torch.arange(120).view(2, 3, 4, 5), rows = torch.tensor([[1n], [-2n]]);
        const columns = torch.tensor(new Int32Array([0, 2, -1]));
        console.log(JSON.stringify(await Promise.all([
          ...cases.map((subscripts) => eval(`x.index(${subscripts})`).tolist()),
          x.clone().index_put_([null, rows, null, columns], torch.arange(4).add(1000)).tolist(),
        ])));
        await assert.rejects(x.index([0], [3]).tolist(), /index 3 is out of bounds .* size 3/);
        assert.throws(() => x.index(x.gt(3)), /masked_fill/);
        """,
        cases=cases,
    )
    names = {"x": x, "rows": rows, "columns": columns, "null": None}
    expected = [eval(f"x[{subscripts}]".replace("'", ""), names).tolist() for subscripts in cases]
    x[:, rows, :, columns] = torch.arange(4) + 1000
    assert json.loads(printed) == [*expected, x.tolist()]


def test_first_values_are_the_devices(project):
    calls = [
        "nn.init.xavier_uniform_(torch.zeros(4, 3, 2), 2)",
        "nn.init.xavier_normal_(torch.zeros(4, 3, 2))",
        "nn.init.kaiming_uniform_(torch.zeros(4, 3, 2), 0.5)",
        "nn.init.kaiming_normal_(torch.zeros(4, 3, 2), {'mode': 'fan_out', 'nonlinearity': 'tanh'})",
        "nn.init.uniform_(torch.zeros(5), {'b': 3})",
        "nn.init.normal_(torch.zeros(5), 1, 2)",
        "nn.init.eye_(torch.ones(2, 3))",
        "new nn.Conv2d(2, 3, 2).bias",
        "new nn.LSTM(2, 3).bias_hh_l0",
        "new nn.MultiheadAttention(4, 2).in_proj_weight",
        "torch.randint(9, [5], {'dtype': null})",
    ]
    project.run(
        """
        const draws = calls.map((call) => (torch.manual_seed(3), eval(call)));
        writeFileSync("draws.safetensors", await torch.save({ ...draws }));
        const cut = nn.init.trunc_normal_(torch.zeros(4000), 0, 1, -1, 1);
        assert.ok((await cut.abs().max().item()) < 1 && Math.abs((await cut.std().item()) - 0.5396) < 0.02);
        assert.ok(Math.abs((await torch.full([4000], 0.2).bernoulli().mean().item()) - 0.2) < 0.03);
        """,
        calls=calls,
    )
    expected = {}
    for i, call in enumerate(calls):
        torch.manual_seed(3)
        with torch.device(DEVICE):
            source = call.removeprefix("new ").replace("{", "**{").replace("null", "None")
            expected[str(i)] = eval(source).detach().cpu()
    torch.testing.assert_close(load_file(project.folder / "draws.safetensors"), expected)
