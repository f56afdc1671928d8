
#include "ops/elements.h"
#include "torch/graphs.h"
#include "torch/registry.h"

namespace anygpu::backend::copy {
namespace {

Place place_of(T tensor, bool writes) {
  const Array bits = bits_of(tensor, writes);
  return {queue_of(tensor), static_cast<const queue::Block&>(*bits.storage), bits.offset * tensor.itemsize()};
}

bool same_representation(T a, T b) {
  return a.dtype() == b.dtype() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
}

// Whether one block of bytes carries `from` to `to`.
bool same_bytes(T to, T from) {
  return same_representation(to, from) && to.sizes() == from.sizes() && to.is_non_overlapping_and_dense() &&
         (to.strides() == from.strides() || (to.is_contiguous() && from.is_contiguous()));
}

// A dense tensor of `model`'s shape and dtype, with its order of axes.
Tensor dense_like(T model, c10::Device device) {
  return at::empty_like(model, model.options().device(device));
}

void copy_on_device(T to, T from) {
  if (same_representation(to, from)) return ops::copy(bits_of(to, true), bits_of(from, false));
  TORCH_CHECK_NOT_IMPLEMENTED(to.is_neg() == from.is_neg() || to.scalar_type() != at::kBool,
                              "a negated view cannot be copied to a bool tensor");
  ops::copy(raw_array(to, to_dtype(to.scalar_type()), true),
            raw_array(from, to_dtype(from.scalar_type()), false), to.is_conj() != from.is_conj(),
            to.is_neg() != from.is_neg());
}

void upload(T to, T from, bool blocking) {
  if (same_bytes(to, from)) {
    const Place place = place_of(to, true);
    return place.queue.upload(place.block, place.offset, from.const_data_ptr(), to.nbytes(), blocking);
  }
  if (to.is_non_overlapping_and_dense() && !to.is_conj() && !to.is_neg() && to.numel() == from.numel())
    return upload(to, dense_like(to, at::kCPU).copy_(from), true);
  const Tensor staged = at::empty_like(from, to.options());
  upload(staged, from, blocking);
  copy_on_device(to, staged);
}

bool can_cast_on_device(T to, T from) {
  const auto is_usable = [&](ScalarType dtype) {
    return is_in(kAll | kWideUnsigned | kFloat8, dtype) &&
           (c10::toRealValueType(dtype) != at::kDouble || queue_of(to).target().has(lang::kFloat64));
  };
  return is_usable(to.scalar_type()) && is_usable(from.scalar_type());
}

// Uploads the bytes between the first element and the last as they are, and leaves the rest to a kernel.
void upload_and_convert(T to, T from, bool blocking) {
  const Tensor staged = empty_strided(from.sizes(), from.strides(), from.options().device(to.device()));
  staged._set_conj(from.is_conj());
  staged._set_neg(from.is_neg());
  const Place place = place_of(staged, true);
  place.queue.upload(place.block, 0, from.const_data_ptr(), staged.storage().nbytes(), blocking);
  copy_on_device(to, staged);
}

// Pinned memory is read in the stream's order: a copy may still be filling it, and a replay reads it again.
void upload_in_order(T to, T from, bool blocking) {
  queue::Queue& own = queue_of(to);
  const bool is_pinned = own.allocator()->find_pinned(from.const_data_ptr(), 1) != nullptr;
  if (is_pinned && same_bytes(to, from)) return upload(to, from, blocking);
  const bool spares_a_wait = !blocking && from.is_non_overlapping_and_dense() && can_cast_on_device(to, from);
  if (is_pinned && (spares_a_wait || own.is_capturing())) return upload_and_convert(to, from, blocking);
  if (own.is_capturing()) return copy_on_device(to, captured_mirror(from, to.options()));
  for (queue::Queue* queue : vulkan::open_queues()) queue->wait_for_copies(from.const_data_ptr());
  upload(to, from, blocking);
}

void download(T to, T from, bool blocking) {
  if (same_bytes(to, from)) {
    const Place place = place_of(from, false);
    return place.queue.download(to.mutable_data_ptr(), place.block, place.offset, to.nbytes(), blocking);
  }
  const bool direct =
      to.is_non_overlapping_and_dense() && same_representation(to, from) && !to.is_conj() && !to.is_neg();
  const Tensor host = direct ? to : dense_like(from, at::kCPU);
  Tensor source = from;
  if (!same_bytes(host, from)) copy_on_device(source = dense_like(host, from.device()), from);
  download(host, source, blocking || !direct);
  if (!direct) to.copy_(host);
}

Tensor copy_from(T from, T to, bool non_blocking) {
  if (to.is_alias_of(from) && to.is_set_to(from) && same_representation(to, from)) return to;
  if (to.sizes() != from.sizes()) {
    const at::DimVector shape = at::infer_size_dimvector(to.sizes(), from.sizes());
    TORCH_CHECK(to.sizes() == IntArrayRef(shape), "output with shape ", to.sizes(),
                " doesn't match the broadcast shape ", IntArrayRef(shape));
  }
  at::assert_no_internal_overlap(to);
  at::assert_no_partial_overlap(to, from);
  if (to.numel() == 0) return to;
  if (from.is_complex() && !to.is_complex() && to.scalar_type() != at::kBool) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }
  if (to.device() == from.device()) {
    copy_on_device(to, from);
  } else if (from.is_cpu()) {
    upload_in_order(to, from, !non_blocking);
  } else if (to.is_cpu()) {
    download(to, from, !non_blocking);
  } else {
    to.copy_(from.cpu());
  }
  return to;
}

Scalar item(T self) {
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  const Tensor host = at::detail::empty_cpu({}, self.scalar_type());
  const Place place = place_of(self, false);
  place.queue.download(host.mutable_data_ptr(), place.block, place.offset, host.itemsize(), true);
  return at::_local_scalar_dense(host);
}

ANYGPU_OPERATORS {
  implement("_copy_from", copy_from);
  implement("_local_scalar_dense", item);
}

// The CPU has no kernel of this name, and the fallback needs one for casts that the GPU cannot do.
TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("_copy_from", [](T from, T to, bool) -> Tensor { return to.copy_(from); });
}

// The copy resolves lazy conjugation and negation itself. PyTorch's handlers would do it by copying.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

}  // namespace
}  // namespace anygpu::backend::copy
