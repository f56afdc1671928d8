import "./methods.js";

export { no_grad } from "./autograd.js";
export { empty_cache, init, stats, synchronize } from "./device.js";
export type { DType } from "./dtypes.js";
export { load_export } from "./exports.js";
export {
  arange, eye, from_gpu_buffer, full, full_like, linspace, ones, ones_like, tensor, zeros, zeros_like,
} from "./factories.js";
export { load, save } from "./files.js";
export { cat, gather, index_add, index_select, scatter, scatter_add, stack, tril, triu } from "./indexing.js";
export * as nn from "./nn/index.js";
export * as optim from "./optim.js";
export {
  abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, ceil, clamp, copysign, cos, cosh, deg2rad, div, eq, erf, exp, exp2,
  expm1, floor, floor_divide, frac, ge, gt, hypot, isfinite, isinf, isnan, ldexp, le, lerp, log, log10, log1p, log2, logaddexp,
  logaddexp2, logical_and, logical_not, logical_or, logical_xor, lt, masked_fill, maximum, minimum, mul, ne, neg, pow, rad2deg,
  reciprocal, relu, remainder, round, rsqrt, sigmoid, sign, sin, sinc, sinh, sqrt, square, sub, tan, tanh, trunc, where, xlogy,
} from "./pointwise.js";
export { bmm, dot, matmul, mm, outer } from "./products.js";
export { manual_seed, multinomial, rand, rand_like, randint, randn, randn_like, randperm } from "./random.js";
export {
  all, amax, amin, any, argmax, argmin, argsort, count_nonzero, cumsum, log_softmax, logsumexp, max, mean, min, norm, prod,
  softmax, sort, std, sum, topk, var,
} from "./reductions.js";
export { scope } from "./scope.js";
export { Tensor } from "./tensor.js";
export {
  chunk, clone, flatten, flip, narrow, permute, positive, reshape, select, split, squeeze, t, transpose, unbind, unflatten, unsqueeze,
} from "./views.js";
