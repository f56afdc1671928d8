#pragma once

#include "lang/printers.h"
#include "queue/block.h"
#include "queue/kernel_cache.h"

namespace anygpu::queue {

// A program's launches as WGSL, and the memory that they touch.
struct Recording {
  struct Step {
    int64_t kernel, groups, work;  // see Launch::work
    std::vector<int64_t> parameters;
    std::vector<int64_t> bound, written;  // indices into `memory`; `bound` is in the order of the bindings
  };
  struct Memory {
    uint64_t bytes = 0;
    int64_t call = -1;                    // that allocated it, if one did
    bool is_constant = false;             // holds an upload, and is never written
    std::optional<std::string> contents;  // before the first use that followed that call
  };

  std::vector<std::string> kernels;
  std::vector<std::vector<Step>> calls;
  std::vector<Memory> memory;  // the first is where kernels report faults
  std::string obstacle;        // the first that a lenient call met
};

// Builds a Recording from what a queue tells it.
class Recorder {
 public:
  using Reader = std::function<std::string(const Block&)>;

  Recorder(const Block& status, const Block& nothing, Reader read);

  void begin_call(bool lenient);
  // For what a browser could not repeat. It throws unless the call is lenient.
  void obstruct(const std::string& reason);

  void allocated(const Block& block);
  void freed(const Block& block);
  // By other threads, whose work is not recorded.
  void allocated_elsewhere(const Block& block);
  void written_elsewhere(const Block& block) { written_elsewhere_.insert(&block); }
  // `block` has just been allocated, and filled by the host.
  void filled(const Block& block, std::string_view contents, bool is_constant);
  // One dispatch may have `most_groups`.
  void launched(const LaunchRecord& launch, int64_t most_groups);
  int64_t index_of(const Block& block);

  // Calls `write` with the earlier contents of each block that has changed and is still in use.
  void undo(const std::function<void(const Block&, std::string_view)>& write) const;
  // Throws if the recording used what another thread wrote meanwhile.
  Recording take();

 private:
  struct State {
    const Block* block;  // null once it is freed
    bool has_changed = false;
  };

  int64_t add(const Block& block, int64_t call);
  int64_t current_call() const { return std::ssize(recording_.calls) - 1; }

  Reader read_;
  Recording recording_;
  std::vector<State> states_;
  std::unordered_map<const Block*, int64_t> indices_;
  std::map<std::pair<std::shared_ptr<const Kernel>, lang::Bindings>, int64_t> kernels_;
  std::unordered_set<const Block*> written_elsewhere_;
  bool is_lenient_ = false, is_disturbed_ = false;
};

}  // namespace anygpu::queue
