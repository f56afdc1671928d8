#include "queue/kernel_cache.h"

#include <fstream>

#include "lang/passes/passes.h"
#include "lang/printers.h"
#include "queue/memo.h"

namespace anygpu::queue {
namespace {

// A core does about ten instructions in the time that it moves a byte, and a thread skips some of the code.
int64_t effort_of(const lang::Program& program) {
  constexpr int64_t kInstructionsPerByte = 16, kFloat64Cost = 16;
  int64_t instructions = 0;
  const lang::Program live = lang::remove_dead_code(program);
  for (const lang::Node& node : live.nodes) {
    if (node.op >= lang::Op::Add && node.op <= lang::Op::Convert)
      instructions += node.type == lang::Type::F64 ? kFloat64Cost : 1;
  }
  return instructions / kInstructionsPerByte;
}

// A file is named after its text, so that processes can share a folder.
void dump(const std::filesystem::path& directory, const Kernel& kernel) {
  const std::string text = lang::print_text(lang::optimized(kernel.program));
  std::string name = kernel.name + ("-" + std::to_string(std::hash<std::string>()(text))) + ".txt";
  std::ranges::replace(name, ' ', '-');
  std::error_code ignored;
  std::filesystem::create_directories(directory, ignored);
  if (!(std::ofstream(directory / name) << text << std::flush))
    throw std::runtime_error("ANYGPU_DUMP names '" + directory.string() + "', where no file can be written");
}

}  // namespace

bool Kernel::is_ready() const {
  return compiled != nullptr || pipeline.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

bool Kernel::can_run() const {
  try {
    return is_ready() && pipeline.get() != nullptr;
  } catch (const std::exception&) {
    return false;
  }
}

KernelCache::KernelCache(Device& device, bool keeps_programs, std::function<void()> finish, size_t capacity)
    : device_(device),
      finish_(std::move(finish)),
      capacity_(capacity),
      checks_keys_(checks_keys()),
      keeps_programs_(keeps_programs || checks_keys_),
      assumes_fast_math_(is_on("ANYGPU_TEST_FAST_MATH")),
      dump_directory_(setting("ANYGPU_DUMP")) {}

LaunchRecord KernelCache::record_of(const kernels::Launch& launch, Need need) {
  if (4 * launch.parameters().size() > Device::kMostParameterBytes)
    throw lang::Unsupported("the operation has too many axes and operands");
  auto known = kernels_.find(launch.key().bytes());
  if (known == kernels_.end() || known->second->has_failed) {
    if (kernels_.size() >= capacity_) evict();
    auto kernel = std::make_shared<Kernel>(Kernel{launch.name(), launch.trace()});
    kernel->effort = effort_of(kernel->program);
    if (!dump_directory_.empty()) dump(dump_directory_, *kernel);
    known = kernels_.insert_or_assign(std::string(launch.key().bytes()), std::move(kernel)).first;
  } else if (checks_keys_ && launch.trace() != known->second->program) {
    throw std::logic_error(std::string("two different ") + launch.name() + " kernels share a key");
  }
  Kernel& kernel = *known->second;
  kernel.last_use = ++clock_;
  if (need != Need::Never && !kernel.pipeline.valid()) compile(kernel, launch, need);
  return {known->second,    launch.parameters(), launch.uses(),
          launch.buffers(), launch.groups(),     launch.work(kernel.effort)};
}

void KernelCache::finish_compiling() const {
  for (const auto& [key, kernel] : kernels_) {
    if (kernel->compiled == nullptr && kernel->pipeline.valid()) kernel->pipeline.wait();
  }
}

void KernelCache::compile(Kernel& kernel, const kernels::Launch& launch, Need need) {
  lang::Program program = kernel.program;
  if (assumes_fast_math_) program = lang::assume_fast_math(lang::hide_floats(lang::optimized(program)));
  kernel.pipeline = device_.compile(std::move(program), launch.target(), true, need);
  if (!keeps_programs_) kernel.program = {};
  ++compiles_;
}

// A quarter at a time, since it waits for the GPU. A kernel that a record holds may yet be launched.
void KernelCache::evict() {
  finish_();
  std::vector<uint64_t> uses;
  for (const auto& [key, kernel] : kernels_) {
    if (kernel.use_count() == 1) uses.push_back(kernel->last_use);
  }
  std::ranges::sort(uses);
  std::erase_if(kernels_, [&](const auto& entry) {
    return entry.second.use_count() == 1 && entry.second->last_use <= uses[uses.size() / 4];
  });
}

}  // namespace anygpu::queue
