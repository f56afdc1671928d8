#include "lang/passes/passes.h"
#include "lang/passes/rewriter.h"

namespace anygpu::lang {
namespace {

using enum Op;
constexpr Type kFloat = Type::F32;

NodeId sum(Rewriter& out, NodeId a, NodeId b) {
  const Node left = out[a], right = out[b];
  if (right.op == Add) return out.add(Add, kFloat, out.add(Add, kFloat, a, right.args[0]), right.args[1]);
  if (left.op == Sub && left.args[1] == b) return left.args[0];
  if (left.op == Add) return out.add(Add, kFloat, left.args[0], out.add(Add, kFloat, left.args[1], b));
  return out.add(Add, kFloat, a, b);
}

NodeId difference(Rewriter& out, NodeId a, NodeId b) {
  const Node left = out[a];
  if (a == b) return out.constant(kFloat, 0);
  if (left.op == Add && left.args[0] == b) return left.args[1];
  if (left.op == Add && left.args[1] == b) return left.args[0];
  if (left.op == Sub && left.args[0] == b) return out.add(Sub, kFloat, out.constant(kFloat, 0), left.args[1]);
  return out.add(Sub, kFloat, a, b);
}

NodeId product(Rewriter& out, NodeId a, NodeId b) {
  const Node left = out[a];
  if (left.op == Mul) return out.add(Mul, kFloat, left.args[0], out.add(Mul, kFloat, left.args[1], b));
  return out.add(Mul, kFloat, a, b);
}

NodeId relaxed(Rewriter& out, const Node& node) {
  const auto [a, b, c, unused] = node.args;
  if (out[a].type != kFloat) return out.add(node);
  const auto less = [&](NodeId x, NodeId y) { return out.add(Less, Type::Bool, x, y); };
  const auto negation = [&](NodeId x) { return out.add(Not, Type::Bool, x); };
  switch (node.op) {
    case Add: return sum(out, a, b);
    case Sub: return difference(out, a, b);
    case Mul: return product(out, a, b);
    case Fma: return sum(out, product(out, a, b), c);
    case Less: return negation(out.add(LessEqual, Type::Bool, b, a));
    case LessEqual: return negation(less(b, a));
    case Equal: {
      const NodeId below = less(a, b), above = less(b, a);
      return negation(out.add(Or, Type::Bool, below, above));
    }
    case Min: return out.add(Select, kFloat, less(a, b), a, b);
    case Max: return out.add(Select, kFloat, less(a, b), b, a);
    default: return out.add(node);
  }
}

}  // namespace

Program assume_fast_math(const Program& program) {
  return Rewriter::run(Rewriter::run(program, relaxed), [](Rewriter& out, const Node& node) {
    return node.op == Opaque ? node.args[0] : out.add(node);
  });
}

}  // namespace anygpu::lang
