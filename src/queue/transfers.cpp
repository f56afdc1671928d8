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

void Queue::write(const Block& to, uint64_t offset, std::string_view contents) {
  for (uint64_t done = 0; done < contents.size(); done += kPiece) {
    const std::string_view piece = contents.substr(done, kPiece);
    Block* staging = allocate_host(piece.size());
    std::memcpy(staging->mapped(), piece.data(), piece.size());
    copy(to, offset + done, *staging, 0, piece.size());
    staging->last_use = commands_.latest();
    retire_host(staging);
  }
}

void Queue::read(Lock& lock, void* to, const Block& from, uint64_t offset, uint64_t bytes) {
  for (uint64_t done = 0; done < bytes; done += kPiece) {
    const uint64_t size = std::min(kPiece, bytes - done);
    Block* staging = allocate_host(size);
    copy(*staging, 0, from, offset + done, size);
    wait(lock, commands_.latest());
    std::memcpy(static_cast<std::byte*>(to) + done, staging->mapped(), size);
    host_pool_.free(staging);
  }
}

void Queue::upload(const Block& to, uint64_t offset, const void* from, uint64_t bytes, bool blocking) {
  if (bytes == 0) return;
  Lock lock(mutex_);
  const std::string_view contents(static_cast<const char*>(from), bytes);
  if (recorder_) return record_upload(to, offset, contents);
  fusion_.make_way(std::array{Use{&to, offset, offset + bytes, true}});
  Block* pinned = find_pinned(from, bytes);
  if (pinned == nullptr) return write(to, offset, contents);
  copy(to, offset, *pinned, static_cast<const std::byte*>(from) - pinned->mapped(), bytes);
  pinned->last_use = commands_.latest();
  if (blocking) wait(lock, pinned->last_use);
}

void Queue::download(void* to, const Block& from, uint64_t offset, uint64_t bytes, bool blocking) {
  if (bytes == 0) return;
  Lock lock(mutex_);
  if (recorder_) {
    recorder_->obstruct(
        "it reads a tensor on the host, as .item(), .cpu(), printing and `if` do, and as do operators whose "
        "result's size depends on the data. Return the tensor instead.");
  }
  fusion_.flush();
  ++counts_.reads;
  counts_.bytes_read += static_cast<int64_t>(bytes);
  if (Block* pinned = find_pinned(to, bytes)) {
    copy(*pinned, static_cast<std::byte*>(to) - pinned->mapped(), from, offset, bytes);
    pinned->last_use = commands_.latest();
    if (!blocking) return;
    wait(lock, pinned->last_use);
  } else {
    read(lock, to, from, offset, bytes);
  }
  throw_fault();
}

}  // namespace anygpu::queue
