#pragma once

#include "triton/ir.h"

// The pieces of MLIR's text, in which Triton prints one operation on each line.
namespace anygpu::triton::syntax {

using Text = std::string_view;

Text trimmed(Text text);
// Where `wanted` first stands outside all brackets and quotes.
size_t find_outside(Text text, Text wanted);
// The items of a list with commas, which may be in parentheses.
std::vector<Text> items(Text list);
// What lies between the bracket at `open` and its partner.
Text enclosed(Text text, size_t open);
// The names outside quotes that start with `sigil`: '%' for values, '^' for blocks and '@' for functions.
std::vector<Text> names(Text text, char sigil);
// The first text in quotes, without its escapes.
std::string unquoted(Text text);
int64_t integer(Text text);
TileType type(Text text);

struct Line {
  std::string code;
  std::string place;  // "file:line" in the user's source, if it is known
};
// Without locations, comments and blank lines.
std::vector<Line> lines(Text text);

}  // namespace anygpu::triton::syntax
