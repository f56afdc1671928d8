#pragma once

#include "kernels/loads.h"
#include "ops/array.h"

// A function of scalars that a front end has traced, and that a kernel evaluates as PyTorch would.
namespace anygpu::ops {

// Each line of the text is a name, the dtype of its value, and numbers. Those count lines from 0, unless they
// pick an argument, a number or a table:
//
//   argument int64 3      the fourth argument
//   number int64 0        numbers[0]
//   sub int64 0 1         also "cast", and the other operations of scalar_program.cpp
//   load float32 0 2      tables[0] at that index; a negative one counts from the end
//   output mask 3         names some lines for the caller, and has no dtype
//
// Numbers, sizes and strides are launch parameters.
struct ProgramSource {
  std::string_view text;
  std::vector<Number> numbers;
  std::vector<Array> tables;
};

class ScalarProgram {
 public:
  using Lines = SmallVector<uint32_t, 4>;

  // Integer argument i is below `limits[i]`. With `is_rough`, what follows from a float argument need only be
  // good for a result of 16 bits.
  ScalarProgram(const ProgramSource& source, const Dims& limits, bool is_rough, Operands& operands);

  std::vector<Lines> outputs(std::string_view name) const;
  size_t table_of(uint32_t load) const { return steps_.at(load).choice; }
  // Whether an index might be out of range, or an integer be divided by zero.
  bool may_fail() const;
  void identify(Signature& signature) const;

  // One evaluation, inside a function. It computes only the lines that it is asked for.
  class Run {
   public:
    Run(const ScalarProgram& program, Values arguments);

    Value value(uint32_t line);
    // A load's indices, as words that are in range.
    Values indices(uint32_t load);
    Value has_failed() const { return has_failed_; }

   private:
    Value compute(uint32_t line);
    Value operate(uint32_t line);

    const ScalarProgram& program_;
    Values arguments_;
    std::vector<std::optional<Value>> values_;
    Value has_failed_;
  };

  struct Range {
    double lowest, highest;
  };
  struct Operation;

 private:
  enum class Kind : uint8_t { Argument, Number, Load, Cast, Operation, Output };

  // A line that another uses, and what the kernel must look out for in it.
  struct Source {
    uint32_t line;
    Input size, stride;  // of the axis that it indexes
    bool may_be_negative = false, may_fail = false;
  };

  struct Step {
    // GPUs are slow at 64 bits, and indices seldom need them.
    bool is_narrow() const {
      return dtype == DType::I64 && range.lowest >= -INT32_MAX && range.highest <= INT32_MAX;
    }
    Type type() const { return is_narrow() ? Type::I32 : value_type(dtype); }

    Kind kind = Kind::Operation;
    DType dtype = DType::Bool;
    std::string_view output;
    const Operation* operation = nullptr;
    uint32_t choice = 0;
    SmallVector<Source, 4> sources;
    Range range = {};
    bool is_rough = false;
    Handle operand;
  };

  Step parse(std::string_view line) const;
  void bind_load(Step& step, const Array& table, Operands& operands) const;
  void analyse(Step& step) const;

  std::string_view text_;
  std::vector<Step> steps_;
};

}  // namespace anygpu::ops
