#pragma once

#include "queue/allocator.h"

namespace anygpu::queue {

// Copies between the host and a block, directly for pinned or unified memory, and otherwise through staging
// memory. Unless `blocking`, pinned memory is read or written later, in the stream's order.
class Transfers {
 public:
  Transfers(Stream& stream, Allocator& allocator) : stream_(stream), allocator_(allocator) {}

  void upload(Lock& lock, const Block& to, uint64_t offset, std::string_view contents, bool blocking);
  // Returns whether it waited.
  bool download(Lock& lock, void* to, const Block& from, uint64_t offset, uint64_t bytes, bool blocking);

 private:
  // For up to `bytes`, and fewer where memory is short.
  Block* new_staging(uint64_t bytes, uint64_t& piece, Placement placement);

  Stream& stream_;
  Allocator& allocator_;
};

}  // namespace anygpu::queue
