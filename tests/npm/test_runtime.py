import pytest
import torch
from parity import DEVICE, SPECIALS
from safetensors.torch import load_file, save_file
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(7, 8), nn.LayerNorm(8)
        self.heads = nn.ModuleList(nn.Linear(8, 8, bias=i != 1) for i in range(3))
        self.image = nn.Sequential(
            nn.Conv2d(1, 3, 3, bias=False),
            nn.BatchNorm2d(3),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(18, 7),
        )

    def forward(self, x):
        y = self.norm(self.tokens(x))
        y = y + nn.functional.scaled_dot_product_attention(*(head(y) for head in self.heads), is_causal=True)
        return self.image(y.unsqueeze(1))


TRAINING = """
class Block extends nn.Module {
  tokens = new nn.Embedding(7, 8);
  norm = new nn.LayerNorm(8);
  heads = new nn.ModuleList([0, 1, 2].map((i) => new nn.Linear(8, 8, { bias: i !== 1 })));
  image = new nn.Sequential(
    new nn.Conv2d(1, 3, 3, { bias: false }), new nn.BatchNorm2d(3), new nn.ReLU(), new nn.MaxPool2d(2),
      new nn.Flatten(),
    new nn.Linear(18, 7));
  forward(x) {
    const y = this.norm.call(this.tokens.call(x));
    const mixed = F.scaled_dot_product_attention(...[...this.heads].map((head) => head.call(y)),
      { is_causal: true });
    return this.image.call(y.add(mixed).unsqueeze(1));
  }
}
const net = new Block(), optimizer = new optim[kind](net.parameters(), options),
  x = torch.tensor(tokens, { dtype: "int64" });
torch.scope(() => net.load_state_dict(torch.load(readFileSync("start.safetensors"))));
const held = [];
for (let step = 0; step < 5; ++step) {
  torch.scope(() => {
    optimizer.zero_grad();
    F.cross_entropy(net.call(x), x.index(":", 0)).backward();
    nn.utils.clip_grad_norm_(net.parameters(), 0.9);
    optimizer.step();
  });
  await torch.synchronize();
  held.push(torch.stats().allocated_bytes);
}
assert.equal(held[4], held[2]);
writeFileSync("end.safetensors", await torch.save(net.state_dict()));
"""


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("AdamW", {"lr": 0.01, "eps": 1e-5}),
    ],
)
def test_a_network_trains_as_on_the_cpu_and_pytorch_opens_it(project, kind, options):
    net, tokens = Block(), torch.randint(7, (5, 6))
    save_file(net.state_dict(), project.folder / "start.safetensors")
    project.run(TRAINING, kind=kind, options=options, tokens=tokens.tolist())
    optimizer = getattr(torch.optim, kind)(net.parameters(), **options)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(tokens), tokens[:, 0]).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.9)
        optimizer.step()
    actual = load_file(project.folder / "end.safetensors")
    torch.testing.assert_close(actual, dict(net.state_dict()), rtol=1e-4, atol=1e-4)


def test_random_numbers_are_the_devices(project):
    project.run("""
        torch.manual_seed(7);
        const draws = [torch.rand([50]), torch.randn([50]), torch.randint(-3, 90, [50]),
          F.dropout(torch.ones([50]), 0.3)];
        writeFileSync("draws.safetensors", await torch.save({ ...draws }));
        assert.deepEqual(await torch.randperm(9).sort().values.tolist(), await torch.arange(9).tolist());
        const weights = torch.tensor([[0, 3, 0, 1]]);
        assert.deepEqual(await torch.multinomial(weights, 2).sort().values.tolist(), [[1, 3]]);
        assert.ok(Math.abs((await torch.multinomial(weights, 4000,
          true).float().mean().item()) - 1.5) < 0.06);
    """)
    torch.manual_seed(7)
    with torch.device(DEVICE):
        draws = (
            torch.rand(50),
            torch.randn(50),
            torch.randint(-3, 90, [50]),
            nn.functional.dropout(torch.ones(50), 0.3),
        )
    expected = {str(i): x.cpu() for i, x in enumerate(draws)}
    torch.testing.assert_close(load_file(project.folder / "draws.safetensors"), expected)


def test_data_goes_in_and_comes_out(project):
    project.run("""
        const same = async (x, list) => assert.deepEqual(await x.tolist(), list);
        await same(torch.tensor([[true], [false]]), [[true], [false]]);
        await same(torch.tensor([[1.5, -2, 3]], { dtype: "bfloat16" }), [[1.5, -2, 3]]);
        await same(torch.tensor(new Uint8Array([9, 1, 2, 3]).subarray(1), { shape: [-1, 1] }),
          [[1], [2], [3]]);
        await same(torch.tensor([[], []]).sum(1), [0, 0]);
        assert.deepEqual(await torch.tensor([2n ** 60n + 1n]).add(1).data(),
          new BigInt64Array([2n ** 60n + 2n]));

        const values = new Float32Array([1, 2]), early = torch.tensor(values), read = early.tolist();
        values.fill(0), early.mul_(5), early.dispose();
        assert.deepEqual(await read, [1, 2]);

        const x = torch.arange(24).view(2, 3, 4);
        await same(x.index(-1, "1:", "::3", null), [[[16], [19]], [[20], [23]]]);
        await same(x.index("...", torch.tensor([[-1, 0]], { dtype: "int32" })).index(0, ":2"),
          [[[3, 0]], [[7, 4]]]);
        x.index(":", 0).fill_(7);
        await same(x.index(1, ":", 1), [7, 17, 21]);
        const square = torch.arange(4).view(2, 2);
        await same(square.add_(square.t()), [[0, 3], [3, 6]]);
    """)


def test_scopes_free_and_fuse_and_the_collector_frees_the_rest(project):
    project.run("""
        const x = torch.ones([1 << 16]), held = async () =>
          (await torch.synchronize(), torch.stats().allocated_bytes);
        const before = await held(), launches = torch.stats().launches;
        let inner, kept;
        const { sums: [total] } = torch.scope(() =>
          ({ sums: [(inner = x.exp()).mul(x).add(x).tanh().view(256, -1).sum(1)] }));
        assert.equal((await held()) - before, 1024);
        assert.equal(torch.stats().launches - launches, 1);
        assert.throws(() => inner.add(1), /has been freed/);
        assert.throws(() => torch.scope(() =>
          { kept = x.add(1).keep(); x.add(2); throw new Error("mine"); }), /mine/);
        assert.equal(await kept.mean().item(), 2);

        const weight = torch.ones([1 << 16], { requires_grad: true });
        const start = await held();
        const results = Array.from({ length: 20 }, (_, i) => weight.mul(i + 2).exp().mul(weight));
        assert.ok((await held()) > start + (20 << 18));
        results.length = 0;
        for (let i = 0; i < 5; ++i) gc(), await new Promise((resume) => setTimeout(resume, 20));
        assert.ok((await held()) <= start + (1 << 18));
        torch.empty_cache();
        assert.equal(torch.stats().cached_bytes, 0);
        assert.equal(await x.sum().add(weight.sum()).add(total.numel()).item(), 2 * 65536 + 256);
    """)


def test_mistakes_are_named_and_lose_nothing(project):
    project.run("""
        const x = torch.ones([2, 3]), leaf = torch.ones([3], { requires_grad: true });
        const twice = () => { const y = leaf.exp().sum(); y.backward(); y.backward(); };
        for (const [mistake, message] of [
          [() => x.add(torch.ones([2])), /do not broadcast/],
          [() => x.matmul(x), /cannot be multiplied/],
          [() => x.view(4, -1), /cannot hold 6/],
          [() => x.t().view(6), /use reshape/],
          [() => x.sum(2), /no dimension 2/],
          [() => x.index(2), /out of bounds/],
          [() => x.index("1;2"), /no slice/],
          [() => x.add([1, 2, 3]), /other must be Operand, not \\[1, 2, 3/],
          [() => torch.zeros(2, -3), /A shape is an array/],
          [() => torch.zeros([2], "int32"), /size must be int.*signature is zeros/s],
          [() => x.sum(1, { dim: 0 }), /dim is given both/],
          [() => x.sum(1, true, "int32"), /"int32" is an argument too many/],
          [() => x.max(x.tolist()), /await missing/],
          [() => F.mse_loss(x, x, true), /size_average is not supported/],
          [() => new nn.ReLU().call(x, x), /too many/],
          [() => x.sum() < 1, /await x.item/],
          [() => (x[0] = 1), /Use x.index/],
          [() => leaf.float().add_(1), /has views/],
          [() => x + x, /is no number/],
          [() => torch.tensor([[1], [2, 3]]), /equal lengths/],
          [() => torch.ones([1], { dtype: "float64" }), /no dtype/],
          [() => torch.zeros([2 ** 20, 2 ** 20]), /out of memory/],
          [() => F.cross_entropy(x, torch.tensor([0, 1])), /must be integers/],
          [() => F.conv2d(torch.ones([1, 2, 4, 4]), torch.ones([1, 3, 1, 1])), /does not suit/],
          [() => x.long().div_(2), /cannot go in/],
          [() => leaf.add_(1), /only under no_grad/],
          [() => leaf.exp().view(1, 3).add_(1), /has views/],
          [() => leaf.exp().add_(1).sum().backward(), /changed in place/],
          [twice, /retain_graph/],
          [() => new optim.SGD([leaf], { learning_rate: 1 }), /no option/],
          [() => new nn.Linear(3, 2).load_state_dict({ weight: x.t() }), /weight must be.*bias is missing/],
          [() => torch.load(new Uint8Array(5)), /not a whole safetensors file/],
          [() => torch.scope(async () => {}), /cannot await/],
        ]) assert.throws(mistake, message);
        await assert.rejects(x.index_select(1, torch.tensor([3n])).tolist(),
          /index 3 is out of bounds .* size 3/);
        await assert.rejects(torch.arange(3).remainder(0).tolist(), /ZeroDivisionError/);
        assert.equal(await x.sum().item(), 6);
    """)


def test_a_lack_of_memory_spoils_only_what_needed_it(project):
    project.run("""
        const pop = device.popErrorScope.bind(device), make = device.createBuffer.bind(device);
        let isShort = false;
        device.createBuffer = (wish) => ((isShort = wish.size >= 1 << 20), make(wish));
        device.popErrorScope = () => (isShort ? (pop(), (isShort = false), Promise.resolve({})) : pop());
        const small = torch.ones([4]), large = torch.ones([1 << 19]).cumsum(0), after = small.cumsum(0);
        await assert.rejects(large.index(0).add(1).item(), /out of memory/);
        assert.deepEqual(await after.tolist(), [1, 2, 3, 4]);
    """)


def test_a_device_is_shared_lost_and_opened_again(project):
    script = """
        assert.throws(() => torch.ones([1]), /await init/);
        await assert.rejects(torch.init({ gpu: null }), /no WebGPU/);
        const device = await (await gpu.requestAdapter()).requestDevice();
        assert.equal(await torch.init({ device }), device);
        const { STORAGE, COPY_SRC, COPY_DST } = GPUBufferUsage;
        const buffer = device.createBuffer({ size: 16, usage: STORAGE | COPY_SRC | COPY_DST });
        device.queue.writeBuffer(buffer, 0, new Int32Array([1, 2, 3, 4]));
        const x = torch.from_gpu_buffer(buffer, [2, 2], { dtype: "int32" }).mul_(2);
        assert.deepEqual(await x.tolist(), [[2, 4], [6, 8]]);
        const given = await x.t().to_gpu_buffer();
        assert.deepEqual(await torch.from_gpu_buffer(given, [4], { dtype: "int32" }).tolist(), [2, 6, 4, 8]);

        device.destroy();
        await assert.rejects(x.add(1).tolist(), /device was lost/);
        await torch.init({ gpu });
        assert.throws(() => x.add(1), /has been lost/);
        assert.equal(await torch.ones([3]).sum().item(), 3);
    """
    project.run(script, opens=False)


def test_attention_takes_memory_linear_in_the_length(project):
    project.run(
        """
        const x = torch.randn([1, 1, 1024, 8]).requires_grad_();
        torch.scope(() => F.scaled_dot_product_attention(x, x, x, { is_causal: true }).sum().backward());
        assert(Number.isFinite(await x.grad.sum().item()));
        const { allocated_bytes, cached_bytes } = torch.stats();
        assert(allocated_bytes + cached_bytes < 1024 * 1024);
        """
    )


@pytest.mark.parametrize("features", [[], ["shader-f16", "subgroups"]], ids=str)
def test_optional_features_change_no_result(project, features):
    x = torch.cat([torch.tensor(SPECIALS), torch.randn(1000) * 2.0 ** torch.randint(-26, 18, (1000,))])
    save_file({"x": x}, project.folder / "x.safetensors")
    project.run(
        """
        const adapter = await gpu.requestAdapter(),
          offered = features.filter((name) => adapter.features.has(name));
        await torch.init({ device: await adapter.requestDevice({ requiredFeatures: offered }) });
        const { x } = torch.load(readFileSync("x.safetensors")), used = torch.stats().features;
        assert(used.every((name) => offered.includes(name)) &&
          used.includes("subgroups") === offered.includes("subgroups"));
        writeFileSync("y.safetensors", await torch.save({ half: x.half().float(), count: x.gt(1).sum(),
          top: x.index("-1000:").argmax() }));
        """,
        opens=False,
        features=features,
    )
    expected = {"half": x.half().float(), "count": (x > 1).sum(), "top": x[-1000:].argmax()}
    torch.testing.assert_close(
        load_file(project.folder / "y.safetensors"), expected, rtol=0, atol=0, equal_nan=True
    )
