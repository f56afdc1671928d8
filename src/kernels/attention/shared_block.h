#pragma once

#include "kernels/launch.h"
#include "lang/group.h"

namespace anygpu::kernels {

// A row-major matrix in shared memory, of float32 or a 16-bit float. It is in entries of 16 bytes.
class SharedBlock {
 public:
  struct Shape {
    uint32_t entries() const { return rows * columns * size_of(dtype) / 16 + rows / band; }

    DType dtype;
    uint32_t rows, columns;
    // One entry of padding follows this many rows, so that threads which read a band each meet other banks.
    uint32_t band = 1;
  };

  SharedBlock(const Shape& shape, const Shared& memory);
  explicit SharedBlock(const Shape& shape) : SharedBlock(shape, Shared(Type::U32, shape.entries(), 4)) {}

  // Another block in the same memory, which must have room for it.
  SharedBlock reshaped(const Shape& shape) const { return {shape, memory_}; }
  uint32_t rows() const { return rows_; }

  // `count` neighbours in a row, in whole entries.
  Values read(Value row, Value column, uint32_t count) const;
  void write(Value row, Value column, const Values& values) const;
  // For bands of one row.
  MatrixPlace place(Value row, Value column, bool by_columns = false) const {
    return {memory_, entry(row, column), per_row_ + 1, by_columns};
  }

  // Copies `rows` rows of `columns` elements, `stride` apart, in two steps so that other work can hide the
  // wait. The rest of the block becomes zero. Rows must start at multiples of 16 bytes.
  struct Source {
    const Buffer& buffer;
    Value offset, stride, rows, columns;
  };
  Values fetch(const Source& source) const;
  void fill(const Source& source, const Values& fetched) const;
  // Both steps at once.
  void load(const Source& source, bool unrolls) const;

 private:
  Value entry(Value row, Value column) const;
  // 16 bytes of the source, one for each thread in each of `turns`.
  struct Piece {
    Value row, column, valid;
  };
  uint32_t turns(const Source& source) const;
  Piece piece(const Source& source, Value turn) const;
  Values fetch(const Source& source, const Piece& piece) const;
  void fill(const Source& source, const Piece& piece, Values words) const;

  DType dtype_;
  uint32_t rows_, columns_, band_, per_row_;
  Shared memory_;
};

}  // namespace anygpu::kernels
