#include "triton/arithmetic.h"

#include "lang/trace.h"
#include "math/elementary.h"

namespace anygpu::triton {
namespace {

using Binary = Value (*)(Value, Value);

bool is_narrow_float(DType dtype) { return is_floating(dtype) && size_of(dtype) < 4; }
uint32_t low_mask(DType dtype) { return dtype == DType::Bool ? 1 : (1U << 8 * size_of(dtype)) - 1; }

// Otherwise a compiler may assume that there is no NaN and no infinity.
bool has_quick_floats(Value x) {
  return x.type() == Type::F32 && (target().floats.keeps_specials & 32) != 0 &&
         !target().tuning.through_metal;
}

Value is_less(Value a, Value b) { return has_quick_floats(a) ? a < b : math::less(a, b); }
Value is_no_number(Value x) {
  return has_quick_floats(x) ? !(x <= std::numeric_limits<double>::infinity()) : math::is_nan(x);
}

// Each step of bfloat16 arithmetic is rounded, which would cost more than its memory does. Half a unit is
// added as a float, which leaves a NaN one. Subnormals are cut off, where the step has not flushed them.
Value round_result(DType dtype, Value x) {
  if (dtype != DType::BF16 || !has_quick_floats(x) || !target().has(kFma) || target().has(kBfloat16))
    return to_register(dtype, x);
  const Value power = bitcast(bitcast(x, Type::U32) & 0xff800000U, Type::F32);
  const Value raised = bitcast(fma(power, 0x1p-8, x), Type::U32), is_tie = (raised & 0xffff) == 0;
  return (raised & select(is_tie, u32(0xfffe0000U), 0xffff0000U)) >> 16;
}

Value shifted_out(Value x, Value count, Value shifted) {
  return select(bitcast(count, unsigned_type(count.type())) < 8 * size_of(x.type()), shifted, 0);
}

// Their operands are numbers with a sign.
const std::map<std::string_view, Binary> kSignedOperations = {
    {"arith.addi", operator+ },
     {"arith.subi", operator- },
      {"arith.muli", operator* },
       {"arith.divsi", operator/ },
        {"arith.remsi", operator% }, {"arith.minsi", min}, {"arith.maxsi", max},
         {"arith.shli", [](Value x, Value count) { return shifted_out(x, count, x << count); }},
         {"arith.shrsi", math::shift_right},
         {"arith.addf", operator+ },
          {"arith.subf", operator- },
           {
               "arith.mulf",
               operator* },
               {"arith.divf", quick_divide},
               {"arith.remf", math::fmod},
               {"arith.minimumf", math::minimum},
               {"arith.maximumf", math::maximum},
               {"arith.minnumf", min_number},
               {"arith.maxnumf", max_number},
               {"tt.precise_divf", math::divide},
          };

Value high_product(Value a, Value b) {
  if (!is_long(a.type())) return mul_high(a, b);
  const auto product = [](Value x, Value y) { return convert(x, Type::U64) * convert(y, Type::U64); };
  const Value first = product(high(a), low(b)) + (product(low(a), low(b)) >> 32);
  const Value second = product(low(a), high(b)) + convert(low(first), Type::U64);
  return product(high(a), high(b)) + (first >> 32) + (second >> 32);
}

const std::map<std::string_view, Binary> kUnsignedOperations = {
    {"arith.divui", operator/ },
     {
         "arith.remui",
         operator% },
         {"arith.minui", min},
         {"arith.maxui", max},
         {"arith.shrui", [](Value x, Value count) { return shifted_out(x, count, x >> count); }},
         {"tt.mulhiui", high_product},
    };

const std::map<std::string_view, Binary> kBitOperations = {
    {"arith.andi", operator& }, {"arith.ori", operator| }, {"arith.xori", operator^ } };

Value compare_numbers(std::string_view relation, Value a, Value b) {
  if (relation == "gt" || relation == "ge") std::swap(a, b);
  const bool floats = is_float(a.type());
  if (relation == "lt" || relation == "gt") return floats ? math::less(a, b) : a < b;
  if (relation == "le" || relation == "ge") return floats ? math::less_equal(a, b) : a <= b;
  const Value equal = floats ? math::equal(a, b) : a == b;
  return relation == "eq" ? equal : !equal;
}

// A predicate is a relation after a letter: signed, unsigned, ordered, or true for a NaN.
Formula comparison(const std::string& predicate, DType dtype) {
  return [=](const Values& x) {
    const std::string relation = predicate.substr(predicate.size() - 2);
    const auto operand = predicate[0] == 'u' && !is_floating(dtype) ? unsigned_in : number_in;
    const Value a = operand(dtype, x[0]), b = operand(dtype, x[1]);
    if (!is_floating(dtype)) return compare_numbers(relation, a, b);
    const Value unordered = math::is_nan(a) || math::is_nan(b);
    if (predicate == "ord" || predicate == "uno") return predicate == "ord" ? !unordered : unordered;
    const Value holds = compare_numbers(relation, a, b);
    if (predicate == "one") return holds && !unordered;
    return predicate[0] == 'u' ? holds || unordered : holds;
  };
}

// Steps back where rounding went away from zero.
Value toward_zero(DType to, Value exact) {
  const Value nearest = to_register(to, math::cast(exact, value_type(to)));
  const Value grew =
      math::less(math::abs(exact), math::abs(math::cast(number_in(to, nearest), exact.type())));
  return bitcast(bitcast(nearest, Type::U32) - convert(grew, Type::U32), nearest.type());
}

Formula conversion(const Operation& op, DType from, DType to) {
  const bool from_unsigned = op.name == "arith.extui" || op.name == "arith.uitofp";
  const bool to_unsigned = op.name == "arith.fptoui", cuts = op.attribute("rounding").starts_with("rtz");
  return [=](const Values& x) {
    const Value number = from_unsigned ? unsigned_in(from, x[0]) : number_in(from, x[0]);
    if (cuts) return toward_zero(to, number);
    const Type type = to == DType::Bool ? Type::I32 : value_type(to);
    return to_register(to, math::cast(number, to_unsigned ? unsigned_type(type) : type));
  };
}

// From numbers to a number.
Formula function_of(const Operation& op) {
  std::string_view name = op.name;
  if (const auto known = kSignedOperations.find(name); known != kSignedOperations.end())
    return [binary = known->second](const Values& x) { return binary(x[0], x[1]); };
  if (name == "arith.negf") return [](const Values& x) { return -x[0]; };
  if (name == "math.exp") return library_function("fast_exp");
  if (name == "math.exp2") return [](const Values& x) { return quick_exp2(x[0]); };
  if (name == "math.absf" || name == "math.absi") return library_function("abs");
  if (name == "tt.precise_sqrt") return library_function("sqrt");
  if (name.starts_with("math.")) return library_function(name.substr(5));
  if (name == "tt.clampf" && op.attribute("propagateNan").starts_with("all"))
    return [](const Values& x) { return math::minimum(math::maximum(x[0], x[1]), x[2]); };
  if (name == "tt.clampf") return [](const Values& x) { return min_number(max_number(x[0], x[1]), x[2]); };
  if (name != "tt.extern_elementwise") return {};
  const std::string symbol = Operation{.text = std::string(op.attribute("symbol"))}.quoted();
  if (!symbol.starts_with("__nv_")) return {};
  // The name for float32 ends in an f.
  const Formula exact = library_function(symbol.substr(5));
  return exact || !symbol.ends_with('f') ? exact : library_function(symbol.substr(5, symbol.size() - 6));
}

}  // namespace

Type register_type(const TileType& type) {
  return type.is_pointer ? Type::I64 : is_narrow_float(type.dtype) ? Type::U32 : value_type(type.dtype);
}

Value number_in(DType dtype, Value x) {
  if (dtype == DType::Bool) return -convert(x, Type::I32);
  return is_narrow_float(dtype) ? decode(dtype, {x}) : x;
}

Value unsigned_in(DType dtype, Value x) {
  const Value bits = convert(x, unsigned_type(x.type()));
  return size_of(dtype) < 4 ? bits & low_mask(dtype) : bits;
}

Value to_register(DType dtype, Value number) {
  if (is_narrow_float(dtype)) return encode(dtype, number)[0];
  if (dtype == DType::Bool) return (convert(number, Type::U32) & 1) != 0;
  return round_to(dtype, convert(number, value_type(dtype)));
}

Value from_memory(DType dtype, const Values& words) {
  return is_narrow_float(dtype) ? words[0] & low_mask(dtype) : decode(dtype, words);
}

Values to_memory(DType dtype, Value x) { return is_narrow_float(dtype) ? Values{x} : encode(dtype, x); }

Value constant_of(DType dtype, const Literal& literal) {
  if (!literal.bits && !literal.is_zero())
    return to_register(dtype, constant(value_type(dtype), literal.number));
  return from_bits(register_type({.dtype = dtype}), literal.bits.value_or(0));
}

bool is_elementwise(const Operation& op) {
  static const std::set<std::string_view> kOfTriton = {
      "tt.addptr",  "tt.bitcast",  "tt.clampf",       "tt.extern_elementwise",
      "tt.mulhiui", "tt.fp_to_fp", "tt.precise_divf", "tt.precise_sqrt"};
  return kOfTriton.contains(op.name) || op.name.starts_with("math.") ||
         (op.name.starts_with("arith.") && op.name != "arith.constant");
}

Formula formula_of(const Module& module, const Operation& op) {
  static const std::set<std::string_view> kConversions = {
      "arith.extsi",  "arith.extui",  "arith.trunci", "arith.extf",   "arith.truncf",
      "arith.sitofp", "arith.uitofp", "arith.fptosi", "arith.fptoui", "tt.fp_to_fp"};
  if (op.results.size() != 1 || op.operands.empty()) return {};
  const TileType& result = module.type_of(op);
  const DType to = result.dtype, from = module.types[op.operands[0]].dtype;
  const std::string_view name = op.name;
  if (name == "arith.select") return [](const Values& x) { return select(x[0], x[1], x[2]); };
  if (name == "tt.addptr")
    return
        [=](const Values& x) { return x[0] + (convert(x[1], Type::I64) << std::countr_zero(size_of(to))); };
  if (name.ends_with(".bitcast") && result.is_pointer) return [](const Values& x) { return x[0]; };
  if (name.ends_with(".bitcast"))
    return [=](const Values& x) { return from_memory(to, to_memory(from, x[0])); };
  if (name.starts_with("arith.cmp")) return comparison(std::string(op.keyword()), from);
  if (kConversions.contains(name)) return conversion(op, from, to);
  if (const auto known = kBitOperations.find(name); known != kBitOperations.end())
    return [binary = known->second](const Values& x) { return binary(x[0], x[1]); };
  if (const auto known = kUnsignedOperations.find(name); known != kUnsignedOperations.end()) {
    return [=, binary = known->second](const Values& x) {
      return to_register(to, binary(unsigned_in(from, x[0]), unsigned_in(from, x[1])));
    };
  }
  const Formula function = function_of(op);
  if (!function) return {};
  std::vector<DType> dtypes;
  for (const Id operand : op.operands) dtypes.push_back(module.types[operand].dtype);
  return [=](const Values& x) {
    Values numbers;
    for (size_t i = 0; i < x.size(); ++i) numbers.push_back(number_in(dtypes[i], x[i]));
    return round_result(to, function(numbers));
  };
}

Value quick_exp2(Value x) {
  if (!has_quick_floats(x)) return math::exp2(x);
  // Vulkan leaves the ends of the range open.
  return select(x < -126, 0, select(x < 128, native_exp2(x), x * std::numeric_limits<double>::infinity()));
}

Value quick_exp(Value x) { return has_quick_floats(x) ? quick_exp2(x * std::numbers::log2e) : math::exp(x); }

Value quick_divide(Value a, Value b) { return has_quick_floats(a) ? a / b : math::divide(a, b); }

Value max_number(Value a, Value b) { return select(is_less(a, b) || is_no_number(a), b, a); }
Value min_number(Value a, Value b) { return select(is_less(b, a) || is_no_number(a), b, a); }

}  // namespace anygpu::triton
