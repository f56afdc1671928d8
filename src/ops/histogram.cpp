#include "ops/domain.h"
#include "ops/sorting.h"

namespace anygpu::ops {
namespace {

// The 96 bits of a 64-bit number times a word: the upper 64, and the lower 32.
std::pair<Value, Value> long_product(Value number, Value word) {
  const auto times = [&](Value part) { return convert(part, Type::U64) * convert(word, Type::U64); };
  const Value lower = times(low(number));
  return {times(high(number)) + convert(high(lower), Type::U64), low(lower)};
}

}  // namespace

void estimate_bins(const Output& out, const Array& input, const Array& edges) {
  const int64_t count = edges.count() - 1;
  Domain each(out);
  const Input x = each.element(input), left = each.element(edges.select(0, 0)),
              right = each.element(edges.select(0, count)), bins = each.number(count, input.dtype);
  each.map({out}, [=, stored = input.dtype] {
    const auto rounded = [&](Value z) { return round_to(stored, z); };
    return rounded(divide(rounded(rounded(x - left) * rounded(bins)), rounded(right - left)));
  });
}

// No count needs its high word.
void count_labels(const Output& counts, const Array& labels) {
  expect(labels.count() <= UINT32_MAX, "it counts under 2^32 elements");
  fill(counts);
  Domain each(labels);
  const Array words = {counts.storage, DType::U32, 2 * counts.offset, {2 * counts.count()}, {1}};
  const auto count = [tallies = each.output_table(words), label = each.element(labels, DType::U32),
                      size = each.word(counts.count())] {
    when(label < size, [&] { tallies.add(2 * label, u32(1)); });
  };
  each.map({}, Function::looping(count, std::min<int64_t>(labels.count() >> 16, 32)));
}

// The bin is floor((x - left) * bins / (right - left)). A search over exact products neither rounds nor
// overflows. A range of one point is widened by 1 on each side.
void count_in_bins(const Output& counts, const Array& input, const Array& left, const Array& right) {
  Domain each(input);
  const OutputTable tallies = each.output_table(counts);
  const Input x = each.element(input, DType::I64), lowest = each.element(left, DType::I64),
              highest = each.element(right, DType::I64), bins = each.word(counts.count());
  const auto count = [=] {
    when(lowest <= x && x <= highest, [&] {
      const Value width = bitcast(highest - lowest, Type::U64);
      const std::pair<Value, Value> place = long_product(bitcast(x - lowest, Type::U64), bins);
      const Value bin = partition_point(u32(0), bins - 1, [&](Value i) {
        const auto [upper, lower] = long_product(width, i + 1);
        return upper < place.first || (upper == place.first && lower <= place.second);
      });
      tallies.add(select(lowest == highest, bins / 2, bin), constant(tallies.type(), 1));
    });
  };
  each.map({}, Function::looping(count, static_cast<int64_t>(std::bit_width<uint64_t>(counts.count()))));
}

}  // namespace anygpu::ops
