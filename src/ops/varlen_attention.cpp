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

// For each part, its first query, its first key, and the end of the keys in use. The tokens before the first
// sequence are a part, and so are those after the last. One more row ends that.
constexpr uint32_t kFieldsOfAPart = 3;
Array parts_of(const VarlenAttention& inputs) {
  const int64_t sequences = inputs.query_offsets.size(0) - 1;
  Array parts = empty(inputs.query.launcher(), {sequences + 3, kFieldsOfAPart}, DType::I32);
  Domain each(parts.launcher(), {parts.size(0)});
  const auto part = [query_offsets = each.table(inputs.query_offsets),
                     key_offsets = each.table(inputs.key_offsets),
                     key_counts = inputs.key_counts.exists() ? each.table(inputs.key_counts) : Table(),
                     queries = each.number(inputs.query.size(2), DType::I32),
                     keys = each.number(inputs.key.size(2), DType::I32), count = each.word(sequences),
                     number = each.coordinate(0)] {
    const auto read = [](Table table, Value index, Value most) {
      return max(min(convert(table.load(index), Type::I32), most), 0);
    };
    const auto start = [&](Table offsets, Value n, Value total) {
      return select(n == 0, 0, select(n > count + 1, total, read(offsets, min(max(n, 1) - 1, count), total)));
    };
    const Value first_key = start(key_offsets, number, keys);
    Value end_key = start(key_offsets, number + 1, keys);
    if (key_counts.exists())
      end_key = min(end_key, first_key + read(key_counts, min(max(number, 1), count) - 1, keys));
    return Values{start(query_offsets, number, queries), first_key,
                  select(number == 0 || number > count, first_key, end_key)};
  };
  each.map({parts.select(1, 0), parts.select(1, 1), parts.select(1, 2)}, part);
  return parts;
}

// Part n has the groups from its first row / rows + n on, which are always enough.
Function part_of_group(const Array& parts, Operands& operands) {
  return [table = Stored{operands.table(parts.view())},
          last = operands.add(Operand::word(parts.size(0) - 2))](Value by_keys, Value group, Value rows) {
    const auto field = [&](Value n, Value which) {
      return convert(table[n * kFieldsOfAPart + which], Type::U32);
    };
    const auto first_group = [&](Value n) { return field(n, by_keys) / rows + n; };
    const Value n = first_where(last, [&](Value m) { return group < first_group(m + 1); });
    return Values{field(n, by_keys) + (group - first_group(n)) * rows, field(n + 1, by_keys),
                  field(n, 1 - by_keys), field(n + by_keys, 2 - 2 * by_keys)};
  };
}

struct KeyRanges : Stored {
  Value begin(Value query) const { return convert((*this)[query * 2], Type::U32); }
  Value end(Value query) const { return convert((*this)[query * 2 + 1], Type::U32); }
};

AttentionFunctions within(const Array& ranges, const Array& parts) {
  AttentionFunctions functions;
  functions.part = part_of_group(parts, functions.operands);
  functions.parts = parts.size(0) - 1;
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
  const Array ranges = key_ranges(inputs), parts = parts_of(inputs);
  attend_with(within(ranges, parts), results, inputs);
}

void varlen_attention_backward(const AttentionGradients& gradients, const Array& grad,
                               const AttentionResults& results, const VarlenAttention& inputs) {
  const Array ranges = key_ranges(inputs), parts = parts_of(inputs);
  attend_backward_with(within(ranges, parts), gradients, {grad}, results, inputs);
}

}  // namespace anygpu::ops
