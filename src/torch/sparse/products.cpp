#include "ops/products.h"
#include "torch/sparse/sparse.h"

// Products of a sparse and a dense matrix. A row of the result is a weighted bag of the dense matrix's rows.
namespace anygpu::backend::sparse {
namespace {

// See ops::CompressedRows.
struct RowMajor {
  Tensor offsets, columns, values;
};

RowMajor by_rows(T rows, T columns, T values, int64_t row_count, bool is_sorted) {
  if (is_sorted) return {at::_convert_indices_from_coo_to_csr(rows, row_count), columns, values};
  const auto [sorted, order] = rows.sort(std::optional(true), 0, false);
  return by_rows(sorted, columns.index_select(0, order), values.index_select(0, order), row_count, true);
}

RowMajor by_rows(T matrix) {
  if (matrix.layout() == at::kSparseCsr && matrix._nnz() > 0) {
    // The product checks the indices as it meets them.
    if (matrix.crow_indices().numel() != matrix.size(0) + 1 || matrix.numel() == 0) check_indices(matrix);
    return {matrix.crow_indices(), matrix.col_indices(), matrix.values()};
  }
  const Tensor coo = as_coo(matrix), indices = coo._indices();
  return by_rows(indices[0], indices[1], coo._values(), coo.size(0), coo.is_coalesced());
}

Tensor product(const RowMajor& left, T right, ScalarType dtype) {
  const auto plain = [](T x) { return x.resolve_conj().resolve_neg(); };
  const Tensor columns = left.columns.contiguous(), factors = plain(left.values).contiguous(),
               // Neighbouring threads read neighbouring features, and most rows are read often.
      rows = plain(columns.numel() > right.size(0) ? right.contiguous() : right),
               out = empty({left.offsets.numel() - 1, right.size(1)}, right.options().dtype(dtype));
  if (right.numel() == 0) return out.zero_();
  return computed(out, ops::sparse_matmul, {left.offsets, columns, factors}, rows);
}

void expect_factors(T sparse, T dense, int64_t rank) {
  expect(is_sparse(sparse) && !is_sparse(dense), "both factors are sparse, or neither");
  expect_valid(sparse.dim() == rank && sparse.dense_dim() == 0 && dense.dim() == rank &&
               sparse.size(-1) == dense.size(-2) && sparse.dtype() == dense.dtype() &&
               sparse.device() == dense.device());
  expect_dtype(kNumber, dense);
}

// With beta = 0 the addend is ignored, even if it holds NaN.
Tensor combined(Tensor sums, T addend, S beta, S alpha) {
  if (alpha.toComplexDouble() != 1.0) sums.mul_(alpha);
  return (beta.toComplexDouble() == 0.0 ? sums : sums.add_(addend, beta)).to(addend.scalar_type());
}

Tensor addmm(T self, T left, T right, S beta, S alpha) {
  expect(!is_sparse(self), "the sum is sparse");
  expect_valid(left.dim() == 2 && right.dim() == 2 && self.dtype() == left.dtype() &&
               at::is_expandable_to(self.sizes(), {left.size(0), right.size(1)}));
  if (!is_sparse(left) && is_sparse(right))
    return sparse::addmm(self.expand({left.size(0), right.size(1)}).t(), right.t(), left.t(), beta, alpha)
        .t()
        .contiguous();
  expect_factors(left, right, 2);
  const ScalarType dtype = self.scalar_type();
  return combined(product(by_rows(left), right, is_in(kFloat, dtype) ? math_dtype(dtype) : dtype), self, beta,
                  alpha);
}

Tensor addmv(T self, T matrix, T vector, S beta, S alpha) {
  expect_valid(vector.dim() == 1 && self.dim() <= 1 && !is_sparse(self) && !is_sparse(vector));
  return sparse::addmm(self.unsqueeze(-1), matrix, vector.unsqueeze(1), beta, alpha).squeeze(1);
}

// The batch is one matrix with its members along the diagonal.
Tensor bmm(T left, T right) {
  expect_factors(left, right, 3);
  expect_valid(left.size(0) == right.size(0));
  const Tensor coo = as_coo(left), indices = coo._indices();
  const RowMajor diagonal =
      by_rows(indices[1].add(indices[0], left.size(1)), indices[2].add(indices[0], left.size(2)),
              coo._values(), left.size(0) * left.size(1), coo.is_coalesced());
  return product(diagonal, right.flatten(0, 1), right.scalar_type()).unflatten(0, left.sizes().slice(0, 2));
}

// The product of two dense matrices, only where `self` has elements. It is the gradient of a CSR factor.
Tensor sampled_addmm(T self, T left, T right, S beta, S alpha) {
  expect_valid(self.layout() == at::kSparseCsr && self.dense_dim() == 0 && !is_sparse(left) &&
               !is_sparse(right) && left.dim() >= 2 && left.dim() == right.dim() &&
               left.size(-1) == right.size(-2) && self.size(-2) == left.size(-2) &&
               self.size(-1) == right.size(-1) && self.dtype() == left.dtype() &&
               self.dtype() == right.dtype() && is_in(kFloating, self.scalar_type()));
  const IntArrayRef batch = left.sizes().slice(0, left.dim() - 2);
  expect_valid(batch == right.sizes().slice(0, batch.size()) &&
               (self.dim() == 2 || batch == self.sizes().slice(0, self.dim() - 2)));
  const auto in_batch = [&](IntArrayRef sizes) {
    at::DimVector all(batch);
    all.append(sizes.begin(), sizes.end());
    return all;
  };
  const auto spread = [&](T part) {
    return part.expand(in_batch(part.size(-1))).clone(at::MemoryFormat::Contiguous);
  };
  check_indices(self);
  const Tensor offsets = spread(self.crow_indices()), columns = spread(self.col_indices()),
               places = at::_convert_indices_from_csr_to_coo(offsets, columns),
               sums = empty({columns.numel()}, left.options().dtype(math_dtype(left.scalar_type())));
  // The rows that all elements read could be far larger than any argument.
  const int64_t step = ceil_div(1 << 24, std::max<int64_t>(left.size(-1), 1));
  for (int64_t first = 0; first < sums.numel(); first += step) {
    const Tensor some = places.slice(1, first, first + step);
    const auto rows_of = [&](T matrix, int64_t axis) {
      c10::List<std::optional<Tensor>> index;
      for (int64_t i = 0; i < std::ssize(batch); ++i) index.push_back(some[i]);
      index.push_back(some[axis]);
      return matrix.index(index).to(sums.scalar_type());
    };
    sums.slice(0, first, first + step).copy_(rows_of(left, -2).mul_(rows_of(right.mT(), -1)).sum(1));
  }
  return at::_sparse_compressed_tensor_unsafe(offsets, columns,
                                              combined(sums.view_as(columns), self.values(), beta, alpha),
                                              in_batch({self.size(-2), self.size(-1)}), self.options());
}

template <auto operation, class... Parameters>
Tensor& into(Parameters... arguments, Tensor& out) {
  const Tensor result = operation(arguments...);
  if (is_sparse(result)) return assign(out, result);
  expect_valid(!is_sparse(out) && out.dtype() == result.dtype() && out.device() == result.device());
  native::resize_output(out, result.sizes());
  return out.copy_(result);
}

}  // namespace

void add_products(torch::Library& coo, torch::Library& compressed) {
  for (torch::Library* library : {&coo, &compressed}) {
    implement("addmm", addmm, *library);
    implement("addmm.out", into<addmm, T, T, T, S, S>, *library);
    implement("bmm", bmm, *library);
    implement("bmm.out", into<bmm, T, T>, *library);
  }
  implement("addmv.out", into<addmv, T, T, T, S, S>, compressed);
  implement("sparse_sampled_addmm", sampled_addmm, compressed);
  implement("sparse_sampled_addmm.out", into<sampled_addmm, T, T, T, S, S>, compressed);
}

}  // namespace anygpu::backend::sparse
