#pragma once

#include "kernels/attention/attention.h"
#include "ops/block_table.h"
#include "ops/products.h"
#include "ops/scalar_program.h"

// Attention beyond a bias and a causal mask. Arrays are as for ops::attention, but values may have a width of
// their own.
namespace anygpu::ops {

struct AttentionResults {
  Array out, log_sums;
};

struct AttentionGradients {
  Output of_query, of_key, of_value;
};

// `functions` serve beside those that the inputs ask for. For `peaks`, see kernels::Attention.
void attend_with(AttentionFunctions functions, const AttentionResults& results,
                 const DotProductAttention& inputs, const Array& peaks = {});
// `upstream` has the results' gradients. That of the log-sums may be absent.
void attend_backward_with(AttentionFunctions functions, const AttentionGradients& gradients,
                          const AttentionResults& upstream, const AttentionResults& results,
                          const DotProductAttention& inputs);

// The program's arguments are (score, batch, head, query, key). Any of its outputs may be absent:
//
//   score X       the new score
//   slope X       its derivative by the old one, unless that is 1
//   partial L X   its derivative by the element that line L loads
//   mask X        whether the query sees the key
struct FlexAttention : DotProductAttention {
  ProgramSource program;
  std::optional<BlockLists> blocks;
};

// The last two are in powers of two, and minus infinity for a query that sees no key. `maxima` may be absent.
void flex_attention(const AttentionResults& results, const Output& log2_sums, const Output& maxima,
                    const FlexAttention& inputs);
// `upstream` has the gradient of the log2-sums. `of_tables` is contiguous for each table with a partial
// derivative.
void flex_attention_backward(const AttentionGradients& gradients, const std::vector<Output>& of_tables,
                             const AttentionResults& upstream, const AttentionResults& results,
                             const FlexAttention& inputs);

// One batch, in which several sequences lie end to end. A query sees only keys of its own.
struct VarlenAttention : DotProductAttention {
  Array query_offsets, key_offsets;  // contiguous: where each sequence starts, and where the last ends
  Array key_counts;                  // if it exists, how many of each sequence's keys are in use
  int64_t before = -1, after = -1;   // how many keys a query sees on each side of its own; -1 for all
  bool aligns_ends = false;          // the last query's own key is the last, and not the first's the first
};

void varlen_attention(const AttentionResults& results, const VarlenAttention& inputs);
void varlen_attention_backward(const AttentionGradients& gradients, const Array& grad,
                               const AttentionResults& results, const VarlenAttention& inputs);

}  // namespace anygpu::ops
