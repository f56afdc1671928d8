#pragma once

#include <cstdint>

// What JavaScript gives the WebAssembly module. Elsewhere these files are only compiled, to lint them.
#ifdef __wasm__
#define ANYGPU_IMPORT(name) extern "C" __attribute__((import_module("host"), import_name(#name)))
#define ANYGPU_EXPORT(name) extern "C" __attribute__((export_name(#name)))
#else
#define ANYGPU_IMPORT(name) extern "C"
#define ANYGPU_EXPORT(name) extern "C"
#endif

// The host knows a block by its address.
ANYGPU_IMPORT(reserve) void host_reserve(const void* block, double bytes);
ANYGPU_IMPORT(recycle) void host_recycle(const void* block);
// Kernels are numbered from 0, in the order in which they come.
ANYGPU_IMPORT(compile) void host_compile(const char* wgsl);
ANYGPU_IMPORT(dispatch)
void host_dispatch(uint32_t kernel, uint32_t groups, const uint32_t* parameters, uint32_t parameter_count,
                   const void* const* blocks, uint32_t block_count, double work);
