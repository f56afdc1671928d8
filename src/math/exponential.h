#pragma once

#include "math/extended.h"

namespace anygpu::math {

Value exp(Value x);
Value exp2(Value x);
Value expm1(Value x);
// exp(x) * 2^exponent, which overflows only if the result does.
Value scaled_exp(Value x, int exponent);
// Rounded almost to the nearest float, so that results which a float can hold are exact.
Value exp_extended(const Extended& x);

Value log(Value x);
Value log2(Value x);
Value log10(Value x);
Value log1p(Value x);
Value xlogy(Value x, Value y);
Value logaddexp(Value a, Value b);

Value pow(Value base, Value exponent);
Value sigmoid(Value x);

}  // namespace anygpu::math
