#pragma once

#include "ops/attention.h"
#include "torch/registry.h"

// What the bindings of the forms of attention share.
namespace anygpu::backend::attention {

using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// Dropout's seed and offset. In a graph they are known only when it is replayed.
std::pair<Tensor, Tensor> draw(T query, bool drops);
// Each is one number, on the host or on a device: a hook for saved tensors may have moved it. The options
// borrow the result.
Tensor seed_dropout(ops::AttentionOptions& options, c10::Device device, T seed, T offset);

// These borrow their tensors, which are over (batch, head, position, feature). `log_sums` may be undefined.
ops::DotProductAttention checked_inputs(T query, T key, T value, double scale);
ops::AttentionResults checked_results(T out, T log_sums, const ops::DotProductAttention& inputs);

// For an operator that the CPU lacks. Python hears of a call that has no kernel.
template <class Action>
auto or_not_implemented(const char* name, const Action& action) {
  const queue::OperatorScope scope(name);
  try {
    return with_torch_errors(action);
  } catch (const lang::Unsupported& why) {
    TORCH_CHECK_NOT_IMPLEMENTED(false, why.what());
  }
}

}  // namespace anygpu::backend::attention
