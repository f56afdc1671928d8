#include "ops/sorting.h"

#include "ops/reductions.h"

namespace anygpu::ops {
namespace {

// Runs of this length are sorted by counting, which saves the shortest merges.
constexpr uint32_t kFirstRun = 32;
// Two rows are compared whole for each place that a search probes.
constexpr int64_t kWidestRow = kMostTrips / kFirstRun;

Value precedes(Value a, Value b) { return less(a, b) || (is_nan(b) && !is_nan(a)); }

// Whether the element at a place goes before the thread's own. The flag says who wins a tie.
using GoesBefore = std::function<Value(Value place, Value wins_tie)>;

// Merges runs of length `run` in pairs along the last axis, or with 0, makes the first runs.
struct Pass {
  Pass(Domain& each, int64_t run)
      : place(each.coordinate(each.shape.size() - 1)),
        run(each.word(run)),
        length(each.word(each.shape.back())) {}

  Value next_place(const GoesBefore& goes_before) const {
    const auto counted = [&] {
      const Value first = place & ~(kFirstRun - 1);
      Variable rank(first);
      loop(first, min(first + kFirstRun, length), 1,
           [&](Value i) { rank = rank + convert(goes_before(i, i < place), Type::U32); });
      return Value(rank);
    };
    const auto merged = [&] {
      const Value own = place & ~(run - 1), other = min(own ^ run, length);
      const Value rank = partition_point(other, other + min(run, length - other),
                                         [&](Value i) { return goes_before(i, (place & run) != 0); });
      return (own & ~run) + (place - own) + (rank - other);
    };
    return choose(run == 0, counted, merged);
  }

  Input place, run, length;
};

void for_each_pass(int64_t length, const std::function<void(int64_t run)>& pass) {
  expect(length <= INT32_MAX, "it sorts at most 2^31 - 1 elements in a row");
  pass(0);
  for (int64_t run = kFirstRun; run < length; run *= 2) pass(run);
}

struct Matrix {
  Matrix(Domain& each, const Array& matrix)
      : elements(each.table(matrix)), width(each.word(matrix.size(1))) {}

  Value row_precedes(Value row, Value other, Value wins_tie) const {
    Variable column(u32(0)), before(wins_tie);
    repeat([&] {
      break_unless(column < width);
      const Value x = elements.load(row * width + column), y = elements.load(other * width + column);
      const Value decided = precedes(x, y) || precedes(y, x);
      before = select(decided, precedes(x, y), before);
      column = select(decided, width, column + 1);
    });
    return before;
  }

  Table elements;
  Input width;
};

// A narrower matrix whose rows have the same order: each piece of a row becomes its rank among all pieces.
Array ranks_of_pieces(const Array& matrix) {
  const int64_t rows = matrix.size(0), count = ceil_div(matrix.size(1), kWidestRow),
                width = ceil_div(matrix.size(1), count);
  const Array padded = zeros(matrix.launcher(), {rows, count * width}, matrix.dtype);
  copy(padded.slice(1, 0, matrix.size(1)), matrix);
  const Array pieces = padded.reshape({rows * count, width}), order = order_of_rows(pieces),
              ranks = empty_like(order);
  Domain each(ranks);
  const Matrix all(each, pieces);
  const auto rank = [=, sorted = each.table(order), own = each.coordinate(0),
                     length = each.word(order.count())] {
    return partition_point(u32(0), length, [&](Value i) {
      return all.row_precedes(bitcast(sorted.load(i), Type::U32), own, constant(Type::Bool, 0));
    });
  };
  each.map({ranks}, Function::looping(rank, kFirstRun * width));
  return ranks.reshape({rows, count});
}

// The current one of some sorted rows.
struct SortedRow {
  SortedRow(Domain& each, const Array& rows)
      : rows(each.table(rows)), start(each.row_start(rows)), length(each.word(rows.size(-1))) {}

  Value operator[](Value i) const { return rows.load(start + i); }

  Table rows;
  Input start, length;
};

// `place(row)` says which element of each sorted row to take.
template <class Place>
void pick(Domain& each, const Output& values, const Output& indices, const Sorted& sorted, Place place) {
  each.map({values, indices}, [=, row = SortedRow(each, sorted.values), order = each.table(sorted.indices)] {
    const Value i = place(row);
    return Values{row[i], order.load(row.start + i)};
  });
}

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

Sorted sort(const Array& rows, bool descending) {
  Sorted from = {contiguous(rows), empty_like(rows, DType::I32)};
  for_each_pass(rows.size(-1), [&](int64_t run) {
    const Sorted to = {empty_like(rows), empty_like(from.indices)};
    Domain each(rows);
    const Table others = each.table(from.values);
    const OutputTable values = each.output_table(to.values), indices = each.output_table(to.indices);
    const Input x = each.element(from.values), index = each.element(from.indices),
                row = each.row_start(to.values), reverses = each.flag(descending);
    const auto move = [=, pass = Pass(each, run)] {
      const Value target = row + pass.next_place([&](Value i, Value wins_tie) {
        const Value y = others.load(row + i), swaps = wins_tie ^ reverses;
        return precedes(select(swaps, x, y), select(swaps, y, x)) ^ wins_tie;
      });
      values.store(target, x);
      indices.store(target, select(pass.run == 0, bitcast(pass.place, Type::I32), index));
    };
    each.map({}, Function::looping(move, kSearchTrips));
    from = to;
  });
  return from;
}

void sort(const Output& values, const Output& indices, const Array& rows, bool descending) {
  const Sorted sorted = sort(rows, descending);
  if (values.exists()) copy(values, sorted.values.slice(-1, 0, values.size(-1)));
  if (indices.exists()) copy(indices, sorted.indices.slice(-1, 0, indices.size(-1)));
}

Array order_of_rows(const Array& matrix) {
  if (matrix.size(1) > kWidestRow) return order_of_rows(ranks_of_pieces(matrix));
  Array order = empty(matrix.launcher(), {matrix.size(0)}, DType::I32);
  for_each_pass(matrix.size(0), [&](int64_t run) {
    const Array next = empty_like(order);
    Domain each(order);
    const Matrix all(each, matrix);
    const auto move = [=, from = each.table(order), to = each.output_table(next), pass = Pass(each, run)] {
      const auto row_at = [&](Value i) { return select(pass.run == 0, i, bitcast(from.load(i), Type::U32)); };
      const Value own = row_at(pass.place);
      to.store(pass.next_place(
                   [&](Value i, Value wins_tie) { return all.row_precedes(row_at(i), own, wins_tie); }),
               bitcast(own, Type::I32));
    };
    each.map({}, Function::looping(move, kFirstRun * matrix.size(1)));
    order = next;
  });
  return order;
}

void kth_value(const Output& values, const Output& indices, const Array& rows, int64_t k) {
  const Sorted sorted = sort(rows);
  copy(values, sorted.values.select(-1, k));
  copy(indices, sorted.indices.select(-1, k));
}

void median(const Output& values, const Output& indices, const Array& rows, bool skips_nan) {
  Domain each(values);
  pick(each, values, indices, sort(rows), [=](const SortedRow& row) {
    const Value numbers = partition_point(u32(0), row.length, [&](Value i) { return !is_nan(row[i]); });
    return skips_nan ? (select(numbers == 0, row.length, numbers) - 1) / 2
                     : select(numbers == row.length, (row.length - 1) / 2, numbers);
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
  pick(each, values, indices, sorted, [place = each.element(places)](const SortedRow&) { return place; });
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
