#pragma once

#include "standard.h"

// Environment variables. Spaces and double quotes around a value, which Windows' `set` keeps, are ignored.
namespace anygpu::queue {

// As it is spelled, for paths. Empty if it is not set.
std::string_view setting(const char* variable);
// In lower case.
std::string word_in(const char* variable);
// Likewise, of a list with commas.
std::vector<std::string> words_in(const char* variable);

// These throw std::invalid_argument on a value of another kind.
bool is_on(const char* variable, bool by_default = false);
// A size such as 8GB or 512 MiB. All units are powers of 1024, as they are for graphics cards.
std::optional<uint64_t> bytes_in(const char* variable);

}  // namespace anygpu::queue
