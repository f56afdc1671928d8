#include "ops/lookup.h"
#include "ops/reductions.h"

namespace anygpu::ops {
namespace {

constexpr uint32_t kWordBits = 32;

Value count_bits(Value word) {
  word = word - ((word >> 1) & 0x55555555);
  word = (word & 0x33333333) + ((word >> 2) & 0x33333333);
  return (((word + (word >> 4)) & 0x0f0f0f0f) * 0x01010101) >> 24;
}

struct MaskReader {
  struct Element {
    Value is_true, number;
  };

  MaskReader(Domain& each, const Numbered& mask)
      : bits(each.table(mask.bits)), counts(each.table(mask.counts)), words(each.word(mask.bits.count())) {}

  // Places beyond the mask are false.
  Element operator[](Value place) const {
    const Value word = min(place / kWordBits, words - 1), from_here = bits.load(word) >> (place % kWordBits);
    return {(from_here & 1) != 0 && place / kWordBits < words, counts.load(word) - count_bits(from_here)};
  }

  Table bits, counts;
  Input words;
};

// Calls `write(number, place)` for each true element. A thread takes a few, whose loads wait together.
void for_each_true(Domain& each, const Numbered& mask, const auto& write) {
  constexpr uint32_t kWords = 4;
  each.shape = {ceil_div(mask.bits.count(), kWords), kWordBits};
  each.map({}, [write, reader = MaskReader(each, mask), first = each.position({kWords * kWordBits, 1})] {
    std::vector<MaskReader::Element> elements;
    for (uint32_t i = 0; i < kWords; ++i) elements.push_back(reader[first + i * kWordBits]);
    for (uint32_t i = 0; i < kWords; ++i)
      when(elements[i].is_true, [&] { write(elements[i].number, first + i * kWordBits); });
  });
}

}  // namespace

Numbered::Numbered(const Array& mask)
    : shape(mask.shape),
      bits(empty(mask.launcher(), {ceil_div(mask.count(), kWordBits)}, DType::U32)),
      counts(empty_like(bits)) {
  expect(mask.count() <= INT32_MAX, "it takes masks of under 2^31 elements");
  const Array flat = mask.rank() == 0 ? mask.unsqueeze(0) : flatten(mask, 0, -1);
  const auto pack = [&](int64_t first, int64_t end, int64_t width) {
    const Array flags = flat.slice(0, first * kWordBits).unflatten(0, end - first, width);
    Domain each(flags);
    const auto term = [flag = each.element(flags, DType::Bool), place = each.coordinate(1)] {
      return Values{convert(flag, Type::U32) << place, convert(flag, Type::U32)};
    };
    each.reduce(only_axis(1), {bits.slice(0, first, end), counts.slice(0, first, end)}, term,
                {Fold::Sum, Type::U32, 2});
  };
  const int64_t whole = flat.count() / kWordBits;
  pack(0, whole, kWordBits);
  pack(whole, bits.count(), flat.count() % kWordBits);
  cumulate(counts, counts, 0, Fold::Sum);
}

void list_places(const Output& out, const Numbered& mask) {
  if (out.count() == 0) return;
  Domain each(out.launcher(), {});
  Few<Input, 64> sizes;
  for (const int64_t size : mask.shape) sizes.push_back(each.word(size));
  for_each_true(
      each, mask,
      [sizes, places = each.output_table(out), room = each.word(out.size(0))](Value row, Value rest) {
        when(row < room, [&] {
          for (size_t axis = sizes.size(); axis-- > 0; rest = rest / sizes[axis])
            places.store(room * axis + row, convert(axis == 0 ? rest : rest % sizes[axis], Type::I64));
        });
      });
}

void masked_select(const Output& out, const Numbered& mask, const Array& source) {
  if (out.count() == 0) return;
  Domain each(out.launcher(), {});
  for_each_true(each, mask,
                [to = each.output_table(out.as_bits()), from = each.table(source.as_bits())](
                    Value number, Value place) { to.store(number, from.load(place)); });
}

void masked_scatter(const Output& out, const Numbered& mask, const Array& source) {
  Domain each(out);
  const Input old = each.element(out), place = each.flat_position(), count = each.word(source.count());
  const Check check = each.check("masked_scatter: Number of elements of source < number of ones in mask");
  each.map({out}, [=, values = each.table(source), reader = MaskReader(each, mask)] {
    const MaskReader::Element own = reader[place];
    check.fail_if(own.is_true && own.number >= count);
    return choose(
        own.is_true && own.number < count, [&] { return values.load(own.number); }, [&] { return old; });
  });
}

}  // namespace anygpu::ops
