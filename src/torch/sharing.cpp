#include "torch/runtime.h"

// Storages that several processes have, for torch_anygpu._sharing.
namespace anygpu::backend::sharing {
namespace {

// A segment's name, size and type, a block's offset and size in that, and a storage's in the block.
using Address = std::vector<int64_t>;

Place place_of(const c10::Storage& storage) { return locate(storage.data(), storage.device().index()); }

bool is_shared(const c10::Storage& storage) { return place_of(storage).block.is_shared; }

// Returns the segment's file descriptor too, which stays the segment's.
std::tuple<int64_t, Address> share(const c10::Storage& storage) {
  const Place place = place_of(storage);
  const auto [segment, offset, bytes] =
      with_torch_errors([&] { return place.queue.share(queue::block_of(&place.block)); });
  const std::array<uint64_t, 7> address = {segment.name, segment.bytes, segment.type,    offset,
                                           bytes,        place.offset,  storage.nbytes()};
  return {segment.descriptor, {address.begin(), address.end()}};
}

// As under CUDA, it cannot be resized.
c10::Storage open_shared(int64_t device, int64_t descriptor, const Address& address) {
  const auto field = [&](size_t index) { return static_cast<uint64_t>(address.at(index)); };
  const queue::SharedRange range = {
      {static_cast<int>(descriptor), field(0), field(1), static_cast<uint32_t>(field(2))},
      field(3),
      field(4)};
  const uint64_t offset = field(5), bytes = field(6);
  c10::DataPtr block =
      own(with_torch_errors([&] { return vulkan::open(resolve(device)).open_shared(range); }));
  c10::DataPtr data(static_cast<std::byte*>(block.get()) + offset, block.get_context(), block.get_deleter(),
                    block.device());
  block.release_context();
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), &device_allocator(), false};
}

TORCH_LIBRARY_FRAGMENT(anygpu, library) {
  library.def("can_share", [](int64_t device) { return vulkan::adapter(resolve(device)).can_share; });
  library.def("identities", [] {
    std::vector<std::string> identities;
    for (int index = 0; index < vulkan::device_count(); ++index)
      identities.push_back(vulkan::adapter(index).uuid + " " + vulkan::adapter(index).driver_uuid);
    return identities;
  });
  library.def("is_shared", &is_shared);
  library.def("share", &share);
  library.def("open_shared", &open_shared);
}

}  // namespace
}  // namespace anygpu::backend::sharing
