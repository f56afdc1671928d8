import { zeros } from "../factories.js";
import { where } from "../pointwise.js";
import { local } from "../scope.js";
import { check, equal } from "../shapes.js";
import type { Shape } from "../shapes.js";
import { signature } from "../signature.js";
import type { Bound, Call } from "../signature_types.js";
import type { Tensor } from "../tensor.js";
import { attentionWeights } from "./attention.js";
import * as F from "./functional.js";
import { xavier_uniform_, zeros_ } from "./init.js";
import { FACTORY, layer, learned } from "./layer.js";
import { LayerNorm, Linear } from "./layers.js";
import { Dropout } from "./stateless.js";

const ATTEND = signature("forward", `(query: Tensor, key: Tensor, value: Tensor, key_padding_mask: Tensor = null, need_weights: boolean = true,
  attn_mask: Tensor = null, average_attn_weights: boolean = true, is_causal: boolean = false)`);

/** As a term of the scores. Here, unlike in `scaled_dot_product_attention`, true hides a key. */
function additive(mask: Tensor, name: string, ...shapes: Shape[]): Tensor {
  check(shapes.some((shape) => equal(mask.shape, shape)), () => `${name} must have the shape [${shapes.join("] or [")}], not [${mask.shape}].`);
  if (mask.dtype !== "bool" && !mask.is_floating_point()) throw new TypeError(`${name} must be bool or floats, not ${mask.dtype}.`);
  return mask.dtype === "bool" ? where(mask, -Infinity, 0) : mask;
}

export class MultiheadAttention extends layer("MultiheadAttention", `(embed_dim: int, num_heads: int, dropout: number = 0, bias: boolean = true,
  add_bias_kv = false, add_zero_attn = false, kdim: int = null, vdim: int = null, batch_first: boolean = false, ${FACTORY})`) {
  /** @internal */
  static readonly methods = { forward: ATTEND };

  /** The three projections in one, unless `kdim` or `vdim` differs from `embed_dim`. */
  in_proj_weight: Tensor | null = null;
  q_proj_weight: Tensor | null = null;
  k_proj_weight: Tensor | null = null;
  v_proj_weight: Tensor | null = null;
  in_proj_bias: Tensor | null = null;
  out_proj: Linear;

  constructor(...given: Call<typeof MultiheadAttention.signature.text>) {
    super(...given);
    const { embed_dim: width, num_heads, bias, dtype } = this.options, widths = [width, this.kdim ?? width, this.vdim ?? width];
    check(width > 0 && num_heads > 0 && width % num_heads === 0, () => `${width} features do not make ${num_heads} heads.`);
    const projection = (rows: number, columns: number) => learned(() => xavier_uniform_(zeros([rows, columns], { dtype })));
    this.out_proj = new Linear(width, width, { bias, dtype });
    if (widths.every((one) => one === width)) this.in_proj_weight = projection(3 * width, width);
    else [this.q_proj_weight, this.k_proj_weight, this.v_proj_weight] = widths.map((one) => projection(width, one));
    if (bias) this.in_proj_bias = learned(() => zeros(3 * width, { dtype }));
    if (bias) zeros_(this.out_proj.bias!);
  }

  /** Returns the result and the attention weights, which are null without `need_weights`. Only then is attention fused. */
  forward(...given: Call<typeof ATTEND.text>): [output: Tensor, weights: Tensor | null] {
    const bound = ATTEND.bind(given), { query, key, value, key_padding_mask } = bound, isBatched = query.ndim === 3;
    check([2, 3].includes(query.ndim) && key.ndim === query.ndim && value.ndim === query.ndim, () =>
      `The shapes [${query.shape}], [${key.shape}] and [${value.shape}] are not all sequences, or all batches of them.`);
    return local(() => {
      const batchFirst = (x: Tensor) => (!isBatched ? x.unsqueeze(0) : this.batch_first ? x : x.transpose(0, 1));
      const padding = isBatched ? key_padding_mask : key_padding_mask && key_padding_mask.unsqueeze(0);
      const [output, weights] = this.#attended([query, key, value].map(batchFirst), { ...bound, key_padding_mask: padding });
      return isBatched ? [batchFirst(output), weights] : [output.squeeze(0), weights && weights.squeeze(0)];
    });
  }

  #attended(inputs: Tensor[], options: Bound<typeof ATTEND.text>): [Tensor, Tensor | null] {
    const { attn_mask, key_padding_mask, need_weights, average_attn_weights } = options, heads = this.num_heads;
    const weights = this.in_proj_weight?.chunk(3) ?? [this.q_proj_weight!, this.k_proj_weight!, this.v_proj_weight!];
    const biases = this.in_proj_bias?.chunk(3);
    const [query, key, value] = inputs.map((x, i) => F.linear(x, weights[i], biases?.[i]).unflatten(2, [heads, -1]).transpose(1, 2));
    const [batch, , queries, features] = query.shape, keys = key.shape[2], chance = this.training ? this.dropout : 0;
    // As in PyTorch, `is_causal` promises that any `attn_mask` is the causal one.
    const isCausal = options.is_causal && !(attn_mask && (key_padding_mask || need_weights));
    let mask = attn_mask && !isCausal ? additive(attn_mask, "attn_mask", [queries, keys], [batch * heads, queries, keys]) : null;
    if (mask?.ndim === 3) mask = mask.unflatten(0, [batch, heads]);
    if (key_padding_mask) mask = additive(key_padding_mask, "key_padding_mask", [batch, keys]).reshape(batch, 1, 1, keys).add(mask ?? 0);
    const shares = need_weights ? F.dropout(attentionWeights(query, key, mask, isCausal, features ** -0.5), chance).to(query.dtype) : null;
    const mixed = shares?.matmul(value) ?? F.scaled_dot_product_attention(query, key, value, mask, chance, isCausal);
    return [this.out_proj.call(mixed.transpose(1, 2).flatten(2)), shares && average_attn_weights ? shares.mean(1) : shares];
  }
}

const ENCODE = signature("forward", "(src: Tensor, src_mask: Tensor = null, src_key_padding_mask: Tensor = null, is_causal: boolean = false)");

export class TransformerEncoderLayer extends layer("TransformerEncoderLayer", `(d_model: int, nhead: int, dim_feedforward: int = 2048,
  dropout: number = 0.1, activation: 'relu' | 'gelu' | Function = 'relu', layer_norm_eps: number = 1e-5, batch_first: boolean = false,
  norm_first: boolean = false, bias: boolean = true, ${FACTORY})`) {
  /** @internal */
  static readonly methods = { forward: ENCODE };

  readonly #shared = { bias: this.options.bias, dtype: this.options.dtype };
  self_attn = new MultiheadAttention(this.d_model, this.nhead, this.dropout, { batch_first: this.batch_first, ...this.#shared });
  linear1 = new Linear(this.d_model, this.dim_feedforward, this.#shared);
  linear2 = new Linear(this.dim_feedforward, this.d_model, this.#shared);
  norm1 = new LayerNorm(this.d_model, this.layer_norm_eps, this.#shared);
  norm2 = new LayerNorm(this.d_model, this.layer_norm_eps, this.#shared);
  dropout1 = new Dropout(this.dropout);
  dropout2 = new Dropout(this.dropout);

  forward(...given: Call<typeof ENCODE.text>): Tensor {
    const { src, src_mask: attn_mask, src_key_padding_mask: key_padding_mask, is_causal } = ENCODE.bind(given), { activation } = this;
    const activated = (x: Tensor) => (typeof activation === "string" ? F[activation](x) : (activation(x) as Tensor));
    const options = { attn_mask, key_padding_mask, is_causal, need_weights: false };
    const attend = (x: Tensor) => this.dropout1.call(this.self_attn.call(x, x, x, options)[0]);
    const feed = (x: Tensor) => this.dropout2.call(this.linear2.call(F.dropout(activated(this.linear1.call(x)), this.dropout, this.training)));
    const residual = (x: Tensor, block: (x: Tensor) => Tensor, norm: LayerNorm) =>
      local(() => (this.norm_first ? x.add(block(norm.call(x))) : norm.call(x.add(block(x)))));
    return local(() => residual(residual(src, attend, this.norm1), feed, this.norm2));
  }
}
