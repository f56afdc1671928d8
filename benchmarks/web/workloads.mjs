// The sizes and the data that both libraries get.

export function sizes(isSmall) {
  return isSmall
    ? { side: 64, rows: 128, images: 2, channels: 8, pixels: 12, batch: 16, hidden: 32, texts: 2, tokens: 8, width: 16, heads: 2 }
    : { side: 2048, rows: 4096, images: 32, channels: 64, pixels: 56, batch: 256, hidden: 1024, texts: 16, tokens: 128, width: 256, heads: 4 };
}

export const RATE = 0.01, LAYERS = 2;

/** Numbers in [-scale, scale], the same in every run. */
export function numbers(shape, scale = 1) {
  const count = shape.reduce((a, b) => a * b, 1);
  let state = count;
  return Float32Array.from({ length: count }, () => (scale * (state = (Math.imul(state, 1664525) + 1013904223) | 0)) / 2 ** 31);
}

export const weightShapes = {
  mlp: ({ hidden }) => [[hidden, hidden], [hidden, hidden], [hidden, hidden]],
  transformer: ({ width: w }) => Array(LAYERS).fill([[w, w], [w, w], [w, w], [w, w], [w, 4 * w], [4 * w, w]]).flat(),
};
