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

namespace {

constexpr const char* kMoreDrivers = "VK_ADD_DRIVER_FILES";

#ifdef __APPLE__

// Homebrew's folders are not searched by default, and only its own loader looks for its drivers.
constexpr const char* kOtherDrivers = ":/opt/homebrew/etc/vulkan/icd.d:/opt/homebrew/share/vulkan/icd.d";

void* open_library() {
  setenv("MVK_CONFIG_FAST_MATH_ENABLED", "0", 0);  // Metal's fast-math assumes that there is no NaN
  const auto files = {"@rpath/libMoltenVK.dylib", "libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib",
                      "/usr/local/lib/libvulkan.1.dylib", "/opt/homebrew/lib/libMoltenVK.dylib"};
  // MoltenVK needs no loader, and the wheel carries it. But only a loader can open a driver that the user
  // names.
  const bool names_driver =
      std::getenv("VK_DRIVER_FILES") != nullptr || std::getenv("VK_ICD_FILENAMES") != nullptr;
  for (const char* file : files) {
    if (names_driver && std::strstr(file, "MoltenVK") != nullptr) continue;
    if (void* library = dlopen(file, RTLD_NOW | RTLD_LOCAL)) return library;
  }
  throw missing("libvulkan.1.dylib");
}

#else

constexpr const char* kOtherDrivers = "";

void* open_library() {
  void* library = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw missing("libvulkan.so.1");
  return library;
}

#endif

}  // namespace

Loader::Loader() : entry_(dlsym(open_library(), kEntry)) {
  // conda's loader does not look for drivers in its own prefix, which is where lavapipe is.
  Dl_info found{};
  dladdr(entry_, &found);
  const auto prefix = std::filesystem::weakly_canonical(found.dli_fname).parent_path().parent_path();
  added_drivers_ = std::filesystem::exists(prefix / "conda-meta") && std::getenv(kMoreDrivers) == nullptr;
  if (added_drivers_)
    setenv(kMoreDrivers, (prefix.string() + "/share/vulkan/icd.d" + kOtherDrivers).c_str(), 0);
}

Loader::~Loader() {
  if (added_drivers_) unsetenv(kMoreDrivers);
}

#endif

}  // namespace anygpu::vulkan
