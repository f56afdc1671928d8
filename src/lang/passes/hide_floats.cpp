#include "lang/passes/passes.h"
#include "lang/passes/rewriter.h"

namespace anygpu::lang {

// A compiler may take an fma apart, so one is hidden where it is a term of a sum. That leaves out the sums of
// products of data, whose order is free, and where hiding would double the work.
Program hide_floats(const Program& program) {
  return Rewriter::run(program, [](Rewriter& out, Node node) {
    if (node.type != Type::F32) return out.add(node);
    const auto hidden = [&](NodeId id) { return out.add(Op::Opaque, Type::F32, id); };
    const auto hide_term = [&](NodeId& term) { term = out[term].op == Op::Fma ? hidden(term) : term; };
    auto& [a, b, c, unused] = node.args;
    const bool is_sum = node.op == Op::Add || node.op == Op::Sub;
    if (is_sum) hide_term(a), hide_term(b);
    if (node.op == Op::Fma && (out[a].op == Op::Constant || out[b].op == Op::Constant)) hide_term(c);
    return is_sum || node.op == Op::Mul || node.op == Op::Div ? hidden(out.add(node)) : out.add(node);
  });
}

}  // namespace anygpu::lang
