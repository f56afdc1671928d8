#include "queue/queue.h"

namespace anygpu::queue {

void Queue::start_recording(bool runs) {
  const Lock lock(mutex_);
  if (recorder_) throw std::runtime_error("this device is recording an export already");
  if (capture_) throw std::runtime_error("this device is capturing a graph");
  fusion_.flush();
  recorder_ = std::make_unique<Recorder>(faults_.status(), *nothing_, [this](const Block& block) {
    Lock inner(mutex_);
    std::string contents(block.bytes, '\0');
    transfers_.download(inner, contents.data(), block, 0, block.bytes, true);
    return contents;
  });
  recording_thread_ = std::this_thread::get_id();
  runs_recorded_ = runs;
  fusion_.set_repeatable(true);
}

bool Queue::is_recording() const {
  const std::thread::id thread = recording_thread_.load(std::memory_order_relaxed);
  return thread != std::thread::id() &&
         (thread == std::this_thread::get_id() || fusion_.runs_on_this_thread());
}

Locked<Recorder> Queue::recorder() {
  Lock lock(mutex_);
  fusion_.flush();
  return {std::move(lock), *recorder_};
}

std::shared_ptr<Storage> Queue::recorded_memory(std::string_view contents, bool is_constant) {
  Lock lock(mutex_);
  std::shared_ptr<Storage> storage = scratch(contents.size());
  const auto& block = static_cast<const Block&>(*storage);
  transfers_.upload(lock, block, 0, contents, false);
  recorder_->filled(block, contents, is_constant);
  return storage;
}

void Queue::record_upload(const Block& to, uint64_t offset, std::string_view contents) {
  const auto constant = recorded_memory(contents, true);
  copy_by_kernel(to, offset, block_of(constant.get()), 0, contents.size());
}

Recording Queue::stop_recording() {
  Lock lock(mutex_);
  const auto stop = [this](Recorder*) {
    recorder_.reset();
    recording_thread_ = std::thread::id();
    fusion_.set_repeatable(false);
  };
  const std::unique_ptr<Recorder, decltype(stop)> recorder(recorder_.get(), stop);
  fusion_.flush();
  recorder->undo([&](const Block& block, std::string_view contents) {
    transfers_.upload(lock, block, 0, contents, false);
    block_of(&block).failure = nullptr;
  });
  return recorder->take();
}

}  // namespace anygpu::queue
