// An ordinary program, which must pass strict TypeScript. The mistakes at its end must not.
import * as torch from "anygpu";
import { nn, optim, type Tensor } from "anygpu";

const F = nn.functional;

class Net extends nn.Module {
  stem: nn.Conv2d;
  scale: nn.Parameter = new nn.Parameter(torch.ones(8));
  norm = new nn.BatchNorm2d(8, { momentum: 0.2 });
  attention = new nn.MultiheadAttention(8, 2, { batch_first: true });
  memory: nn.LSTM = new nn.LSTM(8, 8, 2, { batch_first: true });
  blocks = new nn.ModuleList([0, 1].map(() => new nn.Linear(8, 8, false)));
  heads = new nn.ModuleDict({ label: new nn.Sequential(new nn.Linear(8, 3), new nn.ReLU(true)), size: new nn.Linear(8, 1) });

  constructor(channels: number) {
    super();
    this.stem = new nn.Conv2d(channels, 8, 3, { padding: "same", padding_mode: "reflect" });
    this.apply((module) => {
      if (module instanceof nn.Linear) nn.init.xavier_uniform_(module.weight);
    });
  }

  forward(images: Tensor): Tensor {
    let x = F.max_pool2d(this.norm.call(this.stem.call(images)), 2).flatten(2).transpose(1, 2);
    [x] = this.attention.call(x, x, x, { need_weights: false });
    const [, [hidden]] = this.memory.call(x);
    x = hidden.index(-1).mul(this.scale);
    for (const block of this.blocks) x = x.add(block.call(x), { alpha: 0.5 });
    return this.heads.label.call(x.view(x.size(0), -1));
  }
}

await torch.init();
const net = new Net(3).to("float32"), criterion = new nn.CrossEntropyLoss({ label_smoothing: 0.1 });
const optimizer: optim.Optimizer = new optim.AdamW([{ params: net.stem.parameters(), lr: 0.1 }, { params: [net.scale] }], 1e-3);
const scheduler = new optim.lr_scheduler.LambdaLR(optimizer, (step) => 1 / (step + 1));
const images = torch.randn(4, 3, 8, 8), labels = torch.tensor([0, 1, 2, 0], { dtype: "int64" });
for (let step = 0; step < 3; ++step) {
  using loss = torch.scope(() => {
    const loss = criterion.call(net.call(images), labels);
    optimizer.zero_grad();
    loss.backward();
    nn.utils.clip_grad_norm_(net.parameters(), 1);
    optimizer.step();
    return loss.detach();
  });
  scheduler.step();
  console.log((await loss.item()).toFixed(3), optimizer.param_groups[0].lr.toFixed(3), scheduler.get_last_lr());
}

const scores = torch.no_grad(() => net.eval().call(images)), { values, indices } = scores.max({ dim: 1 }), [batch] = scores.size();
const rows: number[][] = await scores.tolist(), ids = (await indices.tolist()).map((id: number) => id + batch);
const floats: Float32Array = await values.data(), wide: BigInt64Array = await indices.data();
const listed: number[] = Array.from(await values.data()), sum: number = (await values.data())[0] + 1;
const saved = new Blob([await torch.save(net.state_dict())]);
net.load_state_dict(torch.load(await saved.arrayBuffer()), { strict: false });
optimizer.load_state_dict(optimizer.state_dict());
const isSame: boolean = await torch.allclose(torch.einsum("ij,kj", scores, scores), scores.mm(scores.T), { atol: 1e-5 });
const [slope] = torch.autograd.grad(net.scale.sum(), [net.scale]);
console.log(rows, ids, floats, wide, listed, sum, isSame, slope.var(0, false).item(), new optim.SGD([net.scale], 0.1, 0.9).defaults.nesterov);

const layers: nn.Module[] = [new nn.Linear(3, 3, { dtype: torch.float32 }), new nn.ReLU()];
for (const row of new nn.Sequential(...layers).call(scores)) console.log(layers[0].call(row).sum(), row.length + 1);

// @ts-expect-error
new nn.Sequential(net.memory);
// @ts-expect-error
scores.sum({ keepdims: true });
// @ts-expect-error
scores.sum(1, true, true);
// @ts-expect-error
scores.sum(1, { dim: 1 });
// @ts-expect-error
scores.max().values;
// @ts-expect-error
scores.exp(1);
// @ts-expect-error
torch.zeros([2], { dtype: "float64" });
// @ts-expect-error
F.mse_loss(scores, scores, { reduction: "average" });
// @ts-expect-error
F.mse_loss(scores, scores, true);
// @ts-expect-error
new nn.Linear(2);
// @ts-expect-error
new optim.SGD(net.parameters(), { learning_rate: 1 });
// @ts-expect-error
net.stem.call(images, images);
// @ts-expect-error
net.heads.missing;
// @ts-expect-error
net.train("no");
