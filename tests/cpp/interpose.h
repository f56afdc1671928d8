#pragma once

#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <vulkan/vulkan_core.h>

#include <cstdlib>

// What a stand-in for the Vulkan loader needs to put its own functions before the driver's.
namespace interpose {

// Variables are read at each call, so that a test can change them as it goes.
inline const char* asked(const char* variable) { return std::getenv(variable); }

template <auto mock>
PFN_vkVoidFunction& real() {
  static PFN_vkVoidFunction function = nullptr;
  return function;
}

// Calls the function that `mock` replaces.
template <auto mock, class... Arguments>
auto pass_on(Arguments... arguments) {
  return reinterpret_cast<decltype(mock)>(real<mock>())(arguments...);
}

template <auto mock>
PFN_vkVoidFunction replace(PFN_vkVoidFunction function) {
  real<mock>() = function;
  return reinterpret_cast<PFN_vkVoidFunction>(mock);
}

// A function of the loader that MOCK_REAL_LOADER names.
inline PFN_vkVoidFunction find_real(VkInstance instance, const char* name) {
  static const auto find = reinterpret_cast<PFN_vkGetInstanceProcAddr>(
      dlsym(dlopen(asked("MOCK_REAL_LOADER"), RTLD_NOW | RTLD_LOCAL), "vkGetInstanceProcAddr"));
  return find(instance, name);
}

}  // namespace interpose
