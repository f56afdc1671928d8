
#include "torch/captured_generators.h"
#include "torch/operands.h"

// The operators behind `export_web`, and the generators of the recording that is under way.
namespace anygpu::backend {
namespace {

using Numbers = std::vector<int64_t>;

struct RecordedGenerator {
  at::Generator host;
  std::shared_ptr<Storage> memory;
  GeneratorState first, next;
};

struct Session {
  std::mutex mutex;
  queue::Queue* queue = nullptr;
  std::vector<RecordedGenerator> generators;
  std::vector<std::shared_ptr<Storage>> streams;
};

Session& session() {
  static auto* const instance = new Session;
  return *instance;
}

queue::Queue& recording_queue() {
  TORCH_CHECK(session().queue != nullptr, "nothing is being recorded");
  return *session().queue;
}

void start(int64_t device, bool runs) {
  const std::scoped_lock lock(session().mutex);
  TORCH_CHECK(session().queue == nullptr, "another export is under way");
  queue::Queue& queue = vulkan::open(resolve(device));
  queue.start_recording(runs);
  session().queue = &queue;
}

int64_t index_of(const Tensor& tensor) {
  return recording_queue().recorder()->index_of(
      locate(tensor.storage().data(), tensor.device().index()).block);
}

Tensor as_tensor(std::string_view bytes) {
  Tensor tensor = at::empty({std::ssize(bytes)}, at::kByte);
  std::ranges::copy(bytes, static_cast<char*>(tensor.mutable_data_ptr()));
  return tensor;
}

// Unpacked by `Recording` in Python.
auto stop() {
  const std::scoped_lock lock(session().mutex);
  queue::Queue& queue = recording_queue();
  Numbers generators;
  for (RecordedGenerator& generator : session().generators) {
    generators.push_back(queue.recorder()->index_of(static_cast<queue::Block&>(*generator.memory)));
    generator.host.set_current_seed(generator.first[0]);
    generator.host.set_offset(generator.first[1]);
  }
  session().queue = nullptr;
  session().generators.clear();
  session().streams.clear();
  const queue::Recording recording = with_torch_errors([&] { return queue.stop_recording(); });

  std::vector<std::vector<Numbers>> steps;
  for (int64_t call = 0; call < std::ssize(recording.calls); ++call) {
    for (const auto& [kernel, groups, work, parameters, bound, written] : recording.calls[call])
      steps.push_back({{call, kernel, groups, work}, parameters, bound, written});
  }
  std::vector<Numbers> memory;
  c10::Dict<int64_t, Tensor> contents;
  for (const auto& [bytes, call, is_constant, earlier] : recording.memory) {
    if (earlier) contents.insert(std::ssize(memory), as_tensor(earlier.value()));
    memory.push_back({static_cast<int64_t>(bytes), call, is_constant ? 1 : 0});
  }
  return std::tuple(recording.kernels, steps, memory, contents, generators, queue.faults()->messages(),
                    recording.obstacle);
}

TORCH_LIBRARY_FRAGMENT(anygpu, library) {
  library.def("start_recording", &start);
  library.def("begin_recorded_call", [](bool lenient) { recording_queue().recorder()->begin_call(lenient); });
  library.def("recorded_index", &index_of);
  library.def("stop_recording", &stop);
}

}  // namespace

ops::RandomStream next_recorded_stream(queue::Queue& queue, at::Generator generator) {
  const auto [seed, offset] = next_stream(generator, generator.device().index());
  const GeneratorState state = {seed, offset};
  const std::scoped_lock lock(session().mutex);
  std::vector<RecordedGenerator>& generators = session().generators;
  auto known = std::ranges::find_if(generators, [&](const auto& one) { return one.host == generator; });
  if (known == generators.end()) {
    const auto memory = queue.recorded_memory({reinterpret_cast<const char*>(&state), sizeof state}, false);
    known = generators.insert(known, {std::move(generator), memory, state, state});
  }
  // The function has seeded it.
  if (known->next != state)
    queue.upload(static_cast<queue::Block&>(*known->memory), 0, &state, sizeof state, true);
  known->next = {seed, offset + kStreamStep};

  const auto pair_in = [](const std::shared_ptr<Storage>& memory) {
    return Array(memory.get(), DType::U64, 0, {2}, {1});
  };
  return ops::take_stream(pair_in(session().streams.emplace_back(queue.scratch(sizeof state))),
                          pair_in(known->memory), kStreamStep);
}

}  // namespace anygpu::backend
