#pragma once

#include "kernels/operand.h"

namespace anygpu::kernels {

// The loads that a function has made, over several calls for neighbouring places.
class Loads {
 public:
  // The operands' offsets say how long a vector may be, so `identify` must put them in the kernel's key.
  explicit Loads(const Operands& operands) : operands_(operands) {}
  // Takes its words from those that the same calls loaded earlier, so that a kernel can load a step ahead.
  Loads(const Operands& operands, Values words)
      : operands_(operands), words_(std::move(words)), repeats_(true) {}

  static void identify(Signature& signature, const Operands& operands);

  Value element(const Table& table, Value index);
  const Values& words() const { return words_; }

 private:
  struct Vector {
    uint8_t table;
    Value base;
    uint32_t offset;
    Values elements;
  };

  const Operands& operands_;
  std::vector<Vector> vectors_;
  Values words_;
  size_t taken_ = 0;
  bool repeats_ = false;
};

// A table that the kernel does not write. A decoder or a function of attention is written for one element,
// but what neighbouring elements need of such a table is loaded once, and in vectors.
struct Stored : Table {
  Value operator[](Value index) const {
    Loads* loads = Arguments::current()->loads;
    return loads != nullptr ? loads->element(*this, index) : load(index);
  }
};

}  // namespace anygpu::kernels
