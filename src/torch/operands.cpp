#include "torch/operands.h"

#include <ATen/WrapDimUtilsMulti.h>
#include <c10/core/DynamicCast.h>

#include "ops/reductions.h"
#include "torch/recall.h"

namespace anygpu::backend {
namespace {

// Each of PyTorch's dtypes that kernels can read has its set here, and its name in them.
const auto kDtypes = [] {
  using enum DType;
  std::array<std::pair<Types, DType>, c10::NumScalarTypes> all = {};
  const auto add = [&](Types kind, std::initializer_list<std::pair<ScalarType, DType>> dtypes) {
    for (const auto& [theirs, ours] : dtypes) all[static_cast<size_t>(theirs)] = {kind, ours};
  };
  add(kBool, {{at::kBool, Bool}});
  add(kInteger, {{at::kByte, U8}, {at::kChar, I8}, {at::kShort, I16}, {at::kInt, I32}, {at::kLong, I64}});
  add(kWideUnsigned, {{at::kUInt16, U16}, {at::kUInt32, U32}, {at::kUInt64, U64}});
  add(kFloat, {{at::kHalf, F16}, {at::kBFloat16, BF16}, {at::kFloat, F32}, {at::kDouble, F64}});
  add(kComplex, {{at::kComplexHalf, C32}, {at::kComplexFloat, C64}, {at::kComplexDouble, C128}});
  add(kFloat8, {{at::kFloat8_e4m3fn, c10::Float8_e4m3fn(1e4F).isnan() ? E4M3 : E4M3Saturating}});
  add(kFloat8, {{at::kFloat8_e5m2, E5M2}, {at::kFloat8_e8m0fnu, E8M0}});
  add(kFloat8, {{at::kFloat8_e4m3fnuz, E4M3Fnuz}, {at::kFloat8_e5m2fnuz, E5M2Fnuz}});
  return all;
}();

template <class Make>
Operand make_constant(ScalarType dtype, const Make& make) {
  const DType stored = to_dtype(dtype);
  return AT_DISPATCH_V2(dtype, "scalar", AT_WRAP([&] {
                          const scalar_t value = make(scalar_t{});
                          return Operand::constant(stored, &value);
                        }),
                        AT_EXPAND(AT_ALL_TYPES_AND_COMPLEX), AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES),
                        AT_EXPAND(AT_FLOAT8_TYPES), at::kBool, at::kHalf, at::kBFloat16, at::kComplexHalf);
}

// Unlike a Scalar, a tensor is cast without a check for overflow.
Operand host_scalar(const at::TensorBase& tensor, ScalarType as) {
  return make_constant(
      as, [&]<class T>(T) { return c10::fetch_and_cast<T>(tensor.scalar_type(), tensor.const_data_ptr()); });
}

bool is_host_scalar(const at::TensorBase& tensor) { return tensor.is_cpu() && tensor.dim() == 0; }

[[noreturn]] void refuse_device(c10::Device device) {
  TORCH_CHECK(false,
              "Expected all tensors to be on the same device, but found at least two devices, anygpu and ",
              device, "!");
}

void check_device(c10::Device device) {
  if (!device.is_privateuseone()) refuse_device(device);
}

// Nothing for the current device, which spares most allocations a guard.
std::optional<c10::Device> device_to_enter(const at::TensorOptions& options) {
  const c10::Device device = options.device();
  check_device(device);
  return device.index() == current_device() ? std::nullopt : std::optional(device);
}

DType resolved_dtype(const at::TensorBase& tensor) {
  expect(!tensor.is_conj() && !tensor.is_neg(), "a tensor is lazily conjugated or negated");
  return to_dtype(tensor.scalar_type());
}

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

}  // namespace

bool is_in(Types types, ScalarType dtype) { return (types & kDtypes[static_cast<size_t>(dtype)].first) != 0; }

void expect_dtype(Types types, ScalarType dtype) {
  if (!is_in(types, dtype))
    throw lang::Unsupported(std::string("it does not compute in ") + c10::toString(dtype));
}

DType to_dtype(ScalarType dtype) {
  const auto [kind, stored] = kDtypes[static_cast<size_t>(dtype)];
  if (kind == 0) throw lang::Unsupported(std::string("it cannot read ") + c10::toString(dtype));
  return stored;
}

queue::Queue& queue_of(const at::TensorBase& tensor) {
  check_device(tensor.device());
  return vulkan::open(tensor.device().index());
}

Tensor empty(IntArrayRef sizes, const at::TensorOptions& options) {
  const c10::OptionalDeviceGuard guard(device_to_enter(options));
  return at::detail::empty_generic(sizes, &device_allocator(), kKeys, options.dtype().toScalarType(),
                                   options.memory_format_opt());
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, const at::TensorOptions& options) {
  const c10::OptionalDeviceGuard guard(device_to_enter(options));
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator(), kKeys,
                                           options.dtype().toScalarType());
}

std::pair<int64_t, int64_t> host_extremes(const Tensor& integers) {
  const Tensor both = empty({2}, integers.options().dtype(at::kLong));
  const Output out = both;
  const Array input = integers;
  ops::fold(out.select(0, 0), input, kAllAxes, ops::Fold::MinMax, input.dtype, out.select(0, 1));
  const Tensor read = both.cpu();
  return {read.const_data_ptr<int64_t>()[0], read.const_data_ptr<int64_t>()[1]};
}

AxisSet axes_of(const Tensor& self, at::OptionalIntArrayRef dims) {
  return !dims || dims->empty() ? kAllAxes : at::dim_list_to_bitset(dims, self.dim()).to_ullong();
}

at::DimVector reduced_shape(const Tensor& self, AxisSet axes, bool keepdim) {
  at::DimVector shape;
  for (int64_t axis = 0; axis < self.dim(); ++axis) {
    if (keepdim || !has_axis(axes, axis)) shape.push_back(has_axis(axes, axis) ? 1 : self.size(axis));
  }
  return shape;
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
  expect((place.offset & (size - 1)) == 0 && sizes.size() <= 64,
         "a tensor is misaligned, or has over 64 axes");
  const int64_t offset = (static_cast<int64_t>(place.offset) >> std::countr_zero(size_of(dtype))) + first;
  return {&place.block, dtype, offset, {}, offset, offset + span};
}

Array raw_array(const at::TensorBase& tensor, DType dtype, bool writes) {
  const View view = raw_view(tensor, dtype, writes);
  Dims strides = to_dims(tensor.strides());
  // No storage is that long, so such a stride is never taken: it belongs to a slice of one element.
  for (int64_t& stride : strides) stride = stride > UINT32_MAX ? 1 : stride;
  return {view.storage, dtype, view.offset, to_dims(tensor.sizes()), std::move(strides)};
}

Array to_array(const at::TensorBase& tensor, bool writes) {
  if (!tensor.defined()) return {};
  const DType stored = resolved_dtype(tensor);
  if (writes || !is_host_scalar(tensor)) return raw_array(tensor, stored, writes);
  const ScalarType dtype = tensor.scalar_type();
  const void* data = tensor.const_data_ptr();
  if (at::isIntegralType(dtype, true)) return {c10::fetch_and_cast<int64_t>(dtype, data), stored};
  return {std::complex<double>(c10::fetch_and_cast<c10::complex<double>>(dtype, data)), stored};
}

Operand element(const at::TensorBase& tensor, size_t rank, ScalarType as) {
  return is_host_scalar(tensor) ? host_scalar(tensor, as)
                                : to_array(tensor, false).element(rank, to_dtype(as));
}

Operand scalar(const Scalar& value, ScalarType dtype) {
  return make_constant(dtype, [&]<class T>(T) { return value.to<T>(); });
}

// TensorIterator lists the fastest axis first.
Iteration::Iteration(const at::TensorIteratorBase& iter)
    : iter(iter), shape(iter.shape().rbegin(), iter.shape().rend()) {}

View Iteration::view(int operand) const {
  const at::TensorBase& tensor = iter.tensor_base(operand);
  View view = raw_view(tensor, resolved_dtype(tensor), operand < iter.noutputs());
  const IntArrayRef bytes = iter.strides(operand);
  for (size_t i = bytes.size(); i-- > 0;)
    view.strides.push_back(bytes[i] >> std::countr_zero(size_of(view.dtype)));
  return view;
}

Operand Iteration::input(int index, ScalarType as) const {
  const at::TensorBase& tensor = iter.input_base(index);
  return is_host_scalar(tensor)
             ? host_scalar(tensor, as)
             : Operand{Operand::Kind::Element, to_dtype(as), {}, view(iter.noutputs() + index)};
}

Operands Iteration::inputs() const {
  Operands operands;
  for (int i = 0; i < iter.ninputs(); ++i) operands.push_back(input(i, iter.common_dtype()));
  return operands;
}

Views Iteration::outputs() const {
  Views views;
  for (int i = 0; i < iter.noutputs(); ++i) views.push_back(view(i));
  return views;
}

void Iteration::store(const Expression& expression) const {
  const Views results = outputs();
  if (PointwiseCall::hear(shape, results, expression))
    map(queue_of(iter.output_base()), shape, results, expression);
}

void Iteration::run(const Expression& expression) const {
  const DType common = to_dtype(iter.common_dtype());
  if (iter.dtype() == iter.common_dtype() || common == ops::math_dtype(common) || iter.dtype() == at::kBool ||
      iter.dtype() == at::kComplexHalf)
    return store(expression);
  queue::Queue& queue = queue_of(iter.output_base());
  const Scratch rounded(queue, common, product(shape), row_major_strides(shape));
  map(queue, shape, {rounded.view}, expression);
  store({{}, {Operand::element(rounded.view)}});
}

void pointwise(const at::TensorIteratorBase& iter, Types types, const Function& function,
               std::initializer_list<Operand> extra) {
  expect_dtype(types, iter.common_dtype());
  const Iteration iteration(iter);
  Expression expression = {function, iteration.inputs()};
  for (const Operand& operand : extra) expression.operands.push_back(operand);
  iteration.run(expression);
}

Tensor map_floats(const Tensor& out, at::TensorList inputs, const Function& function,
                  std::initializer_list<Operand> extra) {
  at::TensorIteratorConfig config;
  config.add_output(out);
  for (const Tensor& input : inputs) config.add_const_input(input);
  const at::TensorIterator iter = config.build();
  pointwise(iter, kFloat, function, extra);
  return iter.output();
}

}  // namespace anygpu::backend
