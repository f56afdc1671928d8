// Where a file's bytes come from: memory, a Blob, a server, or in Node the disk.

/** @import {Source} from "./manifest.js" */

// The GPU's driver keeps a copy of what it has yet to write, so reading pauses for it after this many bytes.
const MOST_IN_FLIGHT = 16 << 20;

/** An import would make bundlers look for it. @param {string} name */
const nodeModule = (name) => /** @type {any} */ (globalThis).process?.getBuiltinModule?.(`node:${name}`);

/** Text is relative to the page. In Node, it may be a path. @param {string | URL} place @returns {URL} */
export function urlOf(place) {
  const isPath = !globalThis.location && !/^(https?|file|blob|data):/i.test(`${place}`);
  return (isPath && nodeModule("url")?.pathToFileURL(place)) || new URL(place, globalThis.location?.href);
}

/** @param {Response} response */
function successful(response) {
  if (!response.ok) throw new Error(`Could not fetch ${response.url || "the file"}: status ${response.status}`);
  return response;
}

/** @param {URL} url */
export async function fetchFile(url) {
  const disk = url.protocol === "file:" && nodeModule("fs/promises");
  if (disk) return new Response((await disk.open(url)).createReadStream({ highWaterMark: 1 << 20 }));
  return successful(await fetch(url).catch((cause) => Promise.reject(new Error(`Could not fetch ${url}: ${cause.message}`, { cause }))));
}

/** The bytes, if `source` is in memory. @param {unknown} source */
export function bytesIn(source) {
  if (ArrayBuffer.isView(source)) return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  if (/^\[object (Shared)?ArrayBuffer]$/.test(Object.prototype.toString.call(source))) return new Uint8Array(/** @type {ArrayBuffer} */ (source));
}

/** @param {Source} source */
async function streamOf(source) {
  if (typeof source === "string" || source instanceof URL) source = await fetchFile(urlOf(source));
  if (source instanceof Response) {
    if (source.bodyUsed) throw new TypeError("The Response has been read already.");
    return successful(source).body ?? new Blob().stream();
  }
  if (source instanceof Blob) return source.stream();
  throw new TypeError(`Weights come as bytes, a Blob, a Response or a URL, not as ${source?.constructor?.name ?? source}.`);
}

/** Gives the file to `consume` chunk by chunk, no faster than `device` takes what is written to it.
 * @param {Source | Promise<Source>} promised @param {GPUDevice} device @param {(chunk: Uint8Array) => void} consume */
export async function stream(promised, device, consume) {
  const source = await promised, whole = bytesIn(source);
  if (whole) return consume(whole);
  const reader = (await streamOf(source)).getReader();
  try {
    for (let inFlight = 0; ; ) {
      const { done, value } = await reader.read().catch((cause) => {
        throw new Error(`The file could not be read to its end: ${cause.message}`, { cause });
      });
      if (done) return;
      consume(value);
      if ((inFlight += value.length) < MOST_IN_FLIGHT) continue;
      await device.queue.onSubmittedWorkDone();
      inFlight = 0;
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}
