#include "lang/buffer.h"

#include "lang/control.h"
#include "lang/trace.h"

namespace anygpu::lang {
namespace {

bool is_addressable(uint32_t bytes) {
  return bytes >= 4 || target().has(bytes == 1 ? kStorage8 : kStorage16);
}

// Where a piece of under 32 bits lies in its word.
struct Packed {
  Packed(Value index, uint32_t bytes)
      : word(index >> (bytes == 1 ? 2 : 1)),
        shift((index & (4 / bytes - 1)) * (8 * bytes)),
        mask(u32((1U << (8 * bytes)) - 1) << shift) {}

  Value word, shift, mask;
};

NodeId access(Op op, uint32_t binding, Value index, uint32_t bytes, NodeId a = kNoNode, NodeId b = kNoNode) {
  return emit({.op = op,
               .type = op == Op::Store ? Type::Void : Type::U32,
               .args = {index.node(), a, b},
               .literal = binding,
               .width = static_cast<uint8_t>(op == Op::Load ? std::max(1U, bytes / 4) : 1),
               .bytes = static_cast<uint8_t>(bytes)});
}

uint32_t access_size(uint32_t bytes) { return std::min(bytes, target().has(kVectors) ? 16U : 4U); }

// `index` counts units of `bytes`.
Values load_words(uint32_t binding, Value index, uint32_t bytes) {
  if (!is_addressable(bytes)) {
    const Packed packed(index, bytes);
    return {load_words(binding, packed.word, 4)[0] >> packed.shift};
  }
  const uint32_t size = access_size(bytes), pieces = bytes / size;
  Values words;
  for (uint32_t piece = 0; piece < pieces; ++piece) {
    const NodeId loaded = access(Op::Load, binding, pieces == 1 ? index : index * pieces + piece, size);
    for (uint32_t i = 0; i * 4 < size; ++i) words.emplace_back(Type::U32, extract(loaded, i));
  }
  return words;
}

void store_words(uint32_t binding, Value index, uint32_t bytes, const Values& words) {
  if (!is_addressable(bytes)) {
    // Other threads own the rest of the word.
    const Packed packed(index, bytes);
    access(Op::AtomicAnd, binding, packed.word, 4, (~packed.mask).node());
    access(Op::AtomicOr, binding, packed.word, 4, (words[0] << packed.shift).node());
    return;
  }
  const uint32_t size = access_size(bytes), pieces = bytes / size;
  auto word = words.begin();
  for (uint32_t piece = 0; piece < pieces; ++piece) {
    std::vector<NodeId> components;
    for (uint32_t i = 0; i * 4 < size; ++i) components.push_back((word++)->node());
    access(Op::Store, binding, pieces == 1 ? index : index * pieces + piece, size, gather(components));
  }
}

void update_word(uint32_t binding, Value index, const std::function<Value(Value)>& change) {
  Variable seen(load_words(binding, index, 4)[0]), done(constant(Type::Bool, 0));
  repeat([&] {
    break_unless(!done);
    const Value expected = seen;
    seen = Value(Type::U32,
                 access(Op::CompareExchange, binding, index, 4, expected.node(), change(expected).node()));
    done = seen == expected;
  });
}

}  // namespace

Value Buffer::load(Value index) const { return load_vector(index, 1)[0]; }
void Buffer::store(Value index, Value x) const { store_vector(index, {x}); }

Values Buffer::load_vector(Value index, uint32_t count) const {
  return unpack(load_bits(index, count), count);
}

Values Buffer::load_bits(Value index, uint32_t count) const {
  return load_words(binding, typed(index, Type::U32) >> std::countr_zero(count), size_of(dtype) * count);
}

Values Buffer::unpack(const Values& words, uint32_t count) const {
  const uint32_t size = size_of(dtype);
  Values values;
  for (uint32_t byte = 0; byte < size * count; byte += size) {
    const auto first = words.begin() + byte / 4;
    values.push_back(
        decode(dtype, size < 4 ? Values{*first >> (byte % 4 * 8)} : Values(first, first + size / 4)));
  }
  return values;
}

Values Buffer::pack(const Values& values) const {
  uint32_t bytes = 0;
  Values words;
  if (size_of(dtype) == 2 && values.size() > 1) {
    for (size_t i = 0; i < values.size(); i += 2)
      words.push_back(encode_pair(dtype, values[i], values[i + 1]));
    return words;
  }
  for (const Value x : values) {
    const Values encoded = encode(dtype, x);
    if (bytes % 4 == 0) {
      words.insert(words.end(), encoded.begin(), encoded.end());
    } else {
      words.back() = words.back() | (encoded[0] << (bytes % 4 * 8));
    }
    bytes += size_of(dtype);
  }
  return words;
}

void Buffer::store_vector(Value index, const Values& values) const {
  store_words(binding, typed(index, Type::U32) >> std::countr_zero(values.size()),
              size_of(dtype) * values.size(), pack(values));
}

void Buffer::update(Value index, const std::function<Value(Value)>& change) const {
  const auto changed = [&](Value word) { return encode(dtype, change(decode(dtype, {word})))[0]; };
  if (size_of(dtype) > 4) throw Unsupported("atomic updates of 64-bit elements have no kernel");
  if (size_of(dtype) == 4) return update_word(binding, index, changed);
  const Packed packed(index, size_of(dtype));
  update_word(binding, packed.word, [&](Value word) {
    return (word & ~packed.mask) | (changed(word >> packed.shift) << packed.shift);
  });
}

void Buffer::add(Value index, Value x) const {
  const auto add_word = [&](Value place, Value word) {
    return Value(Type::U32, access(Op::AtomicAdd, binding, place, 4, word.node()));
  };
  if (dtype == DType::C64) {
    Buffer{binding, DType::F32}.add(index * 2, real(x));
    Buffer{binding, DType::F32}.add(index * 2 + 1, imag(x));
  } else if (is_long(x.type())) {
    const Value carry = convert(add_word(index * 2, low(x)) + low(x) < low(x), Type::U32);
    add_word(index * 2 + 1, high(x) + carry);
  } else if (dtype == DType::I32 || dtype == DType::U32) {
    add_word(index, bitcast(x, Type::U32));
  } else if (dtype == DType::F32 && target().has(kFloatAtomics)) {
    emit({.op = Op::AtomicAdd, .type = Type::F32, .args = {index.node(), x.node()}, .literal = binding});
  } else {
    update(index, [&](Value old) { return old + x; });
  }
}

void Buffer::raise(Value index, Value x) const { access(Op::AtomicMax, binding, index, 4, x.node()); }

}  // namespace anygpu::lang
