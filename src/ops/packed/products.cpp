#include "ops/domain.h"
#include "ops/packed/fields.h"

namespace anygpu::ops {
namespace {

// A decoder's elements, one at each place of (chosen row, input).
class Unpacking final : public Composite {
 public:
  Unpacking(Domain& each, const PackedMatrix& weight, const Array& chosen)
      : function_(weight.decoder.element.function) {
    // The decoder's operands come first, so its handles hold.
    each.operands = weight.decoder.element.operands;
    handles_ = {.row = chosen.exists() ? each.element(chosen.unsqueeze(1), DType::I64) : each.coordinate(0),
                .input = each.coordinate(1),
                .rows = each.word(weight.rows),
                .down = each.word(weight.strides[0]),
                .across = each.word(weight.strides[1])};
    if (chosen.exists())
      handles_.check = each.check("index {index} is out of range for a weight of {size} rows", true);
  }

  Values call(const Arguments& arguments) const override {
    const auto& [chosen, input, rows, down, across, check] = handles_;
    Value row = chosen;
    if (check.exists()) {
      const Value is_inside = row >= 0 && row < convert(rows, Type::I64);
      check.fail_if(!is_inside, row, rows);
      row = select(is_inside, low(row), 0);
    }
    return function_.call({arguments.operands, {row * down + input * across, row, input}});
  }

  void identify(Signature& signature) const override {
    signature.add(reinterpret_cast<uintptr_t>(&unpack), handles_);
    function_.identify(signature);
  }

  size_t length() const override { return 1; }

 private:
  struct Handles {
    Input row, input, rows, down, across;
    Check check;
  };

  const Function& function_;
  Handles handles_;
};

Expression finish_of(const Epilogue& epilogue) {
  const auto& [row_scales, column_scales, bias] = epilogue;
  if (!row_scales.exists() && !column_scales.exists() && !bias.exists()) return {};
  Operands operands;
  const auto number = [&](const Array& array, double otherwise) {
    return operands.add(array.or_else(otherwise, DType::F32).element(4, DType::F32));
  };
  const Input first = number(row_scales, 1), second = number(column_scales, 1), shift = number(bias, 0);
  return {[=](Value sum) { return fma(sum * first, second, shift); }, operands};
}

}  // namespace

void packed_linear(const Output& out, const Array& input, const PackedMatrix& weight,
                   const PackedProduct& options) {
  // Runs of inputs are loaded as vectors.
  const bool is_aligned = input.is_contiguous() && input.offset % 8 == 0;
  const Array x = is_aligned ? input : empty_like(input);
  if (!is_aligned) copy(x, input);

  enum : uint8_t { kExpert, kDepth, kRow, kColumn };
  const int64_t experts = options.ends.exists() ? options.ends.count() : 1;
  Decoder decoder = weight.decoder;
  decoder.rows = {weight.rows / experts, 0, 0, 0};
  decoder.columns = Dims(4, 0);
  decoder.rows[options.sums_rows ? kDepth : kColumn] = decoder.columns[options.sums_rows ? kColumn : kDepth] =
      1;
  View weights = {.dtype = x.dtype};
  for (size_t axis = 0; axis < 4; ++axis)
    weights.strides.push_back(decoder.rows[axis] * weight.strides[0] +
                              decoder.columns[axis] * weight.strides[1]);
  Contraction product = {.shape = {experts, x.size(1), x.size(0), out.size(1)},
                         .rows = only_axis(kRow),
                         .columns = only_axis(kColumn),
                         .depth = only_axis(kDepth),
                         .left = {x.move_axis(0, 1).unsqueeze(2).unsqueeze(0).view()},
                         .right = {.view = weights, .decoder = &decoder},
                         .finish = finish_of(options.epilogue),
                         .output = out.unsqueeze(0).unsqueeze(0).view()};
  const Array ends = options.ends.exists() ? contiguous(options.ends).as_bits() : Array();
  if (ends.exists()) product.ragged = {kRow, ends.view()};
  contract(out.launcher(), product);
}

void unpack(const Output& out, const PackedMatrix& weight, const Array& chosen) {
  Domain each(out);
  const Unpacking unpacking(each, weight, chosen);
  each.map({out}, Function::lengthy(Function(unpacking)));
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
               word = word | field(byte, 1, 4) << (4 * i) | field(byte, 0, 4) << (4 * i + 16);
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
                 takes_nibbles ? select((i & 1) == 0, field(byte, 1, 4), field(byte, 0, 4)) : byte;
             return values.load(number) * sizes.load(i >> group_bits) + shift;
           });
}

}  // namespace anygpu::ops
