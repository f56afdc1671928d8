// PyTorch's layers that learn, with its names for their tensors and its first values.
import { ones, zeros } from "../factories.js";
import type { Constructor } from "../operator.js";
import { randn } from "../random.js";
import { local } from "../scope.js";
import { check, countOf, each } from "../shapes.js";
import type { Shape } from "../shapes.js";
import type { OneLine } from "../signature_types.js";
import type { Tensor } from "../tensor.js";
import { marginsOf } from "./convolution.js";
import * as F from "./functional.js";
import { FACTORY, drawn, layer, learned, sole } from "./layer.js";
import type { Configured, Layer } from "./layer.js";
import { batchNormalized } from "./normalization.js";

export class Linear extends layer("Linear", `(in_features: int, out_features: int, bias: boolean = true, ${FACTORY})`) {
  weight: Tensor = drawn([this.out_features, this.in_features], this.in_features, this.options.dtype);
  bias: Tensor | null = this.options.bias ? drawn([this.out_features], this.in_features, this.options.dtype) : null;

  forward(...given: [input: Tensor]): Tensor {
    return F.linear(sole(given), this.weight, this.bias);
  }
}

export class Embedding extends layer("Embedding", `(num_embeddings: int, embedding_dim: int, padding_idx: int = null, *,
  ${FACTORY})`) {
  weight: Tensor = learned(() => {
    const rows = randn([this.num_embeddings, this.embedding_dim], { dtype: this.options.dtype });
    if (this.padding_idx !== null) rows.select(0, this.padding_idx).zero_();
    return rows;
  });

  forward(...given: [input: Tensor]): Tensor {
    return F.embedding(sole(given), this.weight, this.padding_idx);
  }
}

function filtersOf(rank: number, first: number, second: number, { groups, kernel_size }: { groups: number; kernel_size: number | Shape }): Shape {
  check(groups > 0 && first % groups === 0 && second % groups === 0, () => `${first} and ${second} channels do not make ${groups} groups.`);
  return [first, second / groups, ...each(kernel_size, rank, 1, "kernel_size")];
}

const drawnFor = (filters: Shape, shape: Shape, { dtype }: Pick<Linear["options"], "dtype">): Tensor =>
  drawn(shape, countOf(filters.slice(1)), dtype);

const CHANNELS = "in_channels: int, out_channels: int, kernel_size: Ints, stride: Ints = 1";
const CONVOLUTION = `(${CHANNELS}, padding: Ints | 'same' | 'valid' = 0, dilation: Ints = 1, groups: int = 1, bias: boolean = true,
  padding_mode: 'zeros' | 'reflect' | 'replicate' | 'circular' = 'zeros', ${FACTORY})` as const;
const TRANSPOSED = `(${CHANNELS}, padding: Ints = 0, output_padding: Ints = 0, groups: int = 1, bias: boolean = true, dilation: Ints = 1,
  padding_mode: 'zeros' = 'zeros', ${FACTORY})` as const;

/** The class of a layer with this signature, and with a weight and perhaps a bias. */
export type Weighted<Text extends string, More = unknown> =
  Constructor<OneLine<Text>, Configured<OneLine<Text>> & Layer & { weight: Tensor; bias: Tensor | null } & More>;

const convolution = (rank: number, convolve: typeof F.conv2d): Weighted<typeof CONVOLUTION> =>
  class extends layer(`Conv${rank}d`, CONVOLUTION) {
    readonly #filters = filtersOf(rank, this.out_channels, this.in_channels, this);
    weight = drawnFor(this.#filters, this.#filters, this.options);
    bias = this.options.bias ? drawnFor(this.#filters, [this.out_channels], this.options) : null;

    forward(...given: [input: Tensor]): Tensor {
      const { weight, bias, stride, padding, dilation, groups, padding_mode } = this;
      if (padding_mode === "zeros") return convolve(sole(given), weight, bias, stride, padding, dilation, groups);
      const margins = marginsOf(this).toReversed().flat();
      return local(() => convolve(F.pad(sole(given), margins, padding_mode), weight, bias, stride, 0, dilation, groups));
    }
  };

const transposedConvolution = (rank: number, convolve: typeof F.conv_transpose2d): Weighted<typeof TRANSPOSED> =>
  class extends layer(`ConvTranspose${rank}d`, TRANSPOSED) {
    readonly #filters = filtersOf(rank, this.in_channels, this.out_channels, this);
    weight = drawnFor(this.#filters, this.#filters, this.options);
    bias = this.options.bias ? drawnFor(this.#filters, [this.out_channels], this.options) : null;

    forward(...given: [input: Tensor]): Tensor {
      return convolve(sole(given), this.weight, this.bias, this.stride, this.padding, this.output_padding, this.groups, this.dilation);
    }
  };

export class Conv1d extends convolution(1, F.conv1d) {}
export class Conv2d extends convolution(2, F.conv2d) {}
export class Conv3d extends convolution(3, F.conv3d) {}
export class ConvTranspose1d extends transposedConvolution(1, F.conv_transpose1d) {}
export class ConvTranspose2d extends transposedConvolution(2, F.conv_transpose2d) {}

/** A norm's weight or bias, if it has one. Most do, so its type leaves out null, as PyTorch's does. */
const affine = (exists: boolean, fill: typeof ones, shape: number | Shape, { dtype }: Pick<Linear["options"], "dtype">): Tensor =>
  (exists ? learned(() => fill([shape].flat(), { dtype })) : null)!;

export class LayerNorm extends layer("LayerNorm", `(normalized_shape: Ints, eps: number = 1e-5, elementwise_affine: boolean = true,
  bias: boolean = true, ${FACTORY})`) {
  weight: Tensor = affine(this.elementwise_affine, ones, this.normalized_shape, this.options);
  bias: Tensor = affine(this.elementwise_affine && this.options.bias, zeros, this.normalized_shape, this.options);

  forward(...given: [input: Tensor]): Tensor {
    return F.layer_norm(sole(given), [this.normalized_shape].flat(), this.weight, this.bias, this.eps);
  }
}

export class RMSNorm extends layer("RMSNorm", `(normalized_shape: Ints, eps: number = null, elementwise_affine: boolean = true, ${FACTORY})`) {
  weight: Tensor = affine(this.elementwise_affine, ones, this.normalized_shape, this.options);

  forward(...given: [input: Tensor]): Tensor {
    return F.rms_norm(sole(given), [this.normalized_shape].flat(), this.weight, this.eps);
  }
}

export class GroupNorm extends layer("GroupNorm", `(num_groups: int, num_channels: int, eps: number = 1e-5, affine: boolean = true, ${FACTORY})`) {
  weight: Tensor = affine(this.affine, ones, this.num_channels, this.options);
  bias: Tensor = affine(this.affine, zeros, this.num_channels, this.options);

  forward(...given: [input: Tensor]): Tensor {
    return F.group_norm(sole(given), this.num_groups, this.weight, this.bias, this.eps);
  }
}

const BATCH_NORM = `(num_features: int, eps: number = 1e-5, momentum: number | null = 0.1, affine: boolean = true,
  track_running_stats: boolean = true, ${FACTORY})` as const;

/** They are null without `track_running_stats`. */
export type Statistics = Record<"running_mean" | "running_var" | "num_batches_tracked", Tensor>;

const batchNorm = (name: string, ...ranks: number[]): Weighted<typeof BATCH_NORM, Statistics & { bias: Tensor }> =>
  class extends layer(name, BATCH_NORM) {
    weight = affine(this.affine, ones, this.num_features, this.options);
    bias = affine(this.affine, zeros, this.num_features, this.options);
    running_mean = this.#statistic(() => zeros(this.num_features, { dtype: this.options.dtype }));
    running_var = this.#statistic(() => ones(this.num_features, { dtype: this.options.dtype }));
    num_batches_tracked = this.#statistic(() => zeros([], { dtype: "int64" }));

    #statistic(make: () => Tensor): Tensor {
      return (this.track_running_stats ? make().keep() : null)!;
    }

    forward(...given: [input: Tensor]): Tensor {
      const input = sole(given);
      check(ranks.includes(input.ndim), () => `${name} takes a batch of ${ranks.join(" or ")} dimensions, not the shape [${input.shape}].`);
      const { weight, bias, eps, num_batches_tracked: count } = this, training = this.training || !this.running_mean;
      const tracks = this.training && this.track_running_stats;
      const [running_mean, running_var] = tracks || !training ? [this.running_mean, this.running_var] : [null, null];
      return local(() => {
        // Without a momentum, every batch so far counts equally.
        const momentum = this.momentum ?? (tracks ? count.add(1).reciprocal() : 0);
        const result = batchNormalized({ input, running_mean, running_var, weight, bias, training, eps }, momentum);
        if (tracks) count.add_(1);
        return result;
      });
    }
  };

export class BatchNorm1d extends batchNorm("BatchNorm1d", 2, 3) {}
export class BatchNorm2d extends batchNorm("BatchNorm2d", 4) {}
export class BatchNorm3d extends batchNorm("BatchNorm3d", 5) {}
