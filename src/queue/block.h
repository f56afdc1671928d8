#pragma once

#include "queue/pool.h"

namespace anygpu::queue {

using kernels::Storage;
using kernels::Use;

struct Pending;

// The slots of Faults whose kernels may have left wrong data, and the latest launch of those.
struct Suspicion {
  uint64_t slots = 0, launch = 0;
};

// One allocation, with the notes that the queue's parts keep on it.
struct Block : Storage {
  Location at(uint64_t byte) const { return {extent->memory.get(), extent->offset + byte}; }
  std::byte* mapped() const { return extent->memory->mapped + extent->offset; }
  bool is_on_host() const { return extent->memory->mapped != nullptr; }
  uint64_t offset_of(const void* data) const { return static_cast<const std::byte*>(data) - mapped(); }

  Extent* extent = nullptr;
  uint64_t bytes = 0;       // as asked for
  Serial last_use = 0;      // of a host block
  uint64_t written_at = 0;  // by write_clock
  struct {
    SmallVector<Pending*, 3> users;
    bool is_freed = false;
  } fusion;
  struct {
    Suspicion suspicion;
    int slot = -1;  // whose status it holds
  } faults;
  struct {
    int count = 0;                        // that use it
    std::weak_ptr<Pool> pool;             // if a capture allocated it
    std::optional<Placement> freed_from;  // once only graphs have it
  } graphs;
  std::exception_ptr failure;  // of an operation that should have written it
  bool is_shared = false;      // with other processes; its extent is then the SharedPool's
};

// Views name their storage as const, though the queue keeps its notes there.
inline Block& block_of(const Storage* storage) {
  return const_cast<Block&>(static_cast<const Block&>(*storage));
}

// Errors of operations that could not run after their call had returned. Whoever sets such an operation off
// may have nothing to do with it, so the error goes to those who read its results.
class Failures {
 public:
  void spoil(std::span<const Use> uses, const std::exception_ptr& error) {
    if (!unheard_) unheard_ = error;
    for (const Use& use : uses) {
      if (use.writes && block_of(use.storage).faults.slot < 0) block_of(use.storage).failure = error;
    }
  }

  static std::exception_ptr among_inputs(std::span<const Use> uses) {
    for (const Use& use : uses) {
      if (!use.writes && block_of(use.storage).failure) return block_of(use.storage).failure;
    }
    return nullptr;
  }

  // The first since the last call.
  std::exception_ptr take() { return std::exchange(unheard_, nullptr); }

 private:
  std::exception_ptr unheard_;
};

}  // namespace anygpu::queue
