#include "ops/ranges.h"

#include "ops/sorting.h"

namespace anygpu::ops {
namespace {

void absorb_items(const Sequence& sequence, Variables& state, Value begin, Value end) {
  loop(begin, end, 1, [&](Value i) { state = sequence.absorb(state, i); });
}

}  // namespace

Value Pieces::locate(Value level, Value first_item) const {
  Value piece = first_item >> (level * bits_);
  for (uint32_t below = 1; below < most_levels(bits_); ++below)
    piece = piece + select(level > below, items_ >> (below * bits_), 0);
  return (piece * lanes_ + lane_) * words_;
}

Values Pieces::load(Value level, Value first_item, const Values& model) const {
  const Value first = locate(level, first_item);
  Values state;
  uint32_t next = 0;
  for (const Value x : model) {
    const DType dtype = storage_type(x.type());
    Values words;
    while (words.size() * 4 < size_of(dtype)) words.push_back(states_.load(first + next++));
    state.push_back(decode(dtype, words));
  }
  return state;
}

void Pieces::fold_piece(const Sequence& sequence, OutputTable states, Value level, Value piece) const {
  const Value begin = piece * span_of(level), end = begin + span_of(level);
  when(sequence.is_in_long_range(begin, end), [&] {
    Variables state(sequence.item(begin));
    const auto merge_pieces = [&] {
      const Value below = level - 1, step = span_of(below);
      state = load(below, begin, state);
      loop(begin + step, end, step, [&](Value i) { state = sequence.merge(state, load(below, i, state)); });
    };
    when(level == 1, [&] { absorb_items(sequence, state, begin + 1, end); }, merge_pieces);
    const Value first = locate(level, begin);
    int next = 0;
    for (const Value x : Values(state)) {
      for (const Value word : encode(storage_type(x.type()), x)) states.store(first + next++, word);
    }
    if (next > words_) throw std::logic_error("a range's state is longer than its layout says");
  });
}

Values Pieces::fold(const Sequence& sequence, const Values& start, Value begin, Value end) const {
  const uint32_t piece_items = 1U << bits_;
  Variables state(start);
  if (!states_.exists()) return absorb_items(sequence, state, begin, end), state;
  Variable next(
      select(end - begin <= short_range(bits_), end, (begin + (piece_items - 1)) & ~(piece_items - 1)));
  absorb_items(sequence, state, begin, next);
  repeat([&] {
    break_unless(end - next >= piece_items);
    Value level = u32(1);
    for (uint32_t higher = 2; higher <= most_levels(bits_); ++higher) {
      const uint32_t span = 1U << (higher * bits_);
      level = select(levels_ >= higher && (next & (span - 1)) == 0 && end - next >= span, higher, level);
    }
    state = sequence.merge(state, load(level, next, start));
    next = next + span_of(level);
  });
  absorb_items(sequence, state, next, end);
  return state;
}

void Pieces::fold_pieces(Domain& each, const Layout& layout, const MakeFunction& make) {
  const Dims lanes = without_axes(each.shape, only_axis(layout.axis));
  bits_ = layout.bits;
  int64_t levels = 0, count = 0;
  while (layout.longest >> (levels * bits_) > short_range(bits_)) count += layout.items >> (++levels * bits_);
  if (levels == 0) return;
  const Array states = empty(each.launcher, {count * product(lanes) * layout.words}, DType::U32);
  Dims strides = row_major_strides(lanes);
  strides[layout.axis] = 0;
  words_ = layout.words;
  lane_ = each.position(strides);
  lanes_ = each.word(product(lanes));
  items_ = each.word(layout.items);
  for (int64_t level = 1; level <= levels; ++level) {
    Domain pieces = each;
    pieces.shape[layout.axis] = layout.items >> (level * bits_);
    const OutputTable written = pieces.output_table(states);
    const Input own_level = pieces.word(level), piece = pieces.coordinate(layout.axis);
    states_ = written;
    pieces.map({}, Function::looping(make(*this, written, own_level, piece), int64_t{1} << bits_));
  }
  states_ = each.table(states);
  levels_ = each.word(levels);
}

Value Edges::owner(Value i) const {
  const Value passed =
      partition_point(u32(0), count_, [&](Value edge) { return at(edge) <= convert(i, Type::I64); });
  return bitcast(select(passed == count_, 0, passed), Type::I32) - 1;
}

Value Edges::is_in_long_range(Value begin, Value end, uint32_t piece_bits) const {
  const Value range = owner(begin);
  const auto is_long = [&] {
    const Value first = at(bitcast(range, Type::U32)), last = at(bitcast(range + 1, Type::U32));
    return last >= convert(end, Type::I64) && last - first > short_range(piece_bits);
  };
  return choose(range >= 0, is_long, [] { return constant(Type::Bool, 0); });
}

std::pair<Value, Value> Edges::checked(Value range, Value size, Check check) const {
  const Value begin = at(range), end = at(range + 1);
  const Value sound = begin >= 0 && begin <= end && end <= convert(size, Type::I64);
  check.fail_if(!sound);
  return {select(sound, low(begin), 0), select(sound, low(end), 0)};
}

}  // namespace anygpu::ops
