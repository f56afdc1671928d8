#include "vulkan/visible.h"

#include <iostream>

#include "queue/settings.h"

namespace anygpu::vulkan {
namespace {

const char* visibility_variable() {
  const auto is_set = [](const char* variable) { return std::getenv(variable) != nullptr; };
  if (is_set("ANYGPU_VISIBLE_DEVICES")) return "ANYGPU_VISIBLE_DEVICES";
  return is_set("_ANYGPU_AS_CUDA") && is_set("CUDA_VISIBLE_DEVICES") ? "CUDA_VISIBLE_DEVICES" : nullptr;
}

// An entry is an index, or "gpu-" and the start of a UUID, as nvidia-smi prints it. Past the end if it is
// neither.
size_t index_named(std::string entry, const std::vector<Adapter>& gpus) {
  const bool is_uuid = entry.starts_with("gpu-");
  if (is_uuid) std::erase(entry.erase(0, std::strlen("gpu-")), '-');
  size_t index = 0;
  while (index < gpus.size() &&
         !(is_uuid ? gpus[index].uuid.starts_with(entry) : entry == std::to_string(index)))
    ++index;
  return index;
}

}  // namespace

const char* keep_visible(Adapters& found) {
  const char* variable = visibility_variable();
  if (variable == nullptr || found.usable.empty()) return nullptr;
  const std::vector<Adapter> all = std::exchange(found.usable, {});
  std::set<size_t> taken;
  for (const std::string& entry : queue::words_in(variable)) {
    const size_t index = index_named(entry, all);
    if (index == all.size()) {
      if (entry != "-1")
        std::cerr << "anygpu: warning: " << variable << " is ignored from '" << entry
                  << "' on, because the GPUs here have the indices 0 to " << all.size() - 1 << '\n';
      break;
    }
    if (taken.insert(index).second) found.usable.emplace_back(all[index]).is_spare = false;
  }
  return variable;
}

}  // namespace anygpu::vulkan
