#pragma once

#include "ops/array.h"
#include "vulkan/gpus.h"

// Arrays on the first GPU, with no PyTorch in the process.
namespace anygpu::ops {

using Floats = std::vector<float>;

inline queue::Queue& gpu() { return vulkan::open(0); }
inline Array floats(const Dims& shape) { return empty(gpu(), shape, DType::F32); }

inline Array array(const Dims& shape, const Floats& values, DType dtype = DType::F32) {
  const Array uploaded = floats(shape);
  gpu().upload(queue::block_of(uploaded.storage), 0, values.data(), 4 * values.size(), true);
  return contiguous(uploaded, dtype);
}

inline Floats read(const Array& array) {
  const Array dense = contiguous(array, DType::F32);
  Floats values(array.count());
  gpu().download(values.data(), queue::block_of(dense.storage), 4 * dense.offset, 4 * values.size(), true);
  return values;
}

}  // namespace anygpu::ops
