#pragma once

#include "math/bits.h"

// Arithmetic that carries its rounding error along, where a float's own precision is too little.
namespace anygpu::math {

// The number high + low, where low is far smaller.
struct Extended {
  Value high, low;
};

// A constant given as the sum of two doubles.
Extended extended_constant(Type type, double high, double low);
// Needs |a| >= |b|, or a == 0.
Extended exact_sum(Value a, Value b);
// a * b - near, without the product's rounding error. `near` must be within a few ulp of the product.
Value product_minus(Value a, Value b, Value near);
Value minus_product(Value near, Value a, Value b);
Extended exact_product(Value a, Value b);
Extended multiply(const Extended& a, const Extended& b);
inline Value rounded(const Extended& x) { return x.high + x.low; }

struct Polynomial;
Value evaluate(const Polynomial& polynomial, Value x);

}  // namespace anygpu::math
