#include "ops/recurrent.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "torch/registry.h"

// nn.LSTM, nn.GRU, nn.RNN and their cells.
namespace anygpu::backend::recurrent {
namespace {

using ops::Cell;
using torch::autograd::AutogradContext;
using Tensors = std::vector<Tensor>;

// The cells are made of differentiable operators, so autograd supplies their gradients, to any order.

Tensor biased(T gates, Optional bias) { return bias && bias->defined() ? gates.add(*bias) : gates; }

std::tuple<Tensor, Tensor, Tensor> lstm_cell(T from_input, T from_hidden, T cell, Optional input_bias,
                                             Optional hidden_bias) {
  const Tensors gates = biased(from_input, input_bias).add(biased(from_hidden, hidden_bias)).chunk(4, 1);
  const Tensor next = gates[1].sigmoid().mul(cell).addcmul(gates[0].sigmoid(), gates[2].tanh());
  return {gates[3].sigmoid().mul(next.tanh()), next, {}};
}

std::tuple<Tensor, Tensor> gru_cell(T from_input, T from_hidden, T hidden, Optional input_bias,
                                    Optional hidden_bias) {
  const Tensors x = biased(from_input, input_bias).chunk(3, 1),
                h = biased(from_hidden, hidden_bias).chunk(3, 1);
  const Tensor candidate = x[2].addcmul(x[0].add(h[0]).sigmoid(), h[2]).tanh();
  return {candidate.addcmul(x[1].add(h[1]).sigmoid(), hidden.sub(candidate)), {}};
}

// One direction of one layer. Its results are the output's rows and then the last states.
struct Pass {
  Tensors tensors() const { return {from_input, weight, bias, hidden, memory}; }
  ops::Recurrence recurrence() const { return {cell, from_input, weight, bias, batch_sizes, reversed}; }

  Tensor from_input, weight, bias, hidden, memory;
  Cell cell;
  std::vector<int64_t> batch_sizes;
  bool reversed;
};

Tensor rows_like(T model, T state) {
  return state.defined() ? empty({model.size(0), state.size(1)}, state.options()) : Tensor();
}
Tensor copy_of(T state) { return state.defined() ? state.clone(at::MemoryFormat::Contiguous) : Tensor(); }

Tensors defined(Tensors tensors) {
  std::erase_if(tensors, [](T tensor) { return !tensor.defined(); });
  return tensors;
}

Tensors run_fused(const Pass& pass, T earlier_hidden = {}, T earlier_memory = {}) {
  const queue::OperatorScope scope("anygpu::recurrent");
  const Tensor out = rows_like(pass.from_input, pass.hidden), hidden = copy_of(pass.hidden),
               memory = copy_of(pass.memory);
  with_torch_errors(
      [&] { ops::recur(out, {hidden, memory}, {earlier_hidden, earlier_memory}, pass.recurrence()); });
  return defined({out, hidden, memory});
}

Tensors run_composed(const Pass& pass) {
  Tensors rows = pass.from_input.split_with_sizes(pass.batch_sizes);
  Tensor hidden = pass.hidden, memory = pass.memory;
  for (size_t i = 0; i < rows.size(); ++i) {
    Tensor& row = rows[pass.reversed ? rows.size() - 1 - i : i];
    const int64_t count = row.size(0);
    const Tensor before = hidden.narrow(0, 0, count), sums = at::linear(before, pass.weight);
    if (pass.cell == Cell::Lstm) {
      Tensor next;
      std::tie(row, next, std::ignore) = recurrent::lstm_cell(row, sums, memory.narrow(0, 0, count), {}, {});
      memory = at::cat({next, memory.slice(0, count)});
    } else if (pass.cell == Cell::Gru) {
      row = std::get<0>(recurrent::gru_cell(row, sums, before, {}, pass.bias));
    } else {
      row = pass.cell == Cell::Tanh ? row.add(sums).tanh() : row.add(sums).relu();
    }
    hidden = at::cat({row, hidden.slice(0, count)});
  }
  return defined({at::cat(rows), hidden, memory});
}

// For gradients that are differentiated in turn, or batched.
Tensors composed_gradients(Pass pass, const Tensors& grads) {
  const bool keeps_graph = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  Tensors wanted;
  // Through an alias, a tensor gets only the gradient of its own role, even if it has others.
  for (Tensor* tensor : {&pass.from_input, &pass.weight, &pass.bias, &pass.hidden, &pass.memory}) {
    if (tensor->defined() && tensor->requires_grad()) wanted.push_back(*tensor = tensor->alias());
  }
  const Tensors found = torch::autograd::grad(run_composed(pass), wanted, grads, keeps_graph, keeps_graph);
  Tensors all = pass.tensors();
  for (auto next = found.begin(); Tensor& tensor : all)
    tensor = tensor.defined() && tensor.requires_grad() ? *next++ : Tensor();
  return all;
}

Tensors fused_gradients(const Pass& pass, const Tensors& grads, T earlier_hidden, T earlier_memory) {
  const queue::OperatorScope scope("anygpu::recurrent_backward");
  const Tensor of_product = at::empty_like(pass.from_input), of_hidden = copy_of(grads[1]),
               of_memory = pass.memory.defined() ? copy_of(grads[2]) : Tensor(),
               of_input = pass.cell == Cell::Gru ? at::empty_like(of_product) : Tensor(),
               of_out = grads[0].resolve_neg();
  with_torch_errors([&] {
    ops::recur_backward(of_product, of_input, {of_hidden, of_memory}, of_out,
                        {Array(earlier_hidden), Array(earlier_memory)}, pass.recurrence());
  });
  return {of_input.defined() ? of_input : of_product,
          pass.weight.requires_grad() ? of_product.t().mm(earlier_hidden) : Tensor(),
          pass.bias.defined() ? of_product.sum(0) : Tensor(), of_hidden, of_memory};
}

}  // namespace

// On Windows its base is imported from a DLL, which needs external linkage.
struct Recur : torch::autograd::Function<Recur> {
  // Autograd looks for tensors among the arguments, so the pass's are given again.
  static Tensors forward(AutogradContext* context, T, T, Optional, T, Optional, const Pass& pass) {
    Tensors saved = pass.tensors();
    const Tensor earlier_hidden = saved.emplace_back(rows_like(pass.from_input, pass.hidden)),
                 earlier_memory = saved.emplace_back(rows_like(pass.from_input, pass.memory));
    context->save_for_backward(saved);
    context->saved_data = {{"cell", static_cast<int64_t>(pass.cell)},
                           {"batch_sizes", pass.batch_sizes},
                           {"reversed", pass.reversed}};
    return run_fused(pass, earlier_hidden, earlier_memory);
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    const NoAutocast no_autocast;
    const Tensors saved = context->get_saved_variables();
    auto& data = context->saved_data;
    const Pass pass = {saved[0],
                       saved[1],
                       saved[2],
                       saved[3],
                       saved[4],
                       static_cast<Cell>(data["cell"].toInt()),
                       data["batch_sizes"].toIntVector(),
                       data["reversed"].toBool()};
    const bool composes = at::GradMode::is_enabled() || at::areAnyTensorSubclassLike(grads) ||
                          std::ranges::any_of(grads, is_transformed);
    Tensors results =
        composes ? composed_gradients(pass, grads) : fused_gradients(pass, grads, saved[5], saved[6]);
    results.emplace_back();
    return results;
  }
};

namespace {

Tensors run(const Pass& pass) {
  if (!at::GradMode::is_enabled() || std::ranges::none_of(defined(pass.tensors()), &Tensor::requires_grad))
    return run_fused(pass);
  const auto maybe = [](T tensor) { return tensor.defined() ? std::optional(tensor) : std::nullopt; };
  return Recur::apply(pass.from_input, pass.weight, maybe(pass.bias), pass.hidden, maybe(pass.memory), pass);
}

// All layers. Each direction of each has two weights and maybe two biases, for the input and for the state.
struct Stack {
  // PyTorch takes the rest a step at a time: projections, tensors that transforms or tracers wrap, sequences
  // whose gates would not fit in a tensor, and bad arguments.
  bool can_fuse(T input, int64_t rows, int64_t batch) const {
    constexpr int64_t kMostBytes = 1 << 30;
    if (layers < 1 || std::ssize(parameters) != passes() * group() ||
        states.size() != (cell == Cell::Lstm ? 2 : 1))
      return false;
    const bool casts = at::autocast::is_autocast_enabled(kDeviceType) && dtype() != at::kDouble;
    const auto is_plain = [&](T x) {
      return x.device() == input.device() && !x.is_neg() && x.numel() > 0 && is_in(kFloat, x.scalar_type()) &&
             (x.scalar_type() == dtype() || (casts && x.scalar_type() != at::kDouble));
    };
    if (!is_plain(input) || !std::ranges::all_of(states, is_plain) ||
        !std::ranges::all_of(parameters, is_plain) ||
        (dtype() == at::kDouble && !queue_of(input).target().has(kFloat64)) || states[0].dim() != 3)
      return false;
    const int64_t width = states[0].size(2), gates = ops::gate_count(cell) * width;
    for (int64_t i = 0; i < std::ssize(parameters); ++i) {
      const IntArrayRef sizes = parameters[i].sizes();
      if (sizes.size() != (i % group() < 2 ? 2 : 1) || sizes[0] != gates ||
          (i % group() == 1 && sizes[1] != width))
        return false;
    }
    return std::ranges::all_of(states,
                               [&](T x) { return x.sizes() == IntArrayRef{passes(), batch, width}; }) &&
           rows * gates * parameters[0].element_size() <= kMostBytes;
  }

  bool is_wrapped(T input) const {
    const auto wrapped = [](T x) { return !x.defined() || at::isTensorSubclassLike(x) || is_transformed(x); };
    return wrapped(input) || std::ranges::any_of(states, wrapped) || std::ranges::any_of(parameters, wrapped);
  }

  // The last layer's rows, and the last states of all.
  Tensors operator()(Tensor rows, const std::vector<int64_t>& batch_sizes) const {
    std::vector<Tensors> last(states.size());
    for (int64_t layer = 0; layer < layers; ++layer) {
      if (layer > 0 && dropout != 0 && trains) rows = at::dropout(rows, dropout, true);
      Tensors outputs;
      for (int64_t direction = 0; direction < directions(); ++direction) {
        const Tensors results = run(pass(layer * directions() + direction, rows, batch_sizes));
        outputs.push_back(results[0]);
        for (size_t i = 0; i < last.size(); ++i) last[i].push_back(results[i + 1]);
      }
      rows = is_bidirectional ? at::cat(outputs, 1) : outputs[0];
    }
    Tensors results = {rows};
    for (const Tensors& each : last) results.push_back(at::stack(each));
    return results;
  }

  // Under autocast, only the product with the input is narrowed.
  Pass pass(int64_t number, T rows, const std::vector<int64_t>& batch_sizes) const {
    const at::TensorList own = parameters.slice(number * group(), group());
    const bool keeps_bias = has_biases && cell == Cell::Gru;
    const Tensor bias = !has_biases ? Tensor() : keeps_bias ? own[2] : own[2].add(own[3]);
    return {at::linear(rows, own[0], bias).to(dtype()),
            own[1].to(dtype()),
            keeps_bias ? own[3].to(dtype()) : Tensor(),
            states[0][number].to(dtype()),
            cell == Cell::Lstm ? states[1][number].to(dtype()) : Tensor(),
            cell,
            batch_sizes,
            number % directions() == 1};
  }

  ScalarType dtype() const { return parameters[0].scalar_type(); }
  int64_t directions() const { return is_bidirectional ? 2 : 1; }
  int64_t passes() const { return layers * directions(); }
  int64_t group() const { return has_biases ? 4 : 2; }

  Cell cell;
  at::TensorList states, parameters;
  bool has_biases;
  int64_t layers;
  double dropout;
  bool trains, is_bidirectional;
};

// These give nothing for what they cannot take.

Tensors over_padded(const Stack& stack, T input, bool batch_first) {
  if (stack.is_wrapped(input) || input.dim() != 3) return {};
  const Tensor by_step = batch_first ? input.transpose(0, 1) : input;
  const int64_t steps = by_step.size(0), batch = by_step.size(1);
  if (!stack.can_fuse(input, steps * batch, batch)) return {};
  Tensors results = stack(by_step.flatten(0, 1), std::vector(steps, batch));
  results[0] = at::_unsafe_view(results[0], {steps, batch, results[0].size(1)});
  if (batch_first) results[0] = results[0].transpose(0, 1);
  return results;
}

Tensors over_packed(const Stack& stack, T rows, T counts) {
  if (stack.is_wrapped(rows) || rows.dim() != 2 || !counts.is_cpu() || counts.scalar_type() != at::kLong ||
      counts.dim() != 1 || counts.numel() == 0 || !counts.is_contiguous())
    return {};
  const std::vector sizes(counts.const_data_ptr<int64_t>(),
                          counts.const_data_ptr<int64_t>() + counts.numel());
  const bool fuses = std::ranges::is_sorted(sizes, std::greater()) && sizes.back() > 0 &&
                     stack.can_fuse(rows, rows.size(0), sizes[0]) &&
                     std::reduce(sizes.begin(), sizes.end()) == rows.size(0);
  return fuses ? stack(rows, sizes) : Tensors();
}

// An LSTM takes its states as a list, and returns one more.
template <Cell cell, class State = T, class Result = std::tuple<Tensor, Tensor>>
struct Entry {
  using Padded = Result(T, State, at::TensorList, bool, int64_t, double, bool, bool, bool);
  using Packed = Result(T, T, State, at::TensorList, bool, int64_t, double, bool, bool);

  template <Padded padded, Packed packed>
  static void add(torch::Library& library, const std::string& name) {
    library.impl((name + ".input").c_str(), [](T input, State states, at::TensorList parameters,
                                               bool has_biases, int64_t layers, double dropout, bool trains,
                                               bool both_ways, bool batch_first) {
      const Tensors results = over_padded(
          {cell, states, parameters, has_biases, layers, dropout, trains, both_ways}, input, batch_first);
      return results.empty() ? padded(input, states, parameters, has_biases, layers, dropout, trains,
                                      both_ways, batch_first)
                             : as_tuple(results);
    });
    library.impl((name + ".data").c_str(), [](T rows, T counts, State states, at::TensorList parameters,
                                              bool has_biases, int64_t layers, double dropout, bool trains,
                                              bool both_ways) {
      const Tensors results = over_packed(
          {cell, states, parameters, has_biases, layers, dropout, trains, both_ways}, rows, counts);
      return results.empty()
                 ? packed(rows, counts, states, parameters, has_biases, layers, dropout, trains, both_ways)
                 : as_tuple(results);
    });
  }

  static Result as_tuple(const Tensors& results) {
    if constexpr (cell == Cell::Lstm) {
      return {results[0], results[1], results[2]};
    } else {
      return {results[0], results[1]};
    }
  }
};

void add_operators(torch::Library& library) {
  library.impl("_thnn_fused_lstm_cell", &lstm_cell);
  library.impl("_thnn_fused_gru_cell", &gru_cell);
  Entry<Cell::Lstm, at::TensorList, std::tuple<Tensor, Tensor, Tensor>>::add<native::lstm, native::lstm>(
      library, "lstm");
  Entry<Cell::Gru>::add<native::gru, native::gru>(library, "gru");
  Entry<Cell::Tanh>::add<native::rnn_tanh, native::rnn_tanh>(library, "rnn_tanh");
  Entry<Cell::Relu>::add<native::rnn_relu, native::rnn_relu>(library, "rnn_relu");
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) { add_operators(library); }
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) { add_operators(library); }

}  // namespace anygpu::backend::recurrent
