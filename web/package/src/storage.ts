import type { Core } from "./core.js";
import { core } from "./device.js";

/** Something that is freed when its last holder lets go. */
export abstract class Counted {
  holders = 0;

  retain(): this {
    ++this.holders;
    return this;
  }

  release(): void {
    // A long history would overflow the stack if each part freed the next.
    for (const waiting: Counted[] = [this]; waiting.length > 0; ) {
      const one = waiting.pop()!;
      if (--one.holders === 0) waiting.push(...one.free());
    }
  }

  /** Returns what it held. */
  protected abstract free(): Counted[];
}

export class Storage extends Counted {
  readonly owner: Core = core();
  readonly block: number;
  /** Counts changes in place. */
  version = 0;
  /** Counts the tensors in it that have not been freed. */
  tensors = 0;

  constructor(readonly bytes: number) {
    super();
    this.block = this.owner.allocate(bytes);
  }

  protected free(): Counted[] {
    this.owner.release(this.block);
    return [];
  }
}
