// Layers that learn nothing. Each passes its arguments on to its function.
import * as F from "./functional.js";
import { stateless } from "./layer.js";
import { AVERAGE, RESIZING, WINDOW } from "./resampling.js";

const IN_PLACE = "(inplace: boolean = false)";

export class ReLU extends stateless("ReLU", IN_PLACE, (x, named) => F.relu(x, named)) {}
export class ReLU6 extends stateless("ReLU6", IN_PLACE, (x, named) => F.relu6(x, named)) {}
export class SiLU extends stateless("SiLU", IN_PLACE, (x, named) => F.silu(x, named)) {}
export class SELU extends stateless("SELU", IN_PLACE, (x, named) => F.selu(x, named)) {}
export class Mish extends stateless("Mish", IN_PLACE, (x, named) => F.mish(x, named)) {}
export class Hardsigmoid extends stateless("Hardsigmoid", IN_PLACE, (x, named) => F.hardsigmoid(x, named)) {}
export class Hardswish extends stateless("Hardswish", IN_PLACE, (x, named) => F.hardswish(x, named)) {}
export class Hardtanh extends stateless("Hardtanh", "(min_val: number = -1, max_val: number = 1, inplace: boolean = false)", (x, named) =>
  F.hardtanh(x, named)) {}
export class ELU extends stateless("ELU", "(alpha: number = 1, inplace: boolean = false)", (x, named) => F.elu(x, named)) {}
export class LeakyReLU extends stateless("LeakyReLU", "(negative_slope: number = 0.01, inplace: boolean = false)", (x, named) =>
  F.leaky_relu(x, named)) {}
export class GELU extends stateless("GELU", "(approximate: 'none' | 'tanh' = 'none')", (x, named) => F.gelu(x, named)) {}
export class Softplus extends stateless("Softplus", "(beta: number = 1, threshold: number = 20)", (x, named) => F.softplus(x, named)) {}
export class GLU extends stateless("GLU", "(dim: int = -1)", (x, named) => F.glu(x, named)) {}
export class Sigmoid extends stateless("Sigmoid", "()", (x) => x.sigmoid()) {}
export class LogSigmoid extends stateless("LogSigmoid", "()", (x) => F.logsigmoid(x)) {}
export class Tanh extends stateless("Tanh", "()", (x) => x.tanh()) {}
export class Softmax extends stateless("Softmax", "(dim: int)", (x, named) => F.softmax(x, named)) {}
export class LogSoftmax extends stateless("LogSoftmax", "(dim: int)", (x, named) => F.log_softmax(x, named)) {}

const DROPOUT = "(p: number = 0.5, inplace: boolean = false)";

export class Dropout extends stateless("Dropout", DROPOUT, (x, named, training) => F.dropout(x, { ...named, training })) {}
export class Dropout2d extends stateless("Dropout2d", DROPOUT, (x, named, training) => F.dropout2d(x, { ...named, training })) {}

export class Identity extends stateless("Identity", "()", (x) => x.positive()) {}
export class Flatten extends stateless("Flatten", "(start_dim: int = 1, end_dim: int = -1)", (x, named) => x.flatten(named)) {}
export class Unflatten extends stateless("Unflatten", "(dim: int, unflattened_size: int[])", (x, { dim, unflattened_size }) =>
  x.unflatten(dim, unflattened_size)) {}

const MAXIMUM = `(${WINDOW}, dilation: Ints = 1, return_indices = false, ceil_mode: boolean = false)` as const;

export class MaxPool1d extends stateless("MaxPool1d", MAXIMUM, (x, named) => F.max_pool1d(x, named)) {}
export class MaxPool2d extends stateless("MaxPool2d", MAXIMUM, (x, named) => F.max_pool2d(x, named)) {}
export class AvgPool1d extends stateless("AvgPool1d", `(${AVERAGE})`, (x, named) => F.avg_pool1d(x, named)) {}
export class AvgPool2d extends stateless("AvgPool2d", `(${AVERAGE}, divisor_override: int = null)`, (x, named) => F.avg_pool2d(x, named)) {}
export class AdaptiveAvgPool1d extends stateless("AdaptiveAvgPool1d", "(output_size: Ints)", (x, named) => F.adaptive_avg_pool1d(x, named)) {}
export class AdaptiveAvgPool2d extends stateless("AdaptiveAvgPool2d", "(output_size: Ints)", (x, named) => F.adaptive_avg_pool2d(x, named)) {}
export class Upsample extends stateless("Upsample", `(${RESIZING})`, (x, named) => F.interpolate(x, named)) {}
export class PixelShuffle extends stateless("PixelShuffle", "(upscale_factor: int)", (x, named) => F.pixel_shuffle(x, named)) {}
