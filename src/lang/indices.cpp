#include "lang/indices.h"

#include "lang/trace.h"

namespace anygpu::lang {
namespace {

constexpr uint32_t kAnyAlignment = 1U << 31;

SplitIndex constant_index(uint32_t number) { return {0, kAnyAlignment, number}; }

SplitIndex index_sum(const SplitIndex& a, const SplitIndex& b) {
  const Value base = a.is_constant() ? b.base : b.is_constant() ? a.base : a.base + b.base;
  return {base, std::min(a.alignment, b.alignment), a.offset + b.offset};
}

SplitIndex index_product(const SplitIndex& x, uint32_t factor) {
  if (x.is_constant() || factor == 0) return constant_index(x.offset * factor);
  const uint64_t alignment = uint64_t{x.alignment} << std::countr_zero(factor);
  return {x.base * factor, static_cast<uint32_t>(std::min<uint64_t>(alignment, kAnyAlignment)),
          x.offset * factor};
}

// All but the part of the offset that is below the alignment, which cannot carry into the rest.
Value aligned_part(const SplitIndex& x) { return x.base + x.offset / x.alignment * x.alignment; }

SplitIndex index_quotient(const SplitIndex& x, uint32_t divisor) {
  if (x.is_constant()) return constant_index(x.offset / divisor);
  if (divisor <= x.alignment) return {x.base / divisor, x.alignment / divisor, x.offset / divisor};
  return {aligned_part(x) / divisor, 1, 0};
}

SplitIndex index_remainder(const SplitIndex& x, uint32_t divisor) {
  if (divisor <= x.alignment) return constant_index(x.offset % divisor);
  return {aligned_part(x) % divisor, x.alignment, x.offset % x.alignment};
}

bool is_same_node(NodeId first, NodeId second) {
  if (first == second) return true;
  Node a = program().nodes[first];
  const Node& b = program().nodes[second];
  const std::array arguments = std::exchange(a.args, b.args);
  return first != kNoNode && second != kNoNode && is_pure(a.op) && a == b &&
         std::ranges::equal(arguments, b.args, is_same_node);
}

}  // namespace

SplitIndex split_index(Value index) {
  using enum Op;
  index = typed(index, Type::U32);
  const Node node = program().nodes[index.node()];
  if (node.op == Constant) return constant_index(node.literal);
  if (node.op != Add && node.op != Mul && node.op != Div && node.op != Rem && node.op != Shl &&
      node.op != Shr)
    return {index, 1, 0};
  SplitIndex a = split_index({Type::U32, node.args[0]}), b = split_index({Type::U32, node.args[1]});
  if (node.op == Add) return index_sum(a, b);
  if (node.op == Mul && a.is_constant()) std::swap(a, b);
  const uint32_t number = node.op == Shl || node.op == Shr ? 1U << b.offset % 32 : b.offset;
  if (b.is_constant() && (node.op == Mul || node.op == Shl)) return index_product(a, number);
  if (b.is_constant() && std::has_single_bit(number))
    return node.op == Rem ? index_remainder(a, number) : index_quotient(a, number);
  return {{Type::U32, emit(node.op, Type::U32, a.whole().node(), b.whole().node())}, 1, 0};
}

bool is_same_value(Value a, Value b) {
  if (a.is_literal() || b.is_literal()) return a.type() == b.type() && a.literal() == b.literal();
  return is_same_node(a.node(0), b.node(0)) && is_same_node(a.node(1), b.node(1));
}

}  // namespace anygpu::lang
