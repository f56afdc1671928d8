

#include "ops/products.h"
#include "ops/reductions.h"

namespace anygpu::ops {
namespace {

// The kernels move rows in vectors of 16 bytes.
int64_t padded_features(const Array& array) {
  const int64_t width = 16 / size_of(array.dtype);
  return ceil_div(array.size(3), width) * width;
}

// `out` itself, or a wider array whose start `unpad` copies to it.
Array room_for(const Array& out) {
  if (padded_features(out) == out.size(3)) return out;
  return zeros(out.launcher(), {out.size(0), out.size(1), out.size(2), padded_features(out)}, out.dtype);
}

void unpad(const Array& out, const Array& room) {
  if (room.storage != out.storage) copy(out, room.slice(3, 0, out.size(3)));
}

Array aligned(const Array& array) {
  const Dims& strides = array.strides;
  const bool is_whole = padded_features(array) == array.size(3);
  if (is_whole && strides[3] == 1 &&
      (array.offset | strides[0] | strides[1] | strides[2]) % (16 / size_of(array.dtype)) == 0)
    return array;
  Array dense = is_whole ? empty_like(array) : room_for(array);
  copy(dense.slice(3, 0, array.size(3)), array);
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

// Each split's result counts by its share of the softmax's sum. There are few enough for a thread to go
// through.
void join_splits(const Output& out, const Output& log_sums, const Array& results, const Array& logs) {
  constexpr uint32_t kAtOnce = 8;
  Domain each(out);
  const auto join = [parts = each.table(results), levels = each.table(logs),
                     joint = each.output_table(log_sums), place = each.flat_position(),
                     query = each.row_start(logs.select(0, 0).unsqueeze(-1)), feature = each.coordinate(3),
                     splits = each.word(logs.size(0)), queries = each.word(log_sums.count()),
                     places = each.word(out.count())] {
    Variable top(constant(Type::F32, -FLT_MAX)), total(constant(Type::F32, 0)), sum(constant(Type::F32, 0));
    loop(0, splits, kAtOnce, [&](Value first) {
      Values own, terms;
      for (uint32_t i = 0; i < kAtOnce; ++i) {
        const Value split = min(first + i, splits - 1), level = levels.load(split * queries + query);
        own.push_back(select(is_inf(level) || first + i >= splits, -FLT_MAX, level));
        terms.push_back(select(first + i < splits, parts.load(split * places + place), 0));
      }
      const Value before = top, highest = std::accumulate(own.begin(), own.end(), before, max);
      const auto weight = [&](Value level) {
        return select(level == -FLT_MAX, 0, native_exp2((level - highest) * std::numbers::log2e));
      };
      total = total * weight(before);
      sum = sum * weight(before);
      for (uint32_t i = 0; i < kAtOnce; ++i) {
        total = total + weight(own[i]);
        sum = fma(terms[i], weight(own[i]), sum);
      }
      top = highest;
    });
    when(feature == 0, [&] { joint.store(query, select(is_zero(total), INFINITY, top + log(total))); });
    return select(is_zero(total), 0, sum / total);
  };
  each.map({out}, Function::looping(join, logs.size(0)));
}

}  // namespace

void attention(const Output& out, const Output& log_sums, const DotProductAttention& inputs) {
  const int64_t key_heads = inputs.key.size(1), sharing = out.size(1) / key_heads;
  // The lone queries of heads that share their keys are as good as one head's, and then share the loads too.
  if (sharing > 1 && out.size(2) == 1 && !inputs.causal && inputs.dropout == 0) {
    const auto as_queries = [&](const Array& heads) {
      return heads.select(2, 0).unflatten(1, key_heads, sharing);
    };
    DotProductAttention together = inputs;
    together.query = as_queries(inputs.query);
    if (inputs.bias.exists()) {
      together.bias.strides = inputs.bias.element(4).view.strides;
      together.bias.shape = {out.size(0), out.size(1), 1, inputs.key.size(2)};
      together.bias = as_queries(together.bias);
    }
    return attention(as_queries(out), as_queries(log_sums), together);
  }
  Problem problem(inputs);
  Launcher& launcher = out.launcher();
  const int64_t splits = key_splits(launcher.target(), problem.attention);
  const Array room = room_for(out);
  if (splits == 1) {
    problem.attention.output = room.view();
    problem.attention.log_sums = log_sums.view();
    attend(launcher, problem.attention);
    return unpad(out, room);
  }
  const Array results = empty(launcher, {splits, room.size(0), room.size(1), room.size(2), room.size(3)},
                              DType::F32),
              logs = empty_like(results.select(-1, 0));
  problem.attention.output = flatten(results, 0, 1).view();
  problem.attention.log_sums = logs.view();
  attend(launcher, problem.attention, splits);
  join_splits(room, log_sums, results, logs);
  unpad(out, room);
}

void attention_backward(const Output& of_query, const Output& of_key, const Output& of_value,
                        const Array& grad, const Array& out, const Array& log_sums,
                        const DotProductAttention& inputs) {
  Problem problem(inputs);
  const Array sums = contiguous(log_sums), upstream = aligned(grad), row_terms = empty_like(sums);
  problem.attention.log_sums = sums.view();
  dot(row_terms, out, upstream.slice(3, 0, out.size(3)), only_axis(3));
  const Array queries = room_for(of_query), keys = room_for(of_key), values = room_for(of_value);
  attend_backward(out.launcher(), problem.attention,
                  {upstream.view(), row_terms.view(), queries.view(), keys.view(), values.view()});
  unpad(of_query, queries);
  unpad(of_key, keys);
  unpad(of_value, values);
}

void attention_dropout(const Output& factors, const DotProductAttention& inputs) {
  dropout_factors(factors.launcher(), Problem(inputs).attention, factors.view());
}

}  // namespace anygpu::ops
