#pragma once

#include "lang/control.h"
#include "lang/dtype.h"

// Scalar functions with the CPU's special values. Each takes every type that it makes sense for.
//
// This file looks at floats through integer operations, which no driver flushes or folds away.
namespace anygpu::math {

using namespace lang;

struct Format {
  explicit Format(Type type);
  explicit Format(Value x) : Format(x.type()) {}

  bool wide;
  int fraction_bits;
  int top_fraction_bits;  // those in the word that also holds the sign and the exponent
  int bias;
  uint32_t top_infinity;
  int unit_bits() const { return bias - 1 + fraction_bits; }  // the smallest subnormal is 2^-unit_bits
};

Value nan_like(Value x);
Value infinity_like(Value x);

Value is_nan(Value x);
Value is_inf(Value x);
Value is_finite(Value x);
Value is_zero(Value x);
Value is_positive_normal(Value x);
Value sign_bit(Value x);
// Whether 2^lowest <= |x| < 2^highest.
Value magnitude_within(Value x, int lowest, int highest);
Value magnitude_below(Value x, int exponent);

Value abs(Value x);
Value copysign(Value magnitude, Value sign);
Value negate_if(Value condition, Value x);

// An integer that orders as `x` does, with both zeros equal. It is meaningless for NaN.
Value order_key(Value x);
Value from_order_key(Value key, Type type);
Value equal(Value a, Value b);
Value less(Value a, Value b);
Value less_equal(Value a, Value b);
// NaN wins; of equal values, `a` does.
Value maximum(Value a, Value b);
Value minimum(Value a, Value b);
Value next_after(Value from, Value towards);

// |x| = mantissa * 2^exponent with the mantissa in about [lowest, 2 * lowest), for any finite x but 0.
struct Decomposed {
  Value mantissa, exponent;
};
Decomposed decompose(Value x, double lowest = 1);
// The mantissa of a normal number as an integer, leading one included.
Value integer_mantissa(Value x);
// 2^exponent, which must be a normal number.
Value power_of_two(Value exponent, Type type);
// x * 2^exponent, for an exponent up to twice as far from zero as a normal number's. The result may be
// subnormal, but `x` may not.
Value scale(Value x, Value exponent);

// GPUs flush subnormals in arithmetic. Counted in units of the smallest one, tiny numbers are normal.

// It overflows for numbers that are not tiny.
Value to_units(Value x);
// Of a * b, neither of which is subnormal.
Value product_in_units(Value a, Value b);
// The nearest subnormal, or the smallest normal number, for units that are not negative.
Value subnormal_of(Value units);
// Whether numbers as small as `x` can be counted in units, and summed. Beside a larger one, subnormals
// vanish.
Value is_tiny(Value x);
// a + b, where either of them or the sum may be subnormal.
Value gradual_add(Value a, Value b);

// The CPU's conversion. Floats that no integer of the type holds become its lowest value, as on x86.
Value cast(Value x, Type type);
// The same, towards a dtype. The result still needs round_to, or a store.
Value cast(Value x, DType dtype);

// `function` in double precision, where the GPU has it: for formulas that magnify their own rounding errors.
Value in_double(Value (*function)(Value, Value), Value a, Value b);

}  // namespace anygpu::math
