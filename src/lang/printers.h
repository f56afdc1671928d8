#pragma once

#include <map>
#include <string>
#include <vector>

#include "lang/ir.h"

namespace anygpu::lang {

// Parameters are push constants, or the uniform buffer at binding 0 if there are over
// `target.inline_parameters`.
std::vector<uint32_t> print_spirv(const Program& program, const Target& target);

// WebGPU has no addresses, so each of a program's bindings is given the number of a buffer.
using Bindings = std::map<uint64_t, size_t>;
// Parameters are the uniform buffer at binding 0, and buffer `i` is at binding `i + 1`.
std::string print_wgsl(Program program, const Bindings& buffers);

}  // namespace anygpu::lang
