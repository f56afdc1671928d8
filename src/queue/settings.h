#pragma once

#include <cstdlib>
#include <string_view>

namespace anygpu::queue {

inline std::string_view setting(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

inline bool is_on(const char* variable) { return !setting(variable).empty() && setting(variable) != "0"; }

}  // namespace anygpu::queue
