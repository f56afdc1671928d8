#include "ops/lookup.h"

#include "ops/ranges.h"
#include "ops/sorting.h"

namespace anygpu::ops {
namespace {

constexpr uint32_t kNowhere = UINT32_MAX;
// A compare-and-swap may start again once for each place that it can meet.
constexpr int64_t kMostRivals = 64;
// This many slots are affordable however few the writes.
constexpr int64_t kFreeSlots = 1 << 16;

// Atomic steps on one element take turns, so a large crowd can be far slower than its bytes say.
Function contended(const Function& function, int64_t crowd) {
  return Function::looping(function, std::min<int64_t>(crowd >> 16, 32));
}

Value combined(Combine combine, Value old, Value x) {
  switch (combine) {
    case Combine::Assign: return x;
    case Combine::Add: return old + x;
    case Combine::Multiply: return old * x;
    default: return combine == Combine::Max ? maximum(old, x) : minimum(old, x);
  }
}

// The values of a scatter, in the order of their offsets.
struct SortedValues {
  Values item(Value i) const {
    return {
        cast(constant.exists() ? constant : values.load(base + bitcast(sources.load(i), Type::U32)), type)};
  }
  Values merge(const Values& a, const Values& b) const { return {combined(combine, a[0], b[0])}; }
  Values absorb(const Values& state, Value i) const { return merge(state, item(i)); }
  Value is_in_long_range(Value begin, Value end) const {
    return offsets.load(begin) == offsets.load(end - 1);
  }

  Combine combine;
  Type type;
  Input constant;
  Table values;
  Input base;
  Table offsets, sources;
};

AxisSet strided_axes(const Dims& strides) {
  AxisSet axes = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis) axes |= strides[axis] != 0 ? only_axis(axis) : 0;
  return axes;
}

// Row-major strides over `axes`, and zero along the others.
Dims strides_over(const Dims& shape, AxisSet axes) {
  Dims strides = row_major_strides(without_axes(shape, ~axes));
  for (size_t axis = 0; axis < shape.size(); ++axis) strides[axis] *= has_axis(axes, axis) ? 1 : 0;
  return strides;
}

// The same memory, laid over another shape.
Array laid(Array array, const Dims& shape, const Dims& strides) {
  array.shape = shape;
  array.strides = strides;
  return array;
}

}  // namespace

// Finds the offset inside a kernel.
class Lookup::Locator {
 public:
  Locator(Domain& each, const Lookup& lookup) : base_(each.position(lookup.strides_)) {
    for (const auto& [index, fault, size, stride, wraps] : lookup.indices_)
      steps_.push_back({each.add(index), each.number(size, DType::I64), each.word(stride),
                        each.operands.check(fault), wraps});
  }

  // Calls `access` with the offset if it is in range.
  void visit(const std::function<void(Value)>& access) const {
    Value offset = base_, valid = constant(Type::Bool, 1);
    for (const Step& step : steps_) {
      const Value written = convert(step.index, Type::I64), size = step.size;
      const Value index = step.wraps ? select(written < 0, written + size, written) : written;
      const Value inside = index >= 0 && index < size;
      step.check.fail_if(!inside, written, low(size));
      valid = valid && inside;
      offset = offset + low(index) * step.stride;
    }
    when(valid, [&] { access(offset); });
  }

  // `read` at the offset, or `otherwise`.
  Value find(Value otherwise, const std::function<Value(Value)>& read = std::identity()) const {
    Variable found(otherwise);
    visit([&](Value offset) { found = read(offset); });
    return found;
  }

 private:
  struct Step {
    Input index, size, stride;
    Check check;
    bool wraps;
  };

  Input base_;
  Few<Step, 25> steps_;
};

// An array with one slot for each offset that some places can reach.
struct Lookup::Slots {
  Dims shape, strides, table_strides;
  Lookup lookup;
};

Lookup::Lookup(const char* op, const Array& table, int64_t axis, Dims shape, const Operand& index, bool wraps)
    : Lookup(op, table, std::move(shape), table.strides_without(axis)) {
  by(index, axis, table.size(axis), table.stride(axis), wraps);
}

Lookup& Lookup::by(const Operand& index, int64_t axis, int64_t size, int64_t stride, bool wraps) {
  const std::string op = op_;
  // The CPU raises RuntimeError for these, and IndexError for the others.
  const bool is_index = op != "gather" && !op.starts_with("scatter") && !op.starts_with("max_unpool");
  // A kernel reports only a word of the size, which an expanded axis can exceed.
  const std::string message = op + ": index {index} is out of bounds for dimension " + std::to_string(axis) +
                              " with size " + (size > UINT32_MAX ? std::to_string(size) : "{size}");
  indices_.push_back({index, table_.launcher().fault(message, is_index), size, stride, wraps});
  return *this;
}

Lookup::Slots Lookup::slots(AxisSet axes) const {
  Dims shape = without_axes(shape_, ~(axes & strided_axes(strides_)));
  View reached = table_.view();
  reached.strides = strides_;
  for (const Index& index : indices_) {
    shape.push_back(index.size);
    reached.strides.push_back(index.stride);
  }
  const Dims strides = dense_strides(shape, order_axes(shape, kAllAxes, {{&reached, {}}}));
  Lookup dense = *this;
  size_t axis = 0;
  for (int64_t& stride : dense.strides_) stride = strides[axis++];
  for (Index& index : dense.indices_) index.stride = strides[axis++];
  return {shape, strides, reached.strides, dense};
}

// Places can meet only along axes where the table stands still.
AxisSet Lookup::meeting_axes() const {
  AxisSet axes = 0;
  for (size_t axis = 0; axis < shape_.size(); ++axis)
    axes |= strides_[axis] == 0 && shape_[axis] > 1 ? only_axis(axis) : 0;
  return axes;
}

AxisSet Lookup::deciding_axes() const {
  AxisSet axes = meeting_axes();
  for (const Index& index : indices_) axes |= strided_axes(index.operand.view.strides);
  return axes;
}

// An element at a time, too few bytes are on their way for the memory's speed.
bool Lookup::gather_vectors(const View& output) const {
  const int64_t width = 16 / size_of(table_.dtype);
  const auto last = static_cast<int64_t>(shape_.size()) - 1;
  if (last < 0 || output.dtype != table_.dtype || strides_[last] != 1 || output.strides[last] != 1 ||
      has_axis(deciding_axes(), last))
    return false;
  int64_t steps = shape_[last] | table_.offset | output.offset;
  for (int64_t axis = 0; axis < last; ++axis)
    steps |= shape_[axis] > 1 ? strides_[axis] | output.strides[axis] : 0;
  for (const Index& index : indices_) steps |= index.stride;
  if (steps % width != 0) return false;
  Lookup vectors = *this;
  Dims output_strides = output.strides;
  vectors.shape_[last] /= width;
  vectors.strides_[last] = output_strides[last] = width;
  Domain each = vectors.places();
  each.map({}, [table = each.table(table_), out = each.operands.output_table(output),
                place = each.position(output_strides), locator = Locator(each, vectors)] {
    const auto words = [](const Table& of) { return Buffer{of.buffer().binding, DType::U32}; };
    const auto first_word = [](const Table& of, Value i) {
      return of.at(i) / (16 / size_of(of.buffer().dtype)) * 4;
    };
    Variables found(Values(4, u32(0)));
    locator.visit([&](Value offset) { found = words(table).load_vector(first_word(table, offset), 4); });
    words(out).store_vector(first_word(out, place), found);
  });
  return true;
}

void Lookup::gather(const View& output) const {
  if (gather_vectors(output)) return;
  Domain each = places();
  const auto read = [table = each.table(table_), locator = Locator(each, *this)] {
    return locator.find(constant(table.type(), 0), [&](Value offset) { return table.load(offset); });
  };
  map(each.launcher, shape_, {output}, each.with(read));
}

void Lookup::scatter(const Operand& values, Combine combine) const {
  if (product(shape_) == 0) return;
  // Some ways write to the table before they read a value.
  expect(real_type(table_.type()) != Type::F64 || table_.launcher().target().has(kFloat64), kNoFloat64);
  const int64_t rivals = crowd();
  const bool adds = combine == Combine::Add, exact = !is_float(real_type(table_.type()));
  const bool alone = rivals == 1 || (combine == Combine::Assign &&
                                     (strided_axes(values.view.strides) & meeting_axes()) == 0);
  Domain each = places();
  const auto write = [combine, alone, table = each.output_table(table_), x = each.add(values),
                      locator = Locator(each, *this)] {
    locator.visit([&](Value offset) {
      if (alone) return table.store(offset, combined(combine, table.load(offset), x));
      if (combine == Combine::Add) return table.add(offset, x);
      table.update(offset, [&](Value old) { return combined(combine, old, x); });
    });
  };
  if (alone) return each.map({}, write);
  if (combine == Combine::Assign) return assign_last(values) ? void() : scatter_in_order(values, combine);
  const DType dtype = table_.dtype;
  const bool in_any_order =
      exact ? size_of(dtype) <= 4 || adds
            : !is_deterministic() && (dtype == DType::F32 || (dtype == DType::C64 && adds));
  if (!in_any_order) return scatter_in_order(values, combine);
  if (adds && (exact ? size_of(dtype) >= 4 : each.launcher.target().has(kFloatAtomics)))
    return each.map({}, contended(write, rivals));
  if (rivals <= kMostRivals) return each.map({}, Function::looping(write, rivals / 2));
  if (!scatter_by_tally(values, combine)) scatter_in_order(values, combine);
}

// Each slot finds the latest place that wants it, and only that place writes. Where the slots would far
// outnumber the writes, the elements that are about to be overwritten serve instead, if they hold a word.
bool Lookup::assign_last(const Operand& values) const {
  const AxisSet axes = deciding_axes();
  const Dims turns = strides_over(shape_, axes);
  const auto elect = [&](const Array& winners, const Lookup& slot) {
    for (const bool is_first : {true, false}) {
      Domain each = places(axes);
      const auto bid = [latest = each.output_table(winners), own = each.position(turns),
                        first = each.flag(is_first), locator = Locator(each, slot)] {
        locator.visit(
            [&](Value i) { when(first, [&] { latest.store(i, own); }, [&] { latest.raise(i, own); }); });
      };
      each.map({}, contended(bid, crowd()));
    }
  };
  const auto write = [&](const Array& winners, const Lookup& slot) {
    Domain each = places();
    each.map({},
             [table = each.output_table(table_), latest = each.table(winners), x = each.add(values),
              own = each.position(turns), in_table = Locator(each, *this), in_slots = Locator(each, slot)] {
               const Value offset = in_table.find(u32(kNowhere));
               in_slots.visit([&](Value i) {
                 when(offset != kNowhere && latest.load(i) == own, [&] { table.store(offset, x); });
               });
             });
    return true;
  };
  if (const Slots dense = slots(axes); product(dense.shape) <= std::max(kFreeSlots, 4 * product(shape_))) {
    const Array winners = empty(table_.launcher(), dense.shape, DType::U32);
    elect(winners, dense.lookup);
    return write(winners, dense.lookup);
  }

  const View whole = table_.view();
  const int64_t width = size_of(whole.dtype) / 4;
  const auto is_in_table = [&](const Index& index) { return index.operand.view.storage == whole.storage; };
  if (width == 0 || values.view.storage == whole.storage || std::ranges::any_of(indices_, is_in_table))
    return false;
  Lookup by_words = *this;
  by_words.table_ = {
      whole.storage, DType::U32, whole.offset * width, {(whole.end - whole.begin) * width}, {1}};
  by_words.shape_ = places(axes).shape;
  for (int64_t& stride : by_words.strides_) stride *= width;
  for (Index& index : by_words.indices_) index.stride *= width;
  const Array winners = laid(empty(table_.launcher(), by_words.shape_, DType::U32), by_words.shape_, turns);
  elect(by_words.table_, by_words);
  by_words.gather(winners.view());
  return write(winners, {op_, winners, shape_, turns});
}

// The places meet in a word for each slot, and each slot then changes its element.
bool Lookup::scatter_by_tally(const Operand& values, Combine combine) const {
  // Sorting costs less than three atomic steps for each element, once an index serves this many.
  constexpr int64_t kWideSlice = 16;
  const bool sums_floats = combine == Combine::Add && is_float(table_.type());
  const Slots dense = slots(kAllAxes);
  if (combine == Combine::Multiply || is_complex(table_.type()) ||
      table_.count_along(~strided_axes(table_.strides)) > 1 ||
      product(dense.shape) > std::max(kFreeSlots, 2 * product(shape_)) ||
      (sums_floats && product(without_axes(shape_, deciding_axes())) >= kWideSlice))
    return false;
  const auto zeroed = [&](DType dtype) {
    return laid(zeros(table_.launcher(), dense.shape, dtype), dense.shape, dense.strides);
  };
  const Array words = zeroed(DType::U32);
  Domain each = places(), slot(table_.launcher(), dense.shape);
  const auto tally = [combine, tallies = each.output_table(words), x = each.add(values),
                      locator = Locator(each, dense.lookup)] {
    locator.visit([&](Value i) {
      const Value word = to_tally(combine, x);
      if (combine == Combine::Add && !is_float(x.type())) return tallies.add(i, word);
      when(tallies.load(i) < word, [&] { tallies.raise(i, word); });
    });
  };
  each.map({}, contended(tally, crowd()));
  const OutputTable table = slot.output_table(table_);
  const Input offset = slot.position(dense.table_strides), word = slot.element(words);
  if (!sums_floats) {
    slot.map({}, [=] {
      when(word != 0, [&] {
        table.store(offset, combined(combine, table.load(offset), from_tally(combine, word, table.type())));
      });
    });
    return true;
  }
  const Array sums = zeroed(DType::I64);
  Domain term = places();
  const auto add = [totals = term.output_table(sums), peaks = term.table(words), x = term.add(values),
                    spare = term.word(spare_bits(crowd())), locator = Locator(term, dense.lookup)] {
    locator.visit([&](Value i) { totals.add(i, to_fixed_point(x, peaks.load(i), spare)); });
  };
  term.map({}, contended(add, 2 * crowd()));
  slot.map({}, [=, sum = slot.element(sums), spare = slot.word(spare_bits(crowd()))] {
    when(word != 0 || sum != 0,
         [&] { table.store(offset, table.load(offset) + from_fixed_point(sum, word, spare)); });
  });
  return true;
}

// Sorts each row of places that can meet by their offsets, so that one thread makes all changes to an
// element, in the CPU's order. An index that serves a whole slice is sorted once.
void Lookup::scatter_in_order(const Operand& values, Combine combine) const {
  const AxisSet axes = deciding_axes(), meeting = meeting_axes();
  Domain deciding = places(axes);
  const int64_t count = product(deciding.shape), length = crowd();
  Dims listed = strides_over(shape_, meeting);
  const Dims rows = strides_over(shape_, axes & ~meeting);
  for (size_t axis = 0; axis < listed.size(); ++axis) listed[axis] += rows[axis] * length;
  const Array offsets = empty(deciding.launcher, {count / length, length}, DType::I32),
              sources = empty_like(offsets);
  Dims source_strides = values.is_walked() ? values.view.strides : Dims(shape_.size(), 0);
  deciding.map({laid(offsets, deciding.shape, listed), laid(sources, deciding.shape, listed)},
               [source = deciding.position(source_strides), locator = Locator(deciding, *this)] {
                 return Values{locator.find(u32(kNowhere)), source};
               });

  // For each place of a sorted row: where its value lies, and the end of the run that it starts, or 0.
  const Sorted sorted = sort(offsets);
  const Array sorted_sources = empty_like(sources), &ends = offsets;
  Domain entry(ends);
  const auto find_run = [keys = entry.table(sorted.values), from = entry.table(sources),
                         row = entry.row_start(ends), place = entry.coordinate(1), size = entry.word(length),
                         order = entry.element(sorted.indices)] {
    const Value i = row + place, offset = keys.load(i);
    const auto is_equal = [&](Value other) { return keys.load(other) == offset; };
    const Value starts = bitcast(offset, Type::U32) != kNowhere && (place == 0 || !is_equal(max(i, 1) - 1));
    return Values{from.load(row + bitcast(order, Type::U32)),
                  partition_point(select(starts, i + 1, 0), select(starts, row + size, 0), is_equal)};
  };
  entry.map({sorted_sources, ends}, Function::looping(find_run, kSearchTrips));

  // The list takes the place of one of its axes, so that neighbouring threads still touch neighbours.
  const auto axis = static_cast<int64_t>(std::bit_width(meeting)) - 1;
  Domain each = places(~axes);
  each.shape[axis] = count;
  source_strides[axis] = 0;
  const SortedValues items = {combine,
                              table_.type(),
                              values.is_walked() ? Input() : each.add(values),
                              values.is_walked() ? each.operands.table(values.view) : Table(),
                              each.position(source_strides),
                              each.table(sorted.values),
                              each.table(sorted_sources)};
  const Pieces pieces(
      each, items,
      {axis, count, combine == Combine::Assign ? 1 : length, ceil_div(size_of(table_.type()), 4)});
  const auto fold_run = [items, pieces, table = each.output_table(table_), base = each.position(strides_),
                         begin = each.coordinate(axis),
                         last = each.add(ends.reshape({count}).along(shape_.size(), axis))] {
    const Value end = bitcast(last, Type::U32);
    when(end != 0, [&] {
      const Value offset = base + bitcast(items.offsets.load(begin), Type::U32);
      table.store(offset, items.combine == Combine::Assign
                              ? items.item(end - 1)[0]
                              : pieces.fold(items, {table.load(offset)}, begin, end)[0]);
    });
  };
  each.map({}, Function::looping(fold_run, 3));
}

}  // namespace anygpu::ops
