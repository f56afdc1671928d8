#include "ops/sorting.h"

#include "kernels/radix.h"
#include "ops/reductions.h"

namespace anygpu::ops {
namespace {

// A key has the bits of its dtype, of which a float's lie at the top of the word that it is computed in.
uint32_t key_bits(DType dtype) {
  return dtype == DType::Bool ? 1 : dtype == DType::F16 ? 19 : 8 * size_of(dtype);
}

// An unsigned number that orders as `x` does, with both zeros equal, and NaN above all.
Value sort_key(Value x, DType dtype) {
  const Type type = unsigned_type(x.type());
  const Value middle = from_bits(type, uint64_t{1} << (8 * size_of(type) - 1));
  if (is_float(x.type()))
    return select(is_nan(x), ~like(middle, 0), bitcast(order_key(x), type) ^ middle) >>
           (8 * size_of(type) - key_bits(dtype));
  const bool has_sign =
      dtype == DType::I8 || dtype == DType::I16 || dtype == DType::I32 || dtype == DType::I64;
  return convert(x, type) + (has_sign ? middle >> (8 * size_of(type) - key_bits(dtype)) : 0);
}

// Contiguous matrices of words. The places are absent until a key has moved.
struct Keys {
  Keys resized(int64_t length) const {
    const Array fresh = empty(words.launcher(), {words.size(0), length}, DType::U32);
    return {fresh, empty_like(fresh)};
  }
  operator KeyRows() const {
    return {words.size(0), words.size(1), words.view(),
            places.exists() ? std::optional(places.view()) : std::nullopt};
  }

  Array words, places;
};

// The result has at least the first `kept` of each row. If those are few, only each tile's first go on to the
// next round.
Keys sort_words(Keys from, uint32_t bits, int64_t kept) {
  Launcher& launcher = from.words.launcher();
  for (int64_t length = from.words.size(1); length <= kSortTile || kept <= kSortTile / 2;
       length = from.words.size(1)) {
    const Keys to = from.resized(length / kSortTile * kept + std::min(length % kSortTile, kept));
    sort_tiles(launcher, to, from, bits, kept);
    if (length <= kSortTile) return to;
    from = to;
  }
  for (uint32_t shift = 0; shift < bits; shift += kDigitBits) {
    const Keys to = from.resized(from.words.size(1));
    sort_by_digit(launcher, to, from, shift);
    from = to;
  }
  return from;
}

// The element at a place of the current row.
struct RowReader {
  RowReader(Domain& each, const Array& rows)
      : elements(each.table(rows)), start(each.row_start(rows)), stride(each.word(rows.stride(-1))) {}

  Value operator[](Value place) const { return elements.load(start + place * stride); }

  Table elements;
  Input start, stride;
};

// In a row this short, each element counts those that come before it, and so finds its place in one launch.
constexpr int64_t kCountedRow = 32;

// Writes to a place of the current row, where the domain has whole rows of another length.
struct RowWriter {
  RowWriter() = default;
  RowWriter(Domain& each, const Array& rows)
      : elements(each.output_table(rows)), stride(each.word(rows.stride(-1))) {
    Dims strides = rows.strides;
    strides.back() = 0;
    start = each.position(strides);
  }

  void store(Value place, Value x) const {
    elements.store(start + place * stride, convert(x, elements.type()));
  }

  OutputTable elements;
  Input start, stride;
};

void sort_by_counting(const Output& values, const Output& indices, const Array& rows, int64_t first,
                      bool descending) {
  Domain each(rows);
  const auto take_place = [dtype = rows.dtype, has_values = values.exists(), elements = each.table(rows),
                           bits = each.element(rows.as_bits()), stride = each.word(rows.stride(-1)),
                           at = each.position(rows.strides), own = each.coordinate(rows.rank() - 1),
                           length = each.word(rows.size(-1)), flips = each.flag(descending),
                           skipped = each.word(first), kept = each.word(indices.size(-1)),
                           sorted = values.exists() ? RowWriter(each, values.as_bits()) : RowWriter(),
                           places = RowWriter(each, indices)] {
    const Value key = sort_key(elements.load(at), dtype), start = at - own * stride;
    Variable rank(u32(0) - skipped);
    loop(length, [&](Value i) {
      const Value other = sort_key(elements.load(start + i * stride), dtype);
      rank = rank + convert(select(other == key, i < own, (other < key) != flips), Type::U32);
    });
    when(rank < kept, [&] {
      if (has_values) sorted.store(rank, bits);
      places.store(rank, own);
    });
  };
  each.map({}, Function::looping(take_place, rows.size(-1)));
}

// The sorted keys and where they come from, laid out as the rows are. Keys of 64 bits are sorted by their low
// words, and then by their high ones. Short rows give no words.
Keys order_of(const Array& rows, int64_t kept, bool descending, const std::optional<Extent>& extent) {
  if (rows.size(-1) <= kCountedRow) {
    const Array places = empty(rows.launcher(), rows.shape, DType::U32);
    sort_by_counting({}, places, rows, 0, descending);
    return {{}, places};
  }
  expect(rows.size(-1) <= INT32_MAX, "it sorts at most 2^31 - 1 elements in a row");
  const uint32_t bits = extent ? std::max<uint32_t>(std::bit_width(extent->width), 1) : key_bits(rows.dtype);
  const auto shaped = [&](const Array& matrix) {
    Dims shape = rows.shape;
    shape.back() = matrix.size(1);
    return matrix.reshape(shape);
  };
  Keys keys;
  for (uint32_t first = 0; first < bits; first += 32) {
    keys.words = empty(rows.launcher(), {rows.count() / rows.size(-1), rows.size(-1)}, DType::U32);
    Domain each(rows);
    const auto key = [dtype = rows.dtype, is_relative = extent.has_value(),
                      lowest = each.number(extent ? extent->lowest : 0, rows.dtype),
                      flips = each.word(descending ? UINT32_MAX : 0)](Value x, Value (*word)(Value)) {
      const Value whole = is_relative
                              ? convert(x, unsigned_type(x.type())) - convert(lowest, unsigned_type(x.type()))
                              : sort_key(x, dtype);
      return (is_wide(x.type()) ? word(whole) : whole) ^ flips;
    };
    if (first == 0) {
      each.map({shaped(keys.words)}, [=, x = each.element(rows)] { return key(x, low); });
    } else {
      each.map({shaped(keys.words)},
               [=, row = RowReader(each, rows), place = each.element(shaped(keys.places))] {
                 return key(row[place], high);
               });
    }
    keys = sort_words(keys, std::min(bits - first, 32U), bits - first > 32 ? rows.size(-1) : kept);
  }
  return {shaped(keys.words), shaped(keys.places)};
}

// Writes as many elements of the sorted rows as the outputs have, from `first` on.
void take_sorted(const Output& values, const Output& indices, const Array& rows, int64_t first,
                 bool descending, const std::optional<Extent>& extent = {}) {
  const int64_t end = first + (values.exists() ? values : indices).size(-1);
  if (end == first || rows.count() == 0) return;
  // The elements are read last, when an output that shares their memory has begun to change.
  const auto is_shared = [&](const Array& out) { return out.storage == rows.storage; };
  Array source = rows;
  if (is_shared(values) || is_shared(indices)) copy(source = empty_like(rows), rows);
  if (rows.size(-1) <= kCountedRow && indices.exists())
    return sort_by_counting(values, indices, source, first, descending);
  const Keys keys = order_of(source, end, descending, extent);
  const Array places = keys.places.slice(-1, first, end);
  if (!values.exists()) return copy(indices, places);
  Domain each(places);
  const RowReader row(each, source.as_bits());
  const Input place = each.element(places);
  if (rows.dtype != DType::F32 || !keys.words.exists())
    return each.map({values.as_bits(), indices}, [=] { return Values{row[place], place}; });
  // A key gives its float back without a scattered read, unless that is a zero or a NaN.
  const auto from_key = [=, word = each.element(keys.words.slice(-1, first, end)),
                         flips = each.word(descending ? INT32_MAX : 0x80000000U)] {
    const Value x = from_order_key(bitcast(word ^ flips, Type::I32), Type::F32);
    return Values{choose(
                      is_zero(x) || is_nan(x), [&] { return row[place]; },
                      [&] { return bitcast(x, row.elements.type()); }),
                  place};
  };
  each.map({values.as_bits(), indices}, from_key);
}

// The current one of some sorted rows.
struct SortedRow {
  SortedRow(Domain& each, const Array& rows)
      : rows(each.table(rows)), start(each.row_start(rows)), length(each.word(rows.size(-1))) {}

  Value operator[](Value i) const { return rows.load(start + i); }

  Table rows;
  Input start, length;
};

}  // namespace

Value partition_point(Value begin, Value end, const std::function<Value(Value)>& is_before) {
  Variable first(begin), last(end);
  repeat([&] {
    break_unless(first < last);
    const Value middle = first + (last - first) / 2, before = is_before(middle);
    first = select(before, middle + 1, first);
    last = select(before, last, middle);
  });
  return first;
}

Value precedes(Value a, Value b) { return less(a, b) || (is_nan(b) && !is_nan(a)); }

Sorted sort(const Array& rows, bool descending) {
  Sorted sorted = {empty_like(rows), empty_like(rows, DType::I32)};
  take_sorted(sorted.values, sorted.indices, rows, 0, descending);
  return sorted;
}

void sort(const Output& values, const Output& indices, const Array& rows, bool descending,
          const std::optional<Extent>& extent) {
  take_sorted(values, indices, rows, 0, descending, extent);
}

void kth_value(const Output& values, const Output& indices, const Array& rows, int64_t k) {
  take_sorted(values.unsqueeze(-1), indices.unsqueeze(-1), rows, k, false);
}

void median(const Output& values, const Output& indices, const Array& rows, bool skips_nan) {
  if (values.count() == 0) return;
  const Array places = order_of(rows, rows.size(-1), false, {}).places, nans = empty_like(values, DType::U32);
  Domain all(rows), each(values);
  all.reduce(only_axis(rows.rank() - 1), {nans},
             [x = all.element(rows)] { return convert(is_nan(x), Type::U32); }, {Fold::Sum, Type::U32});
  each.map({values, indices},
           [=, row = RowReader(each, rows), order = SortedRow(each, places), missing = each.element(nans)] {
             const Value numbers = order.length - missing;
             const Value place = order[skips_nan ? (select(numbers == 0, order.length, numbers) - 1) / 2
                                                 : select(missing == 0, (numbers - 1) / 2, numbers)];
             return Values{row[place], place};
           });
}

// The first element to complete a longest run is the last of the smallest mode.
void mode(const Output& values, const Output& indices, const Array& rows) {
  const Sorted sorted = sort(rows);
  const Array lengths = empty_like(rows, DType::I32), places = empty_like(values, DType::U32);
  Domain all(rows), each(values);
  const auto run_so_far = [row = SortedRow(all, sorted.values), place = all.coordinate(rows.rank() - 1),
                           x = all.element(sorted.values)] {
    const Value first = partition_point(u32(0), place, [&](Value i) { return precedes(row[i], x); });
    return select(is_nan(x), 0, place - first);
  };
  all.map({lengths}, Function::looping(run_so_far, kSearchTrips));
  arg_extreme({}, places, lengths, rows.rank() - 1, Fold::ArgMax);
  each.map({values, indices},
           [row = SortedRow(each, sorted.values), order = each.table(sorted.indices),
            place = each.element(places)] { return Values{row[place], order.load(row.start + place)}; });
}

void search_sorted(const Output& out, const Array& sorted, const Array& input, bool after_equals) {
  Domain each(out);
  const SortedRow row(each, sorted);
  each.map({out}, [=, x = each.element(input, sorted.dtype), passes_equals = each.flag(after_equals)] {
    return partition_point(u32(0), row.length, [&](Value i) {
      const Value y = row[i];
      return !select(passes_equals, less(x, y), less_equal(x, y));
    });
  });
}

void is_in_set(const Output& out, const Array& input, const Array& members, bool invert) {
  Domain each(out);
  const SortedRow set(each, sort(members).values);
  each.map({out}, [=, x = each.element(input, members.dtype), flips = each.flag(invert)] {
    const Value place = partition_point(u32(0), set.length, [&](Value i) { return precedes(set[i], x); });
    return choose(place < set.length, [&] { return equal(set[place], x) ^ flips; }, [&] { return flips; });
  });
}

}  // namespace anygpu::ops
