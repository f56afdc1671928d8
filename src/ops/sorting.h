#pragma once

#include "ops/array.h"

// A stable radix sort along the last axis, in which NaN is the largest, and what rests on it.
namespace anygpu::ops {

Value precedes(Value a, Value b);
// The first place in [begin, end) where `is_before` fails. It must hold for a prefix.
Value partition_point(Value begin, Value end, const std::function<Value(Value)>& is_before);
// What such a search costs, in trips. Neighbours probe the same places, so most probes hit the cache.
constexpr int64_t kSearchTrips = 8;

struct Sorted {
  Array values, indices;  // contiguous; the indices are int32
};

// Integers that are known to lie from `lowest` to `lowest + width` take fewer passes.
struct Extent {
  int64_t lowest;
  uint64_t width;
};

Sorted sort(const Array& rows, bool descending = false);
// The outputs may be absent, or shorter than the rows, and then get the first.
void sort(const Output& values, const Output& indices, const Array& rows, bool descending,
          const std::optional<Extent>& extent = {});
// The int32 indices that put a contiguous matrix's rows in lexicographic order.
Array order_of_rows(const Array& matrix);

// These give one element of each row.
void kth_value(const Output& values, const Output& indices, const Array& rows, int64_t k);
void median(const Output& values, const Output& indices, const Array& rows, bool skips_nan);
void mode(const Output& values, const Output& indices, const Array& rows);

// Where each element of `input` belongs in its contiguous row of `sorted`, or in the only one.
void search_sorted(const Output& out, const Array& sorted, const Array& input, bool after_equals);
void is_in_set(const Output& out, const Array& input, const Array& members, bool invert);

// The bin of each element, by arithmetic, which near an edge may pick its neighbour.
void estimate_bins(const Output& out, const Array& input, const Array& edges);
// How often each place of the contiguous int64 `counts` occurs among `labels`, which must all be such places.
void count_labels(const Output& counts, const Array& labels);
// Adds each integer in [left, right] to its bin of `counts`.
void count_in_bins(const Output& counts, const Array& input, const Array& left, const Array& right);

}  // namespace anygpu::ops
