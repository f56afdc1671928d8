#include "torch/bindings/attention.h"

namespace anygpu::backend::varlen {
namespace {

using namespace attention;

// From (token, head, feature).
Tensor as_one_batch(T tokens) {
  TORCH_CHECK(tokens.dim() == 3, "sequences that lie end to end must be (token, head, feature), not ",
              tokens.sizes());
  return tokens.transpose(0, 1).unsqueeze(0);
}

// Keeps the tensors that its inputs borrow.
struct VarlenProblem {
  VarlenProblem(T query, T key, T value, T query_offsets, T key_offsets, T key_counts, IntArrayRef window,
                bool aligns_ends, double scale, double dropout) {
    TORCH_CHECK(dropout >= 0 && dropout <= 1, "dropout probability has to be between 0 and 1, but got ",
                dropout);
    const int64_t sequences = query_offsets.numel() - 1;
    TORCH_CHECK(sequences > 0 && window.size() == 2,
                "attention needs at least one sequence, and a window of two sides");
    const auto integers = [&](T vector, int64_t count) -> Array {
      TORCH_CHECK(is_index(vector) && vector.dim() == 1 && vector.numel() == count, "for ", sequences,
                  " sequences, expected a vector of ", count, " integers, but got ", vector.dtype(),
                  vector.sizes());
      return held.emplace_back(vector.to(query.device()).contiguous());
    };
    inputs = {checked_inputs(as_one_batch(query), as_one_batch(key), as_one_batch(value), scale),
              integers(query_offsets, sequences + 1),
              integers(key_offsets, sequences + 1),
              key_counts.defined() ? integers(key_counts, sequences) : Array(),
              window[0],
              window[1],
              aligns_ends};
    inputs.dropout = static_cast<float>(dropout);
  }

  void draw_from(T query, T seed, T offset) {
    if (inputs.dropout > 0) held.push_back(seed_dropout(inputs, query.device(), seed, offset));
  }

  std::vector<Tensor> held;
  ops::VarlenAttention inputs = {};
};

FourTensors varlen_forward(T query, T key, T value, T query_offsets, T key_offsets, Optional key_counts,
                           IntArrayRef window, bool aligns_ends, double scale, double dropout) {
  return or_not_implemented("anygpu::varlen_attention", [&] {
    const Tensor out = empty({query.size(0), query.size(1), value.size(2)}, query.options()),
                 log_sums = empty({query.size(1), query.size(0)}, query.options().dtype(at::kFloat));
    const auto [seed, offset] = draw(query, dropout > 0);
    if (query.size(0) == 0 || key.size(0) == 0)
      return FourTensors(out.zero_(), log_sums.fill_(INFINITY), seed, offset);
    VarlenProblem problem(query, key, value, query_offsets, key_offsets, given(key_counts), window,
                          aligns_ends, scale, dropout);
    problem.draw_from(query, seed, offset);
    ops::varlen_attention({Output(as_one_batch(out)), Output(log_sums.unsqueeze(0))}, problem.inputs);
    return FourTensors(out, log_sums, seed, offset);
  });
}

std::vector<Tensor> varlen_backward(T query, T key, T value, T query_offsets, T key_offsets,
                                    Optional key_counts, IntArrayRef window, bool aligns_ends, double scale,
                                    double dropout, T out, T log_sums, T seed, T offset, T grad) {
  return or_not_implemented("anygpu::varlen_attention_backward", [&] {
    std::vector<Tensor> all;
    for (T input : {query, key, value}) all.push_back(empty(input.sizes(), input.options()));
    if (query.size(0) == 0 || key.size(0) == 0)
      return std::vector{all[0].zero_(), all[1].zero_(), all[2].zero_()};
    VarlenProblem problem(query, key, value, query_offsets, key_offsets, given(key_counts), window,
                          aligns_ends, scale, dropout);
    problem.draw_from(query, seed, offset);
    ops::varlen_attention_backward({as_one_batch(all[0]), as_one_batch(all[1]), as_one_batch(all[2])},
                                   checked_results(as_one_batch(grad), {}, problem.inputs).out,
                                   checked_results(as_one_batch(out), log_sums.unsqueeze(0), problem.inputs),
                                   problem.inputs);
    return all;
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(anygpu, library) {
  const std::string inputs =
      "Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, Tensor? key_counts, "
      "int[] window, bool aligns_ends, float scale, float dropout";
  library.def(("varlen_attention(" + inputs + ") -> (Tensor, Tensor, Tensor, Tensor)").c_str());
  library.def(("varlen_attention_backward(" + inputs +
               ", Tensor out, Tensor log_sums, Tensor seed, Tensor offset, Tensor grad) -> Tensor[]")
                  .c_str());
  library.impl("varlen_attention", c10::DispatchKey::PrivateUse1, &varlen_forward);
  library.impl("varlen_attention_backward", c10::DispatchKey::PrivateUse1, &varlen_backward);
  library.def("can_attend", [](int64_t device, int64_t features) {
    return can_attend(vulkan::open(resolve(device)).target(), features);
  });
}

}  // namespace anygpu::backend::varlen
