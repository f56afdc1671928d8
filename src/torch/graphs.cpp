#include "torch/graphs.h"

#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/custom_class.h>

#include "torch/captured_generators.h"
#include "torch/operands.h"

// The classes behind `torch.anygpu.Graph` and the replay of compiled functions.
namespace anygpu::backend {
namespace {

// A CPU tensor that a capture has uploaded, and its copy on the device.
class HostInput {
 public:
  HostInput(const Tensor& host, const at::TensorOptions& options)
      : host_(host.tensor_data()), on_device_(at::empty_like(host, options)) {
    upload();
  }

  const Tensor& on_device() const { return on_device_; }

  // If the captured code itself has written to the tensor since, it would do so each time.
  void end_capture() { host_ = has_changed() ? Tensor() : host_; }

  void begin_replay() {
    if (host_.defined() && has_changed()) upload();
  }

 private:
  std::string_view contents() const {
    const size_t end = at::detail::computeStorageNbytes(host_.sizes(), host_.strides(), host_.itemsize(),
                                                        host_.storage_offset());
    TORCH_CHECK(end <= host_.storage().nbytes(), "A CPU tensor that this graph reads has lost its memory.");
    return std::string_view(static_cast<const char*>(host_.storage().data()), end)
        .substr(host_.storage_offset() * host_.itemsize());
  }

  bool has_changed() const { return contents() != uploaded_; }

  void upload() {
    const at::AutoDispatchBelowADInplaceOrView unseen;
    on_device_.copy_(host_);
    uploaded_ = contents();
  }

  Tensor host_, on_device_;
  std::string uploaded_;
};

// Marks the thread that captures. Autograd hands it on to the threads of a backward pass, nested ones too.
const auto kMark = c10::DebugInfoKind::PRODUCER_INFO;

struct Mark : c10::DebugInfoBase {
  explicit Mark(const kernels::Launcher& of) : queue(&of) {}

  static void note_write(const kernels::Launcher& written) {
    auto* mark = dynamic_cast<Mark*>(c10::ThreadLocalDebugInfo::get(kMark));
    if (mark != nullptr && mark->queue != &written) mark->used_another_gpu = true;
  }

  const kernels::Launcher* queue;
  std::atomic<bool> used_another_gpu = false;
};

class Graph : public torch::CustomClassHolder {
 public:
  ~Graph() override {
    if (vulkan::in_bad_fork()) std::construct_at(&graph_);  // its device is the parent's
  }

  static void begin(const c10::intrusive_ptr<Graph>& self, int64_t pool) {
    TORCH_CHECK(!self->graph_, "this graph has been captured already; reset it, or make another");
    const c10::impl::VirtualGuardImpl guard(kDeviceType);
    const c10::Stream stream = guard.getStream({kDeviceType, current_device()});
    const auto mark = std::make_shared<Mark>(vulkan::open(stream.device_index()));
    const auto is_captured = [stream, mark] {
      return c10::ThreadLocalDebugInfo::get(kMark) == mark.get() ||
             (stream.id() != 0 &&
              c10::impl::VirtualGuardImpl(kDeviceType).getStream(stream.device()) == stream);
    };
    self->device_ = stream.device_index();
    self->queue().begin_capture(pool, is_captured);
    c10::ThreadLocalDebugInfo::_push(kMark, self->mark_ = mark);
    if (vulkan::device_count() > 1) queue::on_uncaptured_write = Mark::note_write;
    self->generators_.begin_capture(self->device_);
    self->host_inputs_.clear();
    capturing(self->device_) = self;
  }

  void end() {
    TORCH_CHECK(capturing(device_).get() == this, "this graph is not being captured");
    capturing(device_).reset();
    const bool can_draw_again = generators_.end_capture();
    std::shared_ptr<queue::Graph> graph;
    try {
      graph = with_torch_errors([&] { return queue().end_capture(); });
    } catch (...) {
      c10::ThreadLocalDebugInfo::_pop(kMark);
      throw;
    }
    c10::ThreadLocalDebugInfo::_pop(kMark);
    TORCH_CHECK(!mark_->used_another_gpu, "This graph captures anygpu:", static_cast<int>(device_),
                ", but its code also worked on another GPU, which a replay would leave out. "
                "Capture each GPU's work apart, with that GPU as the current device.");
    TORCH_CHECK(can_draw_again,
                "A generator cannot be seeded while a graph captures it. Its state may be set, "
                "if the state from before is put back within the capture.");
    for (HostInput& input : host_inputs_) input.end_capture();
    graph_ = std::move(graph);
  }

  void replay() {
    TORCH_CHECK(graph_, "this graph has not been captured");
    for (HostInput& input : host_inputs_) input.begin_replay();
    with_torch_errors([&] {
      generators_.begin_replay();
      queue().replay(*graph_);
    });
  }

  bool writes(const Tensor& tensor) {
    return queue().locked(*graph_)->writes(locate(tensor.storage().data(), device_).block);
  }

  // It is written before the launches of a replay, so it cannot be in memory that those reuse.
  Tensor mirror(const Tensor& host, const at::TensorOptions& options) {
    queue().outside_capture([&] { host_inputs_.emplace_back(host, options); });
    return host_inputs_.back().on_device();
  }

  // These two need the queue's lock.
  bool is_whole() const { return graph_ && !graph_->has_lost_inputs(); }
  void drop_launches() { graph_.reset(); }

  static c10::intrusive_ptr<Graph>& capturing(c10::DeviceIndex device) {
    static auto* const graphs = new std::array<c10::intrusive_ptr<Graph>, vulkan::kMaxDevices>;
    return graphs->at(device);
  }

 private:
  queue::Queue& queue() const { return vulkan::open(device_); }

  c10::DeviceIndex device_ = 0;
  std::shared_ptr<queue::Graph> graph_;
  std::shared_ptr<Mark> mark_;
  CapturedGenerators generators_;
  std::vector<HostInput> host_inputs_;
};

// Graphs and tensors that only save time. Unless they are pinned, an allocation that would fail takes their
// memory. That may happen on any thread and under the queue's lock, so it ends no object that Python knows.
class Expendable : public torch::CustomClassHolder {
 public:
  Expendable(int64_t device, std::vector<c10::intrusive_ptr<Graph>> graphs,
             const std::vector<Tensor>& tensors)
      : queue_(vulkan::open(resolve(device))), graphs_(std::move(graphs)) {
    for (const Tensor& tensor : tensors) storages_.push_back(tensor.storage());
    queue_.allocator()->add_expendable(this, [this] { return give_way(); });
  }
  Expendable(const Expendable&) = delete;

  ~Expendable() override {
    if (!vulkan::in_bad_fork()) queue_.allocator()->remove_expendable(this);
  }

  // False if the memory is gone, or that of a tensor which the graphs were given.
  bool pin() {
    const auto locked = queue_.allocator();
    return is_pinned_ = !has_given_way_ && std::ranges::all_of(graphs_, &Graph::is_whole);
  }
  void unpin() { is_pinned_ = false; }

 private:
  bool give_way() {
    if (is_pinned_ || std::exchange(has_given_way_, true)) return false;
    for (const auto& graph : graphs_) graph->drop_launches();
    for (const c10::Storage& storage : storages_) {
      storage.set_data_ptr_noswap({nullptr, storage.device()});
      storage.set_nbytes(0);
    }
    return true;
  }

  queue::Queue& queue_;
  std::vector<c10::intrusive_ptr<Graph>> graphs_;
  std::vector<c10::Storage> storages_;
  std::atomic<bool> is_pinned_ = true;
  bool has_given_way_ = false;
};

TORCH_LIBRARY_FRAGMENT(anygpu, library) {
  library.class_<Graph>("Graph")
      .def(torch::init())
      .def("begin", [](const c10::intrusive_ptr<Graph>& self, int64_t pool) { Graph::begin(self, pool); })
      .def("end", &Graph::end)
      .def("replay", &Graph::replay)
      .def("writes", &Graph::writes);
  library.class_<Expendable>("Expendable")
      .def(torch::init<int64_t, std::vector<c10::intrusive_ptr<Graph>>, std::vector<Tensor>>())
      .def("pin", &Expendable::pin)
      .def("unpin", &Expendable::unpin);
  library.def("is_capturing", [] { return CapturedGenerators::active(current_device()) != nullptr; });
  library.def("runs_launches", [](int64_t device) {
    const queue::Queue& queue = vulkan::open(resolve(device));
    return !queue.is_capturing() && !queue.is_recording();
  });
}

}  // namespace

Tensor captured_mirror(const Tensor& host, const at::TensorOptions& options) {
  return Graph::capturing(options.device().index())->mirror(host, options);
}

}  // namespace anygpu::backend
