#pragma once

#include <filesystem>

#include "queue/device.h"

namespace anygpu::queue {

struct Kernel {
  // Whether the compiler is done with it, for better or worse.
  bool is_ready() const;
  // Whether it is done, and did not fail.
  bool can_run() const;

  const char* name = "";
  lang::Program program;    // as traced, if the cache keeps programs
  int64_t effort = 0;       // see Launch::work
  FuturePipeline pipeline;  // once it is to run
  mutable const Pipeline* compiled = nullptr;
  mutable bool has_failed = false;
  mutable uint64_t last_use = 0;
};

// A launch with its kernel found. It can be kept, and run or exported for as long as its storages live.
struct LaunchRecord {
  std::shared_ptr<const Kernel> kernel;
  SmallVector<uint32_t, 64> parameters;  // the first is the number of the first group
  SmallVector<kernels::Use, 8> uses;
  SmallVector<kernels::BoundStorage, 8> buffers;
  int64_t groups, work;
};

// The kernels used most recently, by key. With ANYGPU_CHECK_KEYS=1 every launch is traced again and compared
// with the kernel that its key found, which exposes a choice that a skeleton forgot to specialise on.
class KernelCache {
 public:
  // `finish` waits until the GPU is done with every kernel.
  KernelCache(Device& device, bool keeps_programs, std::function<void()> finish, size_t capacity = 2048);

  // Traces the kernel if it is new, and sets the compiler going if it is to run.
  LaunchRecord record_of(const kernels::Launch& launch, Need need);
  // Waits for the compiler, also for the kernels that nothing needs yet.
  void finish_compiling() const;
  // Counts as a use of a kernel that a record has kept. False if it did not compile.
  bool reuse(const Kernel& kernel) { return kernel.last_use = ++clock_, !kernel.has_failed; }
  int64_t compiles() const { return compiles_; }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  void compile(Kernel& kernel, const kernels::Launch& launch, Need need);
  void evict();

  Device& device_;
  std::function<void()> finish_;
  size_t capacity_;
  bool checks_keys_, keeps_programs_, assumes_fast_math_;
  std::filesystem::path dump_directory_;
  std::unordered_map<std::string, std::shared_ptr<Kernel>, Hash, std::equal_to<>> kernels_;
  uint64_t clock_ = 0;
  int64_t compiles_ = 0;
};

}  // namespace anygpu::queue
