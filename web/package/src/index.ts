/// <reference lib="esnext.disposable" preserve="true" />
import "./methods.js";

export { cat, diag, flip, meshgrid, repeat_interleave, roll, stack, tile, tril, triu } from "./arranging.js";
export { enable_grad, is_grad_enabled, no_grad } from "./autograd.js";
export { allclose, equal } from "./comparing.js";
export { complex, polar, view_as_complex, view_as_real } from "./complex.js";
export type { ComplexTensor } from "./complex.js";
export * from "./constants.js";
export type { DType } from "./dtypes.js";
export { einsum } from "./einsum.js";
export { load_export } from "./exports.js";
export {
  arange, empty, empty_like, eye, from_gpu_buffer, full, full_like, linspace, ones, ones_like, tensor, zeros, zeros_like,
} from "./factories.js";
export * as fft from "./fft.js";
export { load, save } from "./files.js";
export * as autograd from "./gradients.js";
export { from_image_data, to_image_data } from "./images.js";
export { gather, index_add, index_copy, index_fill, index_put, index_select, scatter, scatter_add, take_along_dim } from "./indexing.js";
export * as linalg from "./linalg.js";
export * as nn from "./nn/index.js";
export type { StateDict } from "./nn/module.js";
export * as optim from "./optim/index.js";
export {
  abs, acos, acosh, add, addcdiv, addcmul, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_not, bitwise_or, bitwise_xor, ceil,
  clamp, clamp_max, clamp_min, clip, copysign, cos, cosh, deg2rad, div, eq, erf, exp, exp2, expm1, floor, floor_divide, fmod, frac,
  ge, gt, hypot, isclose, isfinite, isinf, isnan, ldexp, le, lerp, log, log10, log1p, log2, logaddexp, logaddexp2, logical_and,
  logical_not, logical_or, logical_xor, lt, masked_fill, maximum, minimum, mul, nan_to_num, ne, neg, pow, rad2deg, reciprocal, relu,
  remainder, round, rsqrt, sigmoid, sign, sin, sinc, sinh, sqrt, square, sub, tan, tanh, trunc, where, xlogy,
} from "./pointwise.js";
export { addmm, baddbmm, bmm, dot, matmul, mm, mv, outer } from "./products.js";
export { is_floating_point, numel } from "./properties.js";
export {
  bernoulli, get_rng_state, manual_seed, multinomial, rand, rand_like, randint, randn, randn_like, randperm, set_rng_state,
} from "./random.js";
export {
  all, amax, amin, any, argmax, argmin, argsort, count_nonzero, cumsum, log_softmax, logsumexp, max, mean, min, norm, prod,
  softmax, sort, std, sum, topk, var,
} from "./reductions.js";
export { empty_cache, init, stats, synchronize } from "./runtime.js";
export { scope } from "./scope.js";
export { Tensor } from "./tensor.js";
export {
  broadcast_to, chunk, clone, diagonal, flatten, movedim, narrow, permute, positive, reshape, select, split, squeeze, t, transpose,
  unbind, unflatten, unsqueeze,
} from "./views.js";
