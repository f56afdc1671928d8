#include "queue/lazy_memory.h"

#include "queue/allocator.h"

namespace anygpu::queue::lazy_memory {

void back(Allocator& allocator, std::span<const Use> uses) {
  // Blocks whose tensors are gone count only towards the peak.
  struct Freed {
    ~Freed() {
      for (const Block* block : blocks) allocator.write_off(*block, Placement::Device);
    }

    Allocator& allocator;
    SmallVector<const Block*, 4> blocks;
  } freed{allocator, {}};
  for (const Use& use : uses) {
    Block& block = block_of(use.storage);
    if (!is_unbacked(block)) continue;
    const std::unique_ptr<Block> donor(allocator.allocate(block.bytes, Placement::Device));
    block.extent = donor->extent;
    block.address = donor->address;
    if (block.fusion.is_freed) freed.blocks.push_back(&block);
  }
}

}  // namespace anygpu::queue::lazy_memory
