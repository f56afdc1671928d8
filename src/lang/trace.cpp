#include "lang/trace.h"

namespace anygpu::lang {
namespace {

struct Tracer {
  ~Tracer() { current = nullptr; }

  static Tracer& get() {
    if (current == nullptr) throw std::logic_error("a kernel value was used outside a trace");
    return *current;
  }

  static inline thread_local Tracer* current = nullptr;
  Target target;
  Program program;
};

}  // namespace

Program trace(const Target& target, uint32_t group_size, uint32_t parameters,
              const std::function<void()>& body) {
  Tracer tracer = {target, {group_size, parameters}};
  Tracer::current = &tracer;
  body();
  return std::move(tracer.program);
}

const Target& target() { return Tracer::get().target; }
Program& program() { return Tracer::get().program; }

NodeId emit(const Node& node) {
  if (node.type == Type::F64 && !target().has(kFloat64)) throw Unsupported(kNoFloat64);
  std::vector<Node>& nodes = program().nodes;
  nodes.push_back(node);
  return static_cast<NodeId>(nodes.size() - 1);
}

NodeId emit(Op op, Type type, NodeId a, NodeId b, NodeId c) {
  return emit({.op = op, .type = type, .args = {a, b, c}});
}

NodeId gather(const std::vector<NodeId>& components) {
  if (components.size() == 1) return components[0];
  Node node{.op = Op::Vector,
            .type = program().nodes[components[0]].type,
            .width = static_cast<uint8_t>(components.size())};
  std::copy(components.begin(), components.end(), node.args.begin());
  return emit(node);
}

NodeId extract(NodeId vector, uint32_t component) {
  const Node source = program().nodes[vector];
  if (source.width == 1) return vector;
  return emit({.op = Op::Extract, .type = source.type, .args = {vector}, .literal = component});
}

}  // namespace anygpu::lang
