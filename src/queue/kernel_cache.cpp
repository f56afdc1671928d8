#include "queue/kernel_cache.h"

#include "lang/printers.h"
#include "queue/settings.h"

namespace anygpu::queue {

KernelCache::KernelCache(const vulkan::Device& device)
    : device_(device),
      disk_(vulkan::DiskCache::default_directory()),
      checks_keys_(is_on("ANYGPU_CHECK_KEYS")) {}

VkPipeline KernelCache::find(const kernels::Launch& launch) {
  if (const auto known = kernels_.find(launch.key()); known != kernels_.end()) {
    if (checks_keys_ && launch.trace() != known->second.program)
      throw std::logic_error(std::string("two different ") + launch.name() + " kernels share a key");
    return known->second.pipeline;
  }
  lang::Program program = launch.trace();
  const vulkan::Pipeline pipeline = vulkan::build_pipeline(
      device_, disk_, lang::print_spirv(program, launch.target()), program.matrices != 0);
  ++compiles_;
  disk_hits_ += pipeline.was_on_disk ? 1 : 0;
  kernels_.emplace(launch.key(),
                   Kernel{pipeline.handle, checks_keys_ ? std::move(program) : lang::Program{}});
  return pipeline.handle;
}

}  // namespace anygpu::queue
