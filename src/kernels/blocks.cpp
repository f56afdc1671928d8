#include "kernels/blocks.h"

#include "lang/trace.h"

namespace anygpu::kernels {
namespace {

constexpr uint32_t kEntryBytes = 16, kFloatsPerEntry = 4, kPlainAcross = 8;

uint32_t per_entry(DType dtype) { return kEntryBytes / size_of(dtype); }

// Where the left factor's matrices have only 8 rows, a subgroup takes many of those and few of the right's.
uint32_t subgroups_down(uint32_t rows, uint32_t columns) {
  const Target& gpu = target();
  const uint32_t subgroups = program().group_size / gpu.subgroup_size;
  if (gpu.matrix_rows == 8) return subgroups / std::gcd(subgroups, columns / gpu.matrix_columns);
  return std::min(subgroups, rows / gpu.matrix_rows);
}

}  // namespace

SharedBlock::SharedBlock(DType dtype, uint32_t rows, uint32_t columns)
    : dtype_(dtype),
      rows_(rows),
      columns_(columns),
      pitch_(columns / per_entry(dtype) + 1),
      memory_(Type::U32, rows * pitch_, 4) {}

SharedBlock SharedBlock::narrowed(DType dtype, uint32_t run) const {
  SharedBlock block = *this;
  block.dtype_ = dtype;
  block.run_ = block.is_narrow() ? run : 0;
  return block;
}

Value SharedBlock::entry(Value row, Value column) const {
  column = typed(column, Type::U32);
  if (run_ != 0) column = column + column / run_ * run_;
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

uint32_t SharedBlock::passes(const Source& source) const {
  return ceil_div(rows_ * columns_ / per_entry(source.buffer.dtype), program().group_size);
}

SharedBlock::Piece SharedBlock::piece(const Source& source, Value pass) const {
  const uint32_t width = per_entry(source.buffer.dtype), per_row = columns_ / width, pieces = rows_ * per_row;
  Value index = thread_id() + pass * program().group_size;
  if (pieces % program().group_size != 0) index = min(index, pieces - 1);  // spare threads repeat the last
  const Value row = index / per_row, column = index % per_row * width;
  return {row, column, row < source.rows && column < source.columns};
}

Values SharedBlock::fetch(const Source& source, const Piece& piece) const {
  const Value index = select(piece.valid, source.offset + piece.row * source.stride + piece.column, 0);
  return source.buffer.load_bits(index, per_entry(source.buffer.dtype));
}

void SharedBlock::stash(const Source& source, const Piece& piece, Values words) const {
  for (Value& word : words) word = select(piece.valid, word, 0);
  if (source.buffer.dtype == dtype_) return memory_.store_vector(entry(piece.row, piece.column), words);
  write(piece.row, piece.column, source.buffer.unpack(words, per_entry(source.buffer.dtype)));
}

Values SharedBlock::fetch(const Source& source) const {
  Values fetched;
  for (uint32_t pass = 0; pass < passes(source); ++pass) {
    for (const Value word : fetch(source, piece(source, u32(pass)))) fetched.push_back(word);
  }
  return fetched;
}

void SharedBlock::stash(const Source& source, const Values& fetched) const {
  for (uint32_t pass = 0; pass < passes(source); ++pass) {
    const auto first = fetched.begin() + pass * kFloatsPerEntry;
    stash(source, piece(source, u32(pass)), {first, first + kFloatsPerEntry});
  }
}

void SharedBlock::load(const Source& source) const {
  if (target().tuning.prefetches) return stash(source, fetch(source));
  loop(passes(source), [&](Value pass) {
    const Piece own = piece(source, pass);
    stash(source, own, fetch(source, own));
  });
}

void unroll_if_roomy(uint32_t end, uint32_t step, const std::function<void(Value)>& body) {
  if (!target().tuning.prefetches) return loop(0, end, step, body);
  for (uint32_t first = 0; first < end; first += step) body(u32(first));
}

// A piece is a cooperative matrix; or one sum, if the product transposes; or else four neighbouring sums.
BlockProduct::BlockProduct(uint32_t rows, uint32_t columns, bool transposes, bool cooperative)
    : transposes_(transposes),
      cooperative_(cooperative),
      grid_down_(cooperative ? subgroups_down(rows, columns) : program().group_size / kPlainAcross),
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
    unroll_if_roomy(left.columns(), target().matrix_depth, [&](Value depth) {
      Values sums = sums_, of_left;
      for (uint32_t i = 0; i < down_; ++i)
        of_left.push_back(load_matrix(Type::LeftMatrix, left.place(row(i), depth)));
      for (uint32_t j = 0; j < across_; ++j) {
        const Value of_right =
            load_matrix(Type::RightMatrix,
                        transposes_ ? right.place(column(j), depth, true) : right.place(depth, column(j)));
        for (uint32_t i = 0; i < down_; ++i)
          sums[i * across_ + j] = multiply_add(of_left[i], of_right, sums[i * across_ + j]);
      }
      sums_ = sums;
    });
    return;
  }
  loop(0, left.columns(), kFloatsPerEntry, [&](Value depth) {
    Values sums = sums_;
    const uint32_t width = sums.size() / down_;
    std::vector<Values> of_left;
    for (uint32_t i = 0; i < down_; ++i) of_left.push_back(left.read(row(i), depth, kFloatsPerEntry));
    // Each entry of the right factor is used up before the next is read, which spares registers.
    for (uint32_t j = 0; j < across_; ++j) {
      for (uint32_t entry = 0; entry < column_step(); ++entry) {
        const Values of_right = transposes_ ? right.read(column(j), depth, kFloatsPerEntry)
                                            : right.read(depth + entry, column(j), kFloatsPerEntry);
        for (uint32_t i = 0; i < down_ * kFloatsPerEntry; ++i) {
          const uint32_t line = i / kFloatsPerEntry, lane = i % kFloatsPerEntry;
          Value& sum = sums[line * width + j * column_step() + (transposes_ ? 0 : lane)];
          sum = fma(of_left[line][transposes_ ? lane : entry], of_right[lane], sum);
        }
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
  if (span > block.columns()) {
    // Only some subgroups hold these columns.
    when(column(first) - first_column < block.columns(), [&] {
      for (uint32_t i = 0; i < down_; ++i)
        store_matrix(block.place(row(i), column(first) - first_column), sums[i * width + first]);
    });
    return;
  }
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
