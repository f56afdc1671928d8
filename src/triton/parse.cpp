#include "triton/syntax.h"

namespace anygpu::triton {
namespace {

using syntax::Text;

// A block that several branches reach is copied into each, which could go on without end.
constexpr size_t kMostValues = 1 << 20;

// One line of an operation: `results = name operands : types`.
struct Statement {
  explicit Statement(Text code) {
    if (code.starts_with('%')) {
      results = code.substr(0, code.find(" = "));
      code = code.substr(results.size() + 3);
    }
    opens_region = code.ends_with('{');
    if (opens_region) code = code.substr(0, code.find_last_not_of(" ({") + 1);
    const size_t end = std::min(code.find_first_of(" ("), code.size());
    name = code.starts_with('"') ? code.substr(1, end - 2) : code.substr(0, end);
    rest = code.substr(end);
  }

  Text results, name, rest;
  bool opens_region;
};

Text after(Text text, Text mark) {
  const size_t at = syntax::find_outside(text, mark);
  return at == Text::npos ? Text() : text.substr(at + mark.size());
}

Text before(Text text, Text mark) { return text.substr(0, syntax::find_outside(text, mark)); }

// MLIR prints only the types that do not follow from others.
TileType result_type(Text name, Text rest, size_t result) {
  const Text types = after(rest, " : ");
  if (const Text listed = before(after(rest, " -> "), " : "); !listed.empty())
    return syntax::type(syntax::items(listed).at(name == "tt.split" ? 0 : result));
  if (const Text converted = after(types, " to "); !converted.empty()) return syntax::type(converted);
  if (types.empty()) return {.dtype = DType::Bool};
  const std::vector<Text> all = syntax::items(types);
  TileType type = syntax::type(name == "tt.addptr" ? all.front() : all.back());
  if (name == "tt.load") type.is_pointer = false;
  if (name == "tt.unsplat") type.axes.clear();
  if (name.starts_with("arith.cmp")) type.dtype = DType::Bool;
  return type;
}

class Parser {
 public:
  explicit Parser(Text text) : lines_(syntax::lines(text)) {}

  Module parse() {
    const size_t header = find_line(0, [](Text code) { return code.starts_with("tt.func public"); });
    const Text code = lines_[header].code, name = syntax::names(code, '@').at(0);
    module_.name = name.starts_with("@\"") ? syntax::unquoted(name) : std::string(name.substr(1));
    try {
      module_.body.arguments = declare(parameters_of(code));
      read_block(function_ = header + 1, module_.body);
    } catch (const Unsupported& error) {
      throw Unsupported(module_.describe({.place = lines_[latest_].place}) + " uses " + error.what() +
                        ", which anygpu does not support");
    }
    return std::move(module_);
  }

 private:
  size_t find_line(size_t first, const std::function<bool(Text)>& is_wanted) const {
    while (!is_wanted(lines_.at(first).code)) ++first;
    return first;
  }

  static Text parameters_of(Text header) {
    const size_t open = syntax::find_outside(header, "(");
    return open == Text::npos ? Text() : syntax::enclosed(header, open);
  }

  Id define(Text name, TileType type) {
    if (module_.types.size() == kMostValues) throw Unsupported("over a million operations");
    module_.types.push_back(std::move(type));
    return values_[std::string(name)] = module_.types.size() - 1;
  }

  void note_divisor(Id value, Text text) {
    const Operation holder = {.text = std::string(text)};
    Text divisor = holder.attribute("tt.divisibility");
    if (divisor.starts_with("dense<")) divisor.remove_prefix(6);
    if (!divisor.empty() && module_.types[value].axes.empty())
      module_.divisors[value] = syntax::integer(divisor);
  }

  Ids declare(Text parameters) {
    Ids declared;
    for (const Text item : syntax::items(parameters)) {
      declared.push_back(define(before(item, ":"), syntax::type(after(item, ": "))));
      note_divisor(declared.back(), item);
    }
    return declared;
  }

  void rename(const std::vector<Text>& names, const Ids& values) {
    for (size_t i = 0; i < names.size(); ++i) values_[std::string(names[i])] = values.at(i);
  }

  Ids uses(Text text) const {
    Ids used;
    for (const Text name : syntax::names(text, '%')) used.push_back(values_.at(std::string(name)));
    return used;
  }

  // "%pair:2" defines "%pair#0" and "%pair#1".
  static std::vector<std::string> result_names(Text results) {
    std::vector<std::string> names;
    for (const Text item : syntax::items(results)) {
      const std::string name(before(item, ":"));
      if (name.size() == item.size()) names.push_back(name);
      for (int64_t i = 0; name.size() < item.size() && i < syntax::integer(after(item, ":")); ++i)
        names.push_back(name + "#" + std::to_string(i));
    }
    return names;
  }

  // Adds the operations from `line` to the end of their block, and returns the line after that.
  size_t read_block(size_t line, Region& region) {
    for (; !lines_.at(line).code.starts_with('}'); ++line) {
      const Statement statement(lines_[latest_ = line].code);
      const Text name = statement.name;
      if (name.starts_with('^')) {
        region.arguments = declare(statement.rest.substr(0, statement.rest.size() - 1));
      } else if (name == "scf.yield" || name == "scf.condition" || name.ends_with(".return")) {
        region.results = uses(statement.rest);
        break;
      } else if (name == "cf.br" || name == "cf.cond_br") {
        read_jump(statement, region);
        break;
      } else if (name == "tt.call") {
        inline_call(statement, region);
      } else {
        line = read_operation(statement, line, region.operations.emplace_back());
      }
    }
    return lines_[line].code.starts_with('}') ? line : line + 1;
  }

  // Only an early `return` makes jumps, so they go forwards.
  void read_jump(const Statement& jump, Region& region) {
    const auto follow = [&](Text target, Region& into) {
      const Text label = syntax::names(target, '^').at(0);
      const size_t line = find_line(function_, [&](Text code) {
        return code.starts_with('^') && syntax::names(code, '^')[0] == label;
      });
      const auto outer = values_;
      rename(syntax::names(lines_[line].code, '%'), uses(target));
      read_block(line + 1, into);
      values_ = outer;
    };
    const std::vector<Text> parts = syntax::items(jump.rest);
    if (parts.size() == 1) return follow(parts[0], region);
    Operation branch = {.name = "scf.if", .place = lines_[latest_].place, .operands = uses(parts[0])};
    for (const Text target : {parts.at(1), parts.at(2)}) follow(target, branch.regions.emplace_back());
    for (const Id result : branch.regions[0].results)
      branch.results.push_back(define("", module_.types[result]));
    region.results = branch.results;
    region.operations.push_back(std::move(branch));
  }

  void inline_call(const Statement& call, Region& region) {
    const Text callee = syntax::names(call.rest, '@').at(0);
    const size_t header = find_line(0, [&](Text code) {
      return code.starts_with("tt.func") && syntax::names(code, '@').at(0) == callee;
    });
    const auto outer = values_;
    const size_t caller = std::exchange(function_, header + 1);
    rename(syntax::names(lines_[header].code, '%'), uses(call.rest));
    read_block(function_, region);
    function_ = caller;
    values_ = outer;
    const std::vector<std::string> names = result_names(call.results);
    rename({names.begin(), names.end()}, std::exchange(region.results, {}));
  }

  // A loop names its variables beside their first values: "%i = %first to %end step %step iter_args(%a =
  // %b)".
  Ids declare_variables(Operation& loop, Text rest) {
    const std::vector<Text> names = syntax::names(rest, '%');
    const bool counts = loop.name == "scf.for";
    std::vector<Text> variables;
    Ids firsts;
    for (size_t i = 0; i < names.size(); ++i) {
      if (counts && (i == 2 || i == 3)) {
        loop.operands.push_back(uses(names[i])[0]);
      } else if (i % 2 == 0) {
        variables.push_back(names[i]);
      } else {
        loop.operands.push_back(firsts.emplace_back(uses(names[i])[0]));
      }
    }
    Ids declared;
    for (size_t i = 0; i < firsts.size(); ++i)
      declared.push_back(define(variables[i], module_.types[firsts[i]]));
    return declared;
  }

  // Returns its last line.
  size_t read_operation(const Statement& statement, size_t line, Operation& op) {
    op.name = statement.name;
    std::string rest(statement.rest);
    Ids variables;
    if (op.name == "scf.for" || op.name == "scf.while") {
      variables = declare_variables(op, rest);
    } else {
      op.operands = uses(rest);
    }
    for (bool opens = statement.opens_region; opens; opens = lines_[line].code.ends_with('{')) {
      op.regions.push_back({.arguments = std::exchange(variables, {})});
      line = read_block(line + 1, op.regions.back());
    }
    if (statement.opens_region && !op.name.starts_with("scf.")) rest += lines_[line].code.substr(2);
    op.text = syntax::trimmed(rest);
    op.place = lines_[latest_ = line].place;
    for (const std::string& name : result_names(statement.results))
      op.results.push_back(define(name, result_type(op.name, rest, op.results.size())));
    return line;
  }

  std::vector<syntax::Line> lines_;
  Module module_;
  std::unordered_map<std::string, Id> values_;
  size_t function_ = 0, latest_ = 0;  // the first line of the function being read, and the line for errors
};

}  // namespace

Module parse(std::string_view text) { return Parser(text).parse(); }

}  // namespace anygpu::triton
