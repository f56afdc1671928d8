#include "queue/problem_classes.h"

namespace anygpu::queue {
namespace {

std::string with_dtype(lang::DType dtype, const std::string& rest) {
  using enum lang::DType;
  return dtype == F32    ? "float32 " + rest
         : dtype == F16  ? "float16 " + rest
         : dtype == BF16 ? "bfloat16 " + rest
                         : "";
}

// A multiple of 8 is read in vectors, by another kernel.
void add_size(std::string& name, int64_t size) {
  name += static_cast<char>('0' + std::bit_width(static_cast<uint64_t>(size - 1)));
  name += size % 8 == 0 ? '.' : '+';
}

void add_flag(std::string& name, bool flag) { name += flag ? 'y' : 'n'; }

}  // namespace

std::string kind_of(const kernels::Contraction& product) {
  if (product.sliding) return "";
  const auto& [left, right] = std::tie(product.left, product.right);
  return with_dtype(left.view.dtype, left.decoder != nullptr || right.decoder != nullptr ? "packed product"
                                     : left.bounds.empty() && right.bounds.empty()       ? "product"
                                                                                         : "convolution");
}

std::string kind_of(const kernels::Attention& attention, bool is_backward) {
  constexpr int64_t kFewQueries = 16;
  const uint64_t features = std::bit_ceil(std::max<uint64_t>(attention.features, 64));
  const char* pass = is_backward                        ? "attention backward"
                     : attention.queries <= kFewQueries ? "decoding"
                                                        : "attention";
  return with_dtype(attention.query.dtype, pass + (", heads to " + std::to_string(features)));
}

std::string class_of(const kernels::Contraction& product) {
  std::string name;
  const kernels::AxisSet batches = ~(product.rows | product.columns | product.depth);
  for (const kernels::AxisSet axes : {batches, product.rows, product.columns, product.depth})
    add_size(name, product.count_along(axes));
  const auto is_dense_along = [&](const kernels::View& view, kernels::AxisSet axes) {
    for (int axis = 0; axis < std::ssize(product.shape); ++axis) {
      if (kernels::has_axis(axes, axis) && product.shape[axis] > 1 && view.strides[axis] == 1) return true;
    }
    return false;
  };
  add_flag(name, is_dense_along(product.left.view, product.depth));
  add_flag(name, is_dense_along(product.right.view, product.depth));
  add_flag(name, is_dense_along(product.output, product.columns));
  add_flag(name, product.finish.operands.empty());
  return name;
}

std::string class_of(const kernels::Attention& attention, kernels::AttentionPass pass) {
  std::string name = std::to_string(static_cast<int>(pass)) + " " + std::to_string(attention.features) + " ";
  for (const int64_t size : {attention.batches * attention.heads, attention.queries, attention.keys})
    name += static_cast<char>('0' + std::bit_width(static_cast<uint64_t>(size - 1)));
  const kernels::AttentionFunctions& functions = attention.functions;
  for (const auto* function : {&functions.score, &functions.mask, &functions.dropout})
    add_flag(name, function->has_value());
  return name;
}

int64_t terms_of(const kernels::Contraction& product) { return kernels::product(product.shape); }

int64_t terms_of(const kernels::Attention& attention) {
  return 2 * attention.batches * attention.heads * attention.queries * attention.keys * attention.features;
}

}  // namespace anygpu::queue
