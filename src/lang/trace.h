#pragma once

#include "lang/ir.h"

namespace anygpu::lang {

// Runs `body` once and returns what it did with Values as a program.
Program trace(const Target& target, uint32_t group_size, uint32_t parameters,
              const std::function<void()>& body);

// The trace in progress on this thread.
const Target& target();
Program& program();
NodeId emit(const Node& node);
NodeId emit(Op op, Type type, NodeId a = kNoNode, NodeId b = kNoNode, NodeId c = kNoNode);

// Moves between scalars and the vectors that memory accesses use. One scalar is its own vector.
NodeId gather(const std::vector<NodeId>& components);
NodeId extract(NodeId vector, uint32_t component);

}  // namespace anygpu::lang
