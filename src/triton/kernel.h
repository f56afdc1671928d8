#pragma once

#include "kernels/launch.h"

// Users' Triton kernels. Triton's front end gives their IR as text, and they become launches like any other.
namespace anygpu::triton {

// A tile needs more registers or shared memory than this GPU has. Smaller blocks may fit.
struct TooLarge : lang::Unsupported {
  using Unsupported::Unsupported;
};

// What a pointer may reach: the bytes of one tensor's storage. All count from the allocation's start.
struct Pointer {
  const kernels::Storage* allocation;
  int64_t begin, end, address;
};

// The arguments of each kind are in the order of the kernel's parameters.
struct Call {
  std::array<int64_t, 3> grid;
  int64_t warps;
  std::span<const Pointer> pointers;
  std::span<const int64_t> integers;
  std::span<const double> floats;
};

struct Kernel;

// Kernels last as long as the process, since caches and profiles hold their names. The same text gives the
// same number. Throws Unsupported, with the operation and its line, for one that is not covered.
int64_t load(const std::string& text);
const Kernel& loaded(int64_t number);

bool writes_through(const Kernel& kernel, size_t pointer);
void launch(kernels::Launcher& launcher, const Kernel& kernel, const Call& call);

}  // namespace anygpu::triton
