#include "torch/registry.h"

// The cells behind nn.LSTM and nn.GRU. They are made of differentiable operators, so autograd supplies their
// gradients, to any order, and they need no workspace.
namespace anygpu::backend::recurrent {
namespace {

Tensor biased(T gates, Optional bias) { return bias && bias->defined() ? gates.add(*bias) : gates; }

std::tuple<Tensor, Tensor, Tensor> lstm_cell(T from_input, T from_hidden, T cell, Optional input_bias,
                                             Optional hidden_bias) {
  const std::vector<Tensor> gates =
      biased(from_input, input_bias).add(biased(from_hidden, hidden_bias)).chunk(4, 1);
  const Tensor next = gates[1].sigmoid().mul(cell).addcmul(gates[0].sigmoid(), gates[2].tanh());
  return {gates[3].sigmoid().mul(next.tanh()), next, {}};
}

std::tuple<Tensor, Tensor> gru_cell(T from_input, T from_hidden, T hidden, Optional input_bias,
                                    Optional hidden_bias) {
  const std::vector<Tensor> x = biased(from_input, input_bias).chunk(3, 1),
                            h = biased(from_hidden, hidden_bias).chunk(3, 1);
  const Tensor candidate = x[2].addcmul(x[0].add(h[0]).sigmoid(), h[2]).tanh();
  return {candidate.addcmul(x[1].add(h[1]).sigmoid(), hidden.sub(candidate)), {}};
}

void add_cells(torch::Library& library) {
  library.impl("_thnn_fused_lstm_cell", &lstm_cell);
  library.impl("_thnn_fused_gru_cell", &gru_cell);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) { add_cells(library); }
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) { add_cells(library); }

}  // namespace anygpu::backend::recurrent
