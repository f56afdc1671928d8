// PyTorch's layers, with its names for their tensors and its first values.
import { no_grad } from "../autograd.js";
import { ones, zeros } from "../factories.js";
import { stack } from "../indexing.js";
import { randn, uniform } from "../random.js";
import { scope, scoped } from "../scope.js";
import { check, countOf } from "../shapes.js";
import type { Shape } from "../shapes.js";
import type { Tensor } from "../tensor.js";
import * as F from "./functional.js";
import { Module, Parameter } from "./module.js";
import { each } from "./spatial.js";
import type { ConvolutionOptions, Each, PoolingOptions } from "./spatial.js";

export { F as functional, Module, Parameter };

export type Layer = Module & { forward(x: Tensor): Tensor };

const learned = (make: () => Tensor): Tensor => scope(() => Parameter(make()));

function weightAndBias(shape: Shape, biases: number, hasBias: boolean): [Tensor, Tensor | null] {
  const bound = countOf(shape.slice(1)) ** -0.5, drawn = (sizes: Shape) => learned(() => uniform(sizes, -bound, bound));
  return [drawn(shape), hasBias ? drawn([biases]) : null];
}

export class Linear extends Module {
  weight: Tensor;
  bias: Tensor | null;

  constructor(in_features: number, out_features: number, { bias = true } = {}) {
    super();
    [this.weight, this.bias] = weightAndBias([out_features, in_features], out_features, bias);
  }

  forward(x: Tensor): Tensor {
    return F.linear(x, this.weight, this.bias);
  }
}

export class Embedding extends Module {
  weight: Tensor;

  constructor(count: number, features: number) {
    super();
    this.weight = learned(() => randn([count, features]));
  }

  forward(indices: Tensor): Tensor {
    return F.embedding(indices, this.weight);
  }
}

type Options = ConvolutionOptions & { bias?: boolean };
export type Convolution = new (in_channels: number, out_channels: number, kernel_size: Each, options?: Options) =>
  Layer & { weight: Tensor; bias: Tensor | null };

const convolution = (convolve: typeof F.conv2d, rank: number, transposed: boolean): Convolution =>
  class extends Module {
    weight: Tensor;
    bias: Tensor | null;

    constructor(inputs: number, outputs: number, kernel_size: Each, readonly options: Options = {}) {
      super();
      const { groups = 1, bias = true } = options;
      check(inputs % groups === 0 && outputs % groups === 0, () => `${inputs} and ${outputs} channels do not make ${groups} groups.`);
      const channels = transposed ? [inputs, outputs / groups] : [outputs, inputs / groups];
      [this.weight, this.bias] = weightAndBias([...channels, ...each(kernel_size, rank, 1, "kernel_size")], outputs, bias);
    }

    forward(x: Tensor): Tensor {
      return convolve(x, this.weight, this.bias, this.options);
    }
  };

export const Conv1d = convolution(F.conv1d, 1, false), Conv2d = convolution(F.conv2d, 2, false);
export const ConvTranspose2d = convolution(F.conv_transpose2d, 2, true);

abstract class Norm extends Module {
  weight: Tensor;
  bias: Tensor;

  constructor(shape: Shape, readonly eps: number) {
    super();
    this.weight = learned(() => ones(shape));
    this.bias = learned(() => zeros(shape));
  }
}

export class LayerNorm extends Norm {
  constructor(shape: number | Shape, { eps = 1e-5 } = {}) {
    super([shape].flat(), eps);
  }

  forward(x: Tensor): Tensor {
    return F.layer_norm(x, this.weight.shape, this.weight, this.bias, this.eps);
  }
}

export class GroupNorm extends Norm {
  constructor(readonly groups: number, channels: number, { eps = 1e-5 } = {}) {
    super([channels], eps);
  }

  forward(x: Tensor): Tensor {
    return F.group_norm(x, this.groups, this.weight, this.bias, this.eps);
  }
}

class BatchNorm extends Norm {
  running_mean: Tensor;
  running_var: Tensor;
  num_batches_tracked = zeros([], { dtype: "int64" }).keep();
  readonly momentum: number;

  constructor(channels: number, { eps = 1e-5, momentum = 0.1 } = {}) {
    super([channels], eps);
    this.momentum = momentum;
    this.running_mean = zeros([channels]).keep();
    this.running_var = ones([channels]).keep();
  }

  forward(x: Tensor): Tensor {
    const { training, momentum, eps } = this;
    const result = F.batch_norm(x, this.running_mean, this.running_var, this.weight, this.bias, { training, momentum, eps });
    if (training) this.num_batches_tracked.add_(1);
    return result;
  }
}
export { BatchNorm as BatchNorm1d, BatchNorm as BatchNorm2d };

export class RMSNorm extends Module {
  weight: Tensor;

  constructor(shape: number | Shape, readonly options: { eps?: number } = {}) {
    super();
    this.weight = learned(() => ones([shape].flat()));
  }

  forward(x: Tensor): Tensor {
    return F.rms_norm(x, this.weight.shape, this.weight, this.options.eps);
  }
}

/** A layer with no tensors, which passes its constructor's arguments on. */
function stateless<Rest extends unknown[]>(apply: (x: Tensor, ...rest: Rest) => Tensor): new (...rest: Rest) => Layer {
  return class extends Module {
    readonly forward: (x: Tensor) => Tensor;

    constructor(...rest: Rest) {
      super();
      this.forward = (x) => apply(x, ...rest);
    }
  };
}

export const ReLU = stateless(F.relu), LeakyReLU = stateless(F.leaky_relu), GELU = stateless(F.gelu), SiLU = stateless(F.silu);
export const Sigmoid = stateless(F.sigmoid), Tanh = stateless(F.tanh), Softmax = stateless(F.softmax);
export const Identity = stateless((x) => x.positive());
export const Flatten = stateless((x, start_dim: number = 1, end_dim: number = -1) => x.flatten(start_dim, end_dim));
export const MaxPool2d = stateless<[kernel_size: Each, options?: PoolingOptions]>(F.max_pool2d), AvgPool2d = stateless(F.avg_pool2d);
export const AdaptiveAvgPool2d = stateless(F.adaptive_avg_pool2d), Upsample = stateless(F.interpolate);

export class Dropout extends Module {
  constructor(readonly p = 0.5) {
    super();
  }

  forward(x: Tensor): Tensor {
    return F.dropout(x, this.p, this.training);
  }
}

export class ModuleList<Item extends Module = Layer> extends Module {
  [index: number]: Item;
  length = 0;

  constructor(items: Iterable<Item> = []) {
    super();
    for (const item of items) this.append(item);
  }

  append(item: Item): this {
    this[this.length++] = item;
    return this;
  }

  [Symbol.iterator](): Iterator<Item> {
    return Array.from({ length: this.length }, (_, i) => this[i]).values();
  }
}

export class Sequential extends ModuleList {
  constructor(...layers: Layer[]) {
    super(layers);
  }

  forward(x: Tensor): Tensor {
    return scope(() => [...this].reduce((y, layer) => layer.call(y), x));
  }
}

export const utils = {
  /** Scales the gradients down so that their joint norm is at most `max_norm`, and returns what it was. */
  clip_grad_norm_: scoped((parameters: Iterable<Tensor>, max_norm: number): Tensor =>
    no_grad(() => {
      const grads = [...parameters].flatMap((parameter) => parameter.grad ?? []);
      const total = grads.length > 0 ? stack(grads.map((grad) => grad.norm())).norm() : zeros([]);
      const factor = total.add(1e-6).reciprocal().mul(max_norm).clamp(null, 1);
      for (const grad of grads) grad.mul_(factor);
      return total;
    }),
  ),
};
