#pragma once

#include <c10/core/Device.h>

namespace anygpu {

// The device "anygpu:<index>", for libtorch programs. Call it first on the main thread, which then waits for
// the GPU when it exits.
#ifdef ANYGPU_BUILDING
C10_EXPORT
#else
C10_IMPORT
#endif
c10::Device device(c10::DeviceIndex index = 0);

}  // namespace anygpu
