#pragma once

#include "kernels/launch.h"

namespace anygpu::kernels {

// How values fold into a state, and states into each other. A NaN is the extreme in both directions.
struct Reducer {
  enum class Kind : uint8_t {
    Sum,      // of each of `count` values; on Bool, `any`
    WideSum,  // of float32, in a state of type F64, or else I64 for math::soft_double
    Product,  // on Bool, `all`
    Xor,
    LogSumExp,
    Max,
    Min,
    MinMax,  // of one value, or the least of a first and the greatest of a second
    ArgMax,  // takes and gives (value, position); the lowest position wins a tie
    ArgMin,
  };

  SmallVector<Type, 4> state_types() const;
  // Whether folding an element in twice changes nothing.
  bool is_idempotent() const { return kind >= Kind::Max; }

  Values identity() const;
  Values lift(const Values& element) const;
  Values combine(const Values& a, const Values& b) const;
  Values result(const Values& state) const;

  Kind kind = Kind::Sum;
  Type type = Type::F32;
  uint8_t count = 1;
};

}  // namespace anygpu::kernels
