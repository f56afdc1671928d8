#include "lang/passes/passes.h"
#include "lang/passes/rewriter.h"

namespace anygpu::lang {

Program split_vectors(const Program& program) {
  std::map<uint64_t, std::set<uint8_t>> sizes;
  std::set<uint64_t> by_components;
  for (const Node& node : program.nodes) {
    if (accesses_buffer(node.op)) sizes[node.literal].insert(node.bytes);
    if (node.op == Op::SharedStore && node.args[2] != kNoNode) by_components.insert(node.literal);
  }
  Program split = Rewriter::run(program, [&](Rewriter& out, const Node& node) {
    const bool is_shared = node.op == Op::SharedLoad || node.op == Op::SharedStore;
    uint32_t width = 1;
    if (is_shared && by_components.contains(node.literal)) width = program.shared[node.literal].width;
    if (accesses_buffer(node.op) && sizes[node.literal].size() > 1) width = node.bytes / 4;
    if (width == 1) return out.add(node);

    const NodeId first = out.add(Op::Mul, Type::U32, node.args[0], out.constant(Type::U32, width));
    const auto access = [&](NodeId component, NodeId stored) {
      return out.add(
          {node.op, node.type, {out.add(Op::Add, Type::U32, first, component), stored}, node.literal});
    };
    if (node.args[2] != kNoNode) return access(node.args[2], node.args[1]);
    Node loaded = {.op = Op::Vector, .type = node.type, .width = node.width};
    for (uint32_t i = 0; i < width; ++i)
      loaded.args[i] = access(out.constant(Type::U32, i), out[node.args[1]].args[i]);
    return node.type == Type::Void ? kNoNode : out.add(loaded);
  });
  for (const uint64_t array : by_components)
    split.shared[array].count *= std::exchange(split.shared[array].width, 1);
  return split;
}

}  // namespace anygpu::lang
