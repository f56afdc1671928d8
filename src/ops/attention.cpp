#include "ops/attention.h"

#include "ops/reductions.h"

namespace anygpu::ops {
namespace {

// The kernels move rows in vectors of 16 bytes, and have one width for keys and values.
int64_t padded_features(const DotProductAttention& inputs) {
  const int64_t width = 16 / size_of(inputs.query.dtype);
  return ceil_div(std::max(inputs.query.size(3), inputs.value.size(3)), width) * width;
}

// `out` itself, or a wider array whose start `unpad` copies to it.
Array room_for(const Array& out, int64_t features) {
  if (features == out.size(3)) return out;
  return zeros(out.launcher(), {out.size(0), out.size(1), out.size(2), features}, out.dtype);
}

void unpad(const Array& out, const Array& room) {
  if (room.storage != out.storage) copy(out, room.slice(3, 0, out.size(3)));
}

Array aligned(const Array& array, int64_t features) {
  const Dims& strides = array.strides;
  const bool is_whole = features == array.size(3);
  if (is_whole && strides[3] == 1 &&
      (array.offset | strides[0] | strides[1] | strides[2]) % (16 / size_of(array.dtype)) == 0)
    return array;
  Array dense = is_whole ? empty_like(array) : room_for(array, features);
  copy(dense.slice(3, 0, array.size(3)), array);
  return dense;
}

// Query i sees keys 0 to i.
Value causal(Value, Value, Value query, Value key) { return key <= query; }
Values causal_blocks(Value, Value, Value first_query, Value last_query, Value first_key, Value last_key) {
  return {first_key <= last_query, last_key <= first_query};
}

Function plus(const Array& bias, Operands& operands) {
  const View view = bias.element(4).view;
  const auto stride = [&](size_t axis) { return operands.add(Operand::word(view.strides[axis])); };
  return [table = operands.table(view), strides = std::array{stride(0), stride(1), stride(2), stride(3)}](
             Value score, Value batch, Value head, Value query, Value key) {
    return score + table.load(batch * strides[0] + head * strides[1] + query * strides[2] + key * strides[3]);
  };
}

// Each head has a stream of its own, from which any pass can draw any place.
auto keeps(const DotProductAttention& inputs, Operands& operands) {
  const int64_t drops = std::min<int64_t>(std::llround(inputs.dropout * 0x1p32), UINT32_MAX);
  return [threshold = operands.add(Operand::word(drops)),
          own_seed = operands.add(Operand::constant(DType::U64, &inputs.seed)),
          skipped = operands.add(Operand::constant(DType::U64, &inputs.offset)),
          state = Stored{inputs.generator ? operands.table(*inputs.generator) : Table()}](
             Value batch, Value head, Value query, Value key) {
    const Value seed = state.exists() ? own_seed + state[0] : Value(own_seed),
                offset = state.exists() ? skipped + state[1] : Value(skipped);
    const RandomBits stream = philox({low(offset), high(offset), batch, head}, low(seed), high(seed));
    return philox_word(query + stream[0], key + stream[1], stream[2]) >= threshold;
  };
}

float kept_scale(const DotProductAttention& inputs) {
  return inputs.dropout < 1 ? 1 / (1 - inputs.dropout) : 0;
}

// Keeps the arrays that an Attention's views stand for.
struct Problem : Attention {
  Problem(const DotProductAttention& inputs, AttentionFunctions given) {
    features = padded_features(inputs);
    arrays = {aligned(inputs.query, features), aligned(inputs.key, features),
              aligned(inputs.value, features)};
    const auto& [q, k, v] = arrays;
    batches = q.size(0), heads = q.size(1), queries = q.size(2);
    key_heads = k.size(1), keys = k.size(2);
    functions = std::move(given);
    query = q.view(), key = k.view(), value = v.view();
    scale = inputs.scale;
    if (inputs.causal) functions.mask = causal, functions.block_mask = causal_blocks;
    if (inputs.bias.exists()) functions.score = plus(inputs.bias, functions.operands);
    if (inputs.dropout > 0) functions.dropout = keeps(inputs, functions.operands);
    functions.kept_scale = kept_scale(inputs);
  }

  // Finding the blocks that a bias hides takes a dozen small launches, so only long work looks for them.
  // Split keys would be summed in another order.
  void skip_hidden_blocks(const Array& bias, Arrays factors) {
    constexpr int64_t kFewestQueries = 256, kFewestTermsPerCore = 1 << 27;
    const Target& target = arrays[0].launcher().target();
    if (bias.storage == nullptr || functions.block_mask || target.is_web || queries < kFewestQueries ||
        batches * heads * queries * keys * features < kFewestTermsPerCore * target.cores ||
        choose(target, *this, AttentionPass::Output).splits > 1)
      return;
    blocks.emplace(Dims{batches, heads, queries, keys}, bias, factors).apply_to(functions);
  }

  std::array<Array, 3> arrays;
  std::optional<BlockTable> blocks;
};

// Rounding has taken a noticeable part of its total's logarithm, or all of it, as under a mask of -1e9.
Value is_coarse(Value log_sum) {
  return !magnitude_below(log_sum, 12) && !is_inf(log_sum) && !is_nan(log_sum);
}

// From a coarse log-sum, all of a query's probabilities are off by one factor. This finds those denominators
// again, and gives each query the inverse factor. `room` is scratch of the output's size.
Array corrections(Attention again, const Array& log_sums, const Array& room) {
  Launcher& launcher = log_sums.launcher();
  const Array pairs = empty(launcher, {again.batches, again.heads, again.queries, 2}, DType::F32),
              factors = empty_like(log_sums);
  again.output = room.view(), again.log_sums = pairs.view();
  Operands& operands = again.functions.operands;
  // In WGSL, what is loaded may not decide whether a group reaches a barrier.
  if (!launcher.target().is_web) {
    again.functions.key_range = [sums = operands.table(log_sums.view()),
                                 heads = operands.add(Operand::word(again.heads)),
                                 queries = operands.add(Operand::word(again.queries)),
                                 keys = operands.add(Operand::word(again.keys))](
                                    Value batch, Value head, Value first_query, Value last_query) {
      Variable end(u32(0));
      loop(first_query, last_query + 1, 1, [&](Value query) {
        const Value log_sum = sums.load((batch * heads + head) * queries + min(query, last_query));
        end = select(is_coarse(log_sum), keys, end);
      });
      return Values{u32(0), end};
    };
    again.skips_idle_groups = true;
  }
  attend_with_totals(launcher, again);
  Domain each(factors);
  each.map({factors}, [log_sum = each.element(log_sums), maximum = each.element(pairs.select(3, 0)),
                       total = each.element(pairs.select(3, 1))] {
    return select(is_coarse(log_sum), exp(log_sum - maximum) / total, 1);
  });
  return factors;
}

void multiply(const Array& out, const Array& array, const Array& factors) {
  Domain each(out);
  each.map({out}, [x = each.element(array), factor = each.element(factors)] { return x * factor; });
}

}  // namespace

void attend_with(AttentionFunctions functions, const AttentionResults& results,
                 const DotProductAttention& inputs, const Array& peaks) {
  Problem problem(inputs, std::move(functions));
  problem.skip_hidden_blocks(inputs.bias, {inputs.query, inputs.key, inputs.value});
  const Array room = room_for(results.out, problem.features);
  problem.output = room.view();
  problem.log_sums = results.log_sums.view();
  if (peaks.exists()) problem.peaks = peaks.view();
  attend(room.launcher(), problem);
  unpad(results.out, room);
}

void attend_backward_with(AttentionFunctions functions, const AttentionGradients& gradients,
                          const AttentionResults& upstream, const AttentionResults& results,
                          const DotProductAttention& inputs) {
  Problem problem(inputs, std::move(functions));
  const Array sums = contiguous(results.log_sums), dots = empty_like(sums);
  Array grad = aligned(upstream.out, problem.features), of_sums = upstream.log_sums;
  // Only a bias or a score function makes scores huge. The gradients are linear in each query's upstream
  // ones.
  if (problem.functions.score) {
    const Array corrected = empty_like(grad), factors = corrections(problem, sums, corrected);
    multiply(corrected, grad, factors.unflatten(2, problem.queries, 1));
    grad = corrected;
    if (of_sums.exists()) multiply(of_sums = empty_like(sums), upstream.log_sums, factors);
  }
  dot(dots, results.out, grad.slice(3, 0, results.out.size(3)), only_axis(3));
  // The log-sum's derivative by a score is its probability, so dS = P (dP - D) only needs another D.
  if (of_sums.exists()) {
    Domain each(dots);
    each.map({dots}, [dot = each.element(dots), more = each.element(of_sums)] { return dot - more; });
  }
  problem.skip_hidden_blocks(inputs.bias, {inputs.query, inputs.key, inputs.value, grad, dots});
  const Array queries = room_for(gradients.of_query, problem.features),
              keys = room_for(gradients.of_key, problem.features),
              values = room_for(gradients.of_value, problem.features);
  problem.log_sums = sums.view();
  problem.output_gradient = grad.view(), problem.output_dots = dots.view();
  problem.query_gradient = queries.view(), problem.key_gradient = keys.view(),
  problem.value_gradient = values.view();
  attend_backward(sums.launcher(), problem);
  unpad(gradients.of_query, queries);
  unpad(gradients.of_key, keys);
  unpad(gradients.of_value, values);
}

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
  attend_with({}, {out, log_sums}, inputs);
}

void attention_backward(const Output& of_query, const Output& of_key, const Output& of_value,
                        const Array& grad, const Array& out, const Array& log_sums,
                        const DotProductAttention& inputs) {
  attend_backward_with({}, {of_query, of_key, of_value}, {grad}, {out, log_sums}, inputs);
}

void attention_dropout(const Output& factors, const DotProductAttention& inputs) {
  Domain each(factors);
  const auto factor = [is_kept = keeps(inputs, each.operands),
                       scale = each.number(kept_scale(inputs), DType::F32), batch = each.coordinate(0),
                       head = each.coordinate(1), query = each.coordinate(2), key = each.coordinate(3)] {
    return select(is_kept(batch, head, query, key), scale, 0);
  };
  each.map({factors}, Function::lengthy(factor));
}

}  // namespace anygpu::ops
