#pragma once

#include "ops/array.h"

namespace anygpu::ops {

using Arrays = std::initializer_list<Array>;

// The places of a shape, and the operands laid over them. Each method that adds an operand returns a handle
// for a Function to capture:
//
//   Domain each(out);
//   each.map({out}, [x = each.element(input), gain = each.element(weight)] { return x * gain; });
class Domain {
 public:
  Domain(Launcher& launcher, Dims shape) : launcher(launcher), shape(std::move(shape)) {}
  explicit Domain(const Array& shaped) : Domain(shaped.launcher(), shaped.shape) {}

  Input add(Operand operand) { return operands.add(std::move(operand)); }
  // These broadcast.
  Input element(const Array& array) { return element(array, array.dtype); }
  Input element(const Array& array, DType as) { return add(held(array).element(shape.size(), as)); }
  // These are the same everywhere, and may change from launch to launch without a new kernel.
  Input number(Number value, DType dtype) { return add(value.as(dtype)); }
  Input word(int64_t value) { return add(Operand::word(value)); }
  Input flag(bool value) { return number(value, DType::Bool); }
  // These are words that follow from the place.
  Input position(Dims strides, int64_t offset = 0);
  Input coordinate(size_t axis, int64_t offset = 0);
  Input flat_position() { return position(row_major_strides(shape)); }
  // The offset in an array whose first `axes` are this shape's, or all but its last.
  Input leading_offset(const Array& array, size_t axes);
  Input row_start(const Array& rows) { return leading_offset(rows, rows.rank() - 1); }

  Table table(const Array& array) { return operands.table(held(array).view()); }
  OutputTable output_table(const Array& array) { return operands.output_table(held(array).view()); }
  // See Launcher::fault.
  Check check(const std::string& message, bool is_index = false) {
    return operands.check(launcher.fault(message, is_index));
  }

  Expression with(const Function& function) const { return {function, operands}; }
  // The outputs have this shape. Those that do not exist are left out.
  void map(Arrays outputs, const Function& function) const;
  // The outputs have the axes that are left, or ones in place of the others.
  void reduce(AxisSet axes, Arrays outputs, const Function& function, Reducer reducer,
              const Expression& finish = {}) const;

  Launcher& launcher;
  Dims shape;
  Operands operands;

 private:
  const Array& held(const Array& array);

  SmallVector<std::shared_ptr<Storage>, 2> temporaries_;
};

// Folds along `axes`, each of which may use the results of those before it, and then a map that uses all.
class Rows : public Domain {
 public:
  Rows(const Array& shaped, AxisSet axes) : Domain(shaped), program_{.shape = shape, .axes = axes} {}

  // `finish` is handed the reducer's results, and makes `count` of its own. It cannot use elements.
  template <size_t count>
  std::array<Input, count> fold(const Function& term, Reducer reducer, const Function& finish = {}) {
    program_.stages.push_back({term, reducer, finish, count});
    std::array<Input, count> results;
    for (Input& result : results) result = results_.push_back(add({}));
    return results;
  }
  // Stores a result for each row, if `out` exists.
  void keep(Input result, const Array& out);
  // The results in `unread` then take none of the map's buffers.
  void run(Arrays outputs = {}, const Function& function = {}, std::initializer_list<Input> unread = {});

 private:
  size_t index_of(Input result) const;

  RowProgram program_;
  SmallVector<Input, 6> results_;
};

}  // namespace anygpu::ops
