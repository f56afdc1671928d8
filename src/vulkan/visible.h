#pragma once

#include "vulkan/adapter.h"

namespace anygpu::vulkan {

// Keeps the GPUs that ANYGPU_VISIBLE_DEVICES lists, in its order, or else those of CUDA_VISIBLE_DEVICES while
// anygpu stands for CUDA. As in CUDA, the list ends before an entry that names none. Returns the variable, if
// one is set.
const char* keep_visible(Adapters& found);

}  // namespace anygpu::vulkan
