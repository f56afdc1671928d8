#include "kernels/attention/shared_block.h"

#include "lang/indices.h"
#include "lang/trace.h"

namespace anygpu::kernels {
namespace {

constexpr uint32_t kEntryBytes = 16, kWordsPerEntry = 4;

uint32_t per_entry(DType dtype) { return kEntryBytes / size_of(dtype); }

}  // namespace

SharedBlock::SharedBlock(const Shape& shape, const Shared& memory)
    : dtype_(shape.dtype),
      rows_(shape.rows),
      columns_(shape.columns),
      band_(shape.band),
      per_row_(columns_ / per_entry(dtype_)),
      memory_(memory) {}

Value SharedBlock::entry(Value row, Value column) const {
  const Value within = typed(column, Type::U32) / per_entry(dtype_);
  // Split, a thread's entries are one address and some constants.
  return band_ == 1 ? row * (per_row_ + 1) + within
                    : split_index(row * per_row_ + row / band_ + within).whole();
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

uint32_t SharedBlock::turns(const Source& source) const {
  return ceil_div(rows_ * columns_ / per_entry(source.buffer.dtype), program().group_size);
}

SharedBlock::Piece SharedBlock::piece(const Source& source, Value turn) const {
  const uint32_t width = per_entry(source.buffer.dtype), per_row = columns_ / width, pieces = rows_ * per_row;
  Value index = thread_id() + turn * program().group_size;
  if (pieces % program().group_size != 0) index = min(index, pieces - 1);  // spare threads repeat the last
  const Value row = index / per_row, column = index % per_row * width;
  return {row, column, row < source.rows && column < source.columns};
}

Values SharedBlock::fetch(const Source& source, const Piece& piece) const {
  const Value index = select(piece.valid, source.offset + piece.row * source.stride + piece.column, 0);
  return source.buffer.load_bits(index, per_entry(source.buffer.dtype));
}

void SharedBlock::fill(const Source& source, const Piece& piece, Values words) const {
  for (Value& word : words) word = select(piece.valid, word, 0);
  if (source.buffer.dtype == dtype_) return memory_.store_vector(entry(piece.row, piece.column), words);
  write(piece.row, piece.column, source.buffer.unpack(words, per_entry(source.buffer.dtype)));
}

Values SharedBlock::fetch(const Source& source) const {
  Values fetched;
  for (uint32_t turn = 0; turn < turns(source); ++turn) {
    for (const Value word : fetch(source, piece(source, u32(turn)))) fetched.push_back(word);
  }
  return fetched;
}

void SharedBlock::fill(const Source& source, const Values& fetched) const {
  for (uint32_t turn = 0; turn < turns(source); ++turn) {
    const auto first = fetched.begin() + turn * kWordsPerEntry;
    fill(source, piece(source, u32(turn)), {first, first + kWordsPerEntry});
  }
}

void SharedBlock::load(const Source& source, bool unrolls) const {
  if (unrolls) return fill(source, fetch(source));
  loop(turns(source), [&](Value turn) {
    const Piece own = piece(source, turn);
    fill(source, own, fetch(source, own));
  });
}

}  // namespace anygpu::kernels
