#include "torch/recall.h"

namespace anygpu::backend {
namespace {

constexpr size_t kMostCalls = 1 << 11;

thread_local PointwiseCall* listener = nullptr;
// It is in every signature, since each thread has a table of its own.
std::atomic<uint64_t> era = 0;

// Any other key, such as a lazy conjugation's, stands for state that a signature lacks.
bool has_plain_keys(const Tensor& tensor) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain(
      {CPU, PrivateUse1, ADInplaceOrView, AutogradCPU, AutocastCPU, AutocastPrivateUse1});
  return (tensor.key_set().raw_repr() & ~kPlain.raw_repr()) == 0;
}

uint64_t writes_so_far() { return queue::write_clock.load(std::memory_order_relaxed); }

}  // namespace

struct PointwiseCall::Known {
  // All but the memory.
  std::string identity() const {
    Expression anywhere = expression;
    View output = outputs[0];
    output.storage = nullptr;
    for (Operand& operand : anywhere.operands) operand.view.storage = nullptr;
    const Signature all("map", shape, output, anywhere, Dims(sizes.begin(), sizes.end()),
                        Dims(strides.begin(), strides.end()), options.dtype().toScalarType(), storages);
    return std::string(all.bytes());
  }

  at::DimVector sizes, strides;  // of the result
  at::TensorOptions options;
  Dims shape;
  Views outputs;
  Expression expression;
  // For each operand, the number of its storage in the signature.
  SmallVector<uint32_t, 4> storages;
};

queue::Memo<PointwiseCall::Known>& PointwiseCall::all_known() {
  static thread_local queue::Memo<Known> calls(kMostCalls);
  return calls;
}

void PointwiseCall::take(const Tensor& tensor, bool writes) {
  is_plain_ = is_plain_ && tensor.defined() && has_plain_keys(tensor) && is_in(kAll, tensor.scalar_type()) &&
              (tensor.is_privateuseone() || (tensor.dim() == 0 && !writes));
  if (!is_plain_) return;
  const ScalarType dtype = tensor.scalar_type();
  const IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  signature_.add(static_cast<uint64_t>(dtype) << 16 | static_cast<uint8_t>(tensor.device().index()) << 8 |
                     (tensor.unsafeGetTensorImpl()->is_wrapped_number() ? 2 : 0) | (tensor.is_cpu() ? 1 : 0),
                 sizes.size());
  if (tensor.is_cpu()) return signature_.add_bytes(tensor.const_data_ptr(), tensor.itemsize());
  signature_.add(raw_view(tensor, to_dtype(dtype), writes));
  for (size_t axis = 0; axis < sizes.size(); ++axis) signature_.add(sizes[axis], strides[axis]);
}

void PointwiseCall::take(const Scalar& number) {
  signature_.add(static_cast<uint64_t>(number.type()));
  signature_.add_bytes(number.data_ptr(), number.isComplex() ? 16 : 8);
}

void PointwiseCall::take(std::string_view text) {
  take(text.size());
  signature_.add_bytes(text.data(), text.size());
}

void PointwiseCall::look_up() {
  static const bool kChecksKeys = queue::checks_keys();
  if (is_plain_) {
    signature_.add(era.load(std::memory_order_relaxed) << 8 |
                   static_cast<uint64_t>(c10::get_default_dtype_as_scalartype()));
    known_ = all_known().find(signature_);
  }
  if (is_known() && !kChecksKeys) return;
  is_listening_ = true;
  outer_ = std::exchange(listener, this);
  began_ = writes_so_far();
}

PointwiseCall::~PointwiseCall() {
  if (is_listening_) listener = outer_;
}

void PointwiseCall::forget_all() { ++era; }

bool PointwiseCall::hear(const Dims& shape, const Views& outputs, const Expression& expression) {
  if (listener == nullptr || !listener->is_plain_) return true;
  if (++listener->maps_ == 1) listener->heard_.emplace(shape, outputs, expression);
  return !listener->is_known();
}

// What the call has done, if that was one map from its arguments to `result`.
std::optional<PointwiseCall::Known> PointwiseCall::lesson(const Tensor& result) const {
  if (!heard_ || maps_ != 1) return {};
  const auto& [shape, outputs, expression] = *heard_;
  if (outputs[0].storage != raw_view(result, outputs[0].dtype, false).storage) return {};
  const auto& given = signature_.storages();
  SmallVector<uint32_t, 4> storages;
  for (const Operand& operand : expression.operands) {
    const auto found = std::ranges::find(given, operand.view.storage);
    if (operand.view.storage != nullptr && found == given.end()) return {};  // such as a thread's status word
    storages.push_back(found - given.begin());
  }
  return Known{at::DimVector(result.sizes()),
               at::DimVector(result.strides()),
               result.options(),
               shape,
               outputs,
               expression,
               std::move(storages)};
}

void PointwiseCall::remember(const Tensor& result) {
  std::optional<Known> learnt = writes_so_far() == began_ + 1 ? lesson(result) : std::nullopt;
  if (learnt) all_known().insert(signature_, std::move(*learnt));
}

void PointwiseCall::check(const Tensor& result) const {
  const std::optional<Known> again = lesson(result);
  if (!again || again->identity() != known_->identity())
    throw std::logic_error("two different pointwise calls share a signature");
}

Tensor PointwiseCall::repeat() const {
  auto& [sizes, strides, options, shape, outputs, expression, storages] = *known_;
  const auto& given = signature_.storages();
  Tensor result = is_in_place_ ? Tensor() : empty_strided(sizes, strides, options);
  const Storage* written = is_in_place_ ? given[0] : &locate(result.storage().data(), 0).block;
  outputs[0].storage = written;
  for (size_t i = 0; i < storages.size(); ++i) {
    if (storages[i] < given.size()) expression.operands[i].view.storage = given[storages[i]];
  }
  map(*written->owner, shape, outputs, expression);
  return result;
}

}  // namespace anygpu::backend
