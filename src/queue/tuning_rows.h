#pragma once

#include "lang/target.h"

namespace anygpu::queue {

// A GPU with another row of tuning in place of its family's. Verdicts name it.
struct TuningRow {
  std::string name;  // a variation's begins with that of the row which it varies, and a slash
  lang::Target target;
};

// Each family's row, with and without cooperative matrices, and variations of those. They refer to
// `families`.
std::vector<TuningRow> tuning_rows(const lang::Target& gpu, std::span<const lang::Tuning> families);

}  // namespace anygpu::queue
