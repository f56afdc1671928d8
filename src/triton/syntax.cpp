#include "triton/syntax.h"

#include <charconv>

namespace anygpu::triton::syntax {
namespace {

constexpr size_t kNowhere = Text::npos;

// Calls `visit(position, depth)` for the characters outside quotes, until it returns true. A bracket lies
// outside itself.
template <class Visit>
size_t scan(Text text, const Visit& visit) {
  int depth = 0;
  bool is_quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') is_quoted = !is_quoted;
    if (is_quoted) continue;
    const bool is_arrow = text[i] == '>' && i > 0 && text[i - 1] == '-';
    if (Text(")]}>").find(text[i]) != kNowhere && !is_arrow) --depth;
    if (visit(i, depth)) return i;
    if (Text("([{<").find(text[i]) != kNowhere) ++depth;
  }
  return kNowhere;
}

size_t find_unquoted(Text text, Text wanted) {
  return scan(text, [&](size_t i, int) { return text.substr(i).starts_with(wanted); });
}

// The innermost line of a location that is not in Triton's own library.
std::string resolve(Text location, const std::map<Text, Text>& aliases) {
  if (location.starts_with('"') && location.substr(location.rfind('"') + 1).starts_with(':')) {
    const std::string file = unquoted(location);
    if (file.find("triton/language/") != kNowhere || file.find("triton\\language\\") != kNowhere) return "";
    return file + ":" + std::to_string(integer(location.substr(location.rfind('"') + 2)));
  }
  for (const Text alias : names(location, '#')) {
    const auto known = aliases.find(alias);
    if (std::string place = known != aliases.end() ? resolve(known->second, aliases) : ""; !place.empty())
      return place;
  }
  return "";
}

}  // namespace

Text trimmed(Text text) {
  const size_t first = text.find_first_not_of(" \r");
  return first == kNowhere ? Text() : text.substr(first, text.find_last_not_of(" \r") + 1 - first);
}

size_t find_outside(Text text, Text wanted) {
  return scan(text, [&](size_t i, int depth) { return depth <= 0 && text.substr(i).starts_with(wanted); });
}

Text enclosed(Text text, size_t open) {
  const Text rest = text.substr(open);
  return rest.substr(1, scan(rest, [](size_t i, int depth) { return i > 0 && depth == 0; }) - 1);
}

std::vector<Text> items(Text list) {
  list = trimmed(list);
  if (list.starts_with('(')) list = enclosed(list, 0);
  std::vector<Text> found;
  while (!list.empty()) {
    const size_t comma = find_outside(list, ",");
    found.push_back(trimmed(list.substr(0, comma)));
    list = comma == kNowhere ? Text() : list.substr(comma + 1);
  }
  return found;
}

std::vector<Text> names(Text text, char sigil) {
  std::vector<Text> found;
  scan(text, [&](size_t i, int) {
    if (text[i] != sigil) return false;
    const bool is_quoted = text.substr(i + 1).starts_with('"');
    const size_t end = is_quoted ? text.find('"', i + 2) + 1 : text.find_first_of(" ,:()[]{}", i);
    found.push_back(text.substr(i, end - i));
    return false;
  });
  return found;
}

std::string unquoted(Text text) {
  std::string plain;
  for (size_t i = text.find('"') + 1; i > 0 && i < text.size() && text[i] != '"'; ++i) {
    unsigned char code = text[i];
    if (text.substr(i).starts_with("\\\\")) {
      ++i;
    } else if (code == '\\' && i + 2 < text.size()) {
      std::from_chars(text.data() + i + 1, text.data() + i + 3, code, 16);
      i += 2;
    }
    plain += static_cast<char>(code);
  }
  return plain;
}

int64_t integer(Text text) {
  int64_t number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc())
    throw Unsupported("`" + std::string(text) + "` in place of a number");
  return number;
}

TileType type(Text text) {
  using enum DType;
  // clang-format off
  static const std::map<Text, DType> kElements = {
      {"i1", Bool}, {"i8", I8}, {"i16", I16}, {"i32", I32}, {"i64", I64},
      {"f16", F16}, {"bf16", BF16}, {"f32", F32}, {"f64", F64},
      {"f8E4M3FN", E4M3Saturating}, {"f8E4M3FNUZ", E4M3Fnuz}, {"f8E5M2", E5M2}, {"f8E5M2FNUZ", E5M2Fnuz}};
  // clang-format on
  TileType parsed;
  Text rest = trimmed(text);
  if (rest.starts_with("tensor<")) rest = enclosed(rest, rest.find('<'));
  for (; !rest.empty() && rest[0] >= '0' && rest[0] <= '9'; rest = rest.substr(rest.find('x') + 1)) {
    const auto length = static_cast<uint64_t>(integer(rest));
    if (!std::has_single_bit(length)) throw Unsupported("the shape of `" + std::string(text) + "`");
    parsed.axes.push_back(std::countr_zero(length));
  }
  parsed.is_pointer = rest.starts_with("!tt.ptr<");
  if (parsed.is_pointer) rest = enclosed(rest, rest.find('<'));
  const auto element = kElements.find(rest.substr(0, rest.find_first_of(" ,")));
  if (element == kElements.end()) throw Unsupported("the type `" + std::string(text) + "`");
  parsed.dtype = element->second;
  return parsed;
}

std::vector<Line> lines(Text text) {
  std::map<Text, Text> aliases;
  std::vector<Text> printed;
  for (size_t begin = 0, end = 0; end != kNowhere; begin = end + 1) {
    end = text.find('\n', begin);
    const Text line = trimmed(text.substr(begin, end - begin));
    if (line.starts_with("#loc")) {
      aliases[line.substr(0, line.find(' '))] = enclosed(line, line.find('('));
    } else if (!line.empty()) {
      printed.push_back(trimmed(line.substr(0, find_unquoted(line, "//"))));
    }
  }
  std::vector<Line> found;
  for (Text rest : printed) {
    Line& line = found.emplace_back();
    constexpr Text kOpening = " loc(";
    for (size_t at = 0; (at = find_unquoted(rest, kOpening)) != kNowhere;) {
      const Text location = enclosed(rest, at + kOpening.size() - 1);
      line.code += rest.substr(0, at);
      line.place = resolve(location, aliases);
      rest = rest.substr(at + kOpening.size() + location.size() + 1);
    }
    line.code += rest;
  }
  return found;
}

}  // namespace anygpu::triton::syntax
