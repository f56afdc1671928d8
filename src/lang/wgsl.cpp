
#include "lang/passes/passes.h"
#include "lang/printers.h"

namespace anygpu::lang {
namespace {

using enum Op;

constexpr const char* kMulHigh = R"(fn mul_high(a: u32, b: u32) -> u32 {
  let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let other = (a & 0xffffu) * (b >> 16u) + (middle & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u);
}
)";

// `zero` is `group.y`, which a compiler cannot know to be zero in every dispatch.
constexpr const char* kHide =
    "fn hide(x: f32, zero: u32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ zero); }\n";

// WGSL's exchange may fail spuriously, so it is repeated until it succeeds or sees another value.
constexpr const char* kCompareExchange = R"(var seen_$v: u32;
loop {
  let attempt = atomicCompareExchangeWeak(&b$l[$0], $1, $2);
  seen_$v = attempt.old_value;
  if (attempt.exchanged || attempt.old_value != $1) { break; }
}
let $v = seen_$v;)";

struct Binding {
  bool written = false;
  bool atomic = false;
  uint32_t words = 1;
};

bool is_in_wgsl(const Node& node) {
  constexpr std::array kMissing = {SubgroupSize, SubgroupId, ToBfloats};
  return !is_wide(node.type) && !is_matrix(node.type) && std::ranges::count(kMissing, node.op) == 0;
}

std::string wgsl_pattern(const Node& node, bool atomic) {
  if (!is_in_wgsl(node)) throw Unsupported("the kernel was traced for features that WGSL lacks");
  // In plain sight, `x * 0` could lose NaN, and a browser would reject a constant that is not finite.
  if (node.op == Constant && node.type == Type::F32) return "bitcast<f32>($lu ^ zero)";
  if (node.op == Parameter) return "p[" + std::to_string(node.literal / 4) + "]." + "xyzw"[node.literal % 4];
  // Firefox has no bitcast between a word and a pair of halves. Packing may round in either direction, so it
  // is given what f16 has rounded.
  if (node.op == FromHalf) return "unpack2x16float($0).x";
  if (node.op == ToHalves) return "pack2x16float(vec2<f32>(vec2<f16>(vec2($0, $1))))";
  if (node.op == Load && atomic) return "atomicLoad(&b$l[$0])";
  if (node.op == Store && atomic) return "atomicStore(&b$l[$0], $1);";
  if (node.op == SharedLoad && atomic) return "atomicLoad(&s$l[$0])";
  if (node.op == SharedStore && atomic) return "atomicStore(&s$l[$0], $1);";
  return node.op == CompareExchange ? kCompareExchange : plain_pattern(node);
}

}  // namespace

std::string print_wgsl(const Program& traced, const Bindings& buffers) {
  Program program = optimized(traced);
  for (Node& node : program.nodes) {
    if (accesses_buffer(node.op)) node.literal = buffers.at(node.literal);
  }
  program = hide_floats(optimized(split_vectors(program)));
  const auto has = [&](Op op) { return std::ranges::count(program.nodes, op, &Node::op) > 0; };
  std::map<uint64_t, Binding> bindings;
  for (const auto& [slot, buffer] : buffers) bindings[buffer] = {};
  for (const Node& node : program.nodes) {
    if (!accesses_buffer(node.op)) continue;
    bindings[node.literal].words = node.bytes / 4;
    bindings[node.literal].written |= node.op != Load;
    bindings[node.literal].atomic |= node.op != Load && node.op != Store;
  }
  std::ostringstream out;
  if (has(ToHalves)) out << "enable f16;\n";
  if (has(Shuffle)) out << "enable subgroups;\n";
  out << "@group(0) @binding(0) var<uniform> p: array<vec4<u32>, " << (program.parameters + 3) / 4 << ">;\n";
  for (const auto& [index, binding] : bindings) {
    out << "@group(0) @binding(" << index + 1 << ") var<storage, "
        << (binding.written ? "read_write" : "read") << "> b" << index << ": array<"
        << (binding.atomic ? "atomic<u32>" : type_name(Type::U32, binding.words)) << ">;\n";
  }
  out << print_shared_arrays(program);
  if (has(MulHigh)) out << kMulHigh;
  out << kHide << "@compute @workgroup_size(" << program.group_size << ")\n"
      << "fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3<u32>) {\n"
      << "let zero = group.y;\n";
  // A pipeline's automatic layout has only the bindings that its code names.
  out << "_ = &p;\n";
  for (const auto& [index, binding] : bindings) out << "_ = &b" << index << ";\n";
  const auto pattern = [&](const Node& node) {
    if (node.op == SharedLoad || node.op == SharedStore)
      return wgsl_pattern(node, is_atomic(program, node.literal));
    return wgsl_pattern(node, accesses_buffer(node.op) && bindings.at(node.literal).atomic);
  };
  out << print_statements(program, pattern, 0) << "}\n";
  return out.str();
}

}  // namespace anygpu::lang
