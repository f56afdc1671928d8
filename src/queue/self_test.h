#pragma once

#include "queue/device.h"

namespace anygpu::queue {

// Those of `features` that can be used without the others. SPIR-V's validator lets only a 64-bit integer
// become a pointer to 8 or 16 bits.
uint32_t with_prerequisites(uint32_t features);

// Those of `features` whose kernels fail, or disagree with their stand-ins.
uint32_t faulty_features(Device& device, uint32_t features);

}  // namespace anygpu::queue
