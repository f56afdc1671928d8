#pragma once

#include "lang/ir.h"

namespace anygpu::lang {

// The program that a pass is building.
class Rewriter {
 public:
  // Calls `replace(rewriter, node)` on each node in order, with its arguments already in the new program, and
  // takes the node that it returns in that one's place.
  template <class Replace>
  static Program run(const Program& old, Replace replace) {
    Rewriter out(old);
    std::vector<NodeId> new_ids(old.nodes.size(), kNoNode);
    for (size_t i = 1; i < old.nodes.size(); ++i) {
      Node node = old.nodes[i];
      for (NodeId& arg : node.args) arg = new_ids[arg];
      new_ids[i] = replace(out, node);
    }
    return std::move(out.program_);
  }

  // By value, since `add` moves the nodes.
  Node operator[](NodeId id) const { return program_.nodes[id]; }

  NodeId add(const Node& node) {
    program_.nodes.push_back(node);
    return static_cast<NodeId>(program_.nodes.size() - 1);
  }
  NodeId add(Op op, Type type, NodeId a, NodeId b = kNoNode, NodeId c = kNoNode) {
    return add({.op = op, .type = type, .args = {a, b, c}});
  }
  NodeId constant(Type type, uint64_t bits) {
    return add({.op = Op::Constant, .type = type, .literal = bits & all_bits(type)});
  }

 private:
  explicit Rewriter(Program old) : program_(std::move(old)) { program_.nodes.resize(1); }

  Program program_;
};

}  // namespace anygpu::lang
