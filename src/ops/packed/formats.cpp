#include "ops/packed/fields.h"

// Each format is a function from its parts to a decoder. Kernels do not check their addresses, so it first
// checks all sizes.
namespace anygpu::ops {
namespace {

// Takes a format's parts, and makes its decoder's operands of them.
class Reader {
 public:
  // A matrix of any layout, inside a kernel.
  struct Grid {
    Value at(Value row, Value column) const { return table[row * down + column * across]; }

    Stored table;
    Input down, across;
  };

  // Division by the size of a group.
  struct Grouping {
    Value of(Value index) const { return simplified(odd.exists() ? (index >> shift) / odd : index >> shift); }

    uint8_t shift;
    Input odd;
  };

  explicit Reader(const PackedParts& parts) : parts(parts) {}

  void require(bool condition, const std::string& otherwise) const {
    if (condition) return;
    throw std::runtime_error("a weight of " + std::to_string(parts.rows) + " x " +
                             std::to_string(parts.depth) + " in the format " + std::string(parts.format) +
                             " " + otherwise);
  }

  bool has(size_t number) const { return number < parts.arrays.size() && parts.arrays[number].exists(); }

  Array part(size_t number, const std::string& name, bool (*is_dtype)(DType), const char* dtypes) const {
    require(has(number) && parts.arrays[number].storage != nullptr, "lacks its " + name);
    require(is_dtype(parts.arrays[number].dtype), "must have " + name + " of " + dtypes);
    return parts.arrays[number];
  }
  Array bytes(size_t number, const std::string& name) const {
    return part(number, name, [](DType dtype) { return dtype == DType::U8; }, "uint8");
  }
  Array words(size_t number, const std::string& name) const {
    return part(number, name, [](DType dtype) { return dtype == DType::I32; }, "int32").as_bits();
  }
  Array floats(size_t number, const std::string& name) const {
    return part(
        number, name, [](DType dtype) { return value_type(dtype) == Type::F32; }, "floats of up to 32 bits");
  }

  // Of any shape.
  Stored flat(const Array& array, const std::string& name, int64_t count) {
    return {operands_.table(flat_view(array, name, count))};
  }

  StoredBytes flat_bytes(const Array& array, int64_t count) {
    const View bytes = flat_view(array, "bytes", count);
    const int64_t first = bytes.offset / 16 * 4, end = ceil_div(bytes.end, 4), skew = bytes.offset % 16;
    return {{operands_.table({bytes.storage, DType::U32, first, {1}, first, end})},
            skew != 0 ? word(skew) : Input(),
            word(std::max<int64_t>(end - first - 1, 0) / 4)};
  }

  Grid grid(Array array, const std::string& name, Dims shape, bool is_transposed = false) {
    if (is_transposed) std::swap(shape[0], shape[1]);
    require(array.shape == shape,
            "must have " + name + " of shape " + listed(shape) + ", but has " + listed(array.shape));
    if (is_transposed) array = array.move_axis(0, 1);
    return {{operands_.table(array.view())}, word(array.stride(0)), word(array.stride(1))};
  }

  int64_t group(size_t axis) const {
    require(parts.group.size() == 2 && parts.group[axis] > 0, "needs the positive sizes of a group");
    return parts.group[axis];
  }

  Grouping grouping(int64_t size, int64_t length) {
    if (size >= length) size = int64_t{1} << 32;  // one kernel serves all lengths
    const int shift = std::min(std::countr_zero<uint64_t>(size), 31);
    return {static_cast<uint8_t>(shift), size >> shift > 1 ? word(size >> shift) : Input()};
  }

  Input word(int64_t number) { return operands_.add(Operand::word(number)); }

  PackedMatrix matrix(const Function& element, Decoder decoder) const {
    decoder.element = {element, operands_};
    return {parts.rows, parts.depth, decoder, copies_};
  }

  const PackedParts& parts;

 private:
  View flat_view(const Array& array, const std::string& name, int64_t count) {
    require(array.count() == count,
            "must have " + std::to_string(count) + " " + name + ", but has " + std::to_string(array.count()));
    return copies_.emplace_back(contiguous(array)).view();
  }

  static std::string listed(const Dims& shape) {
    std::string text;
    for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
    return "[" + text + "]";
  }

  Operands operands_;
  std::vector<Array> copies_;
};

// A matrix of int8 or float8, and perhaps a scale for each block of `group`.
PackedMatrix scaled_bytes(Reader& reader) {
  const auto& [format, arrays, rows, depth, group, dtype] = reader.parts;
  const Array matrix =
      reader.part(0, "elements", [](DType of) { return of == DType::I8 || is_float8(of); }, "int8 or float8");
  const Stored elements = reader.grid(matrix, "elements", {rows, depth}).table;
  Reader::Grid scales = {};
  Reader::Grouping down = {}, across = {};
  if (reader.has(1)) {
    scales = reader.grid(reader.floats(1, "scales"), "scales",
                         {ceil_div(rows, reader.group(0)), ceil_div(depth, reader.group(1))});
    down = reader.grouping(reader.group(0), rows), across = reader.grouping(reader.group(1), depth);
  }
  const auto weight = [=](Value index, Value row, Value input) {
    const Value x = convert(elements[index], Type::F32);
    return scales.table.exists() ? x * scales.at(down.of(row), across.of(input)) : x;
  };
  PackedMatrix packed = reader.matrix(weight, {.run = reader.has(1) ? 16U : 4U, .rounds = reader.has(1)});
  packed.strides = matrix.strides;
  return packed;
}

// bitsandbytes' NF4 and FP4: code[nibble] * scales[index / group], with the high nibble first.
PackedMatrix codes(Reader& reader) {
  const int64_t count = reader.parts.rows * reader.parts.depth;
  const auto weight =
      [bytes = reader.flat(reader.bytes(0, "bytes"), "bytes", ceil_div(count, 2)),
       code = reader.flat(reader.floats(1, "values of its code"), "values of its code", 16),
       scales = reader.flat(reader.floats(2, "scales"), "scales", ceil_div(count, reader.group(1))),
       group = reader.grouping(reader.group(1), count)](Value index) {
        return code.load(field(bytes[index / 2], (index + 1) % 2, 4)) * scales[group.of(index)];
      };
  return reader.matrix(weight, {.run = 8, .rounds = true});
}

// (nibble - 8) * scale + zero. A nibble whose place is known goes straight into a float's fraction, which is
// quicker than a conversion. With four bits to spare, neighbouring nibbles share a shift too.
Value int4_weight(Value word, Value number, Value scale, Value zero, bool has_spare_bits) {
  const SplitIndex known = split_index(number);
  if (!known.is_constant()) return fma(convert(field(word, number, 4), Type::F32) - 8, scale, zero);
  const int exponent = known.offset % 2 == 0 && has_spare_bits ? 8 : 4, place = 23 - exponent,
            shift = place - 4 * static_cast<int>(known.offset);
  const Value fraction = (shift > 0 ? word << shift : word >> -shift) & (15U << place);
  return fma(bitcast(fraction | ((127U + exponent) << 23), Type::F32), scale,
             fma(scale, -8 - (1 << exponent), zero));
}

// The layout of PyTorch's CUDA kernels, so that their checkpoints load. A tile has 8 rows by 32 * `inner`
// inputs. Each row has 4 lanes there, and each lane `inner` words. A scale and a zero lie at (input / group,
// row).
PackedMatrix int4_tiles(Reader& reader) {
  const auto& [format, arrays, rows, depth, group, dtype] = reader.parts;
  const Array tiles = reader.words(0, "tiles");
  const int64_t words = tiles.rank() == 4 ? tiles.size(3) : 0;
  reader.require((words == 1 || words == 2 || words == 4) && rows % 8 == 0 && depth % (32 * words) == 0,
                 "must come from _convert_weight_to_int4pack");
  const auto weight = [inner = static_cast<uint8_t>(words),
                       all = reader.flat(tiles, "words", rows * depth / 8),
                       pairs = reader.flat(reader.floats(1, "scales and zeros"), "scales and zeros",
                                           2 * rows * ceil_div(depth, reader.group(1))),
                       across = reader.word(depth / (32 * words)), outputs = reader.word(rows),
                       groups = reader.grouping(reader.group(1), depth),
                       is_narrow = size_of(dtype) == 2](Value, Value row, Value input) {
    const Value tile = row / 8 * across + input / (32 * inner), lane = row % 8 * 4 + input % 8 / 2,
                pair = (groups.of(input) * outputs + row) * 2;
    return int4_weight(all[(tile * 32 + lane) * inner + input / 32 % inner], input / 8 % 4 + input % 2 * 4,
                       pairs[pair], pairs[pair + 1], is_narrow);
  };
  return reader.matrix(weight, {.run = 32, .side_by_side = 2});
}

// A matrix of small unsigned integers, several to a word.
struct Integers {
  // AWQ puts the even rows of a word first.
  enum class Along : uint8_t { Columns, Rows, AwqRows };

  Value at(Value row, Value column) const {
    const uint32_t count = 32 / bits;
    if (along == Along::Columns) return field(words.at(row, column / count), column % count, bits);
    const Value word = words.at(row / count, column);
    return field(is_less_one ? word + UINT32_MAX / ((1U << bits) - 1) : word,
                 along == Along::Rows ? row % count : row % 8 / 2 + row % 2 * 4, bits);
  }

  Reader::Grid words;
  Along along;
  uint8_t bits;
  // As the zeros of GPTQ's first format are. GPTQModel subtracts from whole words, so the ones may carry.
  bool is_less_one;
};

// scale * (code - zero), from words, scales, packed zeros and each input's group. Without zeros, the middle
// code is zero. Without the groups, they are runs of inputs.
template <uint8_t bits, Integers::Along along, bool is_transposed, bool is_gptq_v1 = false>
PackedMatrix grouped_integers(Reader& reader) {
  using enum Integers::Along;
  const int64_t rows = reader.parts.rows, depth = reader.parts.depth,
                count = ceil_div(depth, reader.group(1));
  const auto integers = [&](size_t number, const std::string& name, int64_t columns, Integers::Along order) {
    const Dims shape = {ceil_div(rows, order == Columns ? 1 : 32 / bits),
                        ceil_div(columns, order == Columns ? 32 / bits : 1)};
    return Integers{reader.grid(reader.words(number, name), name, shape, is_transposed), order, bits,
                    is_gptq_v1 && order == Rows};
  };
  const auto weight =
      [codes = integers(0, "words", depth, along),
       scales = reader.grid(reader.floats(1, "scales"), "scales", {rows, count}, is_transposed),
       zeros = reader.has(2) ? integers(2, "zeros", count, along == Columns ? Rows : along) : Integers(),
       listed = reader.has(3) ? reader.flat(reader.words(3, "groups"), "groups", depth) : Stored(),
       groups = reader.grouping(reader.group(1), depth),
       last = reader.word(count - 1)](Value, Value row, Value input) {
        const Value group = listed.exists() ? min(listed[input], last) : groups.of(input),
                    zero = zeros.words.table.exists() ? zeros.at(row, group) : u32(1 << (bits - 1));
        return scales.at(row, group) * (number(codes.at(row, input)) - number(zero));
      };
  PackedMatrix packed = reader.matrix(
      weight, {.run = reader.has(3) ? 8U : 32U, .side_by_side = is_transposed ? 8U : 1U, .rounds = true});
  if (along != Columns) packed.strides = {1, rows};
  return packed;
}

// Blocks of 32 codes in 16 bytes, the low nibble first, and an exponent for each.
PackedMatrix mxfp4_planes(Reader& reader) {
  const int64_t count = reader.parts.rows * reader.parts.depth;
  reader.require(reader.parts.depth % 32 == 0, "must have rows of whole blocks of 32");
  const auto weight = [bytes = reader.flat(reader.bytes(0, "bytes"), "bytes", count / 2),
                       exponents =
                           reader.flat(reader.bytes(1, "scales"), "scales", count / 32)](Value index) {
    return mxfp4(field(bytes[index / 2], index % 2, 4), exponents[index / 32]);
  };
  return reader.matrix(weight, {.run = 32});
}

PackedMatrix gguf_blocks(Reader& reader, uint8_t number) {
  const GgufType& type = gguf_types()[number];
  const int64_t blocks = reader.parts.rows * reader.parts.depth / type.elements;
  reader.require(reader.parts.depth % type.elements == 0,
                 "must have rows of whole blocks of " + std::to_string(type.elements));
  const auto weight =
      [number, bytes = reader.flat_bytes(reader.bytes(0, "bytes"), blocks * type.bytes)](Value index) {
        const GgufType& own = gguf_types()[number];
        return own.element({bytes, index / own.elements * own.bytes, split_index(index).alignment >= 4},
                           index % own.elements);
      };
  return reader.matrix(weight, {.run = 32});
}

struct PackedFormat {
  const char* name;
  PackedMatrix (*read)(Reader& reader);
};

constexpr std::array kFormats = {
    PackedFormat{"BYTES", scaled_bytes},
    PackedFormat{"CODES", codes},
    PackedFormat{"INT4", int4_tiles},
    PackedFormat{"GPTQ2", grouped_integers<2, Integers::Along::Columns, true>},
    PackedFormat{"GPTQ4", grouped_integers<4, Integers::Along::Columns, true>},
    PackedFormat{"GPTQ8", grouped_integers<8, Integers::Along::Columns, true>},
    PackedFormat{"GPTQ_V1_2", grouped_integers<2, Integers::Along::Columns, true, true>},
    PackedFormat{"GPTQ_V1_4", grouped_integers<4, Integers::Along::Columns, true, true>},
    PackedFormat{"GPTQ_V1_8", grouped_integers<8, Integers::Along::Columns, true, true>},
    PackedFormat{"AWQ4", grouped_integers<4, Integers::Along::AwqRows, true>},
    PackedFormat{"COMPRESSED4", grouped_integers<4, Integers::Along::Columns, false>},
    PackedFormat{"COMPRESSED8", grouped_integers<8, Integers::Along::Columns, false>},
    PackedFormat{"MXFP4", mxfp4_planes},
};

constexpr std::string_view kGguf = "GGUF_";

}  // namespace

PackedMatrix PackedMatrix::of(const PackedParts& parts) {
  Reader reader(parts);
  reader.require(
      parts.rows >= 0 && parts.depth >= 0 && parts.rows <= UINT32_MAX / std::max<int64_t>(parts.depth, 1),
      "must have from 0 to 2^32 - 1 elements");
  for (const auto& [name, read] : kFormats) {
    if (parts.format == name) return read(reader);
  }
  const std::string_view own = parts.format.starts_with(kGguf) ? parts.format.substr(kGguf.size()) : "";
  const auto type = std::ranges::find(gguf_types(), own, &GgufType::name);
  reader.require(type != gguf_types().end(), "cannot be read, since there is no such format");
  return gguf_blocks(reader, type - gguf_types().begin());
}

std::vector<std::string> packed_formats() {
  std::vector<std::string> names;
  for (const PackedFormat& format : kFormats) names.emplace_back(format.name);
  for (const GgufType& type : gguf_types()) names.push_back(std::string(kGguf) + type.name);
  return names;
}

}  // namespace anygpu::ops
