export { sigmoid, tanh } from "../pointwise.js";
export {
  elu, gelu, glu, hardsigmoid, hardswish, hardtanh, leaky_relu, log_softmax, logsigmoid, mish, relu, relu6, selu, silu, softmax, softplus,
} from "./activations.js";
export { scaled_dot_product_attention } from "./attention.js";
export { conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d } from "./convolution.js";
export { dropout, dropout2d } from "./dropout.js";
export { embedding, linear, one_hot } from "./linear.js";
export {
  binary_cross_entropy, binary_cross_entropy_with_logits, cross_entropy, huber_loss, kl_div, l1_loss, mse_loss, nll_loss, smooth_l1_loss,
} from "./losses.js";
export { batch_norm, cosine_similarity, group_norm, layer_norm, normalize, rms_norm } from "./normalization.js";
export {
  adaptive_avg_pool1d, adaptive_avg_pool2d, avg_pool1d, avg_pool2d, interpolate, max_pool1d, max_pool2d, pad, pixel_shuffle,
} from "./resampling.js";
