#include "ops/packed.h"

#include "ops/products.h"
#include "ops/reductions.h"

namespace anygpu::ops {
namespace {

using Packing = PackedMatrix::Format;

// A thread multiplies a word by this many rows of the input. Past kFewRows, tiles make up for decoding a
// strip of the weights into memory.
constexpr int64_t kRowsAtOnce = 4, kFewRows = 16, kStripElements = 1 << 23;

// It must be contiguous, and start at a word.
Array as_words(Array bytes, int64_t rows, int64_t count) {
  bytes.dtype = DType::U32;
  bytes.offset /= 4;
  bytes.shape = {rows, 1, count, 1, 1};
  bytes.strides = row_major_strides(bytes.shape);
  return bytes;
}

Value nibble(Value word, int number) { return word >> (4 * number) & 15; }

// A float that is a nibble plus 2^bits. Placing it is quicker than a conversion.
Value raised_nibble(Value word, int number, int bits) {
  const int place = 23 - bits, shift = place - 4 * number;
  return bitcast(((shift > 0 ? word << shift : word >> -shift) & (15U << place)) | ((127U + bits) << 23),
                 Type::F32);
}

// Weights for neighbouring inputs, of which the first is `first`.
struct Run {
  Value first;
  Values weights;
};

// Inside a kernel over the words.
struct Decoder {
  Decoder(Domain& each, const PackedMatrix& matrix, const Array& words, int64_t first_row, DType dtype)
      : format(matrix.format),
        element(matrix.element),
        rounded(dtype),
        word(each.element(words)),
        row(each.position({words.size(1), 1, 0, 0, 0}, first_row)),
        first(each.position(matrix.depth_strides)) {
    if (!matrix.scales.exists()) return;
    scales = each.table(matrix.scales);
    group_bits = each.word(std::countr_zero(static_cast<uint64_t>(matrix.group)));
    pitch = each.word(format == Packing::Codes ? matrix.depth / 8 : matrix.rows);
    if (matrix.code.exists()) code = each.table(matrix.code);
  }

  std::vector<Run> runs() const {
    if (format == Packing::Elements) return {{first, {convert(word, Type::F32)}}};
    std::vector<Run> found = {{first, {}}};
    if (format == Packing::Bytes) {
      for (int i = 0; i < 4; ++i)
        found[0].weights.push_back(convert(decode(element, {word >> (8 * i)}), Type::F32));
    } else if (format == Packing::Codes) {
      const Value scale = scales.load((row * pitch + (first >> 3)) >> (group_bits - 3));
      for (int i = 0; i < 8; ++i)
        found[0].weights.push_back(round_to(rounded, code.load(nibble(word, i ^ 1)) * scale));
    } else {
      const Value pair = ((first >> group_bits) * pitch + row) * 2, scale = scales.load(pair),
                  zero = scales.load(pair + 1);
      const auto weight = [&](int i) {
        return round_to(rounded, fma(convert(nibble(word, i), Type::F32) - 8, scale, zero));
      };
      found.clear();
      for (int i = 0; i < 4; ++i) found.push_back({first + 8 * i, {weight(i), weight(i + 4)}});
    }
    return found;
  }

  Packing format;
  DType element, rounded;
  Input word, row, first, group_bits, pitch;
  Table scales, code;
};

// `terms` gives one for each row of `sums`. The domain's first two axes are the weight's rows.
void sum_rows(const Domain& all, const Array& sums, const Function& terms) {
  const auto result = [&](int64_t row) {
    return row < sums.size(0) ? sums.select(0, row).unflatten(0, all.shape[0], all.shape[1]) : Array();
  };
  all.reduce(axes_from(2) & (only_axis(all.shape.size()) - 1), {result(0), result(1), result(2), result(3)},
             terms, {Fold::Sum, Type::F32, static_cast<uint8_t>(sums.size(0))});
}

void multiply_in_place(const Array& sums, const Array& input, const PackedMatrix& weight) {
  const auto count = static_cast<uint8_t>(input.size(0));
  Domain all(weight.words);
  const auto terms = [decoder = Decoder(all, weight, weight.words, 0, input.dtype), x = all.table(input),
                      depth = all.word(weight.depth), count] {
    Values totals(count, constant(Type::F32, 0));
    for (const auto& [first, weights] : decoder.runs()) {
      for (uint32_t row = 0; row < count; ++row) {
        const Values inputs = x.buffer().load_vector(x.at(depth * row + first), weights.size());
        for (size_t i = 0; i < weights.size(); ++i) totals[row] = fma(weights[i], inputs[i], totals[row]);
      }
    }
    return totals;
  };
  sum_rows(all, sums, terms);
}

// A thread takes all that a row has of a tile, and neighbouring threads take neighbouring rows. So they read
// the same inputs, and each reads whole vectors.
void multiply_by_tiles(const Array& sums, const Array& input, const PackedMatrix& weight) {
  const Array& words = weight.words;
  const auto count = static_cast<uint8_t>(input.size(0)), per_lane = static_cast<uint8_t>(words.size(4));
  const bool has_one_group = weight.group >= weight.depth_strides[2];
  Domain all(words.launcher(), {words.size(0), words.size(1), words.size(2)});
  const auto terms = [=, start = all.leading_offset(words, 3), row = all.position({words.size(1), 1, 0}),
                      first = all.position({0, 0, weight.depth_strides[2]}), tiles = all.table(words),
                      pairs = all.table(weight.scales), x = all.table(input), depth = all.word(weight.depth),
                      rows = all.word(weight.rows),
                      group_bits = all.word(std::countr_zero(static_cast<uint64_t>(weight.group)))] {
    const Values packed = tiles.buffer().load_vector(tiles.at(start), 4 * per_lane);
    Values totals(count, constant(Type::F32, 0));
    Value scale, zero;
    for (int word = 0; word < per_lane; ++word) {
      if (word == 0 || !has_one_group) {
        const Value pair = (((first + 32 * word) >> group_bits) * rows + row) * 2;
        scale = pairs.load(pair), zero = pairs.load(pair + 1);
      }
      for (int run = 0; run < 4; ++run) {
        // Neighbouring nibbles share a shift, where 16-bit inputs leave four bits to spare.
        const int bits = run % 2 == 0 && size_of(x.buffer().dtype) == 2 ? 8 : 4;
        const Value shift = fma(scale, -8 - (1 << bits), zero);
        Values weights;
        for (int i = 0; i < 8; ++i)
          weights.push_back(
              fma(raised_nibble(packed[i / 2 * per_lane + word], run + i % 2 * 4, bits), scale, shift));
        for (uint32_t n = 0; n < count; ++n) {
          const Values inputs = x.buffer().load_vector(x.at(depth * n + first + (32 * word + 8 * run)), 8);
          for (int i = 0; i < 8; ++i) totals[n] = fma(weights[i], inputs[i], totals[n]);
        }
      }
    }
    return totals;
  };
  sum_rows(all, sums, Function::looping(terms, int64_t{8} * per_lane));
}

void multiply_by_strips(const Array& sums, const Array& input, const PackedMatrix& weight) {
  const int64_t tile = weight.words.size(1),
                height = std::max<int64_t>(kStripElements / weight.depth / 8, 1) * 8;
  for (int64_t top = 0; top < weight.rows; top += height) {
    const int64_t bottom = std::min(top + height, weight.rows);
    const Array strip = empty(input.launcher(), {bottom - top, weight.depth}, input.dtype),
                words = weight.words.slice(0, top / tile, bottom / tile);
    Domain each(words);
    each.map({}, [decoder = Decoder(each, weight, words, top, input.dtype), out = each.output_table(strip),
                  start = each.position({tile * weight.depth, weight.depth, 0, 0, 0})] {
      for (const auto& [first, weights] : decoder.runs())
        out.buffer().store_vector(out.at(start + first), weights);
    });
    matmul(sums.slice(1, top, bottom), input, strip.move_axis(0, 1));
  }
}

}  // namespace

PackedMatrix PackedMatrix::of_bytes(const Array& matrix) {
  const int64_t rows = matrix.size(0), depth = matrix.size(1);
  if (matrix.is_contiguous() && matrix.offset % 4 == 0 && depth % 4 == 0)
    return {Packing::Bytes, rows, depth, as_words(matrix, rows, depth / 4), {0, 0, 4, 0, 0}, matrix.dtype};
  return {Packing::Elements, rows, depth, matrix.unsqueeze(1).unsqueeze(3).unsqueeze(3), {0, 0, 1, 0, 0}};
}

PackedMatrix PackedMatrix::of_codes(const Array& bytes, int64_t rows, int64_t depth, const Array& code,
                                    const Array& scales, int64_t group) {
  return {Packing::Codes, rows,   depth, as_words(bytes, rows, depth / 8), {0, 0, 8, 0, 0}, DType::U8,
          code,           scales, group};
}

PackedMatrix PackedMatrix::of_int4_tiles(const Array& tiles, const Array& pairs, int64_t group) {
  const int64_t span = 32 * tiles.size(3);
  Array words = tiles.unflatten(2, 8, 4).move_axis(2, 1);
  words.dtype = DType::U32;
  return {Packing::Int4Tiles,
          8 * tiles.size(0),
          span * tiles.size(1),
          words,
          {0, 0, span, 2, 32},
          DType::U8,
          {},
          pairs,
          group};
}

void packed_linear(const Output& out, const Array& input, const PackedMatrix& weight,
                   const Epilogue& epilogue) {
  if (out.count() == 0) return;
  const auto& [row_scales, column_scales, bias] = epilogue;
  const bool is_plain = !row_scales.exists() && !column_scales.exists() && !bias.exists();
  const Array sums = is_plain ? Array(out) : empty_like(out, DType::F32);
  // Runs are loaded as vectors.
  const bool is_aligned = input.is_contiguous() && input.offset % 8 == 0;
  const Array x = is_aligned ? input : empty_like(input);
  if (!is_aligned) copy(x, input);
  if (x.size(0) > kFewRows && weight.depth > 0) {
    multiply_by_strips(sums, x, weight);
  } else {
    const bool has_tiles = weight.format == Packing::Int4Tiles && weight.words.offset % 16 == 0;
    for (int64_t row = 0; row < x.size(0); row += kRowsAtOnce)
      (has_tiles ? multiply_by_tiles : multiply_in_place)(sums.slice(0, row, row + kRowsAtOnce),
                                                          x.slice(0, row, row + kRowsAtOnce), weight);
  }
  if (is_plain) return;
  Domain each(out);
  const auto number = [&](const Array& array, double otherwise) {
    return each.element(array.or_else(otherwise, DType::F32), DType::F32);
  };
  each.map({out}, [sum = each.element(sums), first = number(row_scales, 1), second = number(column_scales, 1),
                   shift = number(bias, 0)] { return fma(sum * first, second, shift); });
}

void pack_int4(const Output& tiles, const Array& bytes) {
  const PackedMatrix matrix = PackedMatrix::of_int4_tiles(tiles, {}, 1);
  Domain each(matrix.words);
  each.map({matrix.words}, [source = each.table(bytes), row = each.position({8, 1, 0, 0, 0}),
                            first = each.position(matrix.depth_strides), rows = each.word(bytes.size(0)),
                            down = each.word(bytes.stride(0)), across = each.word(bytes.stride(1))] {
    Value word = u32(0);
    for (int i = 0; i < 4; ++i) {
      const Value byte =
          bitcast(source.load(min(row, rows - 1) * down + ((first >> 1) + 4 * i) * across), Type::U32);
      word = word | nibble(byte, 1) << (4 * i) | nibble(byte, 0) << (4 * i + 16);
    }
    return select(row < rows, word, 0);
  });
}

void decode_blocks(const Output& out, const Array& bytes, const Array& code, const Array& scales,
                   int64_t group, const Array& offset) {
  Domain each(out);
  each.map({out},
           [source = each.table(bytes), values = each.table(code), sizes = each.table(scales),
            i = each.flat_position(), group_bits = each.word(std::countr_zero(static_cast<uint64_t>(group))),
            shift = each.element(offset.or_else(-0.0, DType::F32)), takes_nibbles = code.count() == 16] {
             const Value byte = bitcast(source.load(takes_nibbles ? i >> 1 : i), Type::U32);
             const Value number =
                 takes_nibbles ? select((i & 1) == 0, nibble(byte, 1), nibble(byte, 0)) : byte;
             return values.load(number) * sizes.load(i >> group_bits) + shift;
           });
}

}  // namespace anygpu::ops
