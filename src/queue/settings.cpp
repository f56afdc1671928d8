#include "queue/settings.h"

namespace anygpu::queue {

bool is_on(const char* variable, bool by_default) {
  std::string word;
  for (const unsigned char letter : setting(variable)) {
    if (std::isspace(letter) == 0) word += static_cast<char>(std::tolower(letter));
  }
  const auto is_among = [&](std::initializer_list<std::string_view> words) {
    return std::ranges::find(words, word) != words.end();
  };
  if (word.empty()) return by_default;
  if (is_among({"1", "true", "yes", "on", "t", "y"})) return true;
  if (is_among({"0", "false", "no", "off", "f", "n"})) return false;
  throw std::invalid_argument(std::string(variable) + " is '" + std::string(setting(variable)) +
                              "', but it takes 1, true, yes or on, or else 0, false, no or off");
}

}  // namespace anygpu::queue
