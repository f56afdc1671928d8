// In this folder: npm install ../../build/npm/anygpu.tgz vite, and then npx vite.
// With ?model=URL, the page takes config.json, tokenizer.json and model.safetensors from that folder.
import * as torch from "anygpu";
import { tokenizer } from "../generation/tokenizer.js";
import { GPT2 } from "./gpt2.js";

const FOLDER = new URLSearchParams(location.search).get("model") ?? "https://huggingface.co/distilbert/distilgpt2/resolve/main";

const form = document.forms[0], button = /** @type {HTMLButtonElement} */ (form.querySelector("button"));
/** @param {string} id @param {unknown} text */
const show = (id, text) => (/** @type {HTMLElement} */ (document.getElementById(id)).textContent = `${text}`);

/** @param {string} name */
async function fetchJson(name) {
  const response = await fetch(`${FOLDER}/${name}`);
  if (!response.ok) throw new Error(`Could not fetch ${response.url}: status ${response.status}`);
  return response.json();
}

/** @param {GPT2} model @param {ReturnType<typeof tokenizer>} words */
async function write(model, words) {
  const fields = new FormData(form), prompt = `${fields.get("prompt")}`, made = [], began = performance.now();
  show("given", prompt);
  show("continuation", "");
  for await (const token of model.generate(words.encode(prompt), Number(fields.get("count")))) {
    made.push(token);
    show("continuation", words.decode(made));
  }
  return `${made.length} tokens in ${((performance.now() - began) / 1000).toFixed(1)} s`;
}

async function main() {
  const [config, vocabulary] = await Promise.all([fetchJson("config.json"), fetchJson("tokenizer.json"), torch.init()]);
  const model = await GPT2.load(config, `${FOLDER}/model.safetensors`, ({ loaded, total }) =>
    show("status", `Loading: ${Math.floor((100 * loaded) / total)}%`));
  const words = tokenizer(vocabulary.model);
  form.onsubmit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    show("status", "Writing");
    show("status", await write(model, words).catch(String));
    button.disabled = false;
  };
  button.disabled = false;
  show("status", "Ready");
}

main().catch((error) => show("status", error));
