#include "kernels/loads.h"

#include "lang/indices.h"

namespace anygpu::kernels {
namespace {

// The most elements that one load of a table can have. Allocations end at a multiple of that.
uint32_t longest_vector(const View& table) {
  const uint32_t most = 16 / size_of(table.dtype);
  return 1U << std::countr_zero(static_cast<uint64_t>(table.offset) | most);
}

}  // namespace

void Loads::identify(Signature& signature, const Operands& operands) {
  for (const Operand& operand : operands) signature.add(longest_vector(operand.view));
}

Value Loads::element(const Table& table, Value index) {
  const SplitIndex split = split_index(index);
  const uint32_t count =
      split.is_constant() ? 1 : std::min(split.alignment, longest_vector(operands_[table.number - 1].view));
  const uint32_t lane = split.offset % count, offset = split.offset - lane;
  for (const Vector& known : vectors_) {
    if (known.table == table.number && known.offset == offset && known.elements.size() == count &&
        is_same_value(known.base, split.base))
      return known.elements[lane];
  }
  Values words = table.buffer().load_bits(table.at(split.base) + offset, count);
  for (Value& word : words) word = repeats_ ? words_.at(taken_++) : words_.emplace_back(word);
  vectors_.push_back({table.number, split.base, offset, table.buffer().unpack(words, count)});
  return vectors_.back().elements[lane];
}

}  // namespace anygpu::kernels
