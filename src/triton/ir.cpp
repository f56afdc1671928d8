#include "triton/ir.h"

#include <charconv>

#include "triton/syntax.h"

namespace anygpu::triton {

std::string_view Operation::keyword() const {
  return std::string_view(text).substr(0, text.find_first_of(" ,"));
}

std::string_view Operation::attribute(std::string_view attribute) const {
  const std::string label = std::string(attribute) + " = ";
  const size_t at = text.find(label);
  return at == std::string::npos ? "" : std::string_view(text).substr(at + label.size());
}

int64_t Operation::number(std::string_view name) const { return syntax::integer(attribute(name)); }

std::vector<uint32_t> Operation::numbers(std::string_view name) const {
  const std::string_view array = syntax::enclosed(attribute(name), attribute(name).find('<'));
  std::vector<uint32_t> found;
  for (const std::string_view item : syntax::items(array.substr(array.find(':') + 1)))
    found.push_back(syntax::integer(item));
  return found;
}

std::string Operation::quoted() const { return syntax::unquoted(text); }

std::string Module::describe(const Operation& op) const {
  return (op.place.empty() ? "The" : op.place + ": the") + " Triton kernel `" + name + "`";
}

void walk(const Region& region, const std::function<void(const Operation&)>& visit) {
  for (const Operation& op : region.operations) {
    visit(op);
    for (const Region& inner : op.regions) walk(inner, visit);
  }
}

Literal literal_of(const Operation& constant) {
  std::string_view text = constant.keyword();
  if (text.starts_with("dense<")) text = text.substr(6, text.size() - 7);
  if (text == "true" || text == "false") return {text == "true" ? 1 : 0};
  if (text.starts_with("0x")) {
    uint64_t bits = 0;
    std::from_chars(text.data() + 2, text.data() + text.size(), bits, 16);
    return {bits};
  }
  if (text.find('.') == std::string_view::npos) return {static_cast<uint64_t>(syntax::integer(text))};
  std::istringstream digits{std::string(text)};
  digits.imbue(std::locale::classic());
  Literal literal;
  if (!(digits >> literal.number) && std::abs(literal.number) >= DBL_MIN)
    throw Unsupported("the constant `" + constant.text + "`");
  return literal;
}

}  // namespace anygpu::triton
