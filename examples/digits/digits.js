// Trains the network that digits_web.py exported, and then hands its weights to the classifier.

const STEPS = 400;
const CHART = { width: 720, height: 160, perUnit: 64 };
// The training images are 8 x 8, with the digit centred and as tall as the image.
const SIDE = 8, CELL = 4, PEN = 26;

const find = (/** @type {string} */ selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
/** @param {string} folder @returns {Promise<typeof import("./model.js")>} */
const exported = (folder) => import(`./${folder}/model.js`);
const canvas = /** @type {HTMLCanvasElement} */ (find("canvas"));
const contextOf = (/** @type {HTMLCanvasElement} */ surface) => /** @type {CanvasRenderingContext2D} */ (surface.getContext("2d"));

/** @type {{x: number, y: number}[][]} */
let strokes = [];

/** @param {CanvasRenderingContext2D} pen @param {number} width */
function paint(pen, width) {
  Object.assign(pen, { lineWidth: width, lineCap: "round", lineJoin: "round" });
  pen.beginPath();
  for (const stroke of strokes) {
    pen.moveTo(stroke[0].x, stroke[0].y);
    for (const { x, y } of stroke) pen.lineTo(x, y);
  }
  pen.stroke();
}

/** The drawing as the training images would have it, whatever its size and place. */
function pixels() {
  const range = (/** @type {"x" | "y"} */ axis) => {
    const all = strokes.flat().map((point) => point[axis]), low = Math.min(...all), high = Math.max(...all);
    return { middle: (low + high) / 2, size: Math.max(high - low, 1) };
  };
  const x = range("x"), y = range("y"), side = SIDE * CELL, thickness = 1.4 * CELL;
  const scale = (side - thickness) / Math.max(y.size, x.size / 2);
  const pen = contextOf(Object.assign(document.createElement("canvas"), { width: side, height: side }));
  pen.translate(side / 2, side / 2);
  pen.scale(Math.min(scale, (0.7 * side - thickness) / x.size), scale);
  pen.translate(-x.middle, -y.middle);
  paint(pen, thickness / scale);
  const { data } = pen.getImageData(0, 0, side, side), image = new Float32Array(SIDE * SIDE);
  for (let i = 0; i < side * side; i++)
    image[Math.floor(i / side / CELL) * SIDE + Math.floor((i % side) / CELL)] += data[4 * i + 3] / 255 / CELL ** 2;
  return image;
}

async function train() {
  const trainer = await (await exported("train")).load();
  const points = [];
  for (let step = 1; step <= STEPS; step++) {
    const [[loss], [accuracy]] = /** @type {Float32Array[]} */ (await trainer.run());
    points.push(`${(step / STEPS) * CHART.width},${CHART.height - loss * CHART.perUnit}`);
    find("polyline").setAttribute("points", points.join(" "));
    find("#status").textContent =
      `Step ${step} of ${STEPS}: loss ${loss.toFixed(3)}, and ${(100 * accuracy).toFixed(1)}% right on held-out images.`;
  }
  const weights = await trainer.save();
  trainer.dispose();
  return (await exported("classify")).load({ weights });
}

const meters = Array.from({ length: 10 }, (_, digit) => {
  const label = document.createElement("label"), meter = document.createElement("meter");
  label.append(`${digit}`, meter);
  find("#chances").append(label);
  return meter;
});
const classifier = train();
const report = (/** @type {Error} */ error) => (find("#status").textContent = error.message);
classifier.then(() => (document.body.dataset.state = "trained"), report);

async function classify() {
  const model = await classifier;
  const [chances] = /** @type {Float32Array[]} */ (strokes.length ? await model.run(pixels()) : [new Float32Array(10)]);
  meters.forEach((meter, digit) => (meter.value = chances[digit]));
  find("#answer").textContent = strokes.length ? `${chances.indexOf(Math.max(...chances))}` : "";
}

function redraw() {
  contextOf(canvas).clearRect(0, 0, canvas.width, canvas.height);
  paint(contextOf(canvas), PEN);
}

canvas.addEventListener("pointerdown", (event) => {
  canvas.setPointerCapture(event.pointerId);
  strokes.push([{ x: event.offsetX, y: event.offsetY }]);
  redraw();
});
canvas.addEventListener("pointermove", (event) => {
  if (!canvas.hasPointerCapture(event.pointerId)) return;
  strokes.at(-1)?.push({ x: event.offsetX, y: event.offsetY });
  redraw();
});
canvas.addEventListener("pointerup", () => classify().catch(report));
find("button").onclick = () => {
  strokes = [];
  redraw();
  classify().catch(report);
};
