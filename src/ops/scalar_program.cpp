#include "ops/scalar_program.h"

#include <charconv>

#include "math/rough.h"
#include "math/special.h"
#include "ops/formulas.h"

namespace anygpu::ops {

struct ScalarProgram::Operation {
  std::string_view name;
  size_t arity;
  Function function;
  Range (*range)(std::span<const Range>) = nullptr;  // of an integer result, before it wraps
  Value (*rough)(Value) = nullptr;
  bool divides = false;
};

namespace {

using Range = ScalarProgram::Range;
using Ranges = std::span<const Range>;
using Operation = ScalarProgram::Operation;

constexpr Range kAnyNumber = {-INFINITY, INFINITY};

double magnitude_of(Range x) { return std::max(-x.lowest, x.highest); }
Range range_of_sum(Ranges x) { return {x[0].lowest + x[1].lowest, x[0].highest + x[1].highest}; }
Range range_of_difference(Ranges x) { return {x[0].lowest - x[1].highest, x[0].highest - x[1].lowest}; }
Range range_of_negation(Ranges x) { return {-x[0].highest, -x[0].lowest}; }
Range range_of_magnitude(Ranges x) { return {0, magnitude_of(x[0])}; }

Range range_of_product(Ranges x) {
  const auto [lowest, highest] = std::minmax({x[0].lowest * x[1].lowest, x[0].lowest * x[1].highest,
                                              x[0].highest * x[1].lowest, x[0].highest * x[1].highest});
  return {lowest, highest};
}

Range range_of_minimum(Ranges x) {
  return {std::min(x[0].lowest, x[1].lowest), std::min(x[0].highest, x[1].highest)};
}
Range range_of_maximum(Ranges x) {
  return {std::max(x[0].lowest, x[1].lowest), std::max(x[0].highest, x[1].highest)};
}
Range range_of_choice(Ranges x) {
  return {std::min(x[1].lowest, x[2].lowest), std::max(x[1].highest, x[2].highest)};
}

Range range_of_quotient(Ranges x) {
  if (x[0].lowest >= 0 && x[1].lowest > 0 && x[0].highest <= INT32_MAX)
    return {0, std::floor(x[0].highest / x[1].lowest)};
  return {-magnitude_of(x[0]), magnitude_of(x[0])};
}

Range range_of_remainder(Ranges x) {
  return x[1].lowest > 0 ? Range{0, x[1].highest - 1} : Range{-magnitude_of(x[1]), magnitude_of(x[1])};
}

// The names are ATen's.
const Operation& operation_named(std::string_view name) {
  static const std::vector<Operation> kOperations = {
      {"add", 2, add, range_of_sum},
      {"sub", 2, sub, range_of_difference},
      {"mul", 2, mul, range_of_product},
      {"neg", 1, neg, range_of_negation},
      {"abs", 1, math::abs, range_of_magnitude},
      {"minimum", 2, math::minimum, range_of_minimum},
      {"maximum", 2, math::maximum, range_of_maximum},
      {"where", 3, lang::select, range_of_choice},
      {.name = "floor_divide",
       .arity = 2,
       .function = floor_divide,
       .range = range_of_quotient,
       .divides = true},
      {.name = "trunc_divide",
       .arity = 2,
       .function = trunc_divide,
       .range = range_of_quotient,
       .divides = true},
      {.name = "remainder",
       .arity = 2,
       .function = math::remainder,
       .range = range_of_remainder,
       .divides = true},
      {.name = "fmod", .arity = 2, .function = math::fmod, .divides = true},
      {.name = "exp", .arity = 1, .function = math::exp, .rough = rough::exp},
      {.name = "sigmoid", .arity = 1, .function = math::sigmoid, .rough = rough::sigmoid},
      {.name = "tanh", .arity = 1, .function = math::tanh, .rough = rough::tanh},
      {"div", 2, math::divide},
      {"pow", 2, math::pow},
      {"eq", 2, math::equal},
      {"ne", 2, not_equal},
      {"lt", 2, math::less},
      {"le", 2, math::less_equal},
      {"gt", 2, ops::greater},
      {"ge", 2, ops::greater_equal},
      {"bitwise_and", 2, bitwise_and},
      {"bitwise_or", 2, bitwise_or},
      {"bitwise_xor", 2, bitwise_xor},
      {"bitwise_not", 1, bitwise_not},
      {"bitwise_left_shift", 2, math::shift_left},
      {"bitwise_right_shift", 2, math::shift_right},
      {"sign", 1, math::sign},
      {"floor", 1, math::floor},
      {"ceil", 1, math::ceil},
      {"trunc", 1, math::trunc},
      {"round", 1, math::round},
      {"reciprocal", 1, math::reciprocal},
      {"sqrt", 1, math::sqrt},
      {"rsqrt", 1, math::rsqrt},
      {"exp2", 1, math::exp2},
      {"expm1", 1, math::expm1},
      {"log", 1, math::log},
      {"log2", 1, math::log2},
      {"log10", 1, math::log10},
      {"log1p", 1, math::log1p},
      {"sin", 1, math::sin},
      {"cos", 1, math::cos},
      {"atan", 1, math::atan},
      {"erf", 1, math::erf},
  };
  const auto found = std::ranges::find(kOperations, name, &Operation::name);
  if (found == kOperations.end()) throw Unsupported("there is no kernel code for " + std::string(name));
  return *found;
}

DType dtype_named(std::string_view name) {
  using enum DType;
  constexpr std::array<std::pair<std::string_view, DType>, 10> kNames = {{{"bool", Bool},
                                                                          {"uint8", U8},
                                                                          {"int8", I8},
                                                                          {"int16", I16},
                                                                          {"int32", I32},
                                                                          {"int64", I64},
                                                                          {"float16", F16},
                                                                          {"bfloat16", BF16},
                                                                          {"float32", F32},
                                                                          {"float64", F64}}};
  for (const auto& [known, dtype] : kNames) {
    if (known == name) return dtype;
  }
  throw Unsupported("there is no kernel code for " + std::string(name));
}

Range range_of(DType dtype) {
  if (dtype == DType::Bool) return {0, 1};
  if (dtype == DType::U8) return {0, UINT8_MAX};
  if (!is_integer(value_type(dtype))) return kAnyNumber;
  const double half = std::ldexp(1, static_cast<int>(8 * size_of(dtype)) - 1);
  return {-half, half - 1};
}

// Beyond 2^53 a double is not exact, and a difference of two such bounds could be far off.
Range wrapped_to(DType dtype, Range range) {
  const Range all = range_of(dtype);
  const bool fits =
      range.lowest >= all.lowest && range.highest <= all.highest && magnitude_of(range) < 0x1p53;
  return fits && is_integer(value_type(dtype)) ? range : all;
}

// Removes the start of `text`, up to and with the separator.
std::string_view take_until(char separator, std::string_view& text) {
  const std::string_view start = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(start.size() + 1, text.size()));
  return start;
}

void expect_well_formed(bool condition) {
  if (!condition) throw std::invalid_argument("a traced function's program is malformed");
}

uint32_t take_number(std::string_view& text) {
  const std::string_view word = take_until(' ', text);
  uint32_t number = 0;
  expect_well_formed(std::from_chars(word.data(), word.data() + word.size(), number).ec == std::errc());
  return number;
}

}  // namespace

ScalarProgram::ScalarProgram(const ProgramSource& source, const Dims& limits, bool is_rough,
                             Operands& operands)
    : text_(source.text) {
  std::vector<Handle> tables(source.tables.size());
  for (std::string_view rest = text_; !rest.empty();) {
    Step step = parse(take_until('\n', rest));
    if (step.kind == Kind::Argument) {
      expect_well_formed(step.choice < limits.size());
      step.range = wrapped_to(step.dtype, {0, static_cast<double>(limits[step.choice] - 1)});
      step.is_rough = is_rough && step.dtype == DType::F32;
    } else if (step.kind == Kind::Number) {
      const Number& number = source.numbers.at(step.choice);
      step.range = wrapped_to(step.dtype, {number.value.real(), number.value.real()});
      step.operand = operands.add(number.as(storage_type(step.type())));
    } else if (step.kind == Kind::Load) {
      const Array& table = source.tables.at(step.choice);
      if (!tables[step.choice].exists()) tables[step.choice] = operands.table(table.view());
      step.operand = tables[step.choice];
      bind_load(step, table, operands);
    } else {
      analyse(step);
    }
    steps_.push_back(std::move(step));
  }
}

ScalarProgram::Step ScalarProgram::parse(std::string_view line) const {
  const std::string_view name = take_until(' ', line), second = take_until(' ', line);
  Step step;
  step.kind = name == "argument" ? Kind::Argument
              : name == "number" ? Kind::Number
              : name == "load"   ? Kind::Load
              : name == "cast"   ? Kind::Cast
              : name == "output" ? Kind::Output
                                 : Kind::Operation;
  step.kind == Kind::Output ? void(step.output = second) : void(step.dtype = dtype_named(second));
  if (step.kind <= Kind::Load) step.choice = take_number(line);
  while (!line.empty()) {
    const uint32_t used = step.sources.push_back({.line = take_number(line)}).line;
    expect_well_formed(used < steps_.size() && steps_[used].kind != Kind::Output);
  }
  if (step.kind == Kind::Operation) step.operation = &operation_named(name);
  if (step.kind >= Kind::Cast) expect_well_formed(!step.sources.empty());
  if (step.operation != nullptr) expect_well_formed(step.sources.size() == step.operation->arity);
  return step;
}

void ScalarProgram::bind_load(Step& step, const Array& table, Operands& operands) const {
  expect_well_formed(table.dtype == step.dtype && table.shape.size() == step.sources.size() &&
                     table.count() > 0);
  step.range = range_of(step.dtype);
  for (size_t axis = 0; axis < step.sources.size(); ++axis) {
    Source& index = step.sources[axis];
    const Range range = steps_[index.line].range;
    const auto size = static_cast<double>(table.shape[axis]);
    expect_well_formed(is_integer(steps_[index.line].type()));
    expect(size <= INT32_MAX, "a captured tensor is too long");
    index.may_be_negative = range.lowest < 0;
    index.may_fail = range.lowest < -size || range.highest >= size;
    index.stride = operands.add(Operand::word(table.strides[axis]));
    if (index.may_be_negative || index.may_fail) index.size = operands.add(Operand::word(table.shape[axis]));
  }
}

void ScalarProgram::analyse(Step& step) const {
  SmallVector<Range, 4> ranges;
  for (const Source& source : step.sources) {
    ranges.push_back(steps_[source.line].range);
    step.is_rough |= steps_[source.line].is_rough;
  }
  const Operation* operation = step.operation;
  const bool is_whole = is_integer(value_type(step.dtype));
  step.range = wrapped_to(step.dtype, step.kind == Kind::Cast ? ranges[0]
                                      : is_whole && operation != nullptr && operation->range != nullptr
                                          ? operation->range({ranges.data(), ranges.size()})
                                          : kAnyNumber);
  if (is_whole && operation != nullptr && operation->divides)
    step.sources[1].may_fail = ranges[1].lowest <= 0 && ranges[1].highest >= 0;
}

std::vector<ScalarProgram::Lines> ScalarProgram::outputs(std::string_view name) const {
  std::vector<Lines> all;
  for (const Step& step : steps_) {
    if (step.output != name) continue;
    Lines& lines = all.emplace_back();
    for (const Source& source : step.sources) lines.push_back(source.line);
  }
  return all;
}

bool ScalarProgram::may_fail() const {
  return std::ranges::any_of(
      steps_, [](const Step& step) { return std::ranges::any_of(step.sources, &Source::may_fail); });
}

void ScalarProgram::identify(Signature& signature) const {
  signature.add(text_.size());
  signature.add_bytes(text_.data(), text_.size());
  for (const Step& step : steps_) {
    signature.add(std::array<uint8_t, 3>{step.is_narrow(), step.is_rough, step.operand.number});
    for (const Source& source : step.sources)
      signature.add(std::array<uint8_t, 4>{source.size.number, source.stride.number, source.may_be_negative,
                                           source.may_fail});
  }
}

ScalarProgram::Run::Run(const ScalarProgram& program, Values arguments)
    : program_(program),
      arguments_(std::move(arguments)),
      values_(program.steps_.size()),
      has_failed_(constant(Type::Bool, 0)) {}

Value ScalarProgram::Run::value(uint32_t line) {
  if (const std::optional<Value>& known = values_.at(line)) return *known;
  const Step& step = program_.steps_[line];
  const Value x = math::cast(compute(line), step.type());
  return values_[line].emplace(step.is_narrow() || step.kind == Kind::Load ? x : round_to(step.dtype, x));
}

Values ScalarProgram::Run::indices(uint32_t load) {
  Values all;
  for (const Source& source : program_.steps_.at(load).sources) {
    Value index = value(source.line);
    if (source.may_be_negative) index = select(index < 0, index + convert(source.size, index.type()), index);
    if (source.may_fail) {
      const Value is_outside = index < 0 || index >= convert(source.size, index.type());
      has_failed_ = has_failed_ || is_outside;
      index = select(is_outside, 0, index);
    }
    all.push_back(convert(index, Type::U32));
  }
  return all;
}

Value ScalarProgram::Run::compute(uint32_t line) {
  const Step& step = program_.steps_[line];
  if (step.kind == Kind::Argument) return arguments_.at(step.choice);
  if (step.kind == Kind::Number) return Input{step.operand};
  if (step.kind == Kind::Operation) return operate(line);
  if (step.kind == Kind::Load) {
    Value offset = u32(0);
    for (size_t axis = 0; const Value index : indices(line))
      offset = offset + index * step.sources[axis++].stride;
    return Stored{{step.operand}}[offset];
  }
  const Value x = value(step.sources[0].line);
  return step.is_narrow() ? x : math::cast(x, step.dtype);
}

Value ScalarProgram::Run::operate(uint32_t line) {
  const Step& step = program_.steps_[line];
  const Operation& operation = *step.operation;
  Values operands;
  bool is_wide = step.type() == Type::I64;
  for (const Source& source : step.sources)
    is_wide |= operands.emplace_back(value(source.line)).type() == Type::I64;
  for (Value& x : operands) x = is_wide && x.type() == Type::I32 ? convert(x, Type::I64) : x;
  if (step.sources.back().may_fail) {
    has_failed_ = has_failed_ || operands[1] == 0;
    operands[1] = select(operands[1] == 0, 1, operands[1]);
  }
  if (step.is_rough && operation.rough != nullptr && step.type() == Type::F32)
    return operation.rough(operands[0]);
  return operation.function.call({.handed = operands})[0];
}

}  // namespace anygpu::ops
