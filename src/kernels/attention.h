#pragma once

#include "kernels/launch.h"

namespace anygpu::kernels {

struct AttentionOptions {
  float scale, dropout;
  bool causal;  // query i sees keys 0 to i
  uint64_t seed = 0, offset = 0;
  std::optional<View> generator;  // a seed and an offset in memory, as uint64, which are added to those
};

// softmax(query key^T * scale + bias) value, a block at a time, so that the scores never reach memory.
// Views are over (batch, head, position, feature), with adjacent features and rows at multiples of 16 bytes.
struct Attention : AttentionOptions {
  int64_t batches, heads, key_heads, queries, keys, features;
  View query, key, value, output;
  View log_sums;             // dense float32, over (batch, head, query)
  std::optional<View> bias;  // over (batch, head, query, key)
};

struct AttentionGradients {
  View of_output;
  View row_terms;  // sum(output * its gradient) over the features, laid out as log_sums
  View of_query, of_key, of_value;
};

// Whether the blocks fit in shared memory.
bool can_attend(const Target& target, DType dtype, int64_t features, bool backward);
// Into how many parts to cut the keys, when the queries are too few to fill the GPU.
int64_t key_splits(const Target& target, const Attention& attention);
// Writes `output` and `log_sums`. A query that sees no key gets zeros, and an infinite log-sum. Each of
// several splits writes results of its own, which follow the last split's as further batches.
void attend(Launcher& launcher, const Attention& attention, int64_t splits = 1);
void attend_backward(Launcher& launcher, const Attention& attention, const AttentionGradients& gradients);
// What dropout multiplies each probability by, over (batch, head, query, key).
void dropout_factors(Launcher& launcher, const Attention& attention, const View& factors);

}  // namespace anygpu::kernels
