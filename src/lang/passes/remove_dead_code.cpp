#include "lang/passes/passes.h"
#include "lang/passes/rewriter.h"

namespace anygpu::lang {
namespace {

// A Write counts once its variable is read. A loop can read it before the Write, hence the work list.
std::vector<bool> find_live(const Program& program) {
  std::vector<std::vector<NodeId>> writes(program.variables.size());
  std::vector<NodeId> reached;
  for (NodeId id = 1; id < std::ssize(program.nodes); ++id) {
    const Node& node = program.nodes[id];
    if (node.op == Op::Write) {
      writes[node.literal].push_back(id);
    } else if (has_effect(node.op)) {
      reached.push_back(id);
    }
  }
  std::vector<bool> live(program.nodes.size());
  while (!reached.empty()) {
    const NodeId id = reached.back();
    reached.pop_back();
    if (live[id]) continue;
    live[id] = true;
    const Node& node = program.nodes[id];
    reached.insert(reached.end(), node.args.begin(), node.args.end());
    if (node.op != Op::Read) continue;
    reached.insert(reached.end(), writes[node.literal].begin(), writes[node.literal].end());
    writes[node.literal].clear();
  }
  return live;
}

}  // namespace

Program remove_dead_code(const Program& program) {
  const std::vector<bool> live = find_live(program);
  std::vector<Type> variables;
  std::vector<int64_t> new_numbers(program.variables.size(), -1);
  NodeId id = 0;
  Program result = Rewriter::run(program, [&](Rewriter& out, Node node) {
    if (!live[++id]) return kNoNode;
    if (node.op == Op::Read || node.op == Op::Write) {
      int64_t& number = new_numbers[node.literal];
      if (number < 0) {
        number = std::ssize(variables);
        variables.push_back(program.variables[node.literal]);
      }
      node.literal = number;
    }
    return out.add(node);
  });
  result.variables = std::move(variables);
  return result;
}

}  // namespace anygpu::lang
