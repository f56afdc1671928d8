// Each workload returns a function that queues one call and gives its result.
import * as torch from "anygpu";
import { RATE, numbers, weightShapes } from "./workloads.mjs";

const F = torch.nn.functional;
const given = (shape, scale) => torch.tensor(numbers(shape, scale)).reshape(shape);
const calling = (work) => () => torch.scope(work);

export const open = () => torch.init();
export const finish = () => torch.synchronize();
export const free = (x) => x.dispose();
export async function read(x) {
  const last = torch.scope(() => x.flatten().index(-1));
  return last.item().finally(() => last.dispose());
}

function training(shapes, x, forward) {
  const weights = shapes.map((shape) => given(shape, shape[0] ** -0.5).requires_grad_());
  const optimizer = new torch.optim.SGD(weights, { lr: RATE });
  return calling(() => {
    optimizer.zero_grad();
    const loss = F.mse_loss(forward(x, weights), x);
    loss.backward();
    optimizer.step();
    return loss.detach();
  });
}

export const workloads = {
  product({ side }) {
    const a = given([side, side]);
    return calling(() => a.matmul(a));
  },
  "chain with a sum"({ rows }) {
    const x = given([rows, rows]);
    return calling(() => x.mul(2).add(1).tanh().mul(x).sum());
  },
  softmax({ rows }) {
    const x = given([rows, rows]);
    return calling(() => x.softmax(-1));
  },
  convolution({ images, channels, pixels }) {
    const x = given([images, channels, pixels, pixels]), filters = given([channels, channels, 3, 3]);
    return calling(() => F.conv2d(x, filters, null, { padding: 1 }));
  },
  "MLP step": (size) =>
    training(weightShapes.mlp(size), given([size.batch, size.hidden]), (x, [a, b, c]) => x.matmul(a).relu().matmul(b).relu().matmul(c)),
  "transformer step": (size) =>
    training(weightShapes.transformer(size), given([size.texts, size.tokens, size.width]), (x, weights) => {
      for (let i = 0; i < weights.length; i += 6) {
        const [query, key, value, out, up, down] = weights.slice(i), normed = F.layer_norm(x, [size.width]);
        const heads = [query, key, value].map((w) => normed.matmul(w).unflatten(-1, [size.heads, -1]).transpose(1, 2));
        x = x.add(F.scaled_dot_product_attention(...heads).transpose(1, 2).flatten(2).matmul(out));
        x = x.add(F.layer_norm(x, [size.width]).matmul(up).relu().matmul(down));
      }
      return x;
    }),
};
