#pragma once

#include <future>

#include "kernels/launch.h"

// All that a queue needs of a graphics API.
namespace anygpu::queue {

// Batches are numbered from 1, in the order in which they run.
using Serial = uint64_t;
// Devices number their timers from 1, and never destroy one.
using Timer = uint32_t;

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

enum class Placement : uint8_t {
  Device,
  Host,        // mapped and coherent, and if possible quick for the CPU to read
  Download,    // mapped, and quick for the CPU to read after `refresh`
  Parameters,  // mapped, and quick for the GPU to read
  Shared,      // like Device, and other processes can open it
};

constexpr bool holds_tensors(Placement placement) {
  return placement == Placement::Device || placement == Placement::Shared;
}

// What another process needs to open an allocation, on the same GPU and driver.
struct MemoryHandle {
  int descriptor = -1;
  uint64_t name = 0;  // the same in all processes
  uint64_t bytes = 0;
  uint32_t type = 0;
};

// One allocation from the driver.
struct Memory {
  virtual ~Memory() = default;
  // Lets the CPU see what the GPU has written. The range must be in multiples of 256 bytes.
  virtual void refresh(uint64_t offset, uint64_t bytes) const = 0;

  uint64_t address = 0;  // real or made up, but no two allocations' ranges overlap
  std::byte* mapped = nullptr;
  std::byte* unified = nullptr;   // Device memory as the host sees it, if the GPU is integrated
  bool is_quick_to_read = false;  // for the host
  MemoryHandle handle;            // of Shared memory; the descriptor is open for as long as this lives
};

struct Location {
  const Memory* memory;
  uint64_t offset;
};

// A compiled kernel. The GPU must be done with it when it is destroyed.
struct Pipeline {
  virtual ~Pipeline() = default;
};
using FuturePipeline = std::shared_future<std::unique_ptr<Pipeline>>;

// Dispatches and barriers that the driver has encoded once, for any number of batches. The GPU must be done
// with them when they are destroyed.
struct Commands {
  virtual ~Commands() = default;
};

// When a kernel is to run. One for later is compiled beside the others, and holds none of them up.
enum class Need : uint8_t { Never, Later, Now };

// Only `is_done` and `wait` may be called from several threads at once.
class Device {
 public:
  // A list of parameters that is too long to be inline takes some of its batch's kParameterSpace, and needs
  // kMostParameterBytes to be left.
  static constexpr uint32_t kParameterSpace = 64 << 10, kMostParameterBytes = 4096;
  static uint32_t space_for(size_t words, const lang::Target& target) {
    constexpr int64_t kAlignment = 256;
    return words > target.inline_parameters ? kernels::ceil_div(4 * words, kAlignment) * kAlignment : 0;
  }

  struct Properties {
    std::string name;
    lang::Target target;
    uint64_t max_allocation;
    bool has_timers = false;
  };

  virtual ~Device() = default;
  virtual Properties properties() const = 0;
  virtual uint64_t total_memory() const = 0;
  // Whether the driver now grants less memory than the process has.
  virtual bool is_over_budget() const = 0;
  virtual std::unique_ptr<Memory> allocate(uint64_t bytes, Placement placement) = 0;
  // The caller keeps its descriptor.
  virtual std::unique_ptr<Memory> open(const MemoryHandle& handle) = 0;
  // Returns at once. With `caches`, the result may come from the disk, and is kept there.
  virtual FuturePipeline compile(lang::Program program, const lang::Target& target, bool caches,
                                 Need need) = 0;
  virtual int64_t cache_hits() const = 0;
  virtual Timer create_timer() = 0;

  // Keeps the dispatches and barriers that `add` makes, which go into no batch.
  virtual std::unique_ptr<Commands> encode(uint32_t parameter_space, const std::function<void()>& add) = 0;

  // These add to the open batch. A device finds buffers by the addresses in `parameters`, or in `buffers`.
  virtual void dispatch(const Pipeline& pipeline, std::span<const uint32_t> parameters,
                        std::span<const kernels::BoundStorage> buffers, uint32_t groups) = 0;
  virtual void run(const Commands& commands) = 0;
  virtual void copy(Location to, Location from, uint64_t bytes) = 0;
  // Later commands wait for earlier ones, of earlier batches too.
  virtual void barrier() = 0;
  virtual void stamp(Timer timer) = 0;
  // Commands on Shared memory must come between a handover to this process and one to the others.
  virtual void hand_over(Location first, uint64_t bytes, bool to_others) = 0;

  virtual void submit() = 0;
  virtual Serial submitted() const = 0;
  virtual bool is_done(Serial serial) const = 0;
  // The batch must have been submitted.
  virtual void wait(Serial serial) const = 0;
  virtual double milliseconds_between(Timer start, Timer end) const = 0;
};

}  // namespace anygpu::queue
