#include <cstring>

#include "queue/queue.h"

namespace anygpu::queue {
namespace {

// Pageable memory goes through staging blocks of this size.
constexpr uint64_t kPiece = 16 << 20;
// The bus is about this much slower than the GPU's own memory.
constexpr int64_t kBusCost = 32;

}  // namespace

void Queue::copy(const Block& to, uint64_t to_offset, const Block& from, uint64_t from_offset,
                 uint64_t bytes) {
  const uint64_t target = to.address + to_offset, source = from.address + from_offset;
  order(std::array{Access{target, target + bytes, true}, Access{source, source + bytes, false}});
  commands_.copy(to.at(to_offset), from.at(from_offset), bytes);
  recorded(static_cast<int64_t>(bytes) * kBusCost);
}

void Queue::upload(const Block& to, uint64_t offset, const void* from, uint64_t bytes, bool blocking) {
  if (bytes == 0) return;
  Lock lock(mutex_);
  fusion_.make_way(std::array{Use{&to, offset, offset + bytes, true}});
  const auto* data = static_cast<const std::byte*>(from);
  if (Block* pinned = find_pinned(data, bytes)) {
    copy(to, offset, *pinned, data - pinned->mapped(), bytes);
    pinned->last_use = commands_.latest();
    if (blocking) wait(lock, pinned->last_use);
    return;
  }
  for (uint64_t done = 0; done < bytes; done += kPiece) {
    const uint64_t size = std::min(kPiece, bytes - done);
    Block* staging = allocate_host(size);
    std::memcpy(staging->mapped(), data + done, size);
    copy(to, offset + done, *staging, 0, size);
    staging->last_use = commands_.latest();
    retire_host(staging);
  }
}

void Queue::download(void* to, const Block& from, uint64_t offset, uint64_t bytes, bool blocking) {
  if (bytes == 0) return;
  Lock lock(mutex_);
  fusion_.flush();
  ++counts_.reads;
  counts_.bytes_read += static_cast<int64_t>(bytes);
  auto* data = static_cast<std::byte*>(to);
  if (Block* pinned = find_pinned(data, bytes)) {
    copy(*pinned, data - pinned->mapped(), from, offset, bytes);
    pinned->last_use = commands_.latest();
    if (!blocking) return;
    wait(lock, pinned->last_use);
    return throw_fault();
  }
  for (uint64_t done = 0; done < bytes; done += kPiece) {
    const uint64_t size = std::min(kPiece, bytes - done);
    Block* staging = allocate_host(size);
    copy(*staging, 0, from, offset + done, size);
    wait(lock, commands_.latest());
    std::memcpy(data + done, staging->mapped(), size);
    host_pool_.free(staging);
  }
  throw_fault();
}

}  // namespace anygpu::queue
