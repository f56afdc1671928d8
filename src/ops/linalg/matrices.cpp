#include "ops/linalg/matrices.h"

#include "ops/products.h"

namespace anygpu::ops {
namespace {

// A factorization makes products of many sizes. One plain kernel serves those that would hardly fill a tile
// or a GPU, and spares compiling a tiled one for each.
bool is_small(const Array& out, int64_t depth) {
  return depth <= kLeaf || (depth <= 128 && out.count() * depth <= 1 << 22);
}

void plain_product(const Output& out, const Array& left, const Array& right, bool subtracts) {
  Domain each(out);
  const auto product = [old = each.element(subtracts ? Array(out) : Array(0, out.dtype)),
                        a = InputMatrix(each, left), b = InputMatrix(each, right), i = each.coordinate(1),
                        j = each.coordinate(2), depth = each.word(left.size(2)), subtracts] {
    Variable sum(like(old, 0));
    // Several loads wait together.
    loop(0, depth, 4, [&](Value first) {
      for (uint32_t n = 0; n < 4; ++n) {
        const Value k = min(first + n, depth - 1);
        sum = select(first + n < depth, fma(a(i, k), b(k, j), sum), sum);
      }
    });
    return subtracts ? old - sum : Value(sum);
  };
  each.map({out}, Function::looping(product, left.size(2)));
}

}  // namespace

int64_t group_side(const Array& matrices) {
  const Target& target = matrices.launcher().target();
  if (matrices.size(0) > std::max(4 * target.cores, 32U)) return 0;
  return 2 * 32 * 33 * size_of(matrices.dtype) <= target.shared_bytes ? 32 : kLeaf;
}

Array conjugated(const Array& matrices) {
  if (!is_complex(matrices.type())) return matrices;
  const Array out = empty_like(matrices);
  Domain each(out);
  each.map({out}, [x = each.element(matrices)] { return conj(x); });
  return out;
}

Array empty_matrices(const Array& model, int64_t rows, int64_t columns) {
  return transposed(empty(model.launcher(), {model.size(0), columns, rows}, model.dtype));
}

Array diagonal(const Array& matrices) {
  Array line = matrices.select(2, 0).slice(1, 0, matrices.size(2));
  line.strides[1] += matrices.stride(2);
  return line;
}

void set_identity(const Output& matrices) {
  Domain each(matrices);
  each.map({matrices}, [i = each.coordinate(1), j = each.coordinate(2)] { return i == j; });
}

void permute_rows(const Output& matrices, const Array& sources) {
  const Array original = empty_matrices(matrices, matrices.size(1), matrices.size(2));
  copy(original, matrices);
  Domain each(matrices);
  each.map({matrices}, [a = InputMatrix(each, original), source = each.element(sources.unsqueeze(2)),
                        j = each.coordinate(2)] { return a(as_index(source), j); });
}

void multiply(const Output& out, const Array& left, const Array& right) {
  if (is_small(out, left.size(2))) return plain_product(out, left, right, false);
  matmul(transposed(out), transposed(right), transposed(left));
}

void subtract_product(const Output& out, const Array& left, const Array& right) {
  if (is_small(out, left.size(2))) return plain_product(out, left, right, true);
  matmul(transposed(out), transposed(right), transposed(left),
         {Number(-1).as(out.dtype), transposed(out), Number(1).as(out.dtype)});
}

}  // namespace anygpu::ops
