

#include "ops/products.h"
#include "ops/reductions.h"

namespace anygpu::ops {
namespace {

// The kernels move rows in vectors of 16 bytes.
Array aligned(const Array& array) {
  const Dims& strides = array.strides;
  if (strides[3] == 1 &&
      (array.offset | strides[0] | strides[1] | strides[2]) % (16 / size_of(array.dtype)) == 0)
    return array;
  Array dense = empty_like(array);
  copy(dense, array);
  return dense;
}

// Keeps the arrays that an Attention's views stand for.
struct Problem {
  explicit Problem(const DotProductAttention& inputs)
      : query(aligned(inputs.query)), key(aligned(inputs.key)), value(aligned(inputs.value)) {
    attention = {inputs,        query.size(0), query.size(1), key.size(1),
                 query.size(2), key.size(2),   query.size(3)};
    std::tie(attention.query, attention.key, attention.value) =
        std::tuple(query.view(), key.view(), value.view());
    if (inputs.bias.exists()) attention.bias = inputs.bias.element(4).view;
  }

  Array query, key, value;
  Attention attention;
};

}  // namespace

void attention(const Output& out, const Output& log_sums, const DotProductAttention& inputs) {
  Problem problem(inputs);
  problem.attention.output = out.view();
  problem.attention.log_sums = log_sums.view();
  attend(out.launcher(), problem.attention);
}

void attention_backward(const Output& of_query, const Output& of_key, const Output& of_value,
                        const Array& grad, const Array& out, const Array& log_sums,
                        const DotProductAttention& inputs) {
  Problem problem(inputs);
  const Array sums = contiguous(log_sums), upstream = aligned(grad), row_terms = empty_like(sums);
  problem.attention.log_sums = sums.view();
  dot(row_terms, out, upstream, only_axis(3));
  attend_backward(out.launcher(), problem.attention,
                  {upstream.view(), row_terms.view(), of_query.view(), of_key.view(), of_value.view()});
}

void attention_dropout(const Output& factors, const DotProductAttention& inputs) {
  dropout_factors(factors.launcher(), Problem(inputs).attention, factors.view());
}

}  // namespace anygpu::ops
