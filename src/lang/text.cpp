#include "lang/printers.h"

namespace anygpu::lang {
namespace {

using enum Op;

constexpr int kDeepestExpression = 6;

template <class Float>
std::string decimal(Float number) {
  std::ostringstream text;
  text.precision(std::numeric_limits<Float>::max_digits10);
  text << number;
  return text.str();
}

std::string constant_pattern(const Node& node) {
  const auto word = static_cast<uint32_t>(node.literal);
  switch (node.type) {
    case Type::Bool: return word != 0 ? "true" : "false";
    case Type::U32: return "$lu";
    case Type::U64: return "$t($l)";
    case Type::I32:
      return word <= INT32_MAX ? "$li" : "$t(" + std::to_string(static_cast<int32_t>(word)) + ")";
    case Type::I64: return "$t(" + std::to_string(static_cast<int64_t>(node.literal)) + ")";
    case Type::F32: return "$t(" + decimal(std::bit_cast<float>(word)) + ")";
    case Type::F64: return "$t(" + decimal(std::bit_cast<double>(node.literal)) + ")";
    default: return "$t()";
  }
}

// Which values are written where they are used. None moves into another block, nor a Read past a Write.
std::vector<bool> find_inlined(const Program& program) {
  const NodeId end = static_cast<NodeId>(program.nodes.size());
  struct Use {
    int count = 0, depth = 0;
    NodeId statement = kNoNode;  // in which the user is written
  };
  std::vector<Use> uses(end);
  std::vector<NodeId> next_write(program.variables.size(), end);
  NodeId next_block = end;
  std::vector<bool> inlined(end);
  for (NodeId id = end - 1; id > 0; --id) {
    const Node& node = program.nodes[id];
    const Use use = uses[id];
    const bool is_short = (node.op == Constant && !is_float(node.type)) || node.op == ThreadId;
    const bool can_move = is_pure(node.op) || (node.op == Read && use.statement <= next_write[node.literal]);
    inlined[id] = is_short || (can_move && use.count == 1 && use.statement <= next_block &&
                               use.depth < kDeepestExpression);
    for (const NodeId arg : node.args)
      uses[arg] = {uses[arg].count + 1, inlined[id] ? use.depth + 1 : 1, inlined[id] ? use.statement : id};
    if (node.op == Write) next_write[node.literal] = id;
    if (opens_block(node.op) || closes_block(node.op)) next_block = id;
  }
  return inlined;
}

// A name, a call or an element.
bool is_one_term(const std::string& pattern) {
  return !pattern.starts_with("$0 ") && !pattern.starts_with('!') && !pattern.starts_with('~');
}

std::string expand(const std::string& pattern, const Node& node, const std::string& name,
                   const std::vector<std::string>& terms) {
  std::string text;
  for (size_t i = 0; i < pattern.size(); ++i) {
    if (pattern[i] != '$') {
      text += pattern[i];
      continue;
    }
    switch (pattern[++i]) {
      case 't': text += type_name(node.type, node.width); break;
      case 'l': text += std::to_string(node.literal); break;
      case 'v': text += name; break;
      default: text += terms[node.args[pattern[i] - '0']];
    }
  }
  return text;
}

}  // namespace

std::string type_name(Type type, uint32_t width) {
  if (width > 1) return "vec" + std::to_string(width) + "<" + type_name(type) + ">";
  constexpr std::array kNames = {"void", "bool", "i32",  "u32",         "i64",          "u64",       "f32",
                                 "f64",  "c64",  "c128", "left_matrix", "right_matrix", "sum_matrix"};
  return kNames[static_cast<size_t>(type)];
}

std::string plain_pattern(const Node& node) {
  // clang-format off
  static const std::map<Op, std::string> kPatterns = {
      {Parameter, "parameters[$l]"}, {ThreadId, "thread"}, {GroupId, "group.x"},
      {SubgroupSize, "subgroup_size"}, {SubgroupId, "subgroup"}, {Shuffle, "subgroupShuffleXor($0, $1)"},
      {Add, "$0 + $1"}, {Sub, "$0 - $1"}, {Mul, "$0 * $1"}, {Div, "$0 / $1"}, {Rem, "$0 % $1"},
      {MulHigh, "mul_high($0, $1)"}, {Fma, "fma($0, $1, $2)"}, {Min, "min($0, $1)"}, {Max, "max($0, $1)"},
      {Floor, "floor($0)"}, {Trunc, "trunc($0)"}, {RoundEven, "round($0)"},
      {InverseSqrt, "inverseSqrt($0)"}, {Exp2, "exp2($0)"},
      {DotHalves, "dot_halves($0, $1, $2)"}, {DotBfloats, "dot_bfloats($0, $1, $2)"},
      {And, "$0 & $1"}, {Or, "$0 | $1"}, {Xor, "$0 ^ $1"}, {Not, "~$0"}, {Shl, "$0 << $1"}, {Shr, "$0 >> $1"},
      {Equal, "$0 == $1"}, {Less, "$0 < $1"}, {LessEqual, "$0 <= $1"}, {Select, "select($2, $1, $0)"},
      {Convert, "$t($0)"}, {Bitcast, "bitcast<$t>($0)"}, {FromHalf, "from_half($0)"},
      {ToHalves, "to_halves($0, $1)"}, {ToBfloats, "to_bfloats($0, $1)"}, {SharedAdd, "atomicAdd(&s$l[$0], $1)"},
      {Join, "join<$t>($0, $1)"}, {Low, "low($0)"}, {High, "high($0)"}, {Opaque, "hide($0, zero)"},
      {Vector, "$t($0, $1, $2, $3)"}, {Extract, "$0[$l]"}, {Read, "r$l"}, {Write, "r$l = $0;"},
      {Load, "b$l[$0]"}, {Store, "b$l[$0] = $1;"}, {SharedLoad, "s$l[$0]"}, {SharedStore, "s$l[$0] = $1;"},
      {AtomicAnd, "atomicAnd(&b$l[$0], $1)"}, {AtomicOr, "atomicOr(&b$l[$0], $1)"},
      {AtomicAdd, "atomicAdd(&b$l[$0], $1)"}, {AtomicMax, "atomicMax(&b$l[$0], $1)"},
      {CompareExchange, "compare_exchange(&b$l[$0], $1, $2)"}, {MatrixLoad, "load<$t>(&s$l[$0], $1, $2)"},
      {MatrixStore, "store(&s$l[$0], $1, $2, $3);"}, {MatrixMultiplyAdd, "multiply_add($0, $1, $2)"},
      {If, "if $0 {"}, {Else, "} else {"}, {EndIf, "}"}, {Barrier, "workgroupBarrier();"},
      {Insert, "insert($0, $l, $1)"}, {SubgroupBarrier, "subgroupBarrier();"}, {SubgroupAny, "subgroupAny($0)"},
      {Loop, "loop {"}, {BreakUnless, "if !$0 { break; }"}, {EndLoop, "}"}};
  // clang-format on
  if (node.op == Constant) return constant_pattern(node);
  if (node.type == Type::Bool && (node.op == Xor || node.op == Not))
    return node.op == Xor ? "$0 != $1" : "!$0";
  if (node.op == Vector && node.width == 2) return "$t($0, $1)";
  if (node.op == SharedStore && node.args[2] != kNoNode) return "s$l[$0][$2] = $1;";
  if (node.op == SharedLoad && node.args[2] != kNoNode) return "s$l[$0][$2]";
  if (node.op == SharedAdd && node.args[2] != kNoNode) return "atomicAdd(&s$l[$0][$2], $1)";
  if (node.op == Barrier && node.literal != 0) return "storageBarrier();";
  return kPatterns.at(node.op);
}

bool is_atomic(const Program& program, uint64_t shared_array) {
  return std::ranges::any_of(
      program.nodes, [&](const Node& node) { return node.op == SharedAdd && node.literal == shared_array; });
}

std::string print_shared_arrays(const Program& program) {
  std::ostringstream out;
  for (size_t i = 0; i < program.shared.size(); ++i) {
    const auto [type, count, width] = program.shared[i];
    out << "var<workgroup> s" << i << ": array<"
        << (is_atomic(program, i) ? "atomic<u32>" : type_name(type, width)) << ", " << count << ">;\n";
  }
  return out.str();
}

std::string print_statements(const Program& program, const Pattern& pattern, size_t indent) {
  std::ostringstream out;
  for (size_t i = 0; i < program.variables.size(); ++i)
    out << "var r" << i << ": " << type_name(program.variables[i]) << ";\n";
  const std::vector<bool> inlined = find_inlined(program);
  std::vector<std::string> terms(program.nodes.size());
  size_t depth = 0, names = 0;
  for (size_t id = 1; id < terms.size(); ++id) {
    const Node& node = program.nodes[id];
    if (node.op == Else && program.nodes[id + 1].op == EndIf) continue;
    if (!inlined[id] && node.type != Type::Void) terms[id] = "v" + std::to_string(names++);
    const std::string form = pattern(node), text = expand(form, node, terms[id], terms);
    if (inlined[id]) {
      terms[id] = is_one_term(form) ? text : "(" + text + ")";
      continue;
    }
    depth -= closes_block(node.op) ? 1 : 0;
    out << std::string(depth * indent, ' ');
    if (node.type == Type::Void || text.ends_with(';')) {
      out << text << '\n';
    } else {
      out << "let " << terms[id] << " = " << text << ";\n";
    }
    depth += opens_block(node.op) ? 1 : 0;
  }
  return out.str();
}

std::string print_text(const Program& program) {
  std::ostringstream out;
  out << "// " << program.group_size << " threads to a group, and " << program.parameters << " parameters.\n"
      << "// Buffer bN is at the address in parameters N and N + 1. Its index counts units of <bytes>.\n";
  const auto pattern = [](const Node& node) {
    std::string form = plain_pattern(node);
    if (accesses_buffer(node.op)) form.insert(form.find('['), "<" + std::to_string(node.bytes) + ">");
    return form;
  };
  out << print_shared_arrays(program) << print_statements(program, pattern, 2);
  return out.str();
}

}  // namespace anygpu::lang
