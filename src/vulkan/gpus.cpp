#include "vulkan/gpus.h"

#ifndef _WIN32
#include <pthread.h>
#endif

#include <iostream>

#include "kernels/probes.h"
#include "queue/self_test.h"
#include "queue/settings.h"
#include "vulkan/device.h"
#include "vulkan/targets.h"
#include "vulkan/verdicts.h"
#include "vulkan/visible.h"

namespace anygpu::vulkan {
namespace {

using queue::Queue;

struct Registry {
  std::mutex mutex;
  bool searched = false, parent_searched = false;
  std::vector<Adapter> adapters;
  std::vector<std::string> rejections;
  std::string why_none;
  const char* chosen_by = nullptr;  // the variable that says which GPUs are visible
  std::array<std::atomic<Queue*>, kMaxDevices> queues = {};
};

bool forked = false;

// Never destroyed: tensors may outlive any static object.
Registry*& registry() {
  static Registry* instance = [] {
#ifndef _WIN32
    // A driver's threads do not survive a fork. A child can start afresh only if no GPU was in use.
    pthread_atfork(nullptr, nullptr, [] {
      forked |= !open_queues().empty();
      registry() = new Registry{.searched = registry()->searched && forked,
                                .parent_searched = registry()->searched || registry()->parent_searched,
                                .adapters = forked ? registry()->adapters : std::vector<Adapter>()};
    });
#endif
    return new Registry;
  }();
  return instance;
}

// NVIDIA's driver fails in a child even if the parent only listed the GPUs.
std::string with_advice(const std::string& failure, const char* otherwise) {
  return failure + (registry()->parent_searched ? ". This process was forked after Vulkan had started, which "
                                                  "some drivers refuse. Use the 'spawn' start method."
                                                : otherwise);
}

// Those of `features` that pass the self-test, whose verdict for a GPU and a driver is kept on the disk.
uint32_t sound_features(Device& device, const Adapter& gpu, uint32_t features) {
  std::string key = "self-test " + std::to_string(kernels::Probe::kVersion) + " " + std::to_string(features) +
                    " " + gpu.name + " " + gpu.driver;
  key.append(gpu.cache_id.begin(), gpu.cache_id.end());
  DiskCache disk(DiskCache::default_directory());
  std::string verdict = disk.read(key);
  if (verdict.empty()) disk.write(key, verdict = std::to_string(queue::faulty_features(device, features)));
  const uint32_t faulty = std::stoul(verdict);
  // Vulkan lets fma round twice and a conversion to bfloat16 cut off, so those are nobody's fault.
  const uint32_t blameless = lang::kFma | lang::kBfloat16 | lang::kMatrixSubnormals | gpu.untried_features;
  for (const std::string& name : lang::feature_names(faulty & ~blameless)) {
    std::cerr << "anygpu: warning: the feature '" << name << "' failed its self-test on " << gpu.name << " ("
              << gpu.driver << "), so kernels do without it\n";
  }
  return queue::with_prerequisites(features & ~faulty);
}

queue::Tuner::Setup tuner_setup(const Adapter& gpu, bool is_surveying) {
  queue::Tuner::Setup setup = {std::make_unique<DiskVerdicts>(gpu), {}, gpu.untried_features, is_surveying};
  for (const Family& family : families()) {
    if (std::string_view(family.tuning.family) != "software" || gpu.is_software())
      setup.families.push_back(family.tuning);
  }
  return setup;
}

// Like the queue that refers to it, it is never destroyed.
const Adapter& with_untried_features(const Adapter& gpu) {
  auto* widened = new Adapter(gpu);
  widened->target.features |= gpu.untried_features;
  return *widened;
}

Queue* new_queue(const Adapter& listed, bool is_surveying) {
  queue::is_on("ANYGPU_STRICT");  // a misspelling would otherwise show only at the first fallback
  queue::Tuner::Setup tuning = tuner_setup(listed, is_surveying);
  const Adapter& gpu =
      is_surveying || queue::Tuner::has_rows(*tuning.verdicts) ? with_untried_features(listed) : listed;
  uint32_t wanted = gpu.target.features;
  for (const std::string& name : queue::words_in("ANYGPU_DISABLE")) wanted &= ~lang::parse_features(name);
  const uint64_t limit = memory_limit();
  try {
    auto device = std::make_unique<Device>(gpu);
    const uint32_t features = sound_features(*device, gpu, wanted);
    auto* queue = new Queue(std::move(device), features, std::move(tuning));
    queue->allocator()->set_limit(limit);
    return queue;
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(with_advice(error.what(), "."));
  }
}

// False if the device is lost. It has nothing left to wait for, and every read has said so.
bool finish(Queue& queue) {
  try {
    queue.finish_compiling();
    queue.allocator()->empty_cache();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

const std::vector<Adapter>& adapters() {
  Registry& known = *registry();
  const std::scoped_lock lock(known.mutex);
  if (std::exchange(known.searched, true)) return known.adapters;
  try {
    Adapters found = find_adapters();
    known.chosen_by = keep_visible(found);
    known.adapters = std::move(found.usable);
    known.rejections = std::move(found.rejections);
    for (const std::string& rejection : known.rejections)
      known.why_none += (known.why_none.empty() ? "" : "; ") + rejection;
    if (known.why_none.empty()) known.why_none = "no driver lists one";
    if (known.adapters.size() > kMaxDevices) known.adapters.resize(kMaxDevices);
  } catch (const std::exception& error) {
    known.why_none = error.what();
  }
  return known.adapters;
}

Queue& open_anew(int index, bool is_surveying) {
  if (forked)
    throw std::runtime_error(
        "anygpu cannot be used in a process forked after its first use. Use the 'spawn' start method.");
  const Adapter& gpu = adapter(index);
  const std::scoped_lock lock(registry()->mutex);
  if (Queue* queue = if_open(index)) return *queue;
  Queue* queue = new_queue(gpu, is_surveying);
  if (open_queues().empty()) {
    for (const std::string& rejection : registry()->rejections) std::cerr << "anygpu: " << rejection << '\n';
  }
  if (index == 0 && gpu.is_software())
    std::cerr << "anygpu: no GPU was found, so the device runs on the CPU, slowly, through lavapipe or "
                 "another software driver: "
              << gpu.name << '\n';
  registry()->queues[index] = queue;
  return *queue;
}

}  // namespace

int device_count() noexcept { return static_cast<int>(adapters().size()); }

const std::vector<std::string>& rejections() {
  adapters();
  return registry()->rejections;
}

const Adapter& adapter(int index) {
  const int count = device_count();
  if (index >= 0 && index < count) return adapters()[index];
  const char* variable = registry()->chosen_by;
  const std::string choice =
      variable != nullptr ? std::string(variable) + " is '" + std::string(queue::setting(variable)) + "'"
                          : "";
  if (count == 0 && variable != nullptr)
    throw std::runtime_error("anygpu has no GPU, because " + choice + ". Unset it, or list a GPU's index.");
  if (count == 0)
    throw std::runtime_error(
        with_advice("anygpu found no GPU: " + registry()->why_none,
                    ". Install your GPU's Vulkan driver, or Mesa's lavapipe to run on the CPU."));
  throw std::runtime_error("there is no device anygpu:" + std::to_string(index) + "; this machine has " +
                           std::to_string(count) + (variable != nullptr ? ", while " + choice : ""));
}

Queue* if_open(int index) noexcept {
  return index >= 0 && index < kMaxDevices ? registry()->queues[index].load() : nullptr;
}

Queue& open(int index) {
  Queue* queue = if_open(index);
  return queue != nullptr ? *queue : open_anew(index, false);
}

void open_to_tune(int index) {
  if (if_open(index) != nullptr) throw std::runtime_error("a GPU must be tuned before its first use");
  open_anew(index, true);
}

std::vector<Queue*> open_queues() {
  std::vector<Queue*> queues;
  for (Queue* queue : registry()->queues) {
    if (queue != nullptr) queues.push_back(queue);
  }
  return queues;
}

void drain() noexcept {
  for (Queue* queue : open_queues()) finish(*queue);
}

bool report_unheard_faults() noexcept {
  bool has_any = false;
  for (Queue* queue : open_queues()) {
    if (!finish(*queue)) continue;
    try {
      queue->raise_unheard();
    } catch (const std::exception& error) {
      std::cerr << "anygpu: error: an operation failed, and the program ended without reading its result: "
                << error.what() << '\n';
      has_any = true;
    }
  }
  return has_any;
}

void exit_in_failure() noexcept {
  std::cout.flush();
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

bool in_bad_fork() noexcept { return forked; }

}  // namespace anygpu::vulkan
