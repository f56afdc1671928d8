#pragma once

#include "kernels/attention.h"

// Attention whose scores stay in the registers of cooperative matrices.
namespace anygpu::kernels {

// These launch nothing and return false where the GPU, the dtype or the options need the general kernels.
bool attend_in_registers(Launcher& launcher, const Attention& attention);
bool attend_backward_in_registers(Launcher& launcher, const Attention& attention,
                                  const AttentionGradients& gradients);

}  // namespace anygpu::kernels
