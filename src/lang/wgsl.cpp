#include <map>
#include <sstream>

#include "lang/printers.h"

namespace anygpu::lang {
namespace {

constexpr const char* kMulHigh = R"(fn mul_high(a: u32, b: u32) -> u32 {
  let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let other = (a & 0xffffu) * (b >> 16u) + (middle & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u);
}
)";

// WGSL's exchange may fail spuriously, so it is repeated until it succeeds or sees another value.
constexpr const char* kCompareExchange = R"(var seen$r: u32;
loop {
  let attempt = atomicCompareExchangeWeak(&b$l[$0], $1, $2);
  seen$r = attempt.old_value;
  if (attempt.exchanged || attempt.old_value != $1) { break; }
}
let v$r = seen$r;)";

std::string type_name(Type type, uint32_t width = 1) {
  if (width > 1) return "vec" + std::to_string(width) + "<" + type_name(type) + ">";
  switch (type) {
    case Type::Bool: return "bool";
    case Type::I32: return "i32";
    case Type::U32: return "u32";
    case Type::F32: return "f32";
    default: throw Unsupported("WGSL has no 64-bit types");
  }
}

struct Binding {
  bool written = false;
  bool atomic = false;
};

// In a pattern, $0 to $3 are the arguments, $t the type, $l the literal and $r the node's own number.
// Float constants are hidden as in `must_hide`. The browser would also reject one that is not finite.
std::string pattern(const Node& node, bool atomic) {
  using enum Op;
  const bool logical = node.type == Type::Bool;
  switch (node.op) {
    case Constant:
      if (logical) return node.literal != 0 ? "true" : "false";
      if (node.type == Type::U32) return "$lu";
      return node.type == Type::F32 ? "bitcast<f32>($lu ^ group.y)" : "bitcast<i32>($lu)";
    case Parameter: return "parameters[$l / 4][$l % 4]";
    case ThreadId: return "thread";
    case GroupId: return "group.x";
    case Add: return "$0 + $1";
    case Sub: return "$0 - $1";
    case Mul: return "$0 * $1";
    case MulHigh: return "mul_high($0, $1)";
    case Div: return "$0 / $1";
    case Rem: return "$0 % $1";
    case Fma: return "fma($0, $1, $2)";
    case Min: return "min($0, $1)";
    case Max: return "max($0, $1)";
    case Floor: return "floor($0)";
    case Trunc: return "trunc($0)";
    case RoundEven: return "round($0)";
    case InverseSqrt: return "inverseSqrt($0)";
    case Exp2: return "exp2($0)";
    case And: return "$0 & $1";
    case Or: return "$0 | $1";
    case Xor: return logical ? "$0 != $1" : "$0 ^ $1";
    case Not: return logical ? "!$0" : "~$0";
    case Shl: return "$0 << $1";
    case Shr: return "$0 >> $1";
    case Equal: return "$0 == $1";
    case Less: return "$0 < $1";
    case LessEqual: return "$0 <= $1";
    case Select: return "select($2, $1, $0)";
    case Convert: return "$t($0)";
    case Bitcast: return "bitcast<$t>($0)";
    case Vector: return node.width == 2 ? "$t($0, $1)" : "$t($0, $1, $2, $3)";
    case Extract: return "$0[$l]";
    case Load: return atomic ? "atomicLoad(&b$l[$0])" : "b$l[$0]";
    case Store: return atomic ? "atomicStore(&b$l[$0], $1);" : "b$l[$0] = $1;";
    case AtomicAnd: return "atomicAnd(&b$l[$0], $1)";
    case AtomicOr: return "atomicOr(&b$l[$0], $1)";
    case AtomicAdd: return "atomicAdd(&b$l[$0], $1)";
    case AtomicMax: return "atomicMax(&b$l[$0], $1)";
    case CompareExchange: return kCompareExchange;
    case SharedLoad: return "shared$l[$0]";
    case SharedStore: return node.args[2] == kNoNode ? "shared$l[$0] = $1;" : "shared$l[$0][$2] = $1;";
    case Read: return "variable$l";
    case Write: return "variable$l = $0;";
    case If: return "if ($0) {";
    case Else: return "} else {";
    case Loop: return "loop {";
    case BreakUnless: return "if (!$0) { break; }";
    case EndIf:
    case EndLoop: return "}";
    case Barrier: return "workgroupBarrier();";
    default: throw Unsupported("the kernel was traced for features that WGSL lacks");
  }
}

// WGSL lets a compiler reassociate, contract, and fold `x * 0`, which would undo compensated sums and lose
// NaN. It cannot see through an exclusive or with `group.y`, which is zero in every dispatch.
bool must_hide(const Node& node) {
  return node.type == Type::F32 &&
         (node.op == Op::Add || node.op == Op::Sub || node.op == Op::Mul || node.op == Op::Div);
}

void print_node(std::ostream& out, const Node& node, size_t id, bool atomic) {
  std::string text = pattern(node, atomic);
  if (must_hide(node)) text = "bitcast<$t>(bitcast<u32>(" + text + ") ^ group.y)";
  if (node.type != Type::Void && !text.ends_with(';')) text = "let v$r = " + text + ";";
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '$') {
      out << text[i];
      continue;
    }
    switch (text[++i]) {
      case 't': out << type_name(node.type, node.width); break;
      case 'l': out << node.literal; break;
      case 'r': out << id; break;
      default: out << 'v' << node.args[text[i] - '0'];
    }
  }
  out << '\n';
}

bool accesses_buffer(const Node& node) { return node.op >= Op::Load && node.op <= Op::CompareExchange; }

}  // namespace

std::string print_wgsl(Program program, const Bindings& buffers) {
  std::map<uint64_t, Binding> bindings;
  for (const auto& [slot, buffer] : buffers) bindings[buffer] = {};
  for (Node& node : program.nodes) {
    if (!accesses_buffer(node)) continue;
    node.literal = buffers.at(node.literal);
    bindings[node.literal].written |= node.op != Op::Load;
    bindings[node.literal].atomic |= node.op != Op::Load && node.op != Op::Store;
  }
  std::ostringstream out;
  out << "@group(0) @binding(0) var<uniform> parameters: array<vec4<u32>, " << (program.parameters + 3) / 4
      << ">;\n";
  for (const auto& [index, binding] : bindings) {
    out << "@group(0) @binding(" << index + 1 << ") var<storage, "
        << (binding.written ? "read_write" : "read") << "> b" << index << ": array<"
        << (binding.atomic ? "atomic<u32>" : "u32") << ">;\n";
  }
  for (size_t i = 0; i < program.shared.size(); ++i) {
    const SharedArray& array = program.shared[i];
    out << "var<workgroup> shared" << i << ": array<" << type_name(array.type, array.width) << ", "
        << array.count << ">;\n";
  }
  out << kMulHigh << "@compute @workgroup_size(" << program.group_size << ")\n"
      << "fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3<u32>) {\n";
  // A pipeline's automatic layout has only the bindings that its code names.
  for (const auto& [index, binding] : bindings) out << "_ = &b" << index << ";\n";
  for (size_t i = 0; i < program.variables.size(); ++i)
    out << "var variable" << i << ": " << type_name(program.variables[i]) << ";\n";
  for (size_t i = 1; i < program.nodes.size(); ++i) {
    const Node& node = program.nodes[i];
    print_node(out, node, i, accesses_buffer(node) && bindings.at(node.literal).atomic);
  }
  out << "}\n";
  return out.str();
}

}  // namespace anygpu::lang
