#include "torch/bindings/attention.h"

namespace anygpu::backend::flex {
namespace {

using namespace attention;

// Dense, with adjacent features, and its other axes in the order of the model's.
Tensor heads_like(T model, int64_t features) {
  std::array<int64_t, 4> order = {0, 1, 2, 3};
  std::stable_sort(order.begin(), order.end() - 1,
                   [&](int64_t a, int64_t b) { return model.stride(a) > model.stride(b); });
  return at::empty_permuted({model.size(0), model.size(1), model.size(2), features}, order, model.options());
}

ops::BlockList checked_list(T counts, T indices, int64_t rows) {
  TORCH_CHECK(is_index(counts) && is_index(indices) && indices.dim() == 4 && counts.numel() > 0 &&
                  counts.sizes() == indices.sizes().slice(0, 3) && counts.size(2) >= rows,
              "a BlockMask needs integer counts of (batch, head, at least ", rows,
              " blocks of queries), and indices with one more axis, but has ", counts.sizes(), " and ",
              indices.sizes());
  return {counts, indices};
}

using Numbers = at::ArrayRef<Scalar>;

// `lists` has the counts and indices of a BlockMask's partial blocks and of its full ones, as far as there
// are any.
ops::FlexAttention flex_inputs(T query, T key, T value, double scale, std::string_view program,
                               Numbers numbers, at::TensorList tables, at::TensorList lists,
                               IntArrayRef block) {
  ops::FlexAttention inputs = {checked_inputs(query, key, value, scale), {program}};
  for (S number : numbers)
    inputs.program.numbers.push_back(number.isFloatingPoint() ? ops::Number(number.toDouble())
                                                              : ops::Number(number.toLong()));
  for (T table : tables)
    inputs.program.tables.push_back(raw_array(table, to_array(table, false).dtype, false));
  if (lists.empty()) return inputs;
  TORCH_CHECK(lists.size() % 2 == 0 && block.size() == 2 && std::ranges::min(block) > 0 &&
                  std::ranges::max(block) <= 1 << 30,
              "a BlockMask's blocks must have from 1 to 2^30 queries and keys");
  const int64_t rows = ceil_div(query.size(2), block[0]);
  inputs.blocks = {checked_list(lists[0], lists[1], rows),
                   lists.size() > 2 ? checked_list(lists[2], lists[3], rows) : ops::BlockList(), block[0],
                   block[1]};
  return inputs;
}

FourTensors flex_forward(T query, T key, T value, double scale, std::string_view program, Numbers numbers,
                         at::TensorList tables, at::TensorList lists, IntArrayRef block, bool wants_maxima) {
  return or_not_implemented("anygpu::flex_attention", [&] {
    const ops::FlexAttention inputs =
        flex_inputs(query, key, value, scale, program, numbers, tables, lists, block);
    const auto for_each_query = [&] {
      return empty(query.sizes().slice(0, 3), query.options().dtype(at::kFloat));
    };
    const Tensor out = heads_like(query, value.size(3)), log_sums = for_each_query(),
                 log2_sums = for_each_query(), maxima = for_each_query();
    ops::flex_attention({Output(out), Output(log_sums)}, log2_sums, wants_maxima ? Output(maxima) : Output(),
                        inputs);
    return FourTensors(out, log2_sums, maxima, log_sums);
  });
}

// The gradients of the query, the key and the value, and then of the tables numbered in `learned`.
std::vector<Tensor> flex_backward(T query, T key, T value, double scale, std::string_view program,
                                  Numbers numbers, at::TensorList tables, at::TensorList lists,
                                  IntArrayRef block, IntArrayRef learned, T out, T log_sums, T grad,
                                  Optional of_log2_sums) {
  return or_not_implemented("anygpu::flex_attention_backward", [&] {
    const ops::FlexAttention inputs =
        flex_inputs(query, key, value, scale, program, numbers, tables, lists, block);
    std::vector<Tensor> all;
    for (T input : {query, key, value}) all.push_back(heads_like(input, input.size(3)));
    std::vector<Output> of_tables(tables.size());
    for (const int64_t table : learned)
      of_tables.at(table) = all.emplace_back(empty(tables.at(table).sizes(), tables.at(table).options()));
    ops::flex_attention_backward({all[0], all[1], all[2]}, of_tables,
                                 checked_results(grad, given(of_log2_sums), inputs),
                                 checked_results(out, log_sums, inputs), inputs);
    return all;
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(anygpu, library) {
  const std::string inputs =
      "Tensor query, Tensor key, Tensor value, float scale, str program, Scalar[] numbers, Tensor[] tables, "
      "Tensor[] lists, int[] block";
  library.def(
      ("flex_attention(" + inputs + ", bool wants_maxima) -> (Tensor, Tensor, Tensor, Tensor)").c_str());
  library.def(("flex_attention_backward(" + inputs +
               ", int[] learned, Tensor out, Tensor log_sums, Tensor grad, Tensor? of_log2_sums) -> Tensor[]")
                  .c_str());
  library.impl("flex_attention", c10::DispatchKey::PrivateUse1, &flex_forward);
  library.impl("flex_attention_backward", c10::DispatchKey::PrivateUse1, &flex_backward);
}

}  // namespace anygpu::backend::flex
