
#include "lang/passes/passes.h"
#include "lang/passes/rewriter.h"

namespace anygpu::lang {

Program share_subexpressions(const Program& program) {
  std::vector<std::map<Node, NodeId>> blocks(1);  // what each open block has computed, outermost first
  std::map<uint64_t, NodeId> variables;           // whose values are known
  return Rewriter::run(program, [&](Rewriter& out, const Node& node) {
    if (is_pure(node.op)) {
      for (const auto& block : blocks) {
        if (const auto known = block.find(node); known != block.end()) return known->second;
      }
      return blocks.back()[node] = out.add(node);
    }
    if (node.op == Op::Read) {
      NodeId& value = variables[node.literal];
      if (value == kNoNode) value = out.add(node);
      return value;
    }
    if (node.op == Op::Write) variables[node.literal] = node.args[0];
    if (closes_block(node.op)) blocks.pop_back();
    if (opens_block(node.op)) blocks.emplace_back();
    if (closes_block(node.op) || opens_block(node.op)) variables.clear();
    return out.add(node);
  });
}

}  // namespace anygpu::lang
