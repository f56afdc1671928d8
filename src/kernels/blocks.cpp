#include "kernels/blocks.h"

#include "lang/trace.h"

namespace anygpu::kernels {
namespace {

constexpr uint32_t kEntryBytes = 16, kFloatsPerEntry = 4, kPlainAcross = 8;

uint32_t per_entry(DType dtype) { return kEntryBytes / size_of(dtype); }

}  // namespace

SharedBlock::SharedBlock(DType dtype, uint32_t rows, uint32_t columns)
    : dtype_(dtype),
      rows_(rows),
      columns_(columns),
      pitch_(columns / per_entry(dtype) + 1),
      memory_(Type::U32, rows * pitch_, 4) {}

SharedBlock SharedBlock::narrowed(DType dtype) const {
  SharedBlock block = *this;
  block.dtype_ = dtype;
  block.in_halves_ = block.is_narrow();
  return block;
}

Value SharedBlock::entry(Value row, Value column) const {
  column = typed(column, Type::U32);
  if (in_halves_) column = column + column / (columns_ / 2) * (columns_ / 2);
  return row * pitch_ + column / per_entry(dtype_);
}

Values SharedBlock::read(Value row, Value column, uint32_t count) const {
  Values values;
  for (uint32_t i = 0; i < count / per_entry(dtype_); ++i) {
    for (const Value x :
         Buffer{0, dtype_}.unpack(memory_.load_vector(entry(row, column) + i), per_entry(dtype_)))
      values.push_back(x);
  }
  return values;
}

void SharedBlock::write(Value row, Value column, const Values& values) const {
  const uint32_t count = per_entry(dtype_);
  for (uint32_t i = 0; i < values.size() / count; ++i) {
    memory_.store_vector(entry(row, column) + i,
                         Buffer{0, dtype_}.pack(Values(&values[i * count], &values[i * count] + count)));
  }
}

void SharedBlock::for_each_piece(const Source& source,
                                 const std::function<void(Value, Value, Value)>& visit) const {
  const uint32_t width = per_entry(source.buffer.dtype), per_row = columns_ / width, pieces = rows_ * per_row;
  for (uint32_t first = 0; first < pieces; first += program().group_size) {
    // Spare threads repeat the last piece.
    const Value piece =
        first + program().group_size <= pieces ? thread_id() + first : min(thread_id() + first, pieces - 1);
    const Value row = piece / per_row, column = piece % per_row * width;
    visit(row, column, row < source.rows && column < source.columns);
  }
}

Values SharedBlock::fetch(const Source& source) const {
  Values fetched;
  for_each_piece(source, [&](Value row, Value column, Value valid) {
    const Value index = select(valid, source.offset + row * source.stride + column, 0);
    for (const Value word : source.buffer.load_bits(index, per_entry(source.buffer.dtype)))
      fetched.push_back(word);
  });
  return fetched;
}

void SharedBlock::stash(const Source& source, const Values& fetched) const {
  auto next = fetched.begin();
  for_each_piece(source, [&](Value row, Value column, Value valid) {
    Values words(kEntryBytes / 4);
    for (Value& word : words) word = select(valid, *next++, 0);
    if (source.buffer.dtype == dtype_) return memory_.store_vector(entry(row, column), words);
    write(row, column, source.buffer.unpack(words, per_entry(source.buffer.dtype)));
  });
}

// A piece is a cooperative matrix; or one sum, if the product transposes; or else four neighbouring sums.
BlockProduct::BlockProduct(uint32_t rows, uint32_t columns, bool transposes, bool cooperative)
    : transposes_(transposes),
      cooperative_(cooperative),
      grid_down_(cooperative
                     ? std::min(program().group_size / target().subgroup_size, rows / target().matrix_rows)
                     : program().group_size / kPlainAcross),
      grid_across_(program().group_size / (cooperative ? target().subgroup_size : 1) / grid_down_),
      down_(rows / grid_down_ / (cooperative ? target().matrix_rows : 1)),
      across_(columns / grid_across_ / column_step()),
      y_((cooperative ? subgroup_id() : thread_id()) / grid_across_),
      x_((cooperative ? subgroup_id() : thread_id()) % grid_across_),
      sums_(Values(size_t{down_} * across_ * (cooperative ? 1 : column_step()),
                   constant(cooperative ? Type::SumMatrix : Type::F32, 0))) {}

uint32_t BlockProduct::column_step() const {
  if (cooperative_) return target().matrix_columns;
  return transposes_ ? 1 : kFloatsPerEntry;
}

Value BlockProduct::row(uint32_t i) const {
  return (y_ + i * grid_down_) * (cooperative_ ? target().matrix_rows : 1);
}
Value BlockProduct::column(uint32_t j) const { return (x_ + j * grid_across_) * column_step(); }

void BlockProduct::add(const SharedBlock& left, const SharedBlock& right) {
  if (cooperative_) {
    Values sums = sums_;
    for (uint32_t depth = 0; depth < left.columns(); depth += target().matrix_depth) {
      Values of_left;
      for (uint32_t i = 0; i < down_; ++i)
        of_left.push_back(load_matrix(Type::LeftMatrix, left.place(row(i), depth)));
      for (uint32_t j = 0; j < across_; ++j) {
        const Value of_right =
            load_matrix(Type::RightMatrix, transposes_ ? right.place(column(j), depth, true)
                                                       : right.place(u32(depth), column(j)));
        for (uint32_t i = 0; i < down_; ++i)
          sums[i * across_ + j] = multiply_add(of_left[i], of_right, sums[i * across_ + j]);
      }
    }
    sums_ = sums;
    return;
  }
  loop(0, left.columns(), kFloatsPerEntry, [&](Value depth) {
    Values sums = sums_;
    const uint32_t width = sums.size() / down_;
    // of_right[k][n] is the right factor at this depth + k, and at this thread's column n.
    std::vector<Values> of_right(kFloatsPerEntry);
    for (uint32_t j = 0; j < across_; ++j) {
      const Values along_depth = transposes_ ? right.read(column(j), depth, kFloatsPerEntry) : Values();
      for (uint32_t k = 0; k < kFloatsPerEntry; ++k) {
        for (const Value x :
             transposes_ ? Values{along_depth[k]} : right.read(depth + k, column(j), kFloatsPerEntry))
          of_right[k].push_back(x);
      }
    }
    for (uint32_t i = 0; i < down_; ++i) {
      const Values of_left = left.read(row(i), depth, kFloatsPerEntry);
      for (uint32_t k = 0; k < kFloatsPerEntry; ++k) {
        for (uint32_t n = 0; n < width; ++n)
          sums[i * width + n] = fma(of_left[k], of_right[k][n], sums[i * width + n]);
      }
    }
    sums_ = sums;
  });
}

void BlockProduct::scale_rows(const Shared& factors) {
  Values sums = sums_;
  const size_t width = sums.size() / down_;
  for (uint32_t i = 0; i < down_; ++i) {
    // With a pitch of zero, every column of the matrix is the same.
    const Value factor =
        cooperative_ ? load_matrix(Type::SumMatrix, {factors, row(i), 0, true}) : factors.load(row(i));
    for (size_t n = 0; n < width; ++n) sums[i * width + n] = sums[i * width + n] * factor;
  }
  sums_ = sums;
}

void BlockProduct::store(const SharedBlock& block, uint32_t first_column) {
  const Values sums = sums_;
  const uint32_t width = sums.size() / down_, span = grid_across_ * column_step(),
                 first = first_column / span;
  for (uint32_t i = 0; i < down_; ++i) {
    for (uint32_t j = first; j < std::min(across_, first + block.columns() / span); ++j) {
      const Value* piece = &sums[i * width + j * (width / across_)];
      const MatrixPlace place = block.place(row(i), column(j - first));
      if (cooperative_) {
        store_matrix(place, *piece);
      } else if (transposes_) {
        place.memory.store_component(place.index, column(j - first) % kFloatsPerEntry,
                                     bitcast(*piece, Type::U32));
      } else {
        block.write(row(i), column(j - first), Values(piece, piece + kFloatsPerEntry));
      }
    }
  }
}

}  // namespace anygpu::kernels
