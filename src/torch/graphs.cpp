#include <torch/custom_class.h>

#include "torch/operands.h"

// The class behind `torch.anygpu.Graph`, and the generators of the capture that is under way.
namespace anygpu::backend {
namespace {

// A captured draw lies at a fixed distance from where its generator stands when a replay begins.
struct CapturedGenerator {
  at::Generator host;
  Tensor state;  // the seed and the offset at that time
  uint64_t seed, first, advance;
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
    // A backward pass runs on other threads, for the one that ran the forward pass and on its stream.
    const auto is_captured = [stream, thread = queue::Faults::caller()] {
      return queue::Faults::caller() == thread ||
             (stream.id() != 0 &&
              c10::impl::VirtualGuardImpl(kDeviceType).getStream(stream.device()) == stream);
    };
    self->device_ = stream.device_index();
    self->queue().begin_capture(pool, is_captured);
    capturing(self->device_) = self;
  }

  void end() {
    TORCH_CHECK(capturing(device_).get() == this, "this graph is not being captured");
    capturing(device_).reset();
    for (CapturedGenerator& generator : generators_) {
      generator.advance = generator.host.get_offset() - generator.first;
      generator.host.set_offset(generator.first);
    }
    graph_ = with_torch_errors([&] { return queue().end_capture(); });
  }

  void replay() {
    TORCH_CHECK(graph_, "this graph has not been captured");
    if (!generators_.empty()) queue().refuse_in_capture("the replay of one that draws random numbers");
    with_torch_errors([&] {
      for (CapturedGenerator& generator : generators_) {
        const std::scoped_lock lock(generator.host.mutex());
        const std::array state = {generator.host.current_seed(), generator.host.get_offset()};
        generator.host.set_offset(state[1] + generator.advance);
        queue().upload(block_of(generator.state), 0, &state, sizeof state, false);
      }
      queue().replay(*graph_);
    });
  }

  bool writes(const Tensor& tensor) { return queue().locked(*graph_)->writes(block_of(tensor)); }
  bool has_lost_inputs() { return queue().locked(*graph_)->has_lost_inputs(); }

  CapturedDraw draw(const at::Generator& host) {
    const auto [seed, offset] = next_stream(host, device_);
    auto known = std::ranges::find(generators_, host, &CapturedGenerator::host);
    if (known == generators_.end()) known = generators_.insert(known, {host, new_state(), seed, offset, 0});
    TORCH_CHECK(seed == known->seed && offset >= known->first,
                "A generator cannot be seeded while a graph captures it.");
    return {known->state, offset - known->first};
  }

  static c10::intrusive_ptr<Graph>& capturing(c10::DeviceIndex device) {
    static auto* const graphs = new std::array<c10::intrusive_ptr<Graph>, vulkan::kMaxDevices>;
    return graphs->at(device);
  }

 private:
  queue::Queue& queue() const { return vulkan::open(device_); }
  const queue::Block& block_of(const Tensor& tensor) const {
    return locate(tensor.storage().data(), device_).block;
  }

  // It is written before the launches of a replay, so it cannot be in memory that those reuse.
  Tensor new_state() const {
    Tensor state;
    queue().outside_capture(
        [&] { state = empty({2}, at::device(c10::Device(kDeviceType, device_)).dtype(at::kLong)); });
    return state;
  }

  c10::DeviceIndex device_ = 0;
  std::shared_ptr<queue::Graph> graph_;
  std::vector<CapturedGenerator> generators_;
};

TORCH_LIBRARY_FRAGMENT(anygpu, library) {
  library.class_<Graph>("Graph")
      .def(torch::init())
      .def("begin", [](const c10::intrusive_ptr<Graph>& self, int64_t pool) { Graph::begin(self, pool); })
      .def("end", &Graph::end)
      .def("replay", &Graph::replay)
      .def("writes", &Graph::writes)
      .def("has_lost_inputs", &Graph::has_lost_inputs);
  library.def("is_capturing", [] {
    const queue::Queue* queue = vulkan::if_open(current_device());
    return queue != nullptr && queue->is_capturing();
  });
}

}  // namespace

CapturedDraw next_captured_draw(const at::Generator& generator, c10::DeviceIndex device) {
  return Graph::capturing(device)->draw(generator);
}

}  // namespace anygpu::backend
