#pragma once

#include "standard.h"

namespace anygpu::queue {

inline std::string_view setting(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

// Reads a yes or a no, in any case. Throws std::invalid_argument on another word.
bool is_on(const char* variable, bool by_default = false);

}  // namespace anygpu::queue
