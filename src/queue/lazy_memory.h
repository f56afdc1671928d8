#pragma once

#include <atomic>

#include "queue/block.h"

namespace anygpu::queue {
class Allocator;
}

// Blocks that get their memory only when a command first uses them. A temporary that Fusion keeps in
// registers then never has any. Compiled code asks for them while it runs chains that it has laid out to
// fuse.
namespace anygpu::queue::lazy_memory {

// Whether this thread's new blocks are lazy.
inline thread_local bool is_on = false;
// How often a command that was held back has found no memory. Its call had returned, and so could not raise.
inline std::atomic<uint64_t> shortages = 0;

inline bool is_unbacked(const Block& block) { return block.extent == nullptr && block.address == 0; }

// Gives memory to those of the blocks that have none yet. Nothing else that writes them may be held back.
void back(Allocator& allocator, std::span<const Use> uses);

}  // namespace anygpu::queue::lazy_memory
