#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "torch/runtime.h"

namespace anygpu::backend {
namespace {

thread_local c10::DeviceIndex current = 0;
thread_local std::map<c10::DeviceIndex, c10::StreamId> current_streams;

struct Event {
  queue::Queue& queue;
  queue::Event mark;
};

// Streams can be made and switched, but a device's all share its one queue, which orders more than they ask.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return vulkan::device_count(); }
  c10::Device getDevice() const override { return {kDeviceType, current}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current = resolve(device.index()); }

  void setDevice(c10::Device device) const override {
    if (resolve(device.index()) != current) vulkan::adapter(device.index());
    uncheckedSetDevice(device);
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kDeviceType, resolve(device.index())}, id);
  }
  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_streams[resolve(device.index())]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device on, bool) const override { return getNewStream(on, 0); }

  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> last = 0;
    return stream(device, ++last);
  }

  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }

  bool queryStream(const c10::Stream& stream) const override {
    queue::Queue& queue = vulkan::open(stream.device_index());
    queue::Event now;
    queue.record(now, false);
    return with_torch_errors([&] { return queue.is_done(now); });
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    vulkan::open(stream.device_index());
    synchronizeDevice(stream.device_index());
  }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    if (queue::Queue* queue = vulkan::if_open(resolve(device)))
      with_torch_errors([&] { queue->synchronize(); });
  }

  void record(void** handle, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    queue::Queue& queue = vulkan::open(stream.device_index());
    if (*handle == nullptr) *handle = new Event{queue, {}};
    Event& event = *static_cast<Event*>(*handle);
    TORCH_CHECK(&event.queue == &queue, "an event cannot be recorded on two devices");
    constexpr int kTimed = 1;  // its name differs between versions, and later ones set other bits beside it
    queue.record(event.mark, (static_cast<int>(flag) & kTimed) != 0);
  }

  void destroyEvent(void* handle, c10::DeviceIndex) const noexcept override {
    const std::unique_ptr<Event> event(static_cast<Event*>(handle));
    if (event && !vulkan::in_bad_fork()) event->queue.release(event->mark);
  }

  void block(void* handle, const c10::Stream& stream) const override {
    if (handle != nullptr && &static_cast<Event*>(handle)->queue != vulkan::if_open(stream.device_index()))
      synchronizeEvent(handle);
  }

  bool queryEvent(void* handle) const override {
    const auto* event = static_cast<Event*>(handle);
    return event == nullptr || with_torch_errors([&] { return event->queue.is_done(event->mark); });
  }

  void synchronizeEvent(void* handle) const override {
    if (const auto* event = static_cast<Event*>(handle))
      with_torch_errors([&] { event->queue.wait(event->mark); });
  }

  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    const auto *start = static_cast<Event*>(first), *end = static_cast<Event*>(second);
    TORCH_CHECK_VALUE(start && end && start->mark.timer && end->mark.timer,
                      "both events must be made with enable_timing=True, and recorded");
    TORCH_CHECK_VALUE(&start->queue == &end->queue, "both events must be on the same device");
    return with_torch_errors([&] { return start->queue.milliseconds_between(start->mark, end->mark); });
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

c10::DeviceIndex current_device() { return current; }

}  // namespace anygpu::backend
