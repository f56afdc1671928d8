#pragma once

namespace anygpu::vulkan {

// Opens the system's Vulkan loader for good, or throws. Start Vulkan while this object lives.
class Loader {
 public:
  Loader();
  Loader(const Loader&) = delete;
  ~Loader();

  // vkGetInstanceProcAddr
  void* entry() const { return entry_; }

 private:
  void* entry_ = nullptr;
  bool added_drivers_ = false;
};

}  // namespace anygpu::vulkan
