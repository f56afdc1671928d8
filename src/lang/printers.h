#pragma once

#include "lang/ir.h"

namespace anygpu::lang {

// Parameters are push constants, or the uniform buffer at binding 0 if there are over
// `target.inline_parameters`.
std::vector<uint32_t> print_spirv(const Program& program, const Target& target);

// WebGPU has no addresses, so each of a program's bindings is given the number of a buffer.
using Bindings = std::map<uint64_t, size_t>;
// Parameters are the uniform buffer at binding 0, and buffer `i` is at binding `i + 1`. It runs the passes.
std::string print_wgsl(const Program& traced, const Bindings& buffers);

// For people to read.
std::string print_text(const Program& program);

// The two printers of text share the rest.

// How to write a node: $0 to $3 are its arguments, $t its type, $l its literal and $v its own name. A pattern
// that ends in a semicolon or a brace is a statement, and any other an expression.
using Pattern = std::function<std::string(const Node&)>;

// In WGSL's syntax, with made-up functions for what WGSL lacks.
std::string type_name(Type type, uint32_t width = 1);
std::string plain_pattern(const Node& node);

bool is_atomic(const Program& program, uint64_t shared_array);
std::string print_shared_arrays(const Program& program);
// The variables and the code of a program, a statement to a line. A value with one use is written there.
std::string print_statements(const Program& program, const Pattern& pattern, size_t indent);

}  // namespace anygpu::lang
