#include "torch/operands.h"

#include <ATen/Dispatch_v2.h>
#include <c10/core/DynamicCast.h>

#include "kernels/map.h"

namespace anygpu::backend {
namespace {

template <class Make>
Operand make_constant(ScalarType dtype, const Make& make) {
  const DType stored = to_dtype(dtype);
  return AT_DISPATCH_V2(dtype, "scalar", AT_WRAP([&] {
                          const scalar_t value = make(scalar_t{});
                          return Operand::constant(stored, &value);
                        }),
                        AT_EXPAND(AT_ALL_TYPES_AND_COMPLEX), AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES),
                        at::kBool, at::kHalf, at::kBFloat16, at::kComplexHalf);
}

// Unlike a Scalar, a tensor is cast without a check for overflow.
Operand host_scalar(const at::TensorBase& tensor, ScalarType as) {
  return make_constant(
      as, [&]<class T>(T) { return c10::fetch_and_cast<T>(tensor.scalar_type(), tensor.const_data_ptr()); });
}

bool is_host_scalar(const at::TensorBase& tensor) { return tensor.is_cpu() && tensor.dim() == 0; }

void check_device(c10::Device device) {
  TORCH_CHECK(device.is_privateuseone(),
              "Expected all tensors to be on the same device, but found at least two devices, anygpu and ",
              device, "!");
}

View resolved_view(const at::TensorBase& tensor, bool writes) {
  expect(!tensor.is_conj() && !tensor.is_neg());
  return raw_view(tensor, to_dtype(tensor.scalar_type()), writes);
}

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

}  // namespace

bool is_in(Types types, ScalarType dtype) {
  switch (dtype) {
    case at::kBool: return (types & kBool) != 0;
    case at::kByte:
    case at::kChar:
    case at::kShort:
    case at::kInt:
    case at::kLong: return (types & kInteger) != 0;
    case at::kHalf:
    case at::kBFloat16:
    case at::kFloat:
    case at::kDouble: return (types & kFloat) != 0;
    case at::kComplexHalf:
    case at::kComplexFloat:
    case at::kComplexDouble: return (types & kComplex) != 0;
    default: return false;
  }
}

DType to_dtype(ScalarType dtype) {
  switch (dtype) {
    case at::kBool: return DType::Bool;
    case at::kByte: return DType::U8;
    case at::kChar: return DType::I8;
    case at::kUInt16: return DType::U16;
    case at::kShort: return DType::I16;
    case at::kUInt32: return DType::U32;
    case at::kInt: return DType::I32;
    case at::kUInt64: return DType::U64;
    case at::kLong: return DType::I64;
    case at::kHalf: return DType::F16;
    case at::kBFloat16: return DType::BF16;
    case at::kFloat: return DType::F32;
    case at::kDouble: return DType::F64;
    case at::kComplexHalf: return DType::C32;
    case at::kComplexFloat: return DType::C64;
    case at::kComplexDouble: return DType::C128;
    default: throw lang::Unsupported("no kernel takes this dtype");
  }
}

DType bits_dtype(const at::TensorBase& tensor) {
  constexpr std::array kBySize = {DType::U8, DType::U16, DType::U32, DType::U64, DType::C128};
  return kBySize.at(std::countr_zero(tensor.itemsize()));
}

queue::Queue& queue_of(const at::TensorBase& tensor) {
  check_device(tensor.device());
  return queue::open(tensor.device().index());
}

Tensor empty(IntArrayRef sizes, const at::TensorOptions& options) {
  check_device(options.device());
  const c10::DeviceGuard guard(options.device());
  return at::detail::empty_generic(sizes, &device_allocator(), kKeys, options.dtype().toScalarType(),
                                   options.memory_format_opt());
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, const at::TensorOptions& options) {
  check_device(options.device());
  const c10::DeviceGuard guard(options.device());
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator(), kKeys,
                                           options.dtype().toScalarType());
}

View raw_view(const at::TensorBase& tensor, DType dtype, bool writes) {
  check_device(tensor.device());
  const c10::Storage& storage = tensor.storage();
  const Place place = locate(writes ? storage.mutable_data() : storage.data(), tensor.device().index());
  const int64_t size = size_of(dtype), first = tensor.storage_offset();
  const IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  int64_t span = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) span += (sizes[axis] - 1) * strides[axis];
  if (tensor.numel() == 0) span = 0;
  // Device addresses have no bounds checks.
  TORCH_CHECK(span == 0 || (first + span) * size <= static_cast<int64_t>(storage.nbytes()),
              "the tensor reaches beyond its storage");
  expect(place.offset % size == 0 && sizes.size() <= 64);
  const int64_t offset = static_cast<int64_t>(place.offset) / size + first;
  return {&place.block, dtype, offset, to_dims(strides), offset, offset + span};
}

View view_of(const at::TensorBase& tensor) { return resolved_view(tensor, false); }
View output_of(const at::TensorBase& tensor) { return resolved_view(tensor, true); }

View broadcast(View view, IntArrayRef sizes, size_t rank) {
  Dims strides(rank - sizes.size(), 0);
  for (size_t axis = 0; axis < sizes.size(); ++axis)
    strides.push_back(sizes[axis] == 1 ? 0 : view.strides[axis]);
  view.strides = strides;
  return view;
}

View spread(View view, AxisSet reduced, size_t rank) {
  const bool keeps_axes = view.strides.size() == rank;
  Dims strides;
  for (size_t axis = 0, next = 0; axis < rank; ++axis) {
    const bool is_reduced = (reduced >> axis & 1) != 0;
    strides.push_back(is_reduced ? 0 : view.strides[next]);
    if (keeps_axes || !is_reduced) ++next;
  }
  view.strides = strides;
  return view;
}

Operand element(const at::TensorBase& tensor, size_t rank, ScalarType as) {
  if (is_host_scalar(tensor)) return host_scalar(tensor, as);
  return Operand::element(broadcast(view_of(tensor), tensor.sizes(), rank), to_dtype(as));
}

Operand scalar(const Scalar& value, ScalarType dtype) {
  return make_constant(dtype, [&]<class T>(T) { return value.to<T>(); });
}

Operand coordinate(size_t rank, size_t axis) {
  Dims strides(rank, 0);
  if (rank > 0) strides[axis] = 1;
  return Operand::position(strides);
}

Operand leading_offset(const at::TensorBase& tensor, size_t leading, size_t rank) {
  Dims strides(rank, 0);
  std::copy_n(tensor.strides().begin(), leading, strides.begin());
  return Operand::position(strides);
}

void assert_on_device(const Tensor& condition, const std::string& message) {
  expect(condition.numel() == 1);
  map(queue_of(condition), {}, {},
      {[](Value holds, const Argument& fault) { fault.fail_if(!holds); },
       {element(condition.reshape({}), 0, at::kBool), queue_of(condition).fault(message, false)}});
}

void map_into(const at::TensorBase& output, Function function, Operands operands) {
  map(queue_of(output), to_dims(output.sizes()), {output_of(output)}, {function, std::move(operands)});
}

// TensorIterator lists the fastest axis first.
Iteration::Iteration(const at::TensorIteratorBase& iter)
    : iter(iter), shape(iter.shape().rbegin(), iter.shape().rend()) {}

Dims Iteration::strides(int operand) const {
  Dims elements(iter.strides(operand).rbegin(), iter.strides(operand).rend());
  const int shift = std::countr_zero(static_cast<size_t>(iter.element_size(operand)));
  for (int64_t& stride : elements) stride >>= shift;
  return elements;
}

Operand Iteration::input(int index, ScalarType as) const {
  const at::TensorBase& tensor = iter.input_base(index);
  if (is_host_scalar(tensor)) return host_scalar(tensor, as);
  Operand operand = Operand::element(view_of(tensor), to_dtype(as));
  operand.view.strides = strides(iter.noutputs() + index);
  return operand;
}

Operands Iteration::inputs() const {
  Operands operands;
  for (int i = 0; i < iter.ninputs(); ++i) operands.push_back(input(i, iter.common_dtype()));
  return operands;
}

Views Iteration::outputs() const {
  Views views;
  for (int i = 0; i < iter.noutputs(); ++i)
    views.push_back(output_of(iter.output_base(i))).strides = strides(i);
  return views;
}

void Iteration::store(Function function, Operands operands) const {
  map(queue_of(iter.output_base()), shape, outputs(), {function, std::move(operands)});
}

void Iteration::run(Function function, Operands operands) const {
  const DType common = to_dtype(iter.common_dtype());
  const bool is_narrow = common != storage_type(value_type(common));
  if (!is_narrow || iter.dtype() == iter.common_dtype() || iter.dtype() == at::kBool ||
      iter.dtype() == at::kComplexHalf)
    return store(function, std::move(operands));
  queue::Queue& queue = queue_of(iter.output_base());
  const Scratch rounded(queue, common, product(shape), row_major_strides(shape));
  map(queue, shape, {rounded.view}, {function, std::move(operands)});
  store({}, {Operand::element(rounded.view)});
}

void pointwise(const at::TensorIteratorBase& iter, Types types, Function function,
               std::initializer_list<Operand> extra) {
  expect(is_in(types, iter.common_dtype()));
  const Iteration iteration(iter);
  Operands operands = iteration.inputs();
  for (const Operand& operand : extra) operands.push_back(operand);
  iteration.run(function, std::move(operands));
}

Tensor map_floats(const Tensor& out, at::TensorList inputs, Function function,
                  std::initializer_list<Operand> extra) {
  at::TensorIteratorConfig config;
  config.add_output(out);
  for (const Tensor& input : inputs) config.add_const_input(input);
  const at::TensorIterator iter = config.build();
  pointwise(iter, kFloat, function, extra);
  return iter.output();
}

}  // namespace anygpu::backend
