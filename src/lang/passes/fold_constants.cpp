
#include "lang/passes/passes.h"
#include "lang/passes/rewriter.h"

namespace anygpu::lang {
namespace {

using enum Op;

bool is_exact(Type type) { return is_integer(type) || type == Type::Bool; }

// `a` and `b` are the bits of operands of `type`. What the GPU leaves undefined gets some value.
std::optional<uint64_t> evaluate(Op op, Type type, uint64_t a, uint64_t b) {
  const uint64_t sign = is_signed(type) ? all_bits(type) / 2 + 1 : 0;
  const bool less = (a ^ sign) < (b ^ sign);
  const uint64_t count = b % (uint64_t{8} * size_of(type));
  switch (op) {
    case Add: return a + b;
    case Sub: return a - b;
    case Mul: return a * b;
    case MulHigh: return is_wide(type) ? std::nullopt : std::optional((a * b) >> 32);
    case Div: return b == 0 ? 0 : a / b;
    case Rem: return b == 0 ? 0 : a % b;
    case Min: return less ? a : b;
    case Max: return less ? b : a;
    case And: return a & b;
    case Or: return a | b;
    case Xor: return a ^ b;
    case Not: return ~a;
    case Shl: return a << count;
    case Shr: return ((a ^ sign) >> count) - (sign >> count);
    case Equal: return a == b;
    case Less: return less;
    case LessEqual: return less || a == b;
    default: return std::nullopt;
  }
}

// What `x op constant` comes to, if that takes no operation.
NodeId with_constant(Rewriter& out, const Node& node, NodeId x, uint64_t bits) {
  const bool none = bits == 0, all = bits == all_bits(node.type);
  switch (node.op) {
    case Add:
    case Sub:
    case Xor: return none ? x : kNoNode;
    case Or: return none ? x : all ? out.constant(node.type, bits) : kNoNode;
    case And: return all ? x : none ? out.constant(node.type, 0) : kNoNode;
    case Mul:
    case Div: return bits == 1 ? x : none ? out.constant(node.type, 0) : kNoNode;
    case Rem: return bits <= 1 ? out.constant(node.type, 0) : kNoNode;
    // WGSL refuses a count that it can see to be too large, even in a branch that is never taken.
    case Shl:
    case Shr: return none || bits >= uint64_t{8} * size_of(node.type) ? x : kNoNode;
    default: return kNoNode;
  }
}

NodeId fold_arithmetic(Rewriter& out, const Node& node) {
  const Node a = out[node.args[0]], b = out[node.args[1]];
  if (!is_exact(a.type)) return kNoNode;
  if (a.op == Constant && b.op == Constant) {
    if (const auto bits = evaluate(node.op, a.type, a.literal, b.literal))
      return out.constant(node.type, *bits);
  }
  if (node.op == Not) return a.op == Not ? a.args[0] : kNoNode;
  if (b.op == Constant) return with_constant(out, node, node.args[0], b.literal);
  const bool commutes = node.op == Add || node.op == Mul || node.op == And || node.op == Or || node.op == Xor;
  return a.op == Constant && commutes ? with_constant(out, node, node.args[1], a.literal) : kNoNode;
}

// kNoNode if the node is needed as it is.
NodeId fold(Rewriter& out, const Node& node) {
  const Node a = out[node.args[0]], b = out[node.args[1]];
  const bool is_known = a.op == Constant;
  switch (node.op) {
    case Select:
      if (is_known) return node.args[a.literal != 0 ? 1 : 2];
      return node.args[1] == node.args[2] ? node.args[1] : kNoNode;
    case Bitcast:
      if (is_known) return out.constant(node.type, a.literal);
      return a.op == Bitcast && out[a.args[0]].type == node.type ? a.args[0] : kNoNode;
    case Extract: return a.op == Vector ? a.args[node.literal] : kNoNode;
    case Join:
      return is_known && b.op == Constant ? out.constant(node.type, a.literal | b.literal << 32) : kNoNode;
    case Low: return is_known ? out.constant(node.type, a.literal) : a.op == Join ? a.args[0] : kNoNode;
    case High:
      return is_known ? out.constant(node.type, a.literal >> 32) : a.op == Join ? a.args[1] : kNoNode;
    default: return node.op >= Add && node.op <= LessEqual ? fold_arithmetic(out, node) : kNoNode;
  }
}

}  // namespace

Program fold_constants(const Program& program) {
  return Rewriter::run(program, [](Rewriter& out, const Node& node) {
    const NodeId folded = fold(out, node);
    return folded != kNoNode ? folded : out.add(node);
  });
}

}  // namespace anygpu::lang
