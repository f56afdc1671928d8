#include "kernels/probes.h"

#include "lang/buffer.h"
#include "lang/group.h"
#include "lang/trace.h"
#include "math/extended.h"

namespace anygpu::kernels {
namespace {

using namespace lang;

constexpr uint32_t kThreads = Probe::kThreads;

Values inputs(uint32_t binding) { return Buffer{binding, DType::U32}.load_vector(thread_id() * 4, 4); }

// One word that depends on every bit. Accesses are what a software driver takes longest to compile.
void write(uint32_t binding, const Values& results) {
  Value digest = u32(0);
  for (const Value x : results) {
    for (const Value word : encode(storage_type(x.type()), x))
      digest = (digest ^ (digest >> 15)) * 0x2c1b3c6d + word;
  }
  Buffer{binding, DType::U32}.store(thread_id() + Probe::kInputs, digest);
}

void integers(uint32_t binding) {
  const Values in = inputs(binding);
  const Value a = join(Type::I64, in[0], in[1]), b = join(Type::I64, in[2], in[3]), count = in[0] & 63;
  write(binding,
        {a + b, a * b, a >> count, b << count, a / ((b >> count) | 1), min(a, b), convert(a, Type::F32)});
}

// Neighbouring threads write parts of one word.
template <DType dtype>
void narrow_storage(uint32_t binding) {
  const Buffer buffer = {binding, dtype};
  buffer.store(thread_id() + 4 * Probe::kInputs / size_of(dtype), buffer.load(thread_id() * 3));
}

void vectors(uint32_t binding) {
  const Values in = inputs(binding);
  Buffer{binding, DType::U32}.store_vector(thread_id() * 4 + Probe::kInputs, {in[1], in[2], in[3], in[0]});
}

// Floats from below float16's subnormals to beyond its largest number, ties, zeros, infinities and NaN.
void halves(uint32_t binding) {
  const Values in = inputs(binding);
  const Value bits = (in[0] & 0x807fffffU) | ((in[1] % 48 + 99) << 23), tie = (bits & ~0x1fffU) | 0x1000;
  const auto narrowed = [](Value word) { return encode(DType::F16, bitcast(word, Type::F32))[0]; };
  const auto widened = [](Value word) {
    const Value x = decode(DType::F16, {word});
    return select(math::is_nan(x), 1, x);
  };
  write(binding, {narrowed(bits), narrowed(tie), widened(narrowed(in[2] | 0x7fc00000)), widened(in[2]),
                  widened(in[3] & 0x83ff), widened(in[3] & 0xfc00)});
}

// Any float but NaN, subnormals too, and ties.
void bfloats(uint32_t binding) {
  const Values in = inputs(binding);
  const auto narrowed = [](Value word) {
    const Value x = bitcast(word, Type::F32);
    return encode_pair(DType::BF16, select(math::is_nan(x), INFINITY, x), 1);
  };
  write(binding, {narrowed(in[0]), narrowed((in[1] << 16) | 0x8000), narrowed(in[2] & 0x807fffffU)});
}

void exact_products(uint32_t binding) {
  const Values in = inputs(binding);
  const auto near_one = [](Value word) { return bitcast((word >> 9) | 0x3f800001, Type::F32); };
  write(binding, {math::exact_product(near_one(in[0]), near_one(in[1])).low});
}

// Every distance matters to the result, and so does each partner.
void shuffles(uint32_t binding) {
  Variables state({inputs(binding)[0]});
  butterfly(state, 1, u32(kThreads),
            [&](Value, const Values& theirs) { state[0] = state[0] * 3 + theirs[0]; });
  write(binding, state);
}

// Small whole numbers add up exactly in any order.
void float_sums(uint32_t binding) {
  const Values in = inputs(binding);
  Buffer{binding, DType::F32}.add(in[0] % 61 + Probe::kInputs, convert(in[1] & 255, Type::F32));
}

// Small whole numbers add up exactly in any order. So do float16's subnormals, which must not be flushed.
template <DType dtype>
void dots(uint32_t binding) {
  const Values in = inputs(binding);
  const auto digit = [](Value word) { return convert(word & 15, Type::F32) - 7; };
  const auto pair = [&](Value word, double unit) {
    return encode_pair(dtype, digit(word) * unit, digit(word >> 4) * unit);
  };
  const Value sum = add_dot(dtype, pair(in[0], 0x1p-24), pair(in[1], 0x1p10), digit(in[2]));
  write(binding, {convert(sum * 0x1p14, Type::I32)});
}

// (a b + a b^T) with its rows scaled: it loads a matrix by rows, by columns and with no pitch, and stores.
// The factors are small whole numbers, or so many of the smallest subnormal.
template <DType dtype, Feature feature>
void products(uint32_t binding) {
  constexpr uint32_t kSide = 16, kPitch = kSide / 2, kSecond = kSide * kPitch;  // in words
  const Target& gpu = target();
  const Buffer pairs = {0, dtype};
  const Shared factors(Type::U32, 2 * kSecond), scales(Type::F32, kThreads), sums(Type::F32, kThreads);
  const Value random = Buffer{binding, DType::U32}.load(thread_id());
  constexpr double kUnit = feature == kMatrixSubnormals ? 0x1p-24 : 1;
  const auto digit = [&](uint32_t shift) { return convert((random >> shift) & 7, Type::F32) - 3; };
  const Value row = thread_id() / kSide % gpu.matrix_rows, column = thread_id() % gpu.matrix_columns;
  factors.store(thread_id(), pairs.pack({digit(0) * kUnit, digit(3) * kUnit})[0]);
  scales.store(thread_id(), digit(6) * (1 / (kUnit * kUnit)));
  barrier();
  Variable result(constant(Type::F32, 0));
  if (gpu.has(feature)) {
    use_matrices(dtype);
    const Value left = load_matrix(Type::LeftMatrix, {factors, u32(0), kPitch});
    Value total = constant(Type::SumMatrix, 0);
    for (const bool by_columns : {false, true})
      total = multiply_add(left, load_matrix(Type::RightMatrix, {factors, u32(kSecond), kPitch, by_columns}),
                           total);
    total = total * load_matrix(Type::SumMatrix, {scales, u32(0), 0, true});
    when(subgroup_id() == 1, [&] { store_matrix({sums, u32(0), kSide}, total); });
    barrier();
    result = sums.load(row * kSide + column);
  } else {
    const auto at = [&](Value line, Value place) {
      return decode(dtype, {factors.load(line * kPitch + place / 2) >> (place % 2 * 16)});
    };
    loop(gpu.matrix_depth,
         [&](Value k) { result = result + at(row, k) * (at(kSide + k, column) + at(kSide + column, k)); });
    result = result * scales.load(row);
  }
  write(binding, {convert(result, Type::I32)});
}

// Each element learns its row and column, and the subgroup whether any is the last.
void matrix_elements(uint32_t binding) {
  const Target& gpu = target();
  const uint32_t columns = gpu.matrix_columns, count = gpu.matrix_rows * columns;
  const Shared numbers(Type::F32, kThreads), results(Type::F32, kThreads);
  numbers.store(thread_id(), convert(inputs(binding)[0] & 255, Type::F32));
  barrier();
  const auto mixed = [](Value x, Value of_row, Value of_column) {
    return (x * 256 + of_row) * 256 + of_column;
  };
  const Value place = thread_id() % count;
  if (!gpu.has(kMatrixElements))
    return write(binding,
                 {mixed(numbers.load(place), numbers.load(place / columns), numbers.load(place % columns))});
  use_matrices(DType::F16);
  const auto elements = [&](uint32_t pitch, bool by_columns) {
    return elements_of(load_matrix(Type::SumMatrix, {numbers, u32(0), pitch, by_columns}));
  };
  Values all = elements(columns, false);
  const Values of_rows = elements(0, true), of_columns = elements(0, false);
  for (size_t i = 0; i < all.size(); ++i) all[i] = mixed(all[i], of_rows[i], of_columns[i]);
  when(subgroup_any(thread_id() == kThreads - 1),
       [&] { store_matrix({results, u32(0), columns}, matrix_of(Type::SumMatrix, all)); });
  barrier();
  write(binding, {results.load(place)});
}

// Sums that become a left factor in registers must come back from a product with the identity.
template <DType dtype>
void matrix_layout(uint32_t binding) {
  const Target& gpu = target();
  const uint32_t columns = gpu.matrix_columns;
  const Value place = thread_id() % (gpu.matrix_rows * columns);
  if (!gpu.has(kMatrixLayout)) return write(binding, {convert(place, Type::F32)});
  use_matrices(dtype);
  const Shared numbers(Type::F32, kThreads), identity(Type::U32, kThreads), results(Type::F32, kThreads);
  const auto entry = [&](Value n) { return convert(n / columns == n % columns, Type::F32); };
  numbers.store(thread_id(), convert(place, Type::F32));
  identity.store(thread_id(), encode_pair(dtype, entry(2 * thread_id()), entry(2 * thread_id() + 1)));
  barrier();
  const Values sums = elements_of(load_matrix(Type::SumMatrix, {numbers, u32(0), columns}));
  Values words;
  for (size_t i = 0; i < sums.size(); i += 2) words.push_back(encode_pair(dtype, sums[i], sums[i + 1]));
  const Value product = multiply_add(matrix_of(Type::LeftMatrix, words),
                                     load_matrix(Type::RightMatrix, {identity, u32(0), columns / 2}),
                                     constant(Type::SumMatrix, 0));
  when(subgroup_id() == 1, [&] { store_matrix({results, u32(0), columns}, product); });
  barrier();
  write(binding, {results.load(place)});
}

constexpr std::array kProbes = {Probe{kInt64, integers},
                                Probe{kStorage8, narrow_storage<DType::U8>},
                                Probe{kStorage16, narrow_storage<DType::U16>},
                                Probe{kVectors, vectors},
                                Probe{kFloat16, halves},
                                Probe{kBfloat16, bfloats},
                                Probe{kFma, exact_products},
                                Probe{kSubgroups, shuffles},
                                Probe{kFloatAtomics, float_sums},
                                Probe{kHalfDots, dots<DType::F16>},
                                Probe{kBfloatDots, dots<DType::BF16>},
                                Probe{kHalfMatrices, products<DType::F16, kHalfMatrices>},
                                Probe{kBfloatMatrices, products<DType::BF16, kBfloatMatrices>},
                                Probe{kMatrixSubnormals, products<DType::F16, kMatrixSubnormals>},
                                Probe{kMatrixElements, matrix_elements},
                                Probe{kMatrixLayout, matrix_layout<DType::F16>},
                                Probe{kMatrixLayout, matrix_layout<DType::BF16>, kBfloatMatrices}};

}  // namespace

std::span<const Probe> probes() { return kProbes; }

}  // namespace anygpu::kernels
