#include "kernels/map.h"
#include "queue/queue.h"

namespace anygpu::queue {

void Queue::start_recording(bool runs) {
  const Lock lock(mutex_);
  if (recorder_) throw std::runtime_error("this device is recording an export already");
  fusion_.flush();
  recorder_ = std::make_unique<Recorder>(*status_, [this](const Block& block) {
    Lock inner(mutex_);
    std::string contents(block.bytes, '\0');
    read(inner, contents.data(), block, 0, block.bytes);
    return contents;
  });
  runs_recorded_ = runs;
  fusion_.set_repeatable(true);
}

void Queue::begin_recorded_call(bool lenient) {
  const Lock lock(mutex_);
  fusion_.flush();
  recorder_->begin_call(lenient);
}

int64_t Queue::recorded_index(const Block& block) {
  const Lock lock(mutex_);
  return recorder_->index_of(block);
}

void Queue::obstruct_recording(const std::string& reason) {
  const Lock lock(mutex_);
  if (recorder_) recorder_->obstruct(reason);
}

std::shared_ptr<kernels::Storage> Queue::recorded_memory(std::string_view contents, bool is_constant) {
  const Lock lock(mutex_);
  std::shared_ptr<kernels::Storage> storage = scratch(contents.size());
  const auto& block = static_cast<const Block&>(*storage);
  write(block, 0, contents);
  recorder_->filled(block, contents, is_constant);
  return storage;
}

// A kernel copies it from a constant, so that a recording has only one kind of step.
void Queue::record_upload(const Block& to, uint64_t offset, std::string_view contents) {
  const lang::DType unit = (offset | contents.size()) % 4 == 0 ? lang::DType::U32 : lang::DType::U8;
  const auto first = static_cast<int64_t>(offset / size_of(unit)),
             count = static_cast<int64_t>(contents.size() / size_of(unit));
  const auto constant = recorded_memory(contents, true);
  kernels::map(*this, {count}, {{&to, unit, first, {1}, first, first + count}},
               {{}, {kernels::Operand::element({constant.get(), unit, 0, {1}, 0, count})}});
}

Recording Queue::stop_recording() {
  const Lock lock(mutex_);
  const auto stop = [this](Recorder*) {
    recorder_.reset();
    fusion_.set_repeatable(false);
  };
  const std::unique_ptr<Recorder, decltype(stop)> recorder(recorder_.get(), stop);
  fusion_.flush();
  recorder->undo([this](const Block& block, std::string_view contents) { write(block, 0, contents); });
  return recorder->take();
}

}  // namespace anygpu::queue
