#include "kernels/attention/pass.h"

#include "lang/group.h"

namespace anygpu::kernels {

Sequence::Sequence(Launch& launch, const View& view, bool writes)
    : bound(launch.bind(view, writes)),
      batch_stride(launch.param(view.strides[0])),
      head_stride(launch.param(view.strides[1])),
      position_stride(launch.param(view.strides[2])) {}

Value Sequence::offset(const Head& head, Value position) const {
  return bound.offset + head.batch * batch_stride + head.number * head_stride + position * position_stride;
}

BoundPass::BoundPass(Launch& launch, const Attention& attention, AttentionPass pass,
                     const AttentionSchedule& schedule, Span span)
    : kind(launch.specialize(pass)),
      schedule(schedule),
      functions(attention.functions),
      by_keys(has_keys_as_rows(pass)),
      continues(launch.specialize(span.begin > 0)),
      features(launch.specialize(attention.features)),
      row_count{launch.count(by_keys ? attention.keys : attention.queries)},
      column_count{launch.count(by_keys ? attention.queries : attention.keys)},
      begin{launch.count(span.begin)},
      end{launch.count(span.end)},
      first_feature(launch.param(span.first_feature)),
      slices(launch.param(ceil_div(features, schedule.slice))),
      scale(launch.param(std::bit_cast<uint32_t>(attention.scale))),
      kept_scale(launch.param(std::bit_cast<uint32_t>(functions.kept_scale))),
      sharing(launch.divisor(attention.heads / attention.key_heads)),
      log_sums(launch.bind(attention.log_sums, pass == AttentionPass::Output)),
      operands_(launch, functions.operands, no_streams_),
      heads_(launch.count(attention.heads)) {
  AttentionSchedule for_any_split = schedule;
  for_any_split.splits = 0;
  launch.specialize(for_any_split);
  Loads::identify(launch.key(), functions.operands);
  for (const auto* function : {&functions.score, &functions.mask, &functions.block_mask, &functions.key_range,
                               &functions.part, &functions.dropout, &functions.score_gradient}) {
    if (launch.specialize(function->has_value())) function->value().specialize(launch);
  }
  launch.key().add(functions.block_queries, functions.block_keys, functions.bad_data);

  const std::array of_queries = {&attention.query, &attention.output_gradient},
                   of_keys = {&attention.key, &attention.value};
  const std::array written = {by_keys ? &attention.key_gradient : &attention.query_gradient,
                              by_keys ? &attention.value_gradient : &attention.output};
  for (const Side side : {kKeySide, kValueSide}) {
    if (side < count_products(pass)) kept[side] = {launch, *(by_keys ? of_keys : of_queries)[side], false};
    streamed[side] = {launch, *(by_keys ? of_queries : of_keys)[side], false};
    if (has_result(pass, side)) results[side] = {launch, *written[side], true};
  }

  const int64_t heads = by_keys ? attention.key_heads : attention.heads,
                rows = by_keys ? attention.keys : attention.queries,
                row_blocks = ceil_div(rows, schedule.rows) + functions.parts;
  row_blocks_ = launch.count(row_blocks);
  own_heads_ = launch.divisor(heads);
  all_heads_ = launch.divisor(attention.batches * heads);
  groups_of_a_split_ = launch.divisor(attention.batches * heads * row_blocks);
  groups_ = attention.batches * heads * row_blocks * schedule.splits;
  const int64_t scores =
      attention.batches * attention.heads * std::max<int64_t>(rows, schedule.rows) * (span.end - span.begin);
  work_ = scores * ceil_div(features, schedule.slice) * schedule.slice *
          (pass == AttentionPass::Output ? 1 : 2) / (schedule.has_matrices ? 8 : 1);
}

// Under a causal mask the last queries and the first keys have most to do, so they start first.
void BoundPass::run(Launch& launch, const std::function<void(const Place&)>& body) {
  launch.run(groups_, schedule.threads, work_, [&](Value group) {
    if (schedule.has_matrices) use_matrices(streamed[kKeySide].bound.buffer.dtype);
    const auto [split, within] =
        kind == AttentionPass::Output ? groups_of_a_split_.divide(group) : Quotient{u32(0), group};
    const auto [block, flat_head] = all_heads_.divide(within);
    const auto [batch, head] = own_heads_.divide(flat_head);
    const Value number = by_keys ? block : row_blocks_ - 1 - block;
    body({{batch, head},
          functions.part ? enter_part(*functions.part, number) : number * schedule.rows,
          split});
  });
}

// The counts stay above zero, since loads go to the nearest place that exists.
Value BoundPass::enter_part(const Function& locate, Value block) {
  const Values part = locate.call(operands_.arguments({}, {u32(by_keys), block, u32(schedule.rows)}));
  const Value has_rows = part[0] < part[1];
  row_count.own = select(has_rows, part[1], row_count.common);
  column_count.own = max(part[3], 1);
  begin.own = max(part[2], begin.common);
  end.own = select(has_rows, max(min(part[3], end.common), begin), begin);
  return select(has_rows, part[0], row_count.common);
}

Values BoundPass::call(const Function& function, Loads& loads, const Head& head, Value row, Value column,
                       std::optional<Value> score, std::optional<Value> gradient) const {
  row = min(row, row_count - 1), column = min(column, column_count - 1);
  Values handed = {head.batch, head.number, by_keys ? column : row, by_keys ? row : column};
  if (score) handed.insert(handed.begin(), *score);
  if (gradient) handed.push_back(*gradient);
  Arguments arguments = operands_.arguments({}, handed);
  arguments.loads = &loads;
  return function.call(arguments);
}

void BoundPass::fail_if(Value is_bad) const {
  if (!functions.bad_data.exists()) return;
  const Function report = [check = functions.bad_data](Value fails) { check.fail_if(fails); };
  report.call(operands_.arguments({}, {is_bad}));
}

// The range exists whatever the region is: lavapipe makes uniform loads even after a loop has ended.
Coverage BoundPass::coverage(const Region& region) const {
  if (!functions.block_mask) return {constant(Type::Bool, 1), constant(Type::Bool, functions.mask ? 0 : 1)};
  const auto range = [](Value first, Value count, Value length) {
    return std::array{min(first, length - 1), min(first + count - 1, length - 1)};
  };
  const auto rows = range(region.first_row, region.rows, row_count),
             columns = range(region.first_column, region.columns, column_count);
  const auto &queries = by_keys ? columns : rows, &keys = by_keys ? rows : columns;
  Loads loads(functions.operands);
  Arguments arguments = operands_.arguments(
      {}, {region.head.batch, region.head.number, queries[0], queries[1], keys[0], keys[1]});
  arguments.loads = &loads;
  const Values shown = functions.block_mask->call(arguments);
  return {shown[0], shown[1]};
}

// A region starts at a multiple of its own size.
bool BoundPass::is_in_one_block(const Region& region) const {
  const auto divides = [](Value size, uint32_t block) {
    return size.is_literal() && block % static_cast<uint32_t>(size.literal()) == 0;
  };
  return divides(by_keys ? region.columns : region.rows, functions.block_queries) &&
         divides(by_keys ? region.rows : region.columns, functions.block_keys);
}

std::array<Value, 2> BoundPass::narrowed(const Head& head, Value first_row, Value begin, Value end) const {
  if (by_keys || !functions.key_range) return {begin, end};
  const Values keys = functions.key_range->call(operands_.arguments(
      {}, {head.batch, head.number, first_row, min(first_row + schedule.rows, row_count) - 1}));
  return {begin + (max(keys[0], begin) - begin) / schedule.columns * schedule.columns, min(end, keys[1])};
}

// It asks about twice as many columns after each hidden stretch, so a long one takes few questions.
Value BoundPass::next_block(const Head& head, Value first_row, Value from, Value end) const {
  if (!functions.block_mask) return from;
  Variable first(from), count(u32(schedule.columns));
  repeat([&] {
    const Value is_shown = coverage({head, first_row, schedule.rows, first, count}).any;
    break_unless(first < end && !(is_shown && count == schedule.columns));
    first = select(is_shown, first, first + count);
    count = select(is_shown, count / 2, count * 2);
  });
  return first;
}

void BoundPass::for_blocks(const Head& head, Value first_row, Value first, Value end,
                           const std::function<void(Value, Value)>& visit) const {
  Variable column(first);
  repeat([&] {
    const Value first_column = column;
    break_unless(first_column < end);
    const Value next = next_block(head, first_row, first_column + schedule.columns, end);
    visit(first_column, next);
    column = next;
  });
}

void BoundPass::store(Side side, const Head& head, Value row, Value feature, Values values,
                      Value earlier_share) const {
  const Buffer& buffer = results[side].bound.buffer;
  when(row < row_count && feature < features, [&] {
    const Value index = results[side].offset(head, row) + feature;
    const Values earlier = continues ? buffer.load_vector(index, values.size()) : Values();
    for (size_t i = 0; i < earlier.size(); ++i) values[i] = fma(earlier[i], earlier_share, values[i]);
    buffer.store_vector(index, values);
  });
}

}  // namespace anygpu::kernels
