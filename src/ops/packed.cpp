#include "ops/packed.h"

#include "lang/indices.h"
#include "ops/domain.h"

namespace anygpu::ops {
namespace {

Value nibble(Value word, Value number) {
  return bitcast(word, Type::U32) >> split_index(number * u32(4)).whole() & 15;
}

uint8_t bits_below(int64_t power_of_two) { return std::min(std::countr_zero<uint64_t>(power_of_two), 31); }

// (nibble - 8) * scale + zero. A nibble whose place is known goes straight into a float's fraction, which is
// quicker than a conversion. With four bits to spare, neighbouring nibbles share a shift too.
Value int4_weight(Value word, Value number, Value scale, Value zero, bool has_spare_bits) {
  const SplitIndex known = split_index(number);
  if (!known.is_constant()) return fma(convert(nibble(word, number), Type::F32) - 8, scale, zero);
  const int exponent = known.offset % 2 == 0 && has_spare_bits ? 8 : 4, place = 23 - exponent,
            shift = place - 4 * static_cast<int>(known.offset);
  const Value fraction = (shift > 0 ? word << shift : word >> -shift) & (15U << place);
  return fma(bitcast(fraction | ((127U + exponent) << 23), Type::F32), scale,
             fma(scale, -8 - (1 << exponent), zero));
}

}  // namespace

PackedMatrix PackedMatrix::of_bytes(const Array& matrix) {
  Operands operands;
  const auto weight = [bytes = Stored{operands.table(matrix.view())}](Value index) {
    return convert(bytes[index], Type::F32);
  };
  return {matrix.size(0), matrix.size(1), {.element = {weight, operands}, .run = 4}, matrix.strides};
}

PackedMatrix PackedMatrix::of_codes(const Array& bytes, int64_t rows, int64_t depth, const Array& code,
                                    const Array& scales, int64_t group) {
  Operands operands;
  const auto weight = [pairs = Stored{operands.table(bytes.view())}, values = operands.table(code.view()),
                       sizes = Stored{operands.table(scales.view())},
                       group_bits = bits_below(group)](Value index) {
    return values.load(nibble(pairs[index / 2], (index + 1) % 2)) * sizes[index >> group_bits];
  };
  return {rows, depth, {.element = {weight, operands}, .run = 8, .rounds = true}};
}

// A tile has 8 rows by 32 * `inner` inputs. Each row has 4 lanes there, and each lane `inner` words.
PackedMatrix PackedMatrix::of_int4_tiles(const Array& tiles, const Array& pairs, int64_t group, DType dtype) {
  const auto inner = static_cast<uint8_t>(tiles.size(3));
  const int64_t rows = 8 * tiles.size(0);
  Operands operands;
  const auto weight = [inner, words = Stored{operands.table(tiles.as_bits().view())},
                       scales = Stored{operands.table(pairs.view())},
                       across = operands.add(Operand::word(tiles.size(1))),
                       outputs = operands.add(Operand::word(rows)), group_bits = bits_below(group),
                       is_narrow = size_of(dtype) == 2](Value, Value row, Value input) {
    const Value tile = row / 8 * across + input / (32 * inner), lane = row % 8 * 4 + input % 8 / 2,
                pair = ((input >> group_bits) * outputs + row) * 2;
    return int4_weight(words[(tile * 32 + lane) * inner + input / 32 % inner], input / 8 % 4 + input % 2 * 4,
                       scales[pair], scales[pair + 1], is_narrow);
  };
  return {rows,
          32 * inner * tiles.size(1),
          {.element = {weight, operands}, .run = 32U * inner, .interleaves_rows = true}};
}

void packed_linear(const Output& out, const Array& input, const PackedMatrix& weight,
                   const Epilogue& epilogue) {
  expect(weight.rows * weight.depth <= UINT32_MAX, "the weight has over 2^32 elements");
  // Runs of inputs are loaded as vectors.
  const bool is_aligned = input.is_contiguous() && input.offset % 8 == 0;
  const Array x = is_aligned ? input : empty_like(input);
  if (!is_aligned) copy(x, input);
  // Over (depth, the input's rows, the weight's rows).
  Decoder decoder = weight.decoder;
  decoder.rows = {0, 0, 1};
  decoder.columns = {1, 0, 0};
  Contraction product = {
      .shape = {weight.depth, x.size(0), weight.rows},
      .rows = only_axis(1),
      .columns = only_axis(2),
      .depth = only_axis(0),
      .left = {x.move_axis(0, 1).unsqueeze(2).view()},
      .right = {.view = {.dtype = x.dtype, .strides = {weight.strides[1], 0, weight.strides[0]}},
                .decoder = &decoder},
      .output = out.unsqueeze(0).view()};
  const auto& [row_scales, column_scales, bias] = epilogue;
  if (row_scales.exists() || column_scales.exists() || bias.exists()) {
    const auto number = [&](const Array& array, double otherwise) {
      return product.finish.operands.add(array.or_else(otherwise, DType::F32).element(3, DType::F32));
    };
    product.finish.function = [first = number(row_scales, 1), second = number(column_scales, 1),
                               shift = number(bias, 0)](Value sum) {
      return fma(sum * first, second, shift);
    };
  }
  contract(out.launcher(), product);
}

void pack_int4(const Output& tiles, const Array& bytes) {
  const Array words = tiles.as_bits().unflatten(2, 8, 4).move_axis(2, 1);
  Domain each(words);
  each.map({words},
           [source = each.table(bytes), row = each.position({8, 1, 0, 0, 0}),
            first = each.position({0, 0, 32 * tiles.size(3), 2, 32}), rows = each.word(bytes.size(0)),
            down = each.word(bytes.stride(0)), across = each.word(bytes.stride(1))] {
             Value word = u32(0);
             for (int i = 0; i < 4; ++i) {
               const Value byte = source.load(min(row, rows - 1) * down + ((first >> 1) + 4 * i) * across);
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
