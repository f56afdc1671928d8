#include "ops/packed/packed.h"

#include "torch/registry.h"

namespace anygpu::backend::packed {
namespace {

using ops::PackedMatrix;

bool is_input(T input) { return is_in(kFloat, input.scalar_type()) && input.scalar_type() != at::kDouble; }

PackedMatrix of_bytes(T matrix) {
  return PackedMatrix::of({"BYTES", {matrix}, matrix.size(0), matrix.size(1)});
}

Tensor int8_linear(T input, T weight, T scales) {
  expect_valid(input.dim() == 2 && is_input(input) && weight.dim() == 2 &&
               weight.scalar_type() == at::kChar && weight.size(1) == input.size(1) && scales.dim() == 1 &&
               scales.size(0) == weight.size(0));
  const Tensor out = empty({input.size(0), weight.size(0)}, input.options());
  ops::packed_linear(out, input, of_bytes(weight), {{.column_scales = scales}});
  return out;
}

Tensor scaled_product(T left, T right, T left_scales, T right_scales, Optional bias, Optional result_scale,
                      std::optional<ScalarType> dtype, bool) {
  expect_valid(left.dim() == 2 && right.dim() == 2 && left.size(1) == right.size(0) &&
               is_in(kFloat8, left.scalar_type()) && is_in(kFloat8, right.scalar_type()) &&
               (!given(bias).defined() || given(bias).numel() == right.size(1)));
  const int64_t rows = left.size(0), columns = right.size(1);
  const auto fits = [](T scales, IntArrayRef sizes) {
    return scales.scalar_type() == at::kFloat && (scales.numel() == 1 || scales.sizes() == sizes);
  };
  expect(fits(left_scales, {rows, 1}) && fits(right_scales, {1, columns}),
         "the scales are not float32 for each tensor, or for rows and columns");
  const Tensor out = empty({rows, columns}, left.options().dtype(dtype.value_or(left.scalar_type())));
  expect(!given(result_scale).defined() || !is_in(kFloat8, out.scalar_type()),
         "it does not scale a float8 result");
  // bfloat16 holds every float8.
  ops::packed_linear(out, left.to(at::kBFloat16), of_bytes(right.t()),
                     {{left_scales.reshape({-1, 1}), right_scales.flatten(),
                       given(bias).defined() ? given(bias).flatten() : Tensor()}});
  return out;
}

// The CPU has none of the operators below, so they raise their own errors.

void check_group(int64_t group) {
  TORCH_CHECK(group >= 32 && std::has_single_bit(static_cast<uint64_t>(group)),
              "the size of a group must be a power of two from 32, but got ", group);
}

Tensor pack_int4(T bytes, int64_t inner_tiles) {
  TORCH_CHECK(inner_tiles == 2 || inner_tiles == 4 || inner_tiles == 8,
              "innerKTiles must be 2, 4 or 8, but got ", inner_tiles);
  TORCH_CHECK(bytes.dim() == 2 && bytes.scalar_type() == at::kByte && bytes.size(1) % (8 * inner_tiles) == 0,
              "the weight must be a uint8 matrix with a multiple of ", 8 * inner_tiles, " columns, but got ",
              bytes.dtype(), " ", bytes.sizes());
  return computed(empty({ceil_div(bytes.size(0), 8), bytes.size(1) / (8 * inner_tiles), 32, inner_tiles / 2},
                        bytes.options().dtype(at::kInt)),
                  ops::pack_int4, bytes);
}

Tensor int4_linear(T input, T tiles, int64_t group, T pairs) {
  check_group(group);
  TORCH_CHECK(tiles.dim() == 4 && tiles.scalar_type() == at::kInt && tiles.size(2) == 32,
              "the weight must come from _convert_weight_to_int4pack, but got ", tiles.dtype(), " ",
              tiles.sizes());
  const int64_t rows = 8 * tiles.size(0), depth = 32 * tiles.size(1) * tiles.size(3);
  TORCH_CHECK(input.dim() == 2 && is_input(input) && input.size(1) == depth && depth % group == 0,
              "the input must be a matrix of 16- or 32-bit floats with ", depth, " columns in groups of ",
              group, ", but got ", input.dtype(), " ", input.sizes());
  TORCH_CHECK(is_input(pairs) && pairs.sizes() == IntArrayRef({depth / group, rows, 2}),
              "the scales and zeros must be floats of shape [", depth / group, ", ", rows, ", 2], but got ",
              pairs.dtype(), " ", pairs.sizes());
  const Tensor out = empty({input.size(0), rows}, input.options());
  ops::packed_linear(
      out, input,
      PackedMatrix::of({"INT4", {tiles, pairs}, rows, depth, {1, group}, to_dtype(input.scalar_type())}));
  return out;
}

// The kernel addresses these tensors without bounds checks.
Tensor decode_blocks(T packed, T code, T scales, int64_t group, IntArrayRef sizes, ScalarType dtype,
                     Optional offset) {
  const Tensor bytes = packed.contiguous().view(-1).view(at::kByte);
  const int64_t count = c10::multiply_integers(sizes);
  check_group(group);
  TORCH_CHECK(code.numel() == 16 || code.numel() == 256, "a code has 16 or 256 values, but got ",
              code.numel());
  TORCH_CHECK(count >= 0 && bytes.numel() >= ceil_div(count, code.numel() == 16 ? 2 : 1) &&
                  scales.numel() >= ceil_div(count, group),
              bytes.numel(), " bytes and ", scales.numel(), " scales are too few for ", count,
              " numbers in groups of ", group);
  const Tensor out = empty(sizes, packed.options().dtype(dtype));
  ops::decode_blocks(out, bytes, code.to(at::kFloat).contiguous(), scales.to(at::kFloat).contiguous(), group,
                     given(offset).defined() ? given(offset).to(at::kFloat).reshape({}) : Tensor());
  return out;
}

using Parts = const c10::List<std::optional<Tensor>>&;

// `sizes` are (rows, depth), perhaps after a number of experts, whose rows follow each other.
PackedMatrix matrix_of(std::string_view format, Parts parts, IntArrayRef sizes, IntArrayRef group,
                       ScalarType dtype) {
  TORCH_CHECK((sizes.size() == 2 || (sizes.size() == 3 && sizes[0] > 0)) &&
                  std::ranges::all_of(sizes, [](int64_t size) { return size >= 0 && size <= INT32_MAX; }),
              "a packed weight is a matrix, or one for each of some experts, but got the shape ", sizes);
  ops::PackedParts all = {format,
                          {},
                          c10::multiply_integers(sizes.slice(0, sizes.size() - 1)),
                          sizes.back(),
                          {group.begin(), group.end()},
                          to_dtype(dtype)};
  for (const std::optional<Tensor> part : parts) {
    TORCH_CHECK(!part || part->is_privateuseone(),
                "Expected all tensors to be on the same device, but a part of a packed weight is on ",
                part->device());
    all.arrays.emplace_back(given(part));
  }
  return PackedMatrix::of(all);
}

Tensor packed_linear(T input, std::string_view format, Parts parts, IntArrayRef sizes, IntArrayRef group,
                     Optional bias, Optional ends, bool sums_rows) {
  const queue::OperatorScope scope("anygpu::packed_linear");
  TORCH_CHECK(input.is_privateuseone() && is_input(input),
              "the input must be 16- or 32-bit floats on the device, but got ", input.dtype(), " on ",
              input.device());
  const PackedMatrix weight = matrix_of(format, parts, sizes, group, input.scalar_type());
  const int64_t rows = sizes[sizes.size() - 2], depth = sums_rows ? rows : sizes.back(),
                outputs = sums_rows ? sizes.back() : rows;
  TORCH_CHECK(input.dim() > 0 && input.size(-1) == depth &&
                  (!given(bias).defined() || given(bias).sizes() == IntArrayRef(outputs)),
              "a packed weight of shape ", sizes, " does not fit its bias, or an input of shape ",
              input.sizes());
  TORCH_CHECK(
      sizes.size() == 2 ? !ends
                        : ends && ends->scalar_type() == at::kInt && ends->sizes() == sizes.slice(0, 1),
      "a weight of several experts, and no other, takes an int32 vector with the end of each one's rows");
  at::DimVector shape(input.sizes());
  const Tensor matrix = input.reshape({c10::multiply_integers(shape.begin(), shape.end() - 1), depth});
  shape.back() = outputs;
  const Tensor out = ends ? at::zeros(shape, input.options()) : empty(shape, input.options());
  ops::packed_linear(out.view({matrix.size(0), outputs}), matrix, weight, {{.bias = bias}, ends, sums_rows});
  return out;
}

Tensor unpack(std::string_view format, Parts parts, IntArrayRef sizes, IntArrayRef group, ScalarType dtype,
              Optional rows) {
  const queue::OperatorScope scope("anygpu::unpack");
  TORCH_CHECK(is_in(kFloat, dtype), "a packed weight unpacks to floats, not to ", dtype);
  const PackedMatrix weight = matrix_of(format, parts, sizes, group, at::kFloat);
  TORCH_CHECK(!rows || rows->scalar_type() == at::kLong || rows->scalar_type() == at::kInt,
              "the rows to unpack must be int64 or int32, but got ", rows->dtype());
  TORCH_CHECK_INDEX(!rows || rows->numel() == 0 || weight.rows > 0, "a weight of no rows has none to unpack");
  at::DimVector shape(rows ? rows->sizes() : sizes.slice(0, sizes.size() - 1));
  const int64_t count = c10::multiply_integers(shape);
  shape.push_back(weight.depth);
  const Tensor out = empty(shape, parts.get(0).value().options().dtype(dtype));
  ops::unpack(out.view({count, weight.depth}), weight, rows ? rows->reshape(-1) : Tensor());
  return out;
}

}  // namespace

ANYGPU_OPERATORS {
  implement("_weight_int8pack_mm", int8_linear);
  implement_with_out("_scaled_mm", scaled_product);
  implement("_convert_weight_to_int4pack", pack_int4);
  implement("_weight_int4pack_mm", int4_linear);
}

// For the integrations.
TORCH_LIBRARY_FRAGMENT(anygpu, library) {
  library.def("decode_blocks", &decode_blocks);
  library.def("packed_formats", &ops::packed_formats);
  library.def(
      "packed_linear(Tensor input, str format, Tensor?[] parts, int[] sizes, int[] group=[], Tensor? "
      "bias=None, "
      "Tensor? ends=None, bool sums_rows=False) -> Tensor");
  library.def(
      "unpack(str format, Tensor?[] parts, int[] sizes, int[] group, ScalarType dtype, Tensor? rows=None) -> "
      "Tensor");
  library.impl("packed_linear", c10::DispatchKey::PrivateUse1, &packed_linear);
  library.impl("unpack", c10::DispatchKey::PrivateUse1, &unpack);
}

}  // namespace anygpu::backend::packed
