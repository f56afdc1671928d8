#include <ATen/CPUGeneratorImpl.h>

#include "queue/settings.h"
#include "torch/sparse/sparse.h"

namespace anygpu::backend {
namespace {

std::atomic<int64_t> fallbacks = 0;

bool on_device(const at::Tensor& tensor) { return tensor.defined() && tensor.is_privateuseone(); }

// `value` with `change` applied to each tensor in it.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

// A tensor of the same shape, strides, offset and lazy flags as `model`, over `storage`.
at::Tensor view_like(const at::Tensor& model, const c10::Storage& storage) {
  at::Tensor view = at::empty({0}, model.options().device(storage.device()));
  view.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  view.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  view._set_conj(model.is_conj());
  view._set_neg(model.is_neg());
  return view;
}

// One call's tensors on the host. Whole storages are mirrored, so that aliasing and overlap stay as they are,
// though only the bytes that the tensors span are moved. Sparse tensors are copied.
class Mirror {
 public:
  at::Tensor to_host(const at::Tensor& tensor, bool is_written) {
    if (!on_device(tensor)) return tensor;
    if (sparse::is_sparse(tensor)) return sparse_to_host(tensor, is_written);
    for (const auto& [device, host] : tensors_) {
      if (device.is_same(tensor)) return host;
    }
    Span* span = find(&Span::device, tensor.storage());
    if (span == nullptr)
      span = &spans_.emplace_back(
          tensor.storage(),
          at::empty({static_cast<int64_t>(tensor.storage().nbytes())}, at::kByte).storage());
    span->cover(tensor);
    return tensors_.emplace_back(tensor, view_like(tensor, span->host)).second;
  }

  void download() {
    for (Span& span : spans_) {
      if (span.begin >= span.end) continue;
      const Place from = locate(span.device.data(), span.device.device().index());
      from.queue.download(span.bytes() + span.begin, from.block, from.offset + span.begin,
                          span.end - span.begin, true);
      span.original.assign(span.bytes() + span.begin, span.end - span.begin);
    }
  }

  // Schemas do not declare every write (batch norm's running statistics), so whatever changed goes back.
  void write_back() {
    for (Copy& copy : copies_) {
      if (copy.is_written) sparse::assign(copy.device, copy.host.to(copy.device.device()));
    }
    for (const auto& [device, host] : tensors_) {
      Span* span = find(&Span::host, host.storage());
      if (span == nullptr) {
        device.set_(to_device(host, device.device()));
        continue;
      }
      if (span->host.nbytes() > span->device.nbytes()) resize_storage(span->device, span->host.nbytes());
      device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(),
                                                          host.storage_offset());
      device._set_conj(host.is_conj());
      span->cover(host);
    }
    for (Span& span : spans_) {
      if (span.begin >= span.end ||
          span.original == std::string_view(span.bytes() + span.begin, span.end - span.begin))
        continue;
      const Place to = locate(span.device.mutable_data(), span.device.device().index());
      to.queue.upload(to.block, to.offset + span.begin, span.bytes() + span.begin, span.end - span.begin,
                      true);
    }
  }

  at::Tensor to_device(const at::Tensor& tensor, c10::Device target) {
    if (!tensor.defined() || !tensor.is_cpu()) return tensor;
    if (sparse::is_sparse(tensor)) {
      const auto same =
          std::ranges::find_if(copies_, [&](const Copy& copy) { return copy.host.is_same(tensor); });
      return same != copies_.end() ? same->device : tensor.to(target);
    }
    TORCH_CHECK_NOT_IMPLEMENTED(
        tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(),
        "anygpu cannot hold this result, which is quantized, nested or opaque");
    if (const Span* span = find(&Span::host, tensor.storage())) {
      const auto same =
          std::ranges::find_if(tensors_, [&](const auto& pair) { return pair.second.is_same(tensor); });
      return same != tensors_.end() ? same->first : view_like(tensor, span->device);
    }
    const size_t bytes = tensor.storage().nbytes();
    const c10::Storage storage =
        at::empty({static_cast<int64_t>(bytes)}, at::device(target).dtype(at::kByte)).storage();
    const Place to = locate(storage.data(), storage.device().index());
    to.queue.upload(to.block, to.offset, tensor.storage().data(), bytes, true);
    return view_like(tensor, storage);
  }

  c10::DispatchKeySet host_keys() const {
    c10::DispatchKeySet keys(c10::DispatchKey::CPU);
    for (const Copy& copy : copies_) keys = keys.add(copy.host.options().computeDispatchKey());
    return keys;
  }

 private:
  struct Copy {
    at::Tensor device, host;
    bool is_written;
  };

  at::Tensor sparse_to_host(const at::Tensor& tensor, bool is_written) {
    for (Copy& copy : copies_) {
      if (copy.device.is_same(tensor)) return copy.is_written |= is_written, copy.host;
    }
    sparse::check_indices(tensor);  // the CPU's kernels trust them
    return copies_.emplace_back(tensor, tensor.cpu(), is_written).host;
  }

  struct Span {
    Span(c10::Storage device, c10::Storage host) : device(std::move(device)), host(std::move(host)) {}

    char* bytes() const { return static_cast<char*>(host.mutable_data()); }

    void cover(const at::Tensor& tensor) {
      if (tensor.numel() == 0) return;
      begin = std::min<size_t>(begin, tensor.storage_offset() * tensor.itemsize());
      end = std::max(end, at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                           tensor.itemsize(), tensor.storage_offset()));
      TORCH_CHECK(end <= host.nbytes(), "the tensor reaches beyond its storage");
    }

    c10::Storage device, host;
    size_t begin = SIZE_MAX, end = 0;
    std::string original;
  };

  Span* find(c10::Storage Span::* side, const c10::Storage& storage) {
    const auto found =
        std::ranges::find_if(spans_, [&](const Span& span) { return (span.*side).is_alias_of(storage); });
    return found == spans_.end() ? nullptr : &*found;
  }

  std::vector<Copy> copies_;
  std::deque<Span> spans_;
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors_;  // on the device, and on the host
};

bool is_written(const c10::Argument& parameter) {
  return parameter.alias_info() != nullptr && parameter.alias_info()->isWrite();
}

// The device that the arguments agree on. As with CUDA, only scalars and indices may come from the CPU.
c10::Device common_device(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> device;
  const auto meet = [&](c10::Device other) {
    TORCH_CHECK(other.is_privateuseone() && device.value_or(other) == other,
                "Expected all tensors to be on the same device, but ", schema.name(),
                " got one on anygpu and one on ", other);
    device = other;
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& parameter = schema.arguments()[i];
    const bool may_be_host = arguments[i].isOptionalTensorList() || parameter.name().ends_with("lengths") ||
                             parameter.name() == "batch_sizes" || schema.name() == "aten::_copy_from";
    if (arguments[i].isDevice() && arguments[i].toDevice().is_privateuseone())
      meet({kDeviceType, resolve(arguments[i].toDevice().index())});
    map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      if (tensor.defined() &&
          !(tensor.is_cpu() && (may_be_host || (tensor.dim() == 0 && !is_written(parameter)))))
        meet(tensor.device());
      return tensor;
    });
  }
  return device.value_or(c10::Device(kDeviceType, current_device()));
}

// Random operators draw on the device's generator, and leave the CPU's alone.
at::Generator host_generator(const c10::IValue& given, c10::DeviceIndex device) {
  const auto [seed, offset] = next_stream(given.toOptional<at::Generator>(), device);
  const uint64_t mixed = (seed ^ (seed >> 32)) * 0x9E3779B97F4A7C15 + offset * 0xD1B54A32D192ED03;
  return at::detail::createCPUGenerator(mixed >> 32);
}

void report(const c10::OperatorName& op, const std::string& why) {
  const std::string missing =
      "anygpu has no kernel for " + c10::toString(op) + " with these arguments (" + why + ")";
  TORCH_CHECK_NOT_IMPLEMENTED(!queue::is_on("ANYGPU_STRICT"), missing,
                              ", and ANYGPU_STRICT forbids running it on the CPU");
  ++fallbacks;
  static std::mutex mutex;
  static std::set<std::string> reported;
  const std::scoped_lock lock(mutex);
  if (reported.insert(op.name).second) {
    TORCH_WARN(missing, ", so it runs on the CPU, slowly. ANYGPU_STRICT=1 makes this an error.");
  }
}

class LateFallback final : public c10::OperatorKernel {
 public:
  LateFallback(uint64_t began, std::string why) : began_(began), why_(std::move(why)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) const {
    const std::vector<c10::Argument>& parameters = op.schema().arguments();
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i].is_out()) continue;
      map_tensors(torch::jit::peek(*stack, i, parameters.size()), [&](const at::Tensor& tensor) {
        TORCH_CHECK(!is_changed(tensor), "anygpu has no kernel for the rest of ", op.schema().name(),
                    " with these arguments (", why_, "), and cannot run it on the CPU, having changed '",
                    parameters[i].name(), "' already");
        return tensor;
      });
    }
    fall_back(op, stack, why_);
  }

 private:
  bool is_changed(const at::Tensor& tensor) const {
    return on_device(tensor) && tensor.has_storage() && tensor.numel() > 0 &&
           locate(tensor.storage().data(), tensor.device().index()).block.written_at > began_;
  }

  uint64_t began_;
  std::string why_;
};

}  // namespace

void for_any_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  fall_back(op, stack, "the operator is not implemented");
}

c10::BoxedKernel fallback_since(uint64_t began, std::string why) {
  return c10::BoxedKernel::makeFromFunctor(std::make_unique<LateFallback>(began, std::move(why)));
}

int64_t fallback_count() { return fallbacks; }

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack, const std::string& why) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t count = schema.arguments().size(), first = stack->size() - count;
  const c10::Device device = common_device(schema, torch::jit::last(*stack, count));
  if (queue::Queue* queue = vulkan::if_open(device.index()); queue != nullptr && queue->is_recording())
    queue->recorder()->obstruct(schema.name() + (why == lang::kNoFloat64
                                                     ? " uses float64, which WebGPU lacks."
                                                     : " has no kernel for these arguments (" + why +
                                                           "), so it would be a CPU fallback."));
  if (const queue::Queue* queue = vulkan::if_open(device.index()))
    queue->refuse_in_capture(schema.name() + ", which runs on the CPU because " + why);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Mirror mirror;
  for (size_t i = 0; i < count; ++i) {
    c10::IValue& argument = (*stack)[first + i];
    argument = map_tensors(argument, [&](const at::Tensor& tensor) {
      at::Tensor host = mirror.to_host(tensor, is_written(schema.arguments()[i]));
      // Some kernels keep what their gradient needs only if this is set.
      if (on_device(tensor) && tensor.requires_grad()) host.set_requires_grad(true);
      return host;
    });
    if (argument.isDevice()) argument = c10::Device(c10::kCPU);
    if (schema.arguments()[i].name() == "generator") argument = host_generator(argument, device.index());
  }
  with_torch_errors([&] {
    mirror.download();
    // The CPU goes first, so that bad arguments get its error, even in strict mode.
    op.redispatchBoxed(mirror.host_keys(), stack);
    report(op.operator_name(), why);
    mirror.write_back();
    for (size_t i = first; i < stack->size(); ++i)
      (*stack)[i] = map_tensors((*stack)[i],
                                [&](const at::Tensor& tensor) { return mirror.to_device(tensor, device); });
  });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&for_any_operator>());
}

}  // namespace anygpu::backend
