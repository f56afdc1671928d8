#include "ops/fake_quantization.h"

#include <ATen/native/quantized/FakeQuantAffine.h>

#include "torch/registry.h"

// ATen's own functions check the arguments and call these stubs. Only the fused observer has none.
namespace anygpu::backend::fake_quantization {
namespace {

Tensor only_element(T tensor) {
  expect_valid(tensor.numel() == 1);
  return tensor.reshape({});
}

void by_numbers(Tensor& out, Tensor& inside, T input, float scale, int64_t zero_point, int64_t lowest,
                int64_t highest) {
  expect_dtype(kFloat, input);
  ops::fake_quantize(out, inside, input, {{scale, DType::F32}, {zero_point, DType::I64}, lowest, highest});
}

void by_tensors(Tensor& out, Tensor& inside, T input, T scale, T zero_point, T enabled, int64_t lowest,
                int64_t highest) {
  expect_dtype(kFloat, input);
  const Tensor whole = only_element(zero_point).to(at::kInt);
  ops::fake_quantize(out, inside, input, {only_element(scale), whole, lowest, highest},
                     only_element(enabled));
}

void by_channel(at::TensorIterator& values, at::TensorIterator& mask, int64_t lowest, int64_t highest) {
  expect_dtype(kFloat, values.input(0));
  ops::fake_quantize(values.output(), mask.output(), values.input(0),
                     {values.input(1), values.input(2), lowest, highest});
}

void gradients(const at::TensorIterator& iter, const ops::Levels& levels, float factor) {
  ops::fake_quantize_backward(iter.output(0), iter.output(1), iter.output(2), iter.input(1), iter.input(0),
                              levels, factor);
}

// The two switches are read on the device, so a step never waits.
std::tuple<Tensor, Tensor> observe_and_quantize(T input, T observes, T quantizes, Tensor& least, Tensor& most,
                                                Tensor& scale, Tensor& zero_point, double share,
                                                int64_t lowest, int64_t highest, int64_t axis,
                                                bool per_channel, bool is_symmetric) {
  expect_valid(axis < input.dim() && (!per_channel || axis >= 0) && lowest <= highest && input.numel() > 0);
  for (T tensor : {input, least, most, scale}) expect_dtype(kFloat, tensor);
  const Tensor is_observing = only_element(observes), is_quantizing = only_element(quantizes);
  const int64_t channels = per_channel ? input.size(axis) : 1;
  const Tensor rows = (per_channel ? input.movedim(axis, 0) : input).reshape({channels, -1});
  const auto [low, high] = at::aminmax(rows, 1);
  if (per_channel && least.numel() == 0) {
    least.resize_({channels}).fill_(INFINITY);
    most.resize_({channels}).fill_(-INFINITY);
    scale.resize_({channels}).fill_(1);
    zero_point.resize_({channels}).zero_();
  }
  for (T state : {least, most, scale, zero_point})
    expect_valid(state.numel() == channels && state.is_contiguous() && state.device() == input.device());

  ops::observe(least.view(channels), low, share, is_observing);
  ops::observe(most.view(channels), high, share, is_observing);
  ops::choose_levels(scale.view(channels), zero_point.view(channels),
                     {least.view(channels), most.view(channels), is_symmetric}, lowest, highest,
                     is_quantizing);
  at::DimVector along(input.dim(), 1);
  if (per_channel) along[axis] = channels;
  const Tensor out = at::empty_like(input), inside = at::empty_like(input, at::kBool);
  ops::fake_quantize(out, inside, input, {scale.view(along), zero_point.view(along), lowest, highest},
                     is_quantizing);
  return {out, inside};
}

ANYGPU_OPERATORS {
  implement_stub(native::fake_quant_tensor_cachemask_stub, by_numbers);
  implement_stub(native::fake_quant_tensor_cachemask_tensor_qparams_stub, by_tensors);
  implement_stub(native::fake_quant_per_channel_cachemask_stub, by_channel);
  implement_stub(native::fake_quant_grad_learnable_tensor_stub,
                 [](at::TensorIterator& iter, float scale, float, int64_t zero_point, int64_t lowest,
                    int64_t highest, float factor) {
                   gradients(iter, {{scale, DType::F32}, {zero_point, DType::I64}, lowest, highest}, factor);
                 });
  implement_stub(native::fake_quant_grad_learnable_channel_stub,
                 [](at::TensorIterator& iter, int64_t lowest, int64_t highest, float factor) {
                   gradients(iter, {iter.input(2), iter.input(3), lowest, highest}, factor);
                 });
  implement("fake_quantize_per_tensor_affine_cachemask", native::fake_quantize_per_tensor_affine_cachemask);
  implement("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
            native::_fake_quantize_per_tensor_affine_cachemask_tensor_qparams);
  implement("fake_quantize_per_channel_affine_cachemask", native::fake_quantize_per_channel_affine_cachemask);
  implement("_fake_quantize_learnable_per_tensor_affine", native::_fake_quantize_learnable_per_tensor_affine);
  implement("_fake_quantize_learnable_per_tensor_affine_backward",
            native::_fake_quantize_learnable_per_tensor_affine_backward);
  implement("_fake_quantize_learnable_per_channel_affine",
            native::_fake_quantize_learnable_per_channel_affine);
  implement("_fake_quantize_learnable_per_channel_affine_backward",
            native::_fake_quantize_learnable_per_channel_affine_backward);
  implement("_fused_moving_avg_obs_fq_helper", observe_and_quantize);
}

}  // namespace
}  // namespace anygpu::backend::fake_quantization
