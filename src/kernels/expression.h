#pragma once

#include "kernels/function.h"

// What an operator computes for one element, as data: a function and its operands.
namespace anygpu::kernels {

struct Expression {
  Function function;
  Operands operands;
};

// A view that a kernel steps through: an input, an output, or a position with no memory behind it.
struct Stream {
  const View* view = nullptr;
  Bound bound;

  bool in_memory() const { return view->storage != nullptr; }
};

using Streams = SmallVector<Stream, 6>;

// Consecutive entries of a launch's streams.
struct StreamRange {
  size_t first = 0, count = 0;
};

StreamRange bind_outputs(Launch& launch, const Views& outputs, Streams& streams);

// Operands inside a launch. The walked ones are appended to `streams`.
class BoundOperands {
 public:
  BoundOperands(Launch& launch, const Operands& operands, Streams& streams);

  StreamRange range() const { return range_; }
  // `walked` has a value for each stream in range(), or none at all. `results` fill the placeholders.
  Arguments arguments(const Values& walked, const Values& handed = {}, const Values& results = {}) const;

 private:
  struct Place {
    Bound bound;
    Param words;
  };

  const Operands& operands_;
  SmallVector<Place, 8> places_;
  StreamRange range_;
};

}  // namespace anygpu::kernels
