#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "torch/runtime.h"

namespace anygpu::backend {
namespace {

// A data pointer is kTag | slot << kSlotShift | byte offset. The tag puts it outside any process's memory.
constexpr uint64_t kTag = uint64_t{1} << 62;
constexpr int kSlotShift = 33;

// Reading takes no lock: a slot changes only while nobody holds its pointer, and a page never moves.
class Slots {
 public:
  void* add(queue::Block* block) {
    const std::scoped_lock lock(mutex_);
    if (free_.empty()) {
      pages_.at(used_ / kPage).resize(kPage);
      free_.push_back(used_++);
    }
    const uint64_t slot = free_.back();
    free_.pop_back();
    at(slot) = block;
    return std::bit_cast<void*>(kTag | slot << kSlotShift);
  }

  queue::Block* find(const void* pointer) {
    TORCH_CHECK(slot_of(pointer) < used_ && at(slot_of(pointer)) != nullptr,
                "the tensor's memory was not allocated by anygpu, or has been freed");
    return at(slot_of(pointer));
  }

  queue::Block* remove(const void* pointer) {
    const std::scoped_lock lock(mutex_);
    return std::exchange(at(free_.emplace_back(slot_of(pointer))), nullptr);
  }

 private:
  static constexpr uint64_t kPage = 1 << 14;
  static uint64_t slot_of(const void* data) { return (std::bit_cast<uint64_t>(data) ^ kTag) >> kSlotShift; }
  queue::Block*& at(uint64_t slot) { return pages_[slot / kPage][slot % kPage]; }

  std::mutex mutex_;
  std::array<std::vector<queue::Block*>, kPage> pages_;
  std::vector<uint64_t> free_;
  std::atomic<uint64_t> used_ = 0;
};

Slots& slots() {
  static auto* const table = new Slots;  // tensors may outlive any static object
  return *table;
}

queue::Queue& owner(const queue::Block& block) { return static_cast<queue::Queue&>(*block.owner); }

c10::Device device_of(const queue::Queue& queue) {
  c10::DeviceIndex index = 0;
  while (vulkan::if_open(index) != &queue) ++index;
  return {kDeviceType, index};
}

void report_to_profiler(queue::Queue& queue, void* pointer, int64_t change) {
  if (!c10::memoryProfilingEnabled()) return;
  const queue::MemoryFigures now = queue.allocator()->figures();
  c10::reportMemoryUsageToProfiler(pointer, change, now.allocated_bytes.current, now.reserved_bytes.current,
                                   device_of(queue));
}

void free_device(void* pointer) {
  if (pointer == nullptr || vulkan::in_bad_fork()) return;
  queue::Block* block = slots().remove(pointer);
  queue::Queue& queue = owner(*block);
  const auto bytes = static_cast<int64_t>(block->bytes);
  queue.free(block);
  report_to_profiler(queue, pointer, -bytes);
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const c10::DeviceIndex device = current_device();
    queue::Queue& queue = vulkan::open(device);
    join_profile(device);
    void* pointer = nullptr;
    if (bytes > 0) {
      pointer = slots().add(with_torch_errors([&] { return queue.allocate(bytes); }));
      report_to_profiler(queue, pointer, static_cast<int64_t>(bytes));
    }
    return {pointer, pointer, free_device, {kDeviceType, device}};
  }

  c10::DeleterFnPtr raw_deleter() const override { return free_device; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    copy_bytes(locate(to, current_device()), locate(from, current_device()), bytes);
  }

  bool initialized() override { return !vulkan::open_queues().empty(); }
  // There is one stream.
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  void emptyCache(c10::MempoolId_t) override {
    for (queue::Queue* queue : vulkan::open_queues()) queue->allocator()->empty_cache();
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    with_figures(device, [&](const queue::MemoryFigures& figures) {
      const auto stat = [](const queue::Gauge& gauge) {
        return c10::CachingAllocator::Stat{gauge.current, gauge.peak, gauge.added, gauge.removed};
      };
      stats.allocation[0] = stats.active[0] = stat(figures.allocations);
      stats.allocated_bytes[0] = stats.active_bytes[0] = stat(figures.allocated_bytes);
      stats.segment[0] = stat(figures.segments);
      stats.reserved_bytes[0] = stat(figures.reserved_bytes);
      stats.num_alloc_retries = figures.retries;
      stats.num_ooms = figures.failures;
    });
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    with_figures(device, [](queue::MemoryFigures& figures) {
      for (queue::Gauge* gauge : gauges(figures)) gauge->added = gauge->removed = 0;
      figures.retries = figures.failures = 0;
    });
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    with_figures(device, [](queue::MemoryFigures& figures) {
      for (queue::Gauge* gauge : gauges(figures)) gauge->peak = gauge->current;
    });
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    return memory_info(resolve(device));
  }

 private:
  static std::array<queue::Gauge*, 4> gauges(queue::MemoryFigures& all) {
    return {&all.allocations, &all.allocated_bytes, &all.segments, &all.reserved_bytes};
  }

  static void with_figures(c10::DeviceIndex device, const std::function<void(queue::MemoryFigures&)>& visit) {
    if (queue::Queue* queue = vulkan::if_open(resolve(device))) visit(queue->allocator()->figures());
  }
};

void free_pinned(void* pointer) {
  for (queue::Queue* queue : vulkan::open_queues()) {
    if (queue->allocator()->find_pinned(pointer, 1) != nullptr)
      return queue->allocator()->free_pinned(static_cast<std::byte*>(pointer));
  }
}

class PinnedAllocator final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* pointer =
        with_torch_errors([&] { return vulkan::open(current_device()).allocator()->allocate_pinned(bytes); });
    return {pointer, pointer, free_pinned, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
  // The queue itself keeps a block until the copies that use it are done.
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override { static_cast<DeviceAllocator&>(device_allocator()).emptyCache({}); }
  at::HostStats get_stats() override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "anygpu keeps no figures on pinned memory");
  }
  void reset_accumulated_stats() override { get_stats(); }
  void reset_peak_stats() override { get_stats(); }
};

[[maybe_unused]] const bool kAllocatorsAreSet = [] {
  c10::SetAllocator(kDeviceType, &device_allocator());
  at::setHostAllocator(kDeviceType, static_cast<PinnedAllocator*>(&pinned_allocator()));
  return true;
}();

}  // namespace

c10::Allocator& device_allocator() {
  static auto* const allocator = new DeviceAllocator;
  return *allocator;
}

c10::Allocator& pinned_allocator() {
  static auto* const allocator = new PinnedAllocator;
  return *allocator;
}

std::pair<uint64_t, uint64_t> memory_info(c10::DeviceIndex device) {
  const auto [unused, total] = vulkan::adapter(device).memory_for_tensors();
  queue::Queue* queue = vulkan::if_open(device);
  if (queue == nullptr) return {unused, total};
  const auto allocator = queue->allocator();
  const uint64_t limit = allocator->limit(), reserved = allocator->figures().reserved_bytes.current;
  return {std::min(unused, limit - std::min(limit, reserved)), std::min(total, limit)};
}

c10::DataPtr own(queue::Block* block) {
  void* pointer = slots().add(block);
  report_to_profiler(owner(*block), pointer, static_cast<int64_t>(block->bytes));
  return {pointer, pointer, free_device, device_of(owner(*block))};
}

Place locate(const void* pointer, c10::DeviceIndex device) {
  if (pointer == nullptr || vulkan::in_bad_fork()) {
    queue::Queue& queue = vulkan::open(device);  // which raises after a fork
    return {queue, queue.nothing(), 0};
  }
  const queue::Block& block = *slots().find(pointer);
  return {owner(block), block, std::bit_cast<uint64_t>(pointer) & ((uint64_t{1} << kSlotShift) - 1)};
}

c10::Device device_at(const void* pointer) { return device_of(locate(pointer, current_device()).queue); }

void copy_bytes(const Place& to, const Place& from, uint64_t bytes) {
  const auto run = [&](const Place& place) -> ops::Array {
    return {&place.block,
            lang::DType::U8,
            static_cast<int64_t>(place.offset),
            {static_cast<int64_t>(bytes)},
            {1}};
  };

  ops::copy(run(to), run(from));
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceIndex device = storage.device().index();
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr fresh = device_allocator().allocate(bytes);
  copy_bytes(locate(fresh.get(), device), locate(storage.data(), device), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

}  // namespace anygpu::backend
