#pragma once

#include "kernels/function.h"
#include "kernels/loads.h"

// softmax(Q K^T) V and its gradients, a block at a time, so that the scores never reach memory. An Attention
// says what to compute, and an AttentionSchedule how.
namespace anygpu::kernels {

// Any of the functions may be absent. They are only asked about places that exist.
struct AttentionFunctions {
  Operands operands;  // constants and tables
  // From (score, batch, head, query, key) to a new score, and to its derivative unless that is 1.
  std::optional<Function> score;
  // From (batch, head, query, key) to whether the query sees the key.
  std::optional<Function> mask;
  // From (batch, head, first query, last query, first key, last key) to whether the mask shows any of those
  // places, and whether it shows all. If in doubt, true and false. Hidden blocks are skipped.
  std::optional<Function> block_mask;
  // If these are given, `block_mask` is exact for blocks of that many queries and keys, and `mask` counts
  // only in those that it shows in part.
  uint32_t block_queries = 0, block_keys = 0;
  // From (batch, head, first query, last query) to the begin and the end of the keys that they may see. It
  // only spares the search for those.
  std::optional<Function> key_range;
  // For `parts` sequences that lie end to end. A group reads one alone, since a probability of zero does not
  // cancel another's NaN. From (whether the rows are keys, a group's number, how many rows it has) to its
  // first row, the end of its sequence's rows, and the begin and the end of that one's columns. There is one
  // more group for each part, and spare ones start at their end or beyond.
  std::optional<Function> part;
  int64_t parts = 0;
  // From (batch, head, query, key) to whether a probability is kept. Those that are count `kept_scale` times.
  std::optional<Function> dropout;
  float kept_scale = 1;
  // Takes (score, batch, head, query, key, the new score's gradient), once for each place that has a
  // gradient.
  std::optional<Function> score_gradient;
  // If this exists, `score` and `mask` give a last value: whether they met bad data. It fails where that
  // counts.
  Check bad_data;
};

// Views are over (batch, head, position, feature), with adjacent features and rows at multiples of 16 bytes.
struct Attention {
  int64_t batches, heads, key_heads, queries, keys, features;
  float scale;  // of Q K^T
  AttentionFunctions functions;
  View query, key, value, output;
  // The logarithm of each softmax's denominator, as dense float32 over (batch, head, query). A query that
  // sees no key has an output of zeros, and infinity here.
  View log_sums;
  bool keeps_totals = false;       // whether each of those is a pair (maximum, total) instead
  bool skips_idle_groups = false;  // whether nothing is written for a group whose `key_range` is empty
  // If given, words laid out as log_sums. Each is raised to the `peak_word` of its query's highest score.
  View peaks;

  // For the gradients. `output_dots` is sum(output * its gradient) over the features, laid out as log_sums.
  View output_gradient, output_dots;
  View query_gradient, key_gradient, value_gradient;
};

// What a launch gives. Those for gradients compute the probabilities again, and need no atomics.
enum class AttentionPass : uint8_t {
  Output,
  QueryGradient,
  KeyGradient,
  ValueGradient,
  KeyAndValueGradients
};

// A group has `rows` queries, or keys if it gives their gradients, and steps through blocks of `columns` of
// the others.
struct AttentionSchedule {
  // Where the features of the group's own rows are. In slices, they are loaded again for each block.
  enum class Home : uint8_t { Registers, SharedMemory, Slices };

  uint16_t rows, columns, threads;
  uint16_t threads_across;  // that share a row, without matrices
  uint16_t step;            // the columns whose scores are in registers at once
  uint16_t slice;           // the features that are in shared memory at once, with padding
  uint16_t held;            // the features of a result that one launch gives
  uint16_t splits;  // of the keys among groups; a launch parameter, where all the rest is in the kernel's key
  Home home;
  bool has_matrices;   // cooperative ones
  bool shares_layout;  // so that their sums become a factor without leaving the registers
  bool prefetches, unrolls;
  // A positive scale keeps the order of the scores, so it can wait for the exponential.
  bool defers_scale;

  bool operator==(const AttentionSchedule&) const = default;
};

struct ScheduledPass {
  AttentionPass pass;
  AttentionSchedule schedule;
};

// Words that order as the scores do, and back. Zero stands for minus infinity too.
Value peak_word(Value score);
Value peak_score(Value word);

// The views that a pass writes.
SmallVector<View*, 2> results_of(Attention& attention, AttentionPass pass);

// Whether there are kernels for heads of that width, in a float of up to 32 bits.
bool can_attend(const Target& target, int64_t features);

// One for each of the family's tiles that is legal on the target.
std::vector<AttentionSchedule> candidates(const Target& target, const Attention& attention,
                                          AttentionPass pass);
// The candidate that the family's estimate likes best.
AttentionSchedule choose(const Target& target, const Attention& attention, AttentionPass pass);
void attend(Launcher& launcher, const Attention& attention, AttentionPass pass,
            const AttentionSchedule& schedule);

// The passes for the output or for the three gradients, as the estimate likes them best.
AttentionPasses choose_passes(const Target& target, const Attention& attention, bool is_backward);
// The other candidates that give the very bits of this one.
std::vector<AttentionSchedule> rivals(const Target& target, const Attention& attention,
                                      const ScheduledPass& scheduled);
// Without its splits.
std::string describe(const AttentionSchedule& schedule);

// These have the launcher choose, and run: one for `output` and `log_sums`, and one for the three gradients.
void attend(Launcher& launcher, const Attention& attention);
void attend_backward(Launcher& launcher, const Attention& attention);
// As `attend`, but `log_sums` gets each denominator as a pair, which stands for exp(maximum) * total.
void attend_with_totals(Launcher& launcher, Attention attention);

}  // namespace anygpu::kernels
