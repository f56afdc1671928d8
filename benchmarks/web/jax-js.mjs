// The workloads of anygpu.mjs, under `jit`. jax-js consumes its arguments, unless they are a `ref`.
import { blockUntilReady, defaultDevice, init, jit, lax, nn, numpy as np, valueAndGrad } from "@jax-js/jax";
import { RATE, numbers, weightShapes } from "./workloads.mjs";

const given = (shape, scale) => np.array(numbers(shape, scale), { shape });
const refs = (arrays) => arrays.map((x) => x.ref);

export const open = () => init("webgpu").then(() => defaultDevice("webgpu"));
export const finish = (results) => blockUntilReady(results);
export const free = (x) => x.dispose();
export const read = async (x) => (await x.ref.reshape([-1]).slice(-1).data())[0];

function calling(work, ...inputs) {
  const compiled = jit(work);
  return () => compiled(...refs(inputs));
}

function training(shapes, x, forward) {
  let weights = shapes.map((shape) => given(shape, shape[0] ** -0.5)), loss;
  const step = jit((weights, x) => {
    const [loss, gradients] = valueAndGrad((weights) => np.square(forward(x.ref, weights).sub(x)).mean())(refs(weights));
    return [loss, weights.map((w, i) => w.sub(gradients[i].mul(RATE)))];
  });
  return () => {
    [loss, weights] = step(weights, x.ref);
    return loss;
  };
}

export const workloads = {
  product: ({ side }) => calling((a) => np.matmul(a.ref, a), given([side, side])),
  "chain with a sum": ({ rows }) => calling((x) => np.tanh(x.ref.mul(2).add(1)).mul(x).sum(), given([rows, rows])),
  softmax: ({ rows }) => calling((x) => nn.softmax(x, -1), given([rows, rows])),
  convolution: ({ images, channels, pixels }) =>
    calling((x, filters) => lax.conv(x, filters, [1, 1], "SAME"), given([images, channels, pixels, pixels]), given([channels, channels, 3, 3])),
  "MLP step": (size) =>
    training(weightShapes.mlp(size), given([size.batch, size.hidden]), (x, [a, b, c]) =>
      np.matmul(nn.relu(np.matmul(nn.relu(np.matmul(x, a)), b)), c)),
  "transformer step": (size) =>
    training(weightShapes.transformer(size), given([size.texts, size.tokens, size.width]), (x, weights) => {
      const { texts, tokens, width } = size;
      for (let i = 0; i < weights.length; i += 6) {
        const [query, key, value, out, up, down] = weights.slice(i), normed = nn.standardize(x.ref, -1);
        const heads = [query, key, value].map((w) => np.matmul(normed.ref, w).reshape([texts, tokens, size.heads, -1]));
        normed.dispose();
        x = x.add(np.matmul(nn.dotProductAttention(...heads).reshape([texts, tokens, width]), out));
        x = x.ref.add(np.matmul(nn.relu(np.matmul(nn.standardize(x, -1), up)), down));
      }
      return x;
    }),
};
