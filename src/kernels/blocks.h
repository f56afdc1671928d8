#pragma once

#include "kernels/launch.h"
#include "lang/group.h"

// Matrices in shared memory and their products, for kernels that chain several. The factors are 16-bit and go
// through cooperative matrices, or else they are float32.
namespace anygpu::kernels {

// A row-major matrix in entries of 16 bytes, with one of padding after each row against bank conflicts.
class SharedBlock {
 public:
  // `dtype` is float32 or a 16-bit float.
  SharedBlock(DType dtype, uint32_t rows, uint32_t columns);

  static uint32_t bytes(DType dtype, uint32_t rows, uint32_t columns) {
    return rows * (columns * size_of(dtype) + 16);
  }
  uint32_t rows() const { return rows_; }
  uint32_t columns() const { return columns_; }
  bool is_narrow() const { return dtype_ != DType::F32; }

  // `count` neighbours in a row, in whole entries.
  Values read(Value row, Value column, uint32_t count) const;
  void write(Value row, Value column, const Values& values) const;
  MatrixPlace place(Value row, Value column, bool by_columns = false) const {
    return {memory_, entry(row, column), pitch_, by_columns};
  }

  // The same memory, with `dtype` elements at the start of every `run` columns: a thread that has such a run
  // of a float32 row can then narrow it in place.
  SharedBlock narrowed(DType dtype, uint32_t run) const;

  // Copies `rows` rows of `columns` elements, `stride` apart, in two steps so that other work can hide the
  // wait. The rest of the block becomes zero. Rows must start at multiples of 16 bytes.
  struct Source {
    const Buffer& buffer;
    Value offset, stride, rows, columns;
  };
  Values fetch(const Source& source) const;
  void stash(const Source& source, const Values& fetched) const;
  // Both steps at once.
  void load(const Source& source) const;

 private:
  Value entry(Value row, Value column) const;
  // 16 bytes of the source, one for each thread in each of `passes`.
  struct Piece {
    Value row, column, valid;
  };
  uint32_t passes(const Source& source) const;
  Piece piece(const Source& source, Value pass) const;
  Values fetch(const Source& source, const Piece& piece) const;
  void stash(const Source& source, const Piece& piece, Values words) const;

  DType dtype_;
  uint32_t rows_, columns_, pitch_;
  uint32_t run_ = 0;  // if it is narrowed
  Shared memory_;
};

// Calls `body` with 0, `step` ... below `end`. Written out, later steps' loads and addresses are worked out
// ahead, so where registers are few it is a loop.
void unroll_if_roomy(uint32_t end, uint32_t step, const std::function<void(Value)>& body);

// Float32 sums in registers, shared out among the group's threads.
class BlockProduct {
 public:
  // With `transposes`, each product is left * right^T.
  BlockProduct(uint32_t rows, uint32_t columns, bool transposes, bool cooperative);

  void add(const SharedBlock& left, const SharedBlock& right);
  // `factors` has a float32 for each row.
  void scale_rows(const Shared& factors);
  // Stores as many columns from `first_column` on as the float32 block has.
  void store(const SharedBlock& block, uint32_t first_column = 0);

 private:
  Value row(uint32_t i) const;
  Value column(uint32_t j) const;
  uint32_t column_step() const;

  bool transposes_, cooperative_;
  // This thread or subgroup has down_ x across_ pieces, and is at (y_, x_) in a grid of such workers.
  uint32_t grid_down_, grid_across_, down_, across_;
  Value y_, x_;
  Variables sums_;
};

}  // namespace anygpu::kernels
