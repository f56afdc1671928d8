#include "queue/settings.h"

namespace anygpu::queue {
namespace {

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kStray = " \t\r\n\"";
  text.remove_prefix(std::min(text.find_first_not_of(kStray), text.size()));
  return text.substr(0, text.find_last_not_of(kStray) + 1);
}

std::invalid_argument misspelled(const char* variable, const char* takes) {
  return std::invalid_argument(std::string(variable) + " is '" + std::string(setting(variable)) +
                               "', but it takes " + takes);
}

}  // namespace

std::string_view setting(const char* variable) {
  const char* value = std::getenv(variable);
  return trimmed(value == nullptr ? "" : value);
}

std::string word_in(const char* variable) {
  std::string word;
  for (const unsigned char letter : setting(variable)) word += static_cast<char>(std::tolower(letter));
  return word;
}

std::vector<std::string> words_in(const char* variable) {
  std::vector<std::string> words;
  std::istringstream list(word_in(variable));
  for (std::string word; std::getline(list, word, ',');) {
    if (!trimmed(word).empty()) words.emplace_back(trimmed(word));
  }
  return words;
}

bool is_on(const char* variable, bool by_default) {
  const std::string word = word_in(variable);
  const auto is_among = [&](std::initializer_list<std::string_view> words) {
    return std::ranges::find(words, word) != words.end();
  };
  if (word.empty()) return by_default;
  if (is_among({"1", "true", "yes", "on", "t", "y"})) return true;
  if (is_among({"0", "false", "no", "off", "f", "n"})) return false;
  throw misspelled(variable, "1, true, yes or on, or else 0, false, no or off");
}

std::optional<uint64_t> bytes_in(const char* variable) {
  const std::string word = word_in(variable);
  if (word.empty()) return std::nullopt;
  const size_t length = std::min(word.find_first_not_of("0123456789."), word.size());
  std::istringstream digits(word.substr(0, length));
  digits.imbue(std::locale::classic());
  double number = 0;
  const bool is_number = digits >> number && digits.eof();
  const std::string_view unit = trimmed(std::string_view(word).substr(length));
  for (double scale = 1; const std::string prefix : {"", "k", "m", "g", "t"}) {
    const bool is_meant = unit == prefix || unit == prefix + "b" || unit == prefix + "ib";
    // A small number is most likely one of gigabytes, without its unit.
    if (is_number && is_meant && number * scale >= 0x1p20 && number * scale < 0x1p63)
      return static_cast<uint64_t>(number * scale);
    scale *= 1024;
  }
  throw misspelled(variable, "a size of at least 1MB, such as 8GB or 512MB");
}

}  // namespace anygpu::queue
