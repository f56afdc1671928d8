#include "ops/block_table.h"

#include "ops/reductions.h"

namespace anygpu::ops {
namespace {

constexpr int64_t kSideOfBiasBlock = 64;
constexpr int64_t kWholeAxis = int64_t{1} << 30;

// From a position to its block.
struct Blocking {
  Blocking(Operands& operands, int64_t size)
      : shifts(std::has_single_bit(static_cast<uint64_t>(size))),
        amount(operands.add(Operand::word(shifts ? std::countr_zero(static_cast<uint64_t>(size)) : size))) {}

  Value operator()(Value position) const { return shifts ? position >> amount : position / amount; }

  bool shifts;
  Input amount;
};

// A table whose last axis is a pair, and whose first two are the batch and the head, or else of size 1.
struct Pairs {
  Pairs(Operands& operands, const Array& array) : table{operands.table(array.view())} {
    for (size_t axis = 0; axis < strides.size(); ++axis)
      strides[axis] = operands.add(Operand::word(array.shape[axis] == 1 ? 0 : array.strides[axis] / 2));
  }

  std::array<Value, 2> at(Value batch, Value head, Value row, Value column = 0) const {
    const Value index = (batch * strides[0] + head * strides[1] + row * strides[2] + column) * 2;
    const Values pair = table.buffer().load_vector(table.at(index), 2);
    return {bitcast(pair[0], Type::U32), bitcast(pair[1], Type::U32)};
  }

  Table table;
  std::array<Input, 3> strides;
};

// One of a BlockMask's lists, in a kernel over (batch, head, row, column).
struct Listing {
  Listing() = default;
  Listing(Domain& each, const BlockList& list)
      : counts(each.table(list.counts)),
        indices(each.table(list.indices)),
        batches(each.word(list.counts.size(0))),
        heads(each.word(list.counts.size(1))),
        width(each.word(list.indices.size(3))) {
    for (int axis = 0; axis < 3; ++axis) count_strides[axis] = each.word(list.counts.stride(axis));
    for (int axis = 0; axis < 4; ++axis) index_strides[axis] = each.word(list.indices.stride(axis));
  }

  Value has(Value batch, Value head, Value row, Value column) const {
    Variable is_listed(constant(Type::Bool, 0));
    if (!counts.exists()) return is_listed;
    const auto start = [&](const auto& strides) {
      return batch % batches * strides[0] + head % heads * strides[1] + row * strides[2];
    };
    const Value count = convert(max(counts.load(start(count_strides)), 0), Type::U32),
                first = start(index_strides);
    loop(min(count, width), [&](Value n) {
      const Value index = indices.load(first + n * index_strides[3]);
      is_listed = is_listed || index == convert(column, index.type());
    });
    return is_listed;
  }

  Table counts, indices;
  Input batches, heads, width;
  std::array<Input, 3> count_strides;
  std::array<Input, 4> index_strides;
};

// Products of smaller numbers cannot overflow. NaN counts as huge.
Array is_any_huge(const Array& array) {
  Array answer = empty(array.launcher(), {}, DType::Bool);
  Domain all(array);
  all.reduce((AxisSet{1} << array.rank()) - 1, {answer},
             [x = all.element(array)] { return !magnitude_below(x, 48); }, {Fold::Sum, Type::Bool});
  return answer;
}

}  // namespace

Value first_where(Value end, const std::function<Value(Value)>& holds) {
  Variable low(u32(0)), high(end);
  repeat([&] {
    break_unless(low < high);
    const Value middle = low + (high - low) / 2, is_past = holds(middle);
    low = select(is_past, low, middle + 1);
    high = select(is_past, middle, high);
  });
  return low;
}

BlockTable::BlockTable(const Dims& shape, const BlockLists& lists)
    : block_queries_(lists.block_queries), block_keys_(lists.block_keys) {
  const bool has_full = lists.full.counts.exists();
  const auto varies = [&](int axis) {
    return lists.partial.counts.size(axis) > 1 || (has_full && lists.full.counts.size(axis) > 1);
  };
  const int64_t trips = lists.partial.indices.size(3) + (has_full ? lists.full.indices.size(3) : 0);
  expect(trips <= 2 * kMostTrips, "the mask has too many blocks in a row");
  allocate(lists.partial.counts.launcher(), shape, varies(0), varies(1));
  const Array shown = sums_.select(4, 0);
  Domain each(shown);
  const auto mark = [partial = Listing(each, lists.partial),
                     full = has_full ? Listing(each, lists.full) : Listing(), batch = each.coordinate(0),
                     head = each.coordinate(1), row = each.coordinate(2), column = each.coordinate(3)] {
    const auto is_in = [&](const Listing& listing) {
      return row > 0 && column > 0 && listing.has(batch, head, max(row, 1) - 1, column - 1);
    };
    const Value is_full = is_in(full);
    return Values{is_full || is_in(partial), is_full};
  };
  each.map({shown, sums_.select(4, 1)}, Function::looping(mark, trips));
  add_up();
}

BlockTable::BlockTable(const Dims& shape, const Array& bias, Arrays factors) : block_keys_(kSideOfBiasBlock) {
  const View view = bias.element(4).view;
  block_queries_ = view.strides[2] == 0 ? kWholeAxis : kSideOfBiasBlock;
  allocate(bias.launcher(), shape, view.strides[0] != 0, view.strides[1] != 0);
  fill(sums_);
  const Array shown = sums_.select(4, 0).slice(2, 1).slice(3, 1);
  Dims columns = shown.shape;
  columns.push_back(kSideOfBiasBlock);
  Domain each(bias.launcher(), columns);
  Few<Input, 5> doubts;
  for (const Array& factor : factors) doubts.push_back(each.element(is_any_huge(factor)));
  // A thread goes down one column of a block, so a bias that hides nothing is mostly left unread.
  constexpr uint32_t kAtOnce = 8;
  const auto is_shown = [doubts, table = each.operands.table(view),
                         start = each.position({view.strides[0], view.strides[1], 0, 0, 0}),
                         top = each.position({0, 0, kSideOfBiasBlock, 0, 0}),
                         key = each.position({0, 0, 0, kSideOfBiasBlock, 1}),
                         queries = each.word(view.strides[2] == 0 ? 1 : shape[2]), keys = each.word(shape[3]),
                         down = each.word(view.strides[2]), across = each.word(view.strides[3])] {
    Variable is_found(constant(Type::Bool, 0)), query(top);
    for (const Input doubt : doubts) is_found = is_found || doubt;
    const Value end = min(top + kSideOfBiasBlock, queries), column = start + min(key, keys - 1) * across;
    repeat([&] {
      break_unless(query < end && !is_found);
      for (uint32_t i = 0; i < kAtOnce; ++i) {
        const Value x = table.load(column + min(query + i, end - 1) * down);
        is_found = is_found || !(is_inf(x) && sign_bit(x));
      }
      query = query + kAtOnce;
    });
    return Value(is_found);
  };
  each.reduce(only_axis(4), {shown}, Function::looping(is_shown, kSideOfBiasBlock / kAtOnce),
              {Fold::Sum, Type::Bool});
  add_up();
}

void BlockTable::allocate(Launcher& launcher, const Dims& shape, bool has_batches, bool has_heads) {
  const int64_t batches = has_batches ? shape[0] : 1, heads = has_heads ? shape[1] : 1,
                rows = ceil_div(shape[2], block_queries_), columns = ceil_div(shape[3], block_keys_);
  sums_ = empty(launcher, {batches, heads, rows + 1, columns + 1, 2}, DType::I32);
  ranges_ = empty(launcher, {batches, heads, rows, 2}, DType::I32);
}

void BlockTable::add_up() {
  cumulate(sums_, sums_, 3, Fold::Sum);
  cumulate(sums_, sums_, 2, Fold::Sum);
  const Array begins = ranges_.select(3, 0);
  Domain each(begins);
  const auto range = [sums = Pairs(each.operands, sums_), batch = each.coordinate(0),
                      head = each.coordinate(1), row = each.coordinate(2),
                      columns = each.word(sums_.size(3) - 1), keys = each.word(block_keys_)] {
    const auto shown_before = [&](Value column) {
      return sums.at(batch, head, row + 1, column)[0] - sums.at(batch, head, row, column)[0];
    };
    const Value all = shown_before(columns);
    return Values{first_where(columns, [&](Value column) { return shown_before(column + 1) > 0; }) * keys,
                  first_where(columns, [&](Value column) { return shown_before(column) == all; }) * keys};
  };
  each.map({begins, ranges_.select(3, 1)}, Function::looping(range, 32));
}

void BlockTable::apply_to(AttentionFunctions& functions) const {
  Operands& operands = functions.operands;
  const Blocking row_of(operands, block_queries_), column_of(operands, block_keys_);
  functions.block_mask =
      [row_of, column_of, sums = Pairs(operands, sums_), has_mask = functions.mask.has_value()](
          Value batch, Value head, Value first_query, Value last_query, Value first_key, Value last_key) {
        const Value top = row_of(first_query), bottom = row_of(last_query) + 1, left = column_of(first_key),
                    right = column_of(last_key) + 1;
        const std::array corners = {sums.at(batch, head, bottom, right), sums.at(batch, head, bottom, left),
                                    sums.at(batch, head, top, right), sums.at(batch, head, top, left)};
        const auto count = [&](size_t i) {
          return corners[0][i] - corners[1][i] - corners[2][i] + corners[3][i];
        };
        return Values{count(0) != 0,
                      has_mask ? count(1) == (bottom - top) * (right - left) : constant(Type::Bool, 1)};
      };
  functions.key_range = [row_of, ranges = Pairs(operands, ranges_)](Value batch, Value head,
                                                                    Value first_query, Value last_query) {
    Variable begin(u32(INT32_MAX)), end(u32(0));
    const Value last = row_of(last_query);
    loop(row_of(first_query), last + 1, 1, [&](Value row) {
      const std::array range = ranges.at(batch, head, min(row, last));  // lavapipe loads once more
      begin = min(begin, range[0]);
      end = max(end, range[1]);
    });
    return Values{begin, end};
  };
}

}  // namespace anygpu::ops
