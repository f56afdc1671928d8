#include "queue/transfers.h"

namespace anygpu::queue {
namespace {

// Pageable memory goes through staging blocks of this size.
constexpr uint64_t kPiece = 16 << 20, kSmallPiece = 1 << 20;

}  // namespace

void Transfers::upload(Lock& lock, const Block& to, uint64_t offset, std::string_view contents,
                       bool blocking) {
  if (Block* pinned = allocator_.find_pinned(contents.data(), contents.size())) {
    stream_.copy(to, offset, *pinned, pinned->offset_of(contents.data()), contents.size());
    pinned->last_use = stream_.latest();
    if (blocking) stream_.wait(lock, pinned->last_use);
    return;
  }
  for (uint64_t done = 0; done < contents.size(); done += kPiece) {
    const std::string_view piece = contents.substr(done, kPiece);
    Block* staging = allocator_.allocate(piece.size(), Placement::Host);
    std::memcpy(staging->mapped(), piece.data(), piece.size());
    stream_.copy(to, offset + done, *staging, 0, piece.size());
    staging->last_use = stream_.latest();
    allocator_.retire(staging);
  }
}

bool Transfers::download(Lock& lock, void* to, const Block& from, uint64_t offset, uint64_t bytes,
                         bool blocking) {
  if (Block* pinned = allocator_.find_pinned(to, bytes)) {
    stream_.copy(*pinned, pinned->offset_of(to), from, offset, bytes);
    pinned->last_use = stream_.latest();
    if (blocking) stream_.wait(lock, pinned->last_use);
    return blocking;
  }
  // Where memory is short, small pieces fit in what the pool keeps for good.
  uint64_t piece = kPiece;
  for (uint64_t done = 0; done < bytes;) {
    const uint64_t size = std::min(piece, bytes - done);
    Block* staging = nullptr;
    try {
      staging = allocator_.allocate(size, Placement::Download);
    } catch (const OutOfMemory&) {
      if (std::exchange(piece, kSmallPiece) == kSmallPiece) throw;
      continue;
    }
    stream_.copy(*staging, 0, from, offset + done, size);
    stream_.wait(lock, stream_.latest());
    staging->extent->memory->refresh(staging->extent->offset, staging->extent->size);
    std::memcpy(static_cast<std::byte*>(to) + done, staging->mapped(), size);
    allocator_.free(staging, Placement::Download);
    done += size;
  }
  return true;
}

}  // namespace anygpu::queue
