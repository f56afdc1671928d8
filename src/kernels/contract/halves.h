#pragma once

#include "kernels/contract/contract.h"

// A way onto float16 matrices for bfloat16. A factor whose magnitudes lie within 32 powers of two is exactly
// a float16 one times a power of two. Only the GPU knows whether both are such, so two kernels are launched,
// and one of them does nothing.
namespace anygpu::kernels {

// The smallest and the largest exponent of each factor.
Scratch find_exponents(Launcher& launcher, const Contraction& contraction);

// What follows from those inside a kernel.
class Halves {
 public:
  explicit Halves(const Bound& exponents);

  Value are_exact() const { return are_exact_; }
  // Words of two bfloat16 as words of two float16. The left factor is number 0.
  Values narrowed(size_t factor, Values words) const;
  // A sum of their products, as that of the factors'.
  Value restored(Value sum) const { return sum * undoing_; }

 private:
  Value are_exact_, undoing_;
  std::array<Value, 2> scales_;
};

}  // namespace anygpu::kernels
