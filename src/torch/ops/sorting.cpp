#include <ATen/native/UnaryOps.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/isin_meta.h>
#include <ATen/ops/multinomial_native.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/sort_meta.h>
#include <ATen/ops/topk_meta.h>

#include "kernels/map.h"
#include "math/bits.h"
#include "torch/ops/random.h"
#include "torch/ops/reduction.h"
#include "torch/registry.h"

// Sorting, and what rests on it or on searching sorted rows.
namespace anygpu::backend {
namespace {

using namespace at::meta;

// NaN is the largest.
Value precedes(Value a, Value b) { return math::less(a, b) || (math::is_nan(b) && !math::is_nan(a)); }

// The first place in [begin, end) where `is_before` fails. It must hold for a prefix.
Value partition_point(Value begin, Value end, const std::function<Value(Value)>& is_before) {
  Variable first(begin), last(end);
  loop_while([&] { return first < last; },
             [&] {
               const Value middle = first + (last - first) / 2, before = is_before(middle);
               first = select(before, middle + 1, first);
               last = select(before, last, middle);
             });
  return first;
}

// One pass of a stable merge sort: an element finds its rank in the neighbouring run, and moves to their
// merger.
void merge_runs(const Argument& from, const Argument& to, const Argument& to_indices, Value x, Value index,
                Value row, Value place, Value run, Value length, const Argument& descending) {
  const Value is_second = (place & run) != 0, own = place & ~(run - 1), other = min(own ^ run, length);
  const auto ordered = [&](Value a, Value b) {
    return descending.option != 0 ? precedes(b, a) : precedes(a, b);
  };
  const Value rank = partition_point(other, other + min(run, length - other), [&](Value i) {
    const Value y = from.table.load(row + i);
    return select(is_second, !ordered(x, y), ordered(y, x));
  });
  const Value target = row + (own & ~run) + (place - own) + (rank - other);
  to.table.store(target, x);
  to_indices.table.store(target, index);
}

// Sorted values and their indices, along the last axis.
std::pair<Tensor, Tensor> sort_rows(const Tensor& self, bool descending) {
  expect(is_in(kReal, self.scalar_type()) && self.size(-1) <= INT32_MAX);
  const int64_t length = self.size(-1), rank = self.dim();
  Tensor values = self.clone(at::MemoryFormat::Contiguous), spare = at::empty_like(values);
  Tensor indices = at::empty_like(values, at::kInt), spare_indices = at::empty_like(indices);
  map_into(indices, {}, {coordinate(rank, rank - 1)});
  Dims rows = row_major_strides(to_dims(self.sizes()));
  rows.back() = 0;
  for (int64_t run = 1; run < length; run *= 2) {
    map(queue_of(self), to_dims(self.sizes()), {},
        {merge_runs,
         {Operand::table(view_of(values)), Operand::output_table(output_of(spare)),
          Operand::output_table(output_of(spare_indices)), element(values), element(indices),
          Operand::position(rows), coordinate(rank, rank - 1), Operand::word(run), Operand::word(length),
          Operand::option(descending ? 1 : 0)}});
    std::swap(values, spare);
    std::swap(indices, spare_indices);
  }
  return {values, indices};
}

// The outputs may be shorter than the input along `dim`, and then get the first.
void sort_into(const Tensor& values, const Tensor& indices, const Tensor& self, int64_t dim,
               bool descending) {
  const auto last = [&](const Tensor& tensor) {
    return tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor.movedim(dim, -1);
  };
  const auto [sorted, order] = sort_rows(last(self), descending);
  const int64_t count = last(values).size(-1);
  last(values).copy_(sorted.narrow(-1, 0, count));
  last(indices).copy_(order.narrow(-1, 0, count));
}

void assert_on_device(const Tensor& condition, const std::string& message) {
  expect(condition.numel() == 1);
  map(queue_of(condition), {}, {},
      {[](Value holds, const Argument& fault) { fault.fail_if(!holds); },
       {element(condition.reshape({}), 0, at::kBool), queue_of(condition).fault(message, false)}});
}

void sample_with_replacement(Tensor& out, const Tensor& weights, int64_t,
                             std::optional<at::Generator> generator) {
  const Tensor totals = weights.cumsum(-1, math_dtype(weights.scalar_type())).contiguous(),
               total = totals.select(-1, -1);
  assert_on_device(weights.ge(0).all().logical_and_(total.gt(0).logical_and_(total.isfinite()).all()),
                   "multinomial: the probabilities must be finite, not negative, and not all zero");
  const int64_t classes = weights.size(-1);
  Operands operands = random_operands(out, generator);
  for (const Operand& operand :
       {Operand::table(view_of(totals)), Operand::position(out.dim() == 2 ? Dims{classes, 0} : Dims{0}),
        Operand::word(classes)})
    operands.push_back(operand);
  const auto pick = [](Arguments& arguments) {
    const math::RandomBits bits = draw(arguments);
    const Table& sums = arguments.next().table;
    const Value row = arguments.next(), last = arguments.next() - 1;
    // In (0, total], so that a class of weight zero is never the first to reach it.
    const Value goal = (1 - math::uniform(bits, sums.type())) * sums.load(row + last);
    return partition_point(u32(0), last, [&](Value i) { return sums.load(row + i) < goal; });
  };
  map_into(out, pick, operands);
}

Tensor& random_permutation(int64_t count, std::optional<at::Generator> generator, Tensor& out) {
  expect(count >= 0 && (out.scalar_type() == at::kLong || out.scalar_type() == at::kInt));
  out.resize_({count});
  const Tensor keys = empty({count}, out.options().dtype(at::kLong)).random_(std::move(generator));
  return out.copy_(sort_rows(keys, false).second);
}

void is_in_set(const Tensor& out, const Tensor& elements, const Tensor& members, bool invert) {
  const ScalarType dtype = at::result_type(elements, members);
  const Tensor column = elements.unsqueeze(-1), row = members.flatten();
  const auto [x, y] = at::expand_outplace(column, row);
  reduce_into(out, *x, AxisSet{1} << elements.dim(),
              {math::equal, {element(*x, x->dim(), dtype), element(*y, x->dim(), dtype)}},
              {.type = Type::Bool}, {invert ? Function([](Value found) { return !found; }) : Function(), {}});
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  structured_pair<structured_sort_stable>(
      {"sort.stable", "values_stable"},
      [](auto& op, T self, std::optional<bool>, int64_t dim, bool descending) {
        sort_into(op.out(0), op.out(1), self, dim, descending);
      });
  structured_pair<structured_topk>({"topk", "values"},
                                   [](auto& op, T self, int64_t, int64_t dim, bool largest, bool) {
                                     expect(self.scalar_type() != at::kBool);
                                     sort_into(op.out(0), op.out(1), self, dim, largest);
                                   });
  implement("randperm.generator_out", random_permutation);
  implement_stub(at::native::multinomial_with_replacement_stub, sample_with_replacement);
  implement("multinomial", at::native::multinomial);
  implement("multinomial.out", at::native::multinomial_out);
  implement("_assert_async", [](T condition) {
    assert_on_device(condition, "Expected Tensor with single nonzero value, but got zero");
  });
  implement("_assert_async.msg",
            [](T condition, std::string_view message) { assert_on_device(condition, std::string(message)); });
  structured<structured_isin_Tensor_Tensor>("isin.Tensor_Tensor",
                                            [](auto& op, T elements, T members, bool, bool invert) {
                                              is_in_set(op.out(), elements, members, invert);
                                            });
  structured<structured_isin_Tensor_Scalar>(
      "isin.Tensor_Scalar", [](auto& op, T elements, const Scalar& member, bool, bool invert) {
        op.out().copy_(invert ? elements.ne(member) : elements.eq(member));
      });
  implement("repeat_interleave.Tensor", [](T repeats, std::optional<int64_t> size) {
    expect(repeats.dim() == 1 && repeats.numel() > 0 &&
           (repeats.scalar_type() == at::kLong || repeats.scalar_type() == at::kInt));
    const Tensor ends = repeats.cumsum(0);
    const auto total = ends[-1].item<int64_t>();
    expect(size.value_or(total) == total && repeats.min().item<int64_t>() >= 0);
    Tensor out = empty({total}, repeats.options());
    const auto owner = [](const Argument& table, Value count, Value place) {
      return partition_point(u32(0), count, [&](Value i) { return low(table.table.load(i)) <= place; });
    };
    map_into(out, owner, {Operand::table(view_of(ends)), Operand::word(repeats.numel()), coordinate(1, 0)});
    return out;
  });
}

}  // namespace anygpu::backend
