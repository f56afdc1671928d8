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

std::byte* unified_data(const Block& block) {
  std::byte* segment = block.extent->memory->unified;
  return segment != nullptr ? segment + block.extent->offset : nullptr;
}

bool is_readable(const Block& block) {
  return unified_data(block) != nullptr && block.extent->memory->is_quick_to_read;
}

}  // namespace

// Small pieces fit in what the pools keep for good.
Block* Transfers::new_staging(uint64_t bytes, uint64_t& piece, Placement placement) {
  try {
    return allocator_.allocate(std::min(bytes, piece), placement);
  } catch (const OutOfMemory&) {
    if (std::exchange(piece, kSmallPiece) == kSmallPiece) throw;
  }
  return new_staging(bytes, piece, placement);
}

void Transfers::upload(Lock& lock, const Block& to, uint64_t offset, std::string_view contents,
                       bool blocking) {
  if (Block* pinned = allocator_.find_pinned(contents.data(), contents.size())) {
    stream_.copy(to, offset, *pinned, pinned->offset_of(contents.data()), contents.size());
    pinned->last_use = stream_.latest();
    if (blocking) stream_.wait(lock, pinned->last_use);
    return;
  }
  // Earlier commands may still use the block's memory, and only a large copy is worth a wait for them.
  if (std::byte* data = unified_data(to);
      data != nullptr && ((blocking && contents.size() > kSmallPiece) || stream_.is_done(stream_.latest()))) {
    stream_.wait(stream_.latest());
    return copy_on_host(data + offset, contents.data(), contents.size());
  }
  for (uint64_t done = 0, piece = kPiece; done < contents.size(); done += piece) {
    Block* staging = new_staging(contents.size() - done, piece, Placement::Host);
    copy_on_host(staging->mapped(), contents.data() + done, staging->bytes);
    stream_.copy(to, offset + done, *staging, 0, staging->bytes);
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
  if (is_readable(from)) stream_.wait(lock, stream_.latest());
  // Another thread may have moved the block to shared memory during the wait.
  if (is_readable(from)) return copy_on_host(to, unified_data(from) + offset, bytes), true;
  for (uint64_t done = 0, piece = kPiece; done < bytes; done += piece) {
    Block* staging = new_staging(bytes - done, piece, Placement::Download);
    const uint64_t size = staging->bytes;
    stream_.copy(*staging, 0, from, offset + done, size);
    stream_.wait(lock, stream_.latest());
    staging->extent->memory->refresh(staging->extent->offset, staging->extent->size);
    copy_on_host(static_cast<std::byte*>(to) + done, staging->mapped(), size);
    allocator_.free(staging, Placement::Download);
  }
  return true;
}

}  // namespace anygpu::queue
