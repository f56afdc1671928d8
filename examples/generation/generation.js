// Greedy decoding with the model that generate_web.py exported.
import { load } from "./model.js";
import { tokenizer } from "./tokenizer.js";

const CONTEXT = 256, CHUNKS = [16, 4, 1], END_OF_TEXT = 50256;

const form = document.forms[0], button = /** @type {HTMLButtonElement} */ (form.querySelector("button"));
/** @param {string} id @param {unknown} text */
const show = (id, text) => (/** @type {HTMLElement} */ (document.getElementById(id)).textContent = `${text}`);

/** @param {Awaited<ReturnType<typeof load>>} model @param {ReturnType<typeof tokenizer>} words */
async function generate(model, words) {
  const fields = new FormData(form), prompt = `${fields.get("prompt")}`, count = Number(fields.get("count"));
  const unread = words.encode(prompt), made = [], began = performance.now();
  if (unread.length + count > CONTEXT) throw new RangeError(`The text and its continuation may have ${CONTEXT} tokens.`);
  show("given", prompt);
  await model.reset();
  while (made.length < count) {
    const { next: [token] } = await model.run(Int32Array.from(unread.splice(0, CHUNKS.find((n) => n <= unread.length))));
    if (unread.length) continue;
    if (token === END_OF_TEXT) break;
    unread.push(Number(token));
    made.push(Number(token));
    show("continuation", words.decode(made));
  }
  return `${made.length} tokens in ${((performance.now() - began) / 1000).toFixed(1)} s`;
}

try {
  const model = await load({ onProgress: ({ loaded, total }) => show("status", `Loading: ${Math.floor((100 * loaded) / total)}%`) });
  const words = tokenizer((await (await fetch("tokenizer.json")).json()).model);
  form.onsubmit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    show("continuation", "");
    show("status", "Writing");
    show("status", await generate(model, words).catch(String));
    button.disabled = false;
  };
  button.disabled = false;
  show("status", "Ready");
} catch (error) {
  show("status", error);
}
