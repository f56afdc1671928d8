#pragma once

#include "lang/dtype.h"
#include "lang/small_vector.h"

namespace anygpu::kernels {

using namespace lang;
using Dims = SmallVector<int64_t, 6>;

class Launcher;

// One allocation. It is under 4 GiB, so 32 bits index any element.
struct Storage {
  Launcher* owner = nullptr;
  uint64_t address = 0;
};

// Elements of a storage, laid over the shape of an operation. Strides may be zero or negative.
struct View {
  const Storage* storage = nullptr;
  DType dtype = DType::U32;
  int64_t offset = 0;
  Dims strides;
  // The elements it may touch, for ordering launches.
  int64_t begin = 0, end = 0;
};

using Views = SmallVector<View, 2>;

inline int64_t product(const Dims& dims) {
  return std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies<>());
}
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline Dims row_major_strides(const Dims& shape) {
  Dims strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

}  // namespace anygpu::kernels
