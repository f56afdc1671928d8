#pragma once

#include "ops/array.h"

// One direction of a recurrent layer over whole sequences, in a product and a map for each step. A row is one
// sequence at one step, and the rows of a step lie together.
namespace anygpu::ops {

enum class Cell : uint8_t { Tanh, Relu, Gru, Lstm };

constexpr int64_t gate_count(Cell cell) { return cell == Cell::Lstm ? 4 : cell == Cell::Gru ? 3 : 1; }

struct Recurrence {
  Cell cell;
  // What the input adds to each row's gates. Only a GRU keeps the hidden state's bias apart from that.
  Array from_input, weight, bias;
  // How many sequences reach each step. The longest come first.
  std::span<const int64_t> batch_sizes;
  bool reversed;
};

// Only an LSTM has a memory.
struct States {
  Output hidden, memory;
};

// Takes each sequence's `states` from the first to the last. `history` gets those that each row started from,
// if it exists.
void recur(const Output& out, const States& states, const States& history, const Recurrence& recurrence);
// Takes `of_states` from the gradient of the last states to that of the first. `of_product` is the gradient
// of each row's product with the weight, and so of `from_input` too, unless a GRU puts that in `of_input`.
void recur_backward(const Output& of_product, const Output& of_input, const States& of_states,
                    const Array& grad, const States& history, const Recurrence& recurrence);

}  // namespace anygpu::ops
