#include "ops/recurrent.h"

#include "ops/activations.h"
#include "ops/domain.h"
#include "ops/products.h"

namespace anygpu::ops {
namespace {

// The rows of one step. Each view is of an array that may be absent.
struct Step {
  Array rows(const Array& all) const { return all.exists() ? all.slice(0, first, first + count) : all; }
  Array sequences(const Array& all) const { return all.exists() ? all.slice(0, 0, count) : all; }

  int64_t first, count;
};

std::vector<Step> steps_of(std::span<const int64_t> batch_sizes, bool reversed) {
  std::vector<Step> steps;
  for (int64_t first = 0; const int64_t count : batch_sizes) {
    steps.push_back({first, count});
    first += count;
  }
  if (reversed) std::ranges::reverse(steps);
  return steps;
}

// Absent if the rows have no such gate.
Array gate_of(const Array& rows, int64_t gate, int64_t width) {
  const bool exists = rows.exists() && gate * width < rows.size(1);
  return exists ? rows.slice(1, gate * width, (gate + 1) * width) : Array();
}

void multiply_add(const Output& out, const Array& left, const Array& right, const Array& addend) {
  const Operand one = Number(1).as(out.dtype);
  matmul(out, left, right, addend.exists() ? Scaling{one, addend, one} : Scaling());
}

void sum_gates(const Output& sums, const Array& hidden, const Array& from_input, const Recurrence& layer) {
  multiply_add(sums, hidden, layer.weight.move_axis(0, 1), layer.cell == Cell::Gru ? layer.bias : from_input);
}

// One feature of one row, inside a kernel.
struct Unit {
  Unit(Domain& each, Cell cell, const Array& gate_sums, const Array& from_input, const States& before)
      : cell(cell), hidden(each.element(before.hidden)) {
    if (cell == Cell::Lstm) memory = each.element(before.memory);
    for (int64_t gate = 0; gate < gate_count(cell); ++gate) {
      sums.push_back(each.element(gate_of(gate_sums, gate, each.shape[1])));
      if (cell == Cell::Gru) inputs.push_back(each.element(gate_of(from_input, gate, each.shape[1])));
    }
  }

  struct Lstm {
    Value admit, keep, candidate, reveal, memory, squashed;
  };
  Lstm lstm() const {
    const Value admit = sigmoid(sums[0]), keep = sigmoid(sums[1]), candidate = tanh(sums[2]),
                next = keep * memory + admit * candidate;
    return {admit, keep, candidate, sigmoid(sums[3]), next, tanh(next)};
  }

  struct Gru {
    Value reset, keep, candidate;
  };
  Gru gru() const {
    const Value reset = sigmoid(inputs[0] + sums[0]);
    return {reset, sigmoid(inputs[1] + sums[1]), tanh(inputs[2] + reset * sums[2])};
  }

  Values next_states() const {
    if (cell == Cell::Tanh) return {tanh(sums[0])};
    if (cell == Cell::Relu) return {select(less(sums[0], 0), 0, sums[0])};
    if (cell == Cell::Gru) {
      const Gru g = gru();
      return {g.candidate + g.keep * (hidden - g.candidate)};
    }
    const Lstm l = lstm();
    return {l.reveal * l.squashed, l.memory};
  }

  // Of the sums; of a GRU's inputs; and of the state that reaches the next step other than through the sums.
  Values gradients(Value of_hidden, Input of_memory) const {
    if (cell == Cell::Tanh) return {tanh_backward(of_hidden, tanh(sums[0]))};
    if (cell == Cell::Relu) return {threshold_backward(sums[0], of_hidden, like(of_hidden, 0))};
    if (cell == Cell::Gru) {
      const Gru g = gru();
      const Value of_candidate = tanh_backward(of_hidden * (1 - g.keep), g.candidate),
                  of_reset = sigmoid_backward(of_candidate * sums[2], g.reset),
                  of_keep = sigmoid_backward(of_hidden * (hidden - g.candidate), g.keep);
      return {of_reset, of_keep, of_candidate * g.reset, of_reset, of_keep, of_candidate, of_hidden * g.keep};
    }
    const Lstm l = lstm();
    const Value total = of_memory + tanh_backward(of_hidden * l.reveal, l.squashed);
    return {sigmoid_backward(total * l.candidate, l.admit), sigmoid_backward(total * memory, l.keep),
            tanh_backward(total * l.admit, l.candidate), sigmoid_backward(of_hidden * l.squashed, l.reveal),
            total * l.keep};
  }

  Cell cell;
  Input hidden, memory;
  Few<Input, 4> sums, inputs;
};

}  // namespace

void recur(const Output& out, const States& states, const States& history, const Recurrence& recurrence) {
  const Array all_sums = empty(out.launcher(), {states.hidden.size(0), recurrence.weight.size(0)}, out.dtype);
  for (const Step& step : steps_of(recurrence.batch_sizes, recurrence.reversed)) {
    const Array sums = step.sequences(all_sums), from_input = step.rows(recurrence.from_input);
    const States now = {step.sequences(states.hidden), step.sequences(states.memory)};
    sum_gates(sums, now.hidden, from_input, recurrence);
    Domain each(now.hidden);
    const auto advance = [unit = Unit(each, recurrence.cell, sums, from_input, now),
                          remembers = history.hidden.exists()] {
      Values results = unit.next_states();
      results.push_back(Value(results[0]));
      if (remembers) results.push_back(unit.hidden);
      if (remembers && unit.memory.exists()) results.push_back(unit.memory);
      return results;
    };
    each.map({now.hidden, now.memory, step.rows(out), step.rows(history.hidden), step.rows(history.memory)},
             Function::lengthy(advance));
  }
}

// One product finds all the sums again, which costs less than keeping them. Their gradients then replace
// them.
void recur_backward(const Output& of_product, const Output& of_input, const States& of_states,
                    const Array& grad, const States& history, const Recurrence& recurrence) {
  sum_gates(of_product, history.hidden, recurrence.from_input, recurrence);
  for (const Step& step : steps_of(recurrence.batch_sizes, !recurrence.reversed)) {
    const Array sums = step.rows(of_product), inputs = step.rows(of_input),
                of_hidden = step.sequences(of_states.hidden), of_memory = step.sequences(of_states.memory),
                bypass = recurrence.cell == Cell::Gru ? of_hidden : Array();
    Domain each(of_hidden);
    const Unit unit(each, recurrence.cell, sums, step.rows(recurrence.from_input),
                    {step.rows(history.hidden), step.rows(history.memory)});
    const Input upstream = each.element(step.rows(grad)), later = each.element(of_hidden),
                later_memory = of_memory.exists() ? each.element(of_memory) : Input();
    const auto gate = [&](const Array& rows, int64_t i) { return gate_of(rows, i, each.shape[1]); };
    each.map({gate(sums, 0), gate(sums, 1), gate(sums, 2), gate(sums, 3), gate(inputs, 0), gate(inputs, 1),
              gate(inputs, 2), bypass, of_memory},
             Function::lengthy([=] { return unit.gradients(upstream + later, later_memory); }));
    multiply_add(of_hidden, sums, recurrence.weight, bypass);
  }
}

}  // namespace anygpu::ops
