#include "torch/ops/lookup.h"

#include <ATen/Context.h>
#include <ATen/ops/empty_like.h>

#include "kernels/map.h"
#include "kernels/reduce.h"
#include "math/bits.h"
#include "math/cast.h"
#include "torch/ops/sorting.h"

namespace anygpu::backend {
namespace {

using Combine = Lookup::Combine;

constexpr uint32_t kNowhere = UINT32_MAX;

// Takes the operands that Lookup::located gives, and calls `access` with the offset if it is in range.
void locate_checked(Arguments& arguments, const std::function<void(Value)>& access) {
  Value offset = arguments.next(), valid = constant(Type::Bool, 1);
  for (int count = arguments.next().option; count > 0; --count) {
    const Value written = convert(arguments.next(), Type::I64), size = convert(arguments.next(), Type::I64),
                stride = arguments.next();
    const Value index = arguments.next().option != 0 ? select(written < 0, written + size, written) : written;
    const Value inside = index >= 0 && index < size;
    arguments.next().fail_if(!inside, written, low(size));
    valid = valid && inside;
    offset = offset + low(index) * stride;
  }
  when(valid, [&] { access(offset); });
}

Value offset_or_nowhere(Arguments& arguments) {
  Variable found(u32(kNowhere));
  locate_checked(arguments, [&](Value offset) { found = offset; });
  return found;
}

Value gather_one(Arguments& arguments) {
  const Table& table = arguments.next().table;
  Variable found(constant(table.type(), 0));
  locate_checked(arguments, [&](Value offset) { found = table.load(offset); });
  return found;
}

Value combined(Combine combine, Value old, Value x) {
  switch (combine) {
    case Combine::Assign: return x;
    case Combine::Add: return old + x;
    case Combine::Multiply: return old * x;
    default: return combine == Combine::Max ? math::maximum(old, x) : math::minimum(old, x);
  }
}

void scatter_one(Arguments& arguments) {
  const Table& table = arguments.next().table;
  const Value x = arguments.next();
  const auto combine = static_cast<Combine>(arguments.next().option);
  const bool alone = arguments.next().option != 0;
  locate_checked(arguments, [&](Value offset) {
    if (alone) return table.store(offset, combined(combine, table.load(offset), x));
    if (combine == Combine::Add) return table.add(offset, x);
    table.update(offset, [&](Value old) { return combined(combine, old, x); });
  });
}

// The first of a run of sorted, equal offsets folds the whole run.
void fold_run(const Argument& table, Value base, const Argument& values, Value values_base,
              const Argument& offsets, const Argument& sources, Value place, Value count,
              const Argument& combine) {
  const auto offset_at = [&](Value i) { return bitcast(offsets.table.load(min(i, count - 1)), Type::U32); };
  const Value offset = offset_at(place);
  when(offset != kNowhere && (place == 0 || offset_at(place - 1) != offset), [&] {
    Variable total(table.table.load(base + offset)), i(place);
    loop_while(
        [&] { return i < count && offset_at(i) == offset; },
        [&] {
          const Value x = values.value.is_literal()
                              ? values.table.load(values_base + bitcast(sources.table.load(i), Type::U32))
                              : values.value;
          total = combined(static_cast<Combine>(combine.option), total, math::cast(x, table.table.type()));
          i = i + 1;
        });
    table.table.store(base + offset, total);
  });
}

AxisSet strided_axes(const Dims& strides) {
  AxisSet axes = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis) axes |= AxisSet{strides[axis] != 0} << axis;
  return axes;
}

// Row-major strides over `axes`, and zero along the others.
Dims strides_over(const Dims& shape, AxisSet axes) {
  Dims strides = row_major_strides(without_axes(shape, ~axes));
  for (size_t axis = 0; axis < shape.size(); ++axis) strides[axis] *= static_cast<int64_t>(axes >> axis & 1);
  return strides;
}

}  // namespace

Lookup::Lookup(const char* op, Tensor table, Dims shape, Dims strides)
    : op_(op), table_(std::move(table)), shape_(std::move(shape)), strides_(std::move(strides)) {}

Lookup::Lookup(const char* op, const Tensor& table, int64_t dim, const Tensor& shaped, const Operand& index)
    : Lookup(op, table, to_dims(shaped.sizes()), strides_without(table, dim)) {
  by(index, dim, table.size(dim), table.stride(dim));
}

Lookup& Lookup::by(const Operand& index, int64_t dim, int64_t size, int64_t stride, bool wraps) {
  const std::string op = op_;
  // The CPU raises RuntimeError for these, and IndexError for the others.
  const bool is_index = op != "gather" && !op.starts_with("scatter") && !op.starts_with("max_unpool");
  const std::string message =
      op + ": index {index} is out of bounds for dimension " + std::to_string(dim) + " with size {size}";
  indices_.push_back({index, queue_of(table_).fault(message, is_index), size, stride, wraps});
  return *this;
}

Operands Lookup::located() const {
  Operands all = {Operand::position(strides_), Operand::option(indices_.size())};
  for (const auto& [index, fault, size, stride, wraps] : indices_)
    all = std::move(all) +
          Operands{index, Operand::word(size), Operand::word(stride), Operand::option(wraps ? 1 : 0), fault};
  return all;
}

Operands Lookup::located_densely(AxisSet axes, int64_t& slots) const {
  Lookup dense = *this;
  const AxisSet moving = axes & strided_axes(strides_);
  dense.strides_ = strides_over(shape_, moving);
  slots = product(without_axes(shape_, ~moving));
  for (Index& index : dense.indices_) index.stride = std::exchange(slots, slots * index.size);
  return dense.located();
}

void Lookup::gather(const View& output) const {
  map(queue_of(table_), shape_, {output}, {gather_one, Operands{table(table_)} + located()});
}

void Lookup::scatter(const Operand& values, Combine combine) const {
  if (product(shape_) == 0) return;
  // Places can meet only along axes where the table stands still.
  AxisSet meeting = 0, deciding = 0;
  for (size_t axis = 0; axis < shape_.size(); ++axis)
    meeting |= AxisSet{strides_[axis] == 0 && shape_[axis] > 1} << axis;
  for (const Index& index : indices_) deciding |= meeting | strided_axes(index.operand.view.strides);
  const bool alone =
      meeting == 0 || (combine == Combine::Assign && (strided_axes(values.view.strides) & meeting) == 0);
  const ScalarType dtype = table_.scalar_type();
  const bool in_any_order = !at::globalContext().deterministicAlgorithms() &&
                            (dtype == at::kFloat || (dtype == at::kComplexFloat && combine == Combine::Add));
  const bool exact = at::isIntegralType(dtype, true) && (table_.itemsize() <= 4 || combine == Combine::Add);
  if (alone || (combine != Combine::Assign && (in_any_order || exact))) {
    const Operands first = {output_table(table_), values, Operand::option(static_cast<int>(combine)),
                            Operand::option(alone ? 1 : 0)};
    return map(queue_of(table_), shape_, {}, {scatter_one, first + located()});
  }
  if (combine != Combine::Assign || !assign_last(values, deciding))
    scatter_in_order(values, combine, deciding);
}

// Each slot finds the latest place that wants it, and only that place writes. False if the slots are too
// many.
bool Lookup::assign_last(const Operand& values, AxisSet axes) const {
  int64_t slots = 0;
  const Operands slot = located_densely(axes, slots);
  const Dims deciding = without_axes(shape_, ~axes);
  if (slots > std::max<int64_t>(1 << 24, 8 * product(deciding))) return false;
  const Scratch winners(queue_of(table_), DType::U32, slots, {});
  const Operand turn = Operand::position(strides_over(shape_, axes));
  const auto bid = [](Arguments& arguments) {
    const Table& latest = arguments.next().table;
    const Value own = arguments.next(), first = arguments.next();
    locate_checked(arguments, [&](Value i) {
      when(first, [&] { latest.store(i, own); }, [&] { latest.raise(i, own); });
    });
  };
  for (const bool first : {true, false})
    map(queue_of(table_), deciding, {},
        {bid, Operands{Operand::output_table(winners.view), turn, scalar(first, at::kBool)} + slot});
  const auto write = [](Arguments& arguments) {
    const Table &table = arguments.next().table, &latest = arguments.next().table;
    const Value x = arguments.next(), own = arguments.next(), offset = offset_or_nowhere(arguments);
    locate_checked(arguments, [&](Value i) { when(latest.load(i) == own, [&] { table.store(offset, x); }); });
  };
  map(queue_of(table_), shape_, {},
      {write, Operands{output_table(table_), Operand::table(winners.view), values, turn} + located() + slot});
  return true;
}

// Sorts the places along `axes` by their offsets, so that one thread makes all changes to an element, in the
// CPU's order.
void Lookup::scatter_in_order(const Operand& values, Combine combine, AxisSet axes) const {
  const Dims deciding = without_axes(shape_, ~axes);
  const int64_t count = product(deciding);
  const Tensor offsets = empty({count}, table_.options().dtype(at::kInt)), sources = at::empty_like(offsets);
  Dims source_strides = values.is_walked() ? values.view.strides : Dims(shape_.size(), 0);
  Views lists = {output_of(offsets), output_of(sources)};
  for (View& list : lists) list.strides = strides_over(shape_, axes);
  const auto list = [](Arguments& arguments) {
    const Value source = arguments.next();
    return Values{offset_or_nowhere(arguments), source};
  };
  map(queue_of(table_), deciding, lists, {list, Operands{Operand::position(source_strides)} + located()});
  const auto [sorted, order] = sort_rows(offsets);
  const Tensor sorted_sources = sources.index_select(0, order);

  Dims shape = without_axes(shape_, axes), strides = strides_;
  shape.push_back(count);
  strides.push_back(0);
  source_strides.push_back(0);
  map(queue_of(table_), shape, {},
      {fold_run,
       {output_table(table_), Operand::position(strides),
        values.is_walked() ? Operand::table(values.view) : values, Operand::position(source_strides),
        table(sorted), table(sorted_sources), coordinate(shape.size(), shape.size() - 1),
        Operand::word(count), Operand::option(static_cast<int>(combine))}});
}

Operand along_axis(const Tensor& vector, size_t rank, size_t axis) {
  View view = view_of(vector);
  view.strides = Dims(rank, 0);
  if (rank > 0 && vector.dim() > 0) view.strides[axis] = vector.stride(0);
  return Operand::element(view);
}

Dims strides_without(const Tensor& tensor, int64_t axis) {
  Dims strides = to_dims(tensor.strides());
  if (!strides.empty()) strides[axis] = 0;
  return strides;
}

}  // namespace anygpu::backend
