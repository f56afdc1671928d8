#pragma once

#include "kernels/expression.h"
#include "queue/block.h"
#include "queue/kernel_cache.h"

namespace anygpu::queue {

// A kernel met bad data, such as an index out of range. The device is still usable.
struct Fault : std::runtime_error {
  Fault(const std::string& message, bool is_index) : std::runtime_error(message), is_index(is_index) {}
  bool is_index;
};

// Takes kernels' reports of bad data to the thread that asked for the kernel, and to any other that reads
// what came of it. Each calling thread has a slot, with host memory for its kernels to write to.
class Faults {
 public:
  static constexpr uint64_t kStatusBytes = 16;

  // The thread that the current one works for: itself, unless it runs another's backward pass.
  static uint64_t (*caller)();

  // `allocate` gives host memory, and `finish` waits for all work, held back or not.
  Faults(std::function<Block*()> allocate, std::function<void()> finish)
      : allocate_(std::move(allocate)), finish_(std::move(finish)) {}

  // Where the caller's kernels report.
  const Block& status() { return *own_slot().status; }
  // Makes a kept launch report there, whoever it was made for.
  void adopt(LaunchRecord& record);
  // See Launcher::fault. Unless `may_forget`, every code so far keeps its message. One that `is_captured`
  // keeps it for good, since a graph may be replayed at any time.
  kernels::Operand operand(const std::string& message, bool is_index, bool may_forget, bool is_captured);
  // A kernel reports one of these by its index plus one.
  std::vector<std::string> messages() const;

  // Passes suspicion on from what a launch reads to what it writes.
  void follow(std::span<const kernels::Use> uses);
  // Numbers the launches so far that can report.
  uint64_t latest() const { return latest_; }
  // Stands for all that the caller has launched.
  Suspicion of_caller() const;
  // Throws the caller's fault, or one that `read` may stem from. The launches up to `done` have finished.
  void raise(uint64_t done, const Suspicion& read = {});

 private:
  struct Slot {
    Block* status = nullptr;
    uint64_t caller = 0, last_use = 0;
    uint64_t cleared = 0;                   // its launches up to this one were sound, or have been reported
    std::optional<Fault> unreported, owed;  // to anyone; to its caller, after another thread has heard of it
  };
  struct Message {
    std::string text;
    bool is_index = false, is_captured = false;
    uint64_t last_use = 0;
  };

  Slot& own_slot();
  uint64_t open_slots(const Suspicion& suspicion) const;
  void collect(Slot& slot);
  void forget_messages();

  std::function<Block*()> allocate_;
  std::function<void()> finish_;
  std::vector<Slot> slots_;
  std::vector<Message> messages_;
  std::unordered_map<std::string, size_t> places_;  // in `messages_`
  std::vector<size_t> spare_places_;
  uint64_t latest_ = 0, clock_ = 0;
};

}  // namespace anygpu::queue
