// The page that comes with an export: it runs the model on numbers that the visitor enters.
import { load } from "./model.js";
import { valuesOf } from "./program.js";
import { bytesOf } from "./safetensors.js";

/** @import {Port} from "./manifest.js" */

const SHOWN = 100;
const form = document.forms[0], result = /** @type {HTMLElement} */ (document.getElementById("result"));
const report = (/** @type {unknown} */ error) => (result.textContent = `${error}`);
const describe = (/** @type {Port} */ port) => `${port.dtype} [${port.shape.join(", ")}]`;

/** @param {Port} port @param {string} text */
function parse(port, text) {
  const zeros = valuesOf(port, new ArrayBuffer(bytesOf(port))), words = text.match(/[^\s,;[\]]+/g);
  if (!words) return zeros;
  const stray = words.find((word) => Number.isNaN(Number(word)) && word.toLowerCase() !== "nan");
  if (stray) throw new TypeError(`"${stray}" is not a number.`);
  return Reflect.construct(zeros.constructor, [words]);
}

try {
  const model = await load();
  const fields = model.inputs.map((port, i) => {
    const label = document.createElement("label"), field = document.createElement("textarea");
    label.append(`Input ${port.name ?? i}: ${describe(port)}`, field);
    document.getElementById("inputs")?.append(label);
    return field;
  });
  const run = async () => {
    const began = performance.now();
    const outputs = await model.run(...fields.map((field, i) => parse(model.inputs[i], field.value)));
    const lines = outputs.map(
      (values, i) => `Output ${i}: ${describe(model.outputs[i])}\n${values.slice(0, SHOWN).join(", ")}${values.length > SHOWN ? ", ..." : ""}`,
    );
    result.textContent = [...lines, `${(performance.now() - began).toFixed(1)} ms`].join("\n\n");
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    run().catch(report);
  };
  form.querySelector("button")?.removeAttribute("disabled");
  result.textContent = "Ready.";
} catch (error) {
  report(error);
}
