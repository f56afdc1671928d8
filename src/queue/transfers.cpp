#include "queue/transfers.h"

#include <thread>

namespace anygpu::queue {
namespace {

// Pageable memory goes through staging blocks of this size.
constexpr uint64_t kPiece = 16 << 20, kSmallPiece = 1 << 20;

// One core moves memory far slower than the bus does, above all into pages that are touched for the first
// time.
void copy_on_host(void* to, const void* from, uint64_t bytes) {
  constexpr uint64_t kLeastShare = 2 << 20;
  static const uint64_t kMostShares = std::clamp(std::thread::hardware_concurrency(), 1U, 4U);
  const uint64_t shares = std::clamp<uint64_t>(bytes / kLeastShare, 1, kMostShares);
  const auto copy_share = [=](uint64_t i) {
    const uint64_t first = bytes * i / shares;
    std::memcpy(static_cast<std::byte*>(to) + first, static_cast<const std::byte*>(from) + first,
                bytes * (i + 1) / shares - first);
  };
  std::vector<std::future<void>> others;
  for (uint64_t i = 1; i < shares; ++i) others.push_back(std::async(copy_share, i));
  copy_share(0);
  for (const std::future<void>& other : others) other.wait();
}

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
    copy_on_host(staging->mapped(), piece.data(), piece.size());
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
    copy_on_host(static_cast<std::byte*>(to) + done, staging->mapped(), size);
    allocator_.free(staging, Placement::Download);
    done += size;
  }
  return true;
}

}  // namespace anygpu::queue
