// GPUBufferUsage, which exists as a global only where WebGPU does.
export const MAP_READ = 1, COPY_SRC = 4, COPY_DST = 8, UNIFORM = 64, STORAGE = 128;
const LEAST_CACHE = 256 << 20;

/** @typedef {{pending?: Promise<void>, failure?: Error}} Awaited What WebGPU makes in the background, and may fail to make. */
/** @typedef {Awaited & {buffer: GPUBuffer, isBorrowed?: boolean}} Slot */
/** @typedef {{bytes: number, slot?: Slot, failure?: Error}} Memory
 * It gets a buffer when a command first needs one, so what fusion removes takes none. */

/** @param {number} bytes @param {number} unit */
export const roundUp = (bytes, unit) => Math.ceil(bytes / unit) * unit;
/** The most bytes that a kernel can be given in one buffer. @param {GPUDevice} device */
export const largestBinding = ({ limits }) => Math.floor(Math.min(limits.maxBufferSize, limits.maxStorageBufferBindingSize) / 4) * 4;

/** Keeps freed buffers by size. WebGPU orders all commands, so one can be used again at once. */
export class Buffers {
  allocated = 0;
  cached = 0;
  #peak = 0;
  /** @type {Map<number, Slot[]>} */
  #spare = new Map();
  #device;
  #largest;
  #destroy;

  /** @param {GPUDevice} device
   * @param {(buffers: GPUBuffer[]) => void} destroy is given buffers that queued commands may still use */
  constructor(device, destroy) {
    this.#device = device;
    this.#largest = largestBinding(device);
    this.#destroy = destroy;
  }

  /** @param {Memory} memory @returns {Slot} */
  slotOf(memory) {
    if (memory.slot) return memory.slot;
    // Eight sizes to each doubling.
    const unit = 1 << Math.max(28 - Math.clz32(memory.bytes + 1), 8);
    const size = Math.min(roundUp(memory.bytes || 1, unit), this.#largest), spare = this.#spare.get(size);
    let slot;
    while ((slot = spare?.pop())) {
      this.cached -= size;
      if (!slot.failure) break;
    }
    this.#peak = Math.max(this.#peak, (this.allocated += size));
    return (memory.slot = slot ?? this.#create(size));
  }

  /** Memory that starts as zeros, in a new buffer with no room to spare. @param {number} bytes @returns {Memory} */
  zeros(bytes) {
    const size = roundUp(bytes || 1, 16);
    this.allocated += size;
    return { bytes, slot: this.#create(size) };
  }

  /** @param {Memory} memory @param {GPUBuffer} buffer */
  borrow(memory, buffer) {
    memory.slot = { buffer, isBorrowed: true };
  }

  /** @param {Memory} memory */
  recycle({ slot }) {
    if (!slot || slot.isBorrowed) return;
    const { size } = slot.buffer;
    this.allocated -= size;
    this.cached += size;
    if (!this.#spare.has(size)) this.#spare.set(size, []);
    this.#spare.get(size)?.push(slot);
  }

  trim() {
    this.#destroy([...this.#spare.values()].flat().map((slot) => slot.buffer));
    this.#spare.clear();
    this.cached = 0;
  }

  /** @param {number} size */
  #create(size) {
    if (this.cached > Math.max(this.#peak, LEAST_CACHE)) this.trim();
    this.#device.pushErrorScope("out-of-memory");
    /** @type {Slot} */
    const slot = { buffer: this.#device.createBuffer({ size, usage: STORAGE | COPY_SRC | COPY_DST }) };
    slot.pending = this.#device.popErrorScope().catch(() => null).then((error) => {
      slot.pending = undefined;
      if (!error) return;
      slot.failure = new Error(`anygpu is out of memory: the GPU had no room for ${size} more bytes.`);
      this.trim();
    });
    return slot;
  }
}
