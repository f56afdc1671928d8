// GPT-2, over the tensors of a Hugging Face checkpoint as they come.
import * as torch from "anygpu";

const F = torch.nn.functional;

/** @typedef {{n_layer: number, n_head: number, n_embd: number, n_positions: number, vocab_size: number,
 *   layer_norm_epsilon: number, eos_token_id: number}} Config */
/** @typedef {{keys: torch.Tensor, values: torch.Tensor}} Cache What one layer knows of the text so far. */

export class GPT2 {
  /** @param {Config} config @param {string | URL} url of model.safetensors
   * @param {(progress: {loaded: number, total: number}) => void} [onProgress] */
  static async load(config, url, onProgress) {
    const stored = await torch.load(url, {
      keys: (name) => !name.endsWith(".attn.bias"), // these hold the causal mask
      dtype: "float32",
      split: true, // the embedding takes 154 MB, and WebGPU promises only 128 MiB for one tensor
      onProgress,
    });
    return new GPT2(config, Object.fromEntries(Object.entries(stored).map(([name, x]) => [name.replace(/^transformer\./, ""), x])));
  }

  /** @param {Config} config @param {Record<string, torch.Tensor>} weights */
  constructor(config, weights) {
    this.config = config;
    this.weights = weights;
    /** A row for each token, in one part or in several. It is also the last layer. */
    this.embedding = [weights["wte.weight"]].flat();
  }

  /** @param {number} token */
  embed(token) {
    const rows = this.embedding[0].size(0);
    return this.embedding[Math.floor(token / rows)].select(0, token % rows);
  }

  /** @param {torch.Tensor} x @param {string} name */
  linear(x, name) {
    return F.linear(x, this.weights[`${name}.weight`].t(), this.weights[`${name}.bias`]);
  }

  /** @param {torch.Tensor} x @param {string} name */
  norm(x, name) {
    const { n_embd, layer_norm_epsilon } = this.config;
    return F.layer_norm(x, [n_embd], this.weights[`${name}.weight`], this.weights[`${name}.bias`], layer_norm_epsilon);
  }

  /** @param {torch.Tensor} x @param {string} name @param {Cache | undefined} past */
  attention(x, name, past) {
    const parts = this.linear(x, `${name}.c_attn`).chunk(3, -1);
    let [queries, keys, values] = parts.map((part) => part.unflatten(-1, [this.config.n_head, -1]).transpose(1, 2));
    if (past) [keys, values] = [torch.cat([past.keys, keys], 2), torch.cat([past.values, values], 2)];
    const mixed = F.scaled_dot_product_attention(queries, keys, values, { is_causal: !past });
    return { output: this.linear(mixed.transpose(1, 2).flatten(2), `${name}.c_proj`), cache: { keys, values } };
  }

  /** The scores of the next token.
   * @param {number[]} tokens a whole text, or else the one token that follows `past` @param {Cache[]} past */
  forward(tokens, past) {
    const positions = this.weights["wpe.weight"].narrow(0, past[0]?.keys.size(2) ?? 0, tokens.length), caches = [];
    let x = torch.stack(tokens.map((token) => this.embed(token))).add(positions).unsqueeze(0);
    for (let layer = 0; layer < this.config.n_layer; ++layer) {
      const name = `h.${layer}`, { output, cache } = this.attention(this.norm(x, `${name}.ln_1`), `${name}.attn`, past[layer]);
      caches.push(cache);
      x = x.add(output);
      const hidden = F.gelu(this.linear(this.norm(x, `${name}.ln_2`), `${name}.mlp.c_fc`), { approximate: "tanh" });
      x = x.add(this.linear(hidden, `${name}.mlp.c_proj`));
    }
    const last = this.norm(x.index(0, -1), "ln_f");
    return { scores: torch.cat(this.embedding.map((part) => F.linear(last, part))), caches };
  }

  /** Yields the likeliest next token, up to `count` times. @param {number[]} tokens @param {number} count */
  async *generate(tokens, count) {
    if (tokens.length + count > this.config.n_positions)
      throw new RangeError(`The text and its continuation may have ${this.config.n_positions} tokens.`);
    /** @type {Cache[]} */
    let past = [];
    const forget = () => past.forEach(({ keys, values }) => (keys.dispose(), values.dispose()));
    try {
      for (let made = 0; made < count; ++made) {
        const { next, caches } = torch.scope(() => {
          const { scores, caches } = this.forward(tokens, past);
          return { next: scores.argmax().item(), caches };
        });
        forget();
        past = caches;
        tokens = [await next];
        if (tokens[0] === this.config.eos_token_id) return;
        yield tokens[0];
      }
    } finally {
      forget();
    }
  }
}
