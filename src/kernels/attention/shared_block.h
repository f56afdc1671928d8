#pragma once

#include "kernels/launch.h"
#include "lang/group.h"

namespace anygpu::kernels {

// A row-major matrix in shared memory, of float32 or a 16-bit float. It is in entries of 16 bytes, with one
// of padding after each row against bank conflicts.
class SharedBlock {
 public:
  SharedBlock(DType dtype, uint32_t rows, uint32_t columns);

  static uint32_t bytes(DType dtype, uint32_t rows, uint32_t columns) {
    return rows * (columns * size_of(dtype) + 16);
  }
  uint32_t columns() const { return columns_; }

  // `count` neighbours in a row, in whole entries.
  Values read(Value row, Value column, uint32_t count) const;
  void write(Value row, Value column, const Values& values) const;
  MatrixPlace place(Value row, Value column, bool by_columns = false) const {
    return {memory_, entry(row, column), pitch_, by_columns};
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
  uint32_t rows_, columns_, pitch_;
  Shared memory_;
};

}  // namespace anygpu::kernels
