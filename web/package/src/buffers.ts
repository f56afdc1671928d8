// GPUBufferUsage, which exists as a global only where WebGPU does.
export const MAP_READ = 1, COPY_SRC = 4, COPY_DST = 8, UNIFORM = 64, STORAGE = 128;
const LEAST_CACHE = 256 << 20;

/** Something that WebGPU makes in the background, and that may turn out to have failed. */
export interface Awaited {
  pending?: Promise<void>;
  failure?: Error;
}

export interface Slot extends Awaited {
  buffer: GPUBuffer;
  id: number;
  isBorrowed?: boolean;
}

/** A block of memory. It gets a buffer when a command first needs one, so what fusion removes takes none. */
export interface Memory {
  bytes: number;
  slot?: Slot;
  failure?: Error;
}

/** Keeps freed buffers by size. WebGPU orders all commands, so one can be used again at once. */
export class Buffers {
  allocated = 0;
  cached = 0;
  private peak = 0;
  private count = 0;
  private readonly spare = new Map<number, Slot[]>();

  /** `destroy` is given buffers that are no longer wanted, though queued commands may still use them. */
  constructor(private readonly device: GPUDevice, private readonly destroy: (buffers: GPUBuffer[]) => void) {}

  slotOf(memory: Memory): Slot {
    if (memory.slot) return memory.slot;
    // Eight sizes to each doubling.
    const unit = 2 ** Math.max(Math.floor(Math.log2(memory.bytes + 1)) - 3, 8), { limits } = this.device;
    const limit = Math.min(limits.maxBufferSize, limits.maxStorageBufferBindingSize);
    const size = Math.min(Math.max(Math.ceil(memory.bytes / unit), 1) * unit, limit - (limit % 4));
    const spare = this.spare.get(size) ?? [];
    let slot;
    while ((slot = spare.pop())) {
      this.cached -= size;
      if (!slot.failure) break;
    }
    this.peak = Math.max(this.peak, (this.allocated += size));
    return (memory.slot = slot ?? this.create(size));
  }

  borrow(memory: Memory, buffer: GPUBuffer): void {
    memory.slot = { buffer, id: this.count++, isBorrowed: true };
  }

  recycle({ slot }: Memory): void {
    if (!slot || slot.isBorrowed) return;
    const { size } = slot.buffer;
    this.allocated -= size;
    this.cached += size;
    this.spare.set(size, this.spare.get(size) ?? []).get(size)!.push(slot);
  }

  trim(): void {
    this.destroy([...this.spare.values()].flat().map((slot) => slot.buffer));
    this.spare.clear();
    this.cached = 0;
  }

  private create(size: number): Slot {
    if (this.cached > Math.max(this.peak, LEAST_CACHE)) this.trim();
    this.device.pushErrorScope("out-of-memory");
    const buffer = this.device.createBuffer({ size, usage: STORAGE | COPY_SRC | COPY_DST });
    const slot: Slot = { buffer, id: this.count++ };
    slot.pending = this.device.popErrorScope().catch(() => null).then((error) => {
      slot.pending = undefined;
      if (!error) return;
      slot.failure = new Error(`anygpu is out of memory: the GPU had no room for ${size} more bytes.`);
      this.trim();
    });
    return slot;
  }
}
