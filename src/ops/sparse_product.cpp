#include "ops/products.h"

#include "ops/ranges.h"

namespace anygpu::ops {
namespace {

// Short pieces keep the few rows that hold most of a graph's edges from outlasting the others.
constexpr uint8_t kPieceBits = 5;
static_assert(suits_pieces(kPieceBits));

// `width` neighbouring features of the rows that the stored elements pick.
struct WeightedRows {
  Values none() const { return Values(width, constant(dense.type(), 0)); }
  Values item(Value i) const { return absorb(none(), i); }

  Values absorb(Values sums, Value i) const {
    const Value index = convert(columns.load(i), Type::I64), in_range = index >= 0 && index < rows;
    check.fail_if(!in_range);
    const Value factor = values.load(i);
    const Values row =
        dense.buffer().load_vector(dense.at(select(in_range, low(index), 0) * row_stride + feature), width);
    for (size_t n = 0; n < sums.size(); ++n) sums[n] = fma(row[n], factor, sums[n]);
    return sums;
  }

  Values merge(Values a, const Values& b) const {
    for (size_t n = 0; n < a.size(); ++n) a[n] = a[n] + b[n];
    return a;
  }

  Value is_in_long_range(Value begin, Value end) const {
    return edges.is_in_long_range(begin, end, kPieceBits);
  }

  uint8_t width;
  Table dense, columns, values;
  Input feature, row_stride, rows;
  Check check;
  Edges edges;
};

}  // namespace

void sparse_matmul(const Output& out, const CompressedRows& left, const Array& right) {
  const int64_t total = left.columns.count(), features = out.size(1);
  const bool is_aligned = right.stride(1) == 1 && (features | right.offset | right.stride(0)) % 4 == 0;
  const uint8_t width = is_aligned && size_of(out.dtype) <= 4 ? 4 : 1;
  Domain each(out.launcher(), {out.size(0), features / width});
  const WeightedRows rows = {.width = width,
                             .dense = each.table(right),
                             .columns = each.table(left.columns),
                             .values = each.table(left.values),
                             .feature = each.position({0, width * right.stride(1)}),
                             .row_stride = each.word(right.stride(0)),
                             .rows = each.number(right.size(0), DType::I64),
                             .check = each.check("a sparse tensor has an index that is out of bounds", true),
                             .edges = {each, left.offsets}};
  const Pieces pieces(each, rows, {0, total, total, width * size_of(out.type()) / 4, kPieceBits});
  const auto fold = [=, result = each.output_table(out), place = each.position({features, width}),
                     row = each.coordinate(0), last = each.word(out.size(0) - 1), count = each.word(total)] {
    const auto [begin, end] = rows.edges.checked(row, count, rows.check);
    rows.check.fail_if((row == 0 && begin != 0) || (row == last && end != count));
    Values sums = pieces.fold(rows, rows.none(), begin, end);
    for (Value& sum : sums) sum = cast(sum, result.buffer().dtype);
    result.buffer().store_vector(result.at(place), sums);
  };
  each.map({}, Function::looping(fold, trips_per_range(total, out.size(0))));
}

}  // namespace anygpu::ops
