#include "queue/queue.h"

namespace anygpu::queue {

void Queue::begin_capture(uint64_t pool, std::function<bool()> is_captured) {
  const Lock lock(mutex_);
  if (capture_ || recorder_)
    throw std::runtime_error("this device is capturing a graph or recording an export already");
  fusion_.flush();
  capture_ = {new Graph(allocator_, stream_, allocator_.graph_pool(pool)), [this](const Graph* graph) {
                const Lock again(mutex_);
                delete graph;
              }};
  is_captured_ = std::move(is_captured);
  has_capture_ = true;
  fusion_.set_repeatable(true);
}

std::shared_ptr<Graph> Queue::end_capture() {
  const Lock lock(mutex_);
  fusion_.flush();
  fusion_.set_repeatable(false);
  has_capture_ = false;
  std::shared_ptr<Graph> graph = std::move(capture_);
  if (const std::exception_ptr failure = failures_.take()) std::rethrow_exception(failure);
  graph->finish();
  return graph;
}

bool Queue::is_capturing() const {
  if (!has_capture_.load(std::memory_order_relaxed)) return false;
  const Lock lock(mutex_);
  return capture_ && (fusion_.runs_on_this_thread() || is_captured_());
}

void Queue::refuse_in_capture(const std::string& what) const {
  if (is_capturing())
    throw std::runtime_error("A graph cannot capture " + what + ". Move it out of the captured code.");
}

void Queue::replay(Graph& graph) {
  const Lock lock(mutex_);
  // Otherwise whoever waits for that event would wait for this graph too.
  stream_.submit(latest_event_);
  flush();
  for (LaunchRecord& record : graph.records()) faults_.adopt(record);
  const bool is_watched = profiler_ || recorder_ || capture_;
  if (is_watched || !graph.replay_encoded())
    return graph.replay([&](LaunchRecord& record) { issue(record); });
  for (const LaunchRecord& record : graph.records()) note_launch(record);
}

void Queue::outside_capture(const std::function<void()>& action) {
  const Lock lock(mutex_);
  const auto resume = [this, test = std::exchange(is_captured_, [] { return false; })](Queue*) {
    is_captured_ = test;
  };
  const std::unique_ptr<Queue, decltype(resume)> pause(this, resume);
  action();
}

void Queue::capture_upload(const Block& to, uint64_t offset, std::string_view contents) {
  const Block* pinned = allocator_.find_pinned(contents.data(), contents.size());
  if (pinned == nullptr) return refuse_in_capture("a copy from memory that is not pinned");
  copy_by_kernel(to, offset, *pinned, pinned->offset_of(contents.data()), contents.size());
}

}  // namespace anygpu::queue
