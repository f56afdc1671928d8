#include "ops/attention.h"

namespace anygpu::ops {
namespace {

void check_offsets(const Array& offsets, int64_t total) {
  Domain each(offsets.launcher(), {offsets.size(0) - 1});
  each.map({}, [begin = each.element(offsets.slice(0, 0, offsets.size(0) - 1), DType::I64),
                end = each.element(offsets.slice(0, 1), DType::I64), total = each.number(total, DType::I64),
                check = each.check("the sequences' offsets must rise, and lie within their tokens")] {
    check.fail_if(begin < 0 || end < begin || end > total);
  });
}

// The begin and the end of the keys that each query sees. Neither falls from one query to the next.
Array key_ranges(const VarlenAttention& inputs) {
  const int64_t queries = inputs.query.size(2), keys = inputs.key.size(2);
  expect(queries + keys < (1 << 30), "there are too many tokens");
  Array ranges = empty(inputs.query.launcher(), {queries, 2}, DType::I32);
  Domain each(ranges.launcher(), {queries});
  const auto reach = [&](int64_t count) {
    return each.number(count < 0 ? queries + keys : std::min(count, queries + keys), DType::I32);
  };
  const auto range = [query_offsets = each.table(inputs.query_offsets),
                      key_offsets = each.table(inputs.key_offsets),
                      key_counts = inputs.key_counts.exists() ? each.table(inputs.key_counts) : Table(),
                      last = each.word(inputs.query_offsets.size(0) - 2), place = each.coordinate(0),
                      before = reach(inputs.before), after = reach(inputs.after),
                      aligns_ends = each.flag(inputs.aligns_ends)] {
    const auto read = [](Table table, Value index) { return convert(table.load(index), Type::I32); };
    const Value query = convert(place, Type::I32),
                sequence = first_where(last, [&](Value n) { return query < read(query_offsets, n + 1); }),
                first_query = read(query_offsets, sequence), end_query = read(query_offsets, sequence + 1),
                first_key = read(key_offsets, sequence);
    Value end_key = read(key_offsets, sequence + 1);
    if (key_counts.exists())
      end_key = first_key + max(min(read(key_counts, sequence), end_key - first_key), 0);
    const Value own = query + select(aligns_ends, end_key - end_query, first_key - first_query);
    // A query that is in no sequence sees nothing.
    const auto bounded = [&](Value key) {
      return select(query < first_query, first_key,
                    select(query >= end_query, end_key, max(min(key, end_key), first_key)));
    };
    return Values{bounded(own - before), bounded(own + after + 1)};
  };
  each.map({ranges.select(1, 0), ranges.select(1, 1)}, Function::looping(range, 32));
  return ranges;
}

struct KeyRanges : Stored {
  Value begin(Value query) const { return convert((*this)[query * 2], Type::U32); }
  Value end(Value query) const { return convert((*this)[query * 2 + 1], Type::U32); }
};

AttentionFunctions within(const Array& ranges) {
  AttentionFunctions functions;
  const KeyRanges seen = {{functions.operands.table(ranges.view())}};
  functions.mask = [=](Value, Value, Value query, Value key) {
    return seen.begin(query) <= key && key < seen.end(query);
  };
  functions.block_mask = [=](Value, Value, Value first_query, Value last_query, Value first_key,
                             Value last_key) {
    return Values{seen.begin(first_query) <= last_key && first_key < seen.end(last_query),
                  seen.begin(last_query) <= first_key && last_key < seen.end(first_query)};
  };
  functions.key_range = [=](Value, Value, Value first_query, Value last_query) {
    return Values{seen.begin(first_query), seen.end(last_query)};
  };
  return functions;
}

}  // namespace

void varlen_attention(const AttentionResults& results, const VarlenAttention& inputs) {
  check_offsets(inputs.query_offsets, inputs.query.size(2));
  check_offsets(inputs.key_offsets, inputs.key.size(2));
  const Array ranges = key_ranges(inputs);
  attend_with(within(ranges), results, inputs);
}

void varlen_attention_backward(const AttentionGradients& gradients, const Array& grad,
                               const AttentionResults& results, const VarlenAttention& inputs) {
  const Array ranges = key_ranges(inputs);
  attend_backward_with(within(ranges), gradients, {grad}, results, inputs);
}

}  // namespace anygpu::ops
