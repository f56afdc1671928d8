#include "vulkan/api.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include <filesystem>

namespace anygpu::vulkan {
namespace {

constexpr const char* kEntry = "vkGetInstanceProcAddr";

std::runtime_error missing(const std::string& file) {
  return std::runtime_error("the Vulkan loader (" + file + ") is not installed");
}

}  // namespace

#ifdef _WIN32

Loader::Loader() {
  const HMODULE library = LoadLibraryA("vulkan-1.dll");
  if (library == nullptr) throw missing("vulkan-1.dll");
  entry_ = reinterpret_cast<void*>(GetProcAddress(library, kEntry));
}

Loader::~Loader() = default;

#else

constexpr const char* kMoreDrivers = "VK_ADD_DRIVER_FILES";

Loader::Loader() {
#ifdef __APPLE__
  setenv("MVK_CONFIG_FAST_MATH_ENABLED", "0", 0);  // Metal's fast-math assumes that there is no NaN
  // Homebrew's folders are not searched by default.
  const auto files = {"libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib",
                      "/usr/local/lib/libvulkan.1.dylib"};
#else
  const auto files = {"libvulkan.so.1"};
#endif
  void* library = nullptr;
  for (const char* file : files) library = library != nullptr ? library : dlopen(file, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw missing(*files.begin());
  entry_ = dlsym(library, kEntry);

  // conda's loader does not look for drivers in its own prefix, which is where lavapipe is.
  Dl_info found{};
  dladdr(entry_, &found);
  const auto prefix = std::filesystem::weakly_canonical(found.dli_fname).parent_path().parent_path();
  added_drivers_ = std::filesystem::exists(prefix / "conda-meta") && std::getenv(kMoreDrivers) == nullptr;
  if (added_drivers_) setenv(kMoreDrivers, (prefix / "share/vulkan/icd.d").c_str(), 0);
}

Loader::~Loader() {
  if (added_drivers_) unsetenv(kMoreDrivers);
}

#endif

}  // namespace anygpu::vulkan
