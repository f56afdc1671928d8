#include "math/philox.h"

#include <cmath>
#include <numbers>

#include "math/arithmetic.h"
#include "math/exponential.h"
#include "math/trigonometric.h"

namespace anygpu::math {

RandomBits philox(RandomBits counter, Value key_low, Value key_high) {
  const Value first = u32(0xD2511F53), second = u32(0xCD9E8D57);
  for (int round = 0; round < 10; ++round) {
    counter = {mul_high(second, counter[2]) ^ counter[1] ^ key_low, second * counter[2],
               mul_high(first, counter[0]) ^ counter[3] ^ key_high, first * counter[0]};
    key_low = key_low + 0x9E3779B9U;
    key_high = key_high + 0xBB67AE85U;
  }
  return counter;
}

Value uniform(const RandomBits& bits, Type type, int digits, int draw) {
  const size_t word = draw == 0 ? 0 : 2;
  const Value whole = digits <= 32 ? bits[word] >> (32 - digits)
                                   : join(Type::U64, bits[word + 1], bits[word]) >> (64 - digits);
  return convert(whole, type) * std::ldexp(1.0, -digits);
}

Value uniform(const RandomBits& bits, Type type) {
  return uniform(bits, type, Format(type).fraction_bits + 1);
}

// Box and Muller's transform.
Value standard_normal(const RandomBits& bits, Type type) {
  const Value turn = uniform(bits, type, Format(type).fraction_bits + 1, 1);
  return sqrt(-2 * log(1 - uniform(bits, type))) * cos(2 * std::numbers::pi * turn);
}

}  // namespace anygpu::math
