// In this folder: npm install ../../build/npm/anygpu.tgz vite, and then npx vite.
import * as torch from "anygpu";

const { nn, optim } = torch;
const POINTS = 300, STEPS = 120, STEPS_A_FRAME = 10, CELLS = 60, HUES = [10, 140, 220];

const status = /** @type {HTMLElement} */ (document.querySelector("#status"));
const [map, curve] = [...document.querySelectorAll("canvas")].map((x) => /** @type {CanvasRenderingContext2D} */ (x.getContext("2d")));

class Classifier extends nn.Module {
  hidden = [new nn.Linear(2, 48), new nn.Linear(48, 48)];
  head = new nn.Linear(48, HUES.length);

  /** @param {torch.Tensor} x */
  forward(x) {
    return this.head.call(this.hidden.reduce((y, layer) => layer.call(y).tanh(), x.mul(3)));
  }
}

/** @param {number[]} classes of each cell @param {number[][]} points */
function drawMap(classes, points) {
  const { width } = map.canvas, cell = width / CELLS;
  classes.forEach((label, i) => {
    map.fillStyle = `hsl(${HUES[label]} 70% 88%)`;
    map.fillRect((i % CELLS) * cell, Math.floor(i / CELLS) * cell, cell, cell);
  });
  points.forEach(([x, y], i) => {
    map.fillStyle = `hsl(${HUES[i % HUES.length]} 70% 40%)`;
    map.fillRect(((x + 1) / 2) * width - 2, ((y + 1) / 2) * width - 2, 4, 4);
  });
}

/** @param {number[]} losses */
function drawCurve(losses) {
  const { width, height } = curve.canvas, top = Math.max(...losses);
  curve.clearRect(0, 0, width, height);
  curve.beginPath();
  losses.forEach((loss, step) => curve.lineTo(10 + (step / STEPS) * (width - 20), height - 10 - (loss / top) * (height - 20)));
  curve.stroke();
  curve.font = "14px system-ui";
  curve.fillText(`Loss, from ${top.toFixed(2)}`, width - 120, 24);
}

async function train() {
  await torch.init();
  torch.manual_seed(1);
  const { points, labels, cells } = torch.scope(() => {
    const labels = torch.arange(POINTS).remainder(HUES.length), radius = torch.linspace(0.08, 0.95, POINTS);
    const angle = radius.mul(6).add(labels.mul((2 * Math.PI) / HUES.length)).add(torch.randn([POINTS]).mul(0.15));
    const line = torch.linspace(-1, 1, CELLS).expand(CELLS, CELLS);
    const points = torch.stack([radius.mul(angle.cos()), radius.mul(angle.sin())], 1);
    return { points, labels, cells: torch.stack([line, line.t()], 2).view(-1, 2) };
  });
  const net = new Classifier(), optimizer = new optim.AdamW(net.parameters(), { lr: 0.01 });
  const step = () =>
    torch.scope(() => {
      const loss = nn.functional.cross_entropy(net.call(points), labels);
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
      return loss.detach();
    });

  const dots = /** @type {number[][]} */ (await points.tolist());
  /** @type {number[]} */
  const losses = [];
  while (losses.length < STEPS) {
    const [recent, classes] = torch.scope(() => [
      torch.stack(Array.from({ length: STEPS_A_FRAME }, step)).tolist(),
      torch.no_grad(() => net.call(cells).argmax(1)).tolist(),
    ]);
    losses.push(.../** @type {number[]} */ (await recent));
    drawMap(/** @type {number[]} */ (await classes), dots);
    drawCurve(losses);
    status.textContent = `Step ${losses.length} of ${STEPS}: the loss is ${losses.at(-1)?.toFixed(3)}`;
  }
}

train().catch((error) => (status.textContent = error.message));
