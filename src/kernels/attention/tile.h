#pragma once

#include "kernels/attention/blocks.h"

namespace anygpu::kernels {

// How a group's threads hold a block of the scores and their rows of the results, and multiply them. A thread
// sees scores as a list. Element n is of the row in slot n % slots(), and what belongs to rows is a list by
// slot.
class Tile {
 public:
  static std::unique_ptr<Tile> make(const BoundPass& pass, const BoundPass::Place& place, Blocks& blocks);
  // What it needs beside the blocks.
  static uint32_t shared_bytes(const Target& target, const AttentionSchedule& schedule, AttentionPass pass);
  virtual ~Tile() = default;

  // Calls `step` for each part of the block at `first_column` that the mask does not hide. The methods down
  // to `of_queries` are for such a step.
  virtual void for_steps(const Head& head, Value first_column, const Block& step) = 0;

  // S, scaled unless the schedule defers that, through the score function, and -inf where it is masked.
  struct Scores {
    Values values;
    Values slopes;  // of the score function, unless they are 1
    Values given;   // to the score function
  };
  Scores scores();
  // Hands the gradients of those scores to the function that takes them, if there is one.
  void hand_over(const Scores& scores, const Values& probabilities, const Values& gradients) const;
  // Whether dropout keeps each element. Empty if there is none.
  Values kept() const;

  // kept * streamed^T
  virtual Values product(Side side) = 0;
  // result += weights * streamed
  virtual void accumulate(const Values& weights, Side side) = 0;
  // Multiplies the rows of the output. It comes before `accumulate`.
  virtual void rescale(const Values& factors) = 0;
  // Runs `action` if any thread that shares a row with this one needs it, and maybe otherwise too.
  virtual void if_needed(Value is_needed, const Block& action) const = 0;
  // Gives each element its query's number. Those are in `memory` from `first` on, at `place_of_query`.
  virtual Values of_queries(const Shared& memory, uint32_t first) const = 0;
  virtual Value place_of_query(Value query) const { return query; }

  virtual size_t slots() const = 0;
  virtual Values rows() const = 0;
  // Combines each slot with those of the row's other threads.
  virtual Values across_rows(const Values& slots, Value (*combine)(Value, Value)) const = 0;
  // Calls `visit` once for each row that exists, with one of its slots.
  virtual void for_rows(const Values& slots,
                        const std::function<void(Value row, Value slot)>& visit) const = 0;
  // Stores a result times `factors`. A later span adds what is there, times `earlier_shares`.
  virtual void store(Side side, const Head& head, const Values& factors, const Values& earlier_shares) = 0;

 protected:
  Tile(const BoundPass& pass, Blocks& blocks) : pass_(pass), blocks_(blocks) {}

  // Of each element.
  virtual Values columns() const = 0;

  const BoundPass& pass_;
  Blocks& blocks_;
  Region region_;  // of the step

 private:
  // Calls one of the functions for each element.
  std::vector<Values> call(const Function& function, const Values& scores = {}) const;
  Values masked(const Values& scores, const Values& are_bad, const Coverage& coverage) const;
};

// Each thread has a few rows by a few columns of the scores, and the same rows of the results.
std::unique_ptr<Tile> make_register_tile(const BoundPass& pass, const BoundPass::Place& place,
                                         Blocks& blocks);
// Each subgroup has one row of cooperative matrices, whose scores never leave the registers.
std::unique_ptr<Tile> make_matrix_tile(const BoundPass& pass, const BoundPass::Place& place, Blocks& blocks);

}  // namespace anygpu::kernels
