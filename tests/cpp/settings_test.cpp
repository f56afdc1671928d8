#include "queue/settings.h"

#include <gtest/gtest.h>

namespace anygpu::queue {
namespace {

const char* variable_of(const char* value) {
#ifdef _WIN32
  _putenv_s("ANYGPU_TEST_SETTING", value);
#else
  setenv("ANYGPU_TEST_SETTING", value, 1);
#endif
  return "ANYGPU_TEST_SETTING";
}

TEST(Settings, OnlyPathsKeepTheirCaseAndNoneKeepsStraySpaces) {
  EXPECT_EQ(setting(variable_of(" \"C:/My Files\" \r")), "C:/My Files");
  EXPECT_EQ(setting(variable_of("  ")), "");
  EXPECT_EQ(word_in(variable_of("\tUnbounded ")), "unbounded");
  EXPECT_EQ(words_in(variable_of(" Matrices ,\tINT64,, ")), (std::vector<std::string>{"matrices", "int64"}));
}

TEST(Settings, SizesTakeTheUsualUnits) {
  for (const char* size : {"8GB", " 8 gib ", "8g", "8192MiB", "8.0G", "8589934592", "0.0078125 TB"})
    EXPECT_EQ(bytes_in(variable_of(size)), uint64_t{8} << 30) << size;
  EXPECT_EQ(bytes_in(variable_of("")), std::nullopt);
  for (const char* size : {"8", "0", "-1GB", "GB", "8 cards", "1.2.3GB", "8,5GB", "99999999999TB"})
    EXPECT_THROW(bytes_in(variable_of(size)), std::invalid_argument) << size;
}

}  // namespace
}  // namespace anygpu::queue
