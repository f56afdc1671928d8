// Runs checks.json on the visitor's GPU, and shows how it went.
import { Gpu, requestDevice } from "./gpu.js";
import { allocate, program, valuesOf } from "./program.js";
import { fetchFile } from "./sources.js";

/** @import {Kernel} from "./gpu.js" */
/** @import {Plan, Port} from "./manifest.js" */
/** @typedef {Port & {data: string}} Tensor */
/** @typedef {{relative: number, absolute: number, signed_zeros: boolean}} Tolerance */
/** @typedef {{group: string, name: string, tolerance: Tolerance, pointwise: boolean, plan: Plan, buffers: number[],
 *   constants: [number, string][], inputs: Tensor[], expected: Tensor[]}} Check */
/** @typedef {{versions: string, checks: Check[], kernels: string[], faults: string[]}} Suite */

const CHECKS_AT_ONCE = 8, INPUTS_SHOWN = 8, FAILURES_REPORTED = 40;

const find = (/** @type {string} */ selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
const decode = (/** @type {string} */ text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
const values = (/** @type {Tensor} */ tensor) => valuesOf(tensor, decode(tensor.data).buffer);
const show = (/** @type {number | bigint} */ x) =>
  Object.is(x, -0) ? "-0" : `${typeof x === "bigint" || Number.isInteger(x) ? x : Number(x.toPrecision(9))}`;

/** @param {string} tag @param {...(string | Node)} children */
function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

/** @param {Port} port @param {number | bigint} actual @param {number | bigint} expected @param {Tolerance} tolerance */
function agrees(port, actual, expected, { relative, absolute, signed_zeros }) {
  if (Object.is(actual, expected)) return true;
  if (port.dtype !== "float32" || !Number.isFinite(expected) || (signed_zeros && actual === expected)) return false;
  return Math.abs(Number(actual) - Number(expected)) <= absolute + relative * Math.abs(Number(expected));
}

/** @param {Check} check @param {number} at an element of the result */
function describeInputs(check, at) {
  return check.inputs.map((tensor) => {
    const all = values(tensor);
    if (check.pointwise && all.length === values(check.expected[0]).length) return show(all[at]);
    const first = [...all.slice(0, INPUTS_SHOWN)].map(show).join(", ");
    return `${tensor.dtype} [${tensor.shape}]: ${first}${all.length > INPUTS_SHOWN ? ", ..." : ""}`;
  });
}

/** Returns what went wrong, if anything did.
 * @param {Gpu} gpu @param {Suite} suite @param {Check} check @param {Kernel[]} kernels those compiled so far */
async function run(gpu, suite, check, kernels) {
  for (const { kernel } of check.plan.steps) kernels[kernel] ??= gpu.compile(suite.kernels[kernel]);
  const memories = allocate(gpu, check.buffers);
  for (const [buffer, data] of check.constants) gpu.write(memories[buffer], decode(data));
  const results = await program(gpu, check.plan, kernels, memories)(check.inputs.map(values), check.expected);
  for (const memory of memories.slice(1)) gpu.buffers.recycle(memory);
  gpu.buffers.trim();
  for (const [output, tensor] of check.expected.entries()) {
    const actual = results[output], expected = values(tensor);
    const wrong = [...expected.keys()].filter((i) => !agrees(tensor, actual[i], expected[i], check.tolerance));
    if (actual.length !== expected.length) return `output ${output} has ${actual.length} elements, not ${expected.length}`;
    if (wrong.length === 0) continue;
    return [
      `${wrong.length} of ${expected.length} elements of output ${output} differ, the first at ${wrong[0]}`,
      ...describeInputs(check, wrong[0]).map((text) => `input:    ${text}`),
      `expected: ${show(expected[wrong[0]])}`,
      `actual:   ${show(actual[wrong[0]])}`,
    ].join("\n");
  }
}

/** @type {Record<string, string>} */
const facts = { Browser: navigator.userAgent };
/** @type {string[]} */
const failures = [];
/** @type {Map<string, {passed: number, failed: number, all: number}>} */
const groups = new Map();

/** @param {string} summary @param {"running" | "passed" | "failed"} state */
function render(summary, state) {
  find("#status").textContent = summary;
  find("#status").dataset.state = state;
  find("dl").replaceChildren(...Object.entries(facts).flatMap(([name, text]) => [element("dt", name), element("dd", text)]));
  const row = (/** @type {unknown[]} */ cells) => element("tr", ...cells.map((cell) => element("td", `${cell}`)));
  find("tbody").replaceChildren(...[...groups].map(([name, { passed, failed, all }]) => row([name, passed, failed, all])));
  const listed = failures.slice(0, FAILURES_REPORTED), rest = failures.length - listed.length;
  find("#report").textContent = [
    `### anygpu parity page: ${summary}`,
    Object.entries(facts).map(([name, text]) => `- ${name}: ${text}`).join("\n"),
    ...listed.map((failure) => "```\n" + failure + "\n```"),
    ...(rest ? [`And ${rest} more.`] : []),
  ].join("\n\n");
}

async function main() {
  /** @type {Suite} */
  const suite = await (await fetchFile(new URL("checks.json", import.meta.url))).json();
  const { checks } = suite, gpu = new Gpu(await requestDevice(navigator.gpu), (code) => suite.faults[code - 1]);
  const { vendor, architecture, device, description } = gpu.device.adapterInfo;
  facts.Adapter = [vendor, architecture, device, description].filter(Boolean).join(" ") || "not disclosed";
  facts.Expected = suite.versions;
  for (const { group } of checks) groups.set(group, { passed: 0, failed: 0, all: (groups.get(group)?.all ?? 0) + 1 });

  /** @type {Kernel[]} */
  const kernels = [], waiting = checks.values();
  let done = 0;
  const work = async () => {
    for (const check of waiting) {
      const failure = await run(gpu, suite, check, kernels).catch((error) => `${error}`);
      if (gpu.failure) throw gpu.failure;
      const counts = groups.get(check.group);
      if (counts) counts[failure ? "failed" : "passed"] += 1;
      if (failure) {
        failures.push(`${check.group}: ${check.name}\n${failure}`);
        find("#failures").append(element("pre", failures[failures.length - 1]));
      }
      Object.assign(find("progress"), { max: checks.length, value: ++done });
      render(`${done} of ${checks.length} checks done, ${failures.length} failed`, "running");
    }
  };
  await Promise.all(Array.from({ length: CHECKS_AT_ONCE }, work));
  if (failures.length) render(`${failures.length} of ${checks.length} checks failed`, "failed");
  else render(`All ${checks.length} checks passed`, "passed");
}

find("button").onclick = async () => {
  try {
    await navigator.clipboard.writeText(find("#report").textContent);
    find("button").textContent = "Copied";
  } catch {
    find("button").textContent = "The browser refused: copy it from below";
    find("details").setAttribute("open", "");
  }
};
main().catch((error) => render(`The checks could not run. ${error.message}`, "failed"));
