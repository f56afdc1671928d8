#include "torch/ops/sorting.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/sort_meta.h>
#include <ATen/ops/topk_meta.h>

#include "kernels/map.h"
#include "math/bits.h"
#include "torch/ops/reduction.h"
#include "torch/registry.h"

// A merge sort, and the order statistics that rest on it.
namespace anygpu::backend {

Value precedes(Value a, Value b) { return math::less(a, b) || (math::is_nan(b) && !math::is_nan(a)); }

Value partition_point(Value begin, Value end, const std::function<Value(Value)>& is_before) {
  Variable first(begin), last(end);
  loop_while([&] { return first < last; },
             [&] {
               const Value middle = first + (last - first) / 2, before = is_before(middle);
               first = select(before, middle + 1, first);
               last = select(before, last, middle);
             });
  return first;
}

namespace {

using namespace at::meta;

// Runs of this length are sorted by counting, which saves the shortest merges.
constexpr uint32_t kFirstRun = 32;

// Whether the element at a place goes before the thread's own. The flag says who wins a tie.
using GoesBefore = std::function<Value(Value place, Value wins_tie)>;

// Where the element at `place` goes when runs of length `run` merge in pairs, or with 0, when the first runs
// are made.
Value next_place(Value place, Value run, Value length, const GoesBefore& goes_before) {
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

void for_each_pass(int64_t length, const std::function<void(int64_t run)>& pass) {
  expect(length <= INT32_MAX);
  pass(0);
  for (int64_t run = kFirstRun; run < length; run *= 2) pass(run);
}

void move_element(const Argument& from, const Argument& to, const Argument& to_indices, Value x, Value index,
                  Value row, Value place, Value run, Value length, Value descending) {
  const Value target = row + next_place(place, run, length, [&](Value i, Value wins_tie) {
                         const Value y = from.table.load(row + i), swaps = wins_tie ^ descending;
                         return precedes(select(swaps, x, y), select(swaps, y, x)) ^ wins_tie;
                       });
  to.table.store(target, x);
  to_indices.table.store(target, select(run == 0, bitcast(place, Type::I32), index));
}

void move_row(const Argument& matrix, const Argument& from, const Argument& to, Value place, Value run,
              Value length, Value width) {
  const auto row_at = [&](Value i) { return select(run == 0, i, bitcast(from.table.load(i), Type::U32)); };
  const Value own = row_at(place);
  const Value target = next_place(place, run, length, [&](Value i, Value wins_tie) {
    const Value other = row_at(i);
    Variable column(u32(0)), before(wins_tie);
    loop_while([&] { return column < width; },
               [&] {
                 const Value x = matrix.table.load(own * width + column),
                             y = matrix.table.load(other * width + column);
                 const Value decided = precedes(x, y) || precedes(y, x);
                 before = select(decided, precedes(y, x), before);
                 column = select(decided, width, column + 1);
               });
    return Value(before);
  });
  to.table.store(target, bitcast(own, Type::I32));
}

// The outputs may be shorter than the input along `dim`, and then get the first.
void sort_into(const Tensor& values, const Tensor& indices, const Tensor& self, int64_t dim,
               bool descending) {
  const auto [sorted, order] = sort_rows(along_last(self, dim), descending);
  const int64_t count = along_last(values, dim).size(-1);
  along_last(values, dim).copy_(sorted.narrow(-1, 0, count));
  along_last(indices, dim).copy_(order.narrow(-1, 0, count));
}

using Pair = std::tuple<Tensor, Tensor>;

// One element of each sorted row: `places` says which, and has the rows' shape without their last axis.
Pair order_statistic(const Tensor& self, int64_t dim, bool keepdim,
                     const std::function<Tensor(const Tensor&)>& places) {
  const Tensor rows = along_last(self, dim);
  expect(rows.size(-1) > 0);
  const auto [sorted, order] = sort_rows(rows);
  const Tensor chosen = places(sorted).unsqueeze(-1);
  const at::DimVector shape = reduced_shape(self, axes_of(self, dim), keepdim);
  return {sorted.gather(-1, chosen).view(shape), order.gather(-1, chosen).to(at::kLong).view(shape)};
}

Tensor one_for_each_row(const Tensor& rows) {
  return empty(rows.sizes().slice(0, rows.dim() - 1), rows.options().dtype(at::kLong));
}

template <bool skips_nan>
Pair median(const Tensor& self, int64_t dim, bool keepdim) {
  expect(is_in(kSigned, self.scalar_type()));
  return order_statistic(self, dim, keepdim, [](const Tensor& sorted) {
    const auto middle = [](const Argument& rows, Value row, Value length) {
      const Value numbers =
          partition_point(u32(0), length, [&](Value i) { return !math::is_nan(rows.table.load(row + i)); });
      return skips_nan ? (select(numbers == 0, length, numbers) - 1) / 2
                       : select(numbers == length, (length - 1) / 2, numbers);
    };
    Tensor places = one_for_each_row(sorted);
    map_into(places, middle,
             {table(sorted), row_start(sorted, places.dim()), Operand::word(sorted.size(-1))});
    return places;
  });
}

template <bool skips_nan>
void add_median(const std::string& name) {
  implement(name + ".dim", median<skips_nan>);
  implement_out(name + ".dim_values", name + ".dim");
  implement(name, [](const Tensor& self) {
    if (self.numel() == 0) return at::full({}, NAN, self.options().dtype(at::kFloat)).to(self.scalar_type());
    return std::get<0>(median<skips_nan>(self.flatten(), 0, false));
  });
}

// The first element to complete a longest run is the last of the smallest mode.
Pair mode(const Tensor& self, int64_t dim, bool keepdim) {
  return order_statistic(self, dim, keepdim, [](const Tensor& sorted) {
    const auto run_so_far = [](const Argument& rows, Value row, Value place, Value x) {
      const Value first =
          partition_point(u32(0), place, [&](Value i) { return precedes(rows.table.load(row + i), x); });
      return select(math::is_nan(x), 0, place - first);
    };
    const Tensor lengths = at::empty_like(sorted, at::kInt);
    map_into(lengths, run_so_far,
             {table(sorted), row_start(sorted, sorted.dim()), coordinate(sorted.dim(), sorted.dim() - 1),
              element(sorted)});
    return lengths.argmax(-1);
  });
}

}  // namespace

Sorted sort_rows(const Tensor& self, bool descending) {
  expect(is_in(kReal, self.scalar_type()));
  const size_t rank = self.dim();
  Sorted from = {self.contiguous(), empty(self.sizes(), self.options().dtype(at::kInt))};
  for_each_pass(self.size(-1), [&](int64_t run) {
    const Sorted to = {empty(self.sizes(), self.options()), at::empty_like(from.indices)};
    map(queue_of(self), to_dims(self.sizes()), {},
        {move_element,
         {table(from.values), output_table(to.values), output_table(to.indices), element(from.values),
          element(from.indices), row_start(to.values, rank), coordinate(rank, rank - 1), Operand::word(run),
          Operand::word(self.size(-1)), scalar(descending, at::kBool)}});
    from = to;
  });
  return from;
}

Tensor order_of_rows(const Tensor& matrix) {
  expect(is_in(kReal, matrix.scalar_type()));
  const int64_t length = matrix.size(0);
  Tensor from = empty({length}, matrix.options().dtype(at::kInt));
  for_each_pass(length, [&](int64_t run) {
    const Tensor to = at::empty_like(from);
    map(queue_of(matrix), {length}, {},
        {move_row,
         {table(matrix), table(from), output_table(to), coordinate(1, 0), Operand::word(run),
          Operand::word(length), Operand::word(matrix.size(1))}});
    from = to;
  });
  return from;
}

ANYGPU_OPERATORS {
  using T = const Tensor&;
  structured_pair<structured_sort_stable>(
      {"sort.stable", "values_stable"},
      [](auto& op, T self, std::optional<bool>, int64_t dim, bool descending) {
        sort_into(op.out(0), op.out(1), self, dim, descending);
      });
  structured_pair<structured_topk>({"topk", "values"},
                                   [](auto& op, T self, int64_t, int64_t dim, bool largest, bool) {
                                     expect(self.scalar_type() != at::kBool);
                                     sort_into(op.out(0), op.out(1), self, dim, largest);
                                   });
  add_median<false>("median");
  add_median<true>("nanmedian");
  implement("mode", mode);
  implement_out("mode.values", "mode");
  implement("kthvalue", [](T self, int64_t k, int64_t dim, bool keepdim) {
    expect(is_in(kSigned, self.scalar_type()) && k >= 1 && k <= along_last(self, dim).size(-1));
    return order_statistic(self, dim, keepdim,
                           [&](T sorted) { return one_for_each_row(sorted).fill_(k - 1); });
  });
  implement_out("kthvalue.values", "kthvalue");
}

}  // namespace anygpu::backend
