#include <ATen/ops/full.h>

#include "kernels/map.h"
#include "torch/registry.h"

// Operators that number the true elements of a mask, by a running count.
namespace anygpu::backend {
namespace {

struct Numbered {
  explicit Numbered(const Tensor& mask)
      : flags(mask.to(at::kBool).reshape(-1)), ranks(flags.cumsum(0, at::kInt)) {
    expect(flags.numel() <= INT32_MAX);
  }

  Tensor flags, ranks;  // the first true element has rank 1
};

// Writes the places of as many true elements as `out` has rows. It is column-major, as on the CPU.
Tensor list_places(const Numbered& numbered, const Tensor& self, const Tensor& out) {
  if (out.numel() == 0) return out;
  Operands operands = {output_table(out), element(numbered.flags), element(numbered.ranks),
                       Operand::word(out.size(0)), coordinate(1, 0)};
  for (int64_t axis = self.dim(); axis-- > 0;)
    operands = operands + Operands{Operand::word(self.size(axis)), Operand::word(axis * out.size(0))};
  const auto record = [](Arguments& arguments) {
    const Table& table = arguments.next().table;
    const Value flag = arguments.next(), rank = convert(arguments.next(), Type::U32), room = arguments.next();
    Value rest = arguments.next();
    when(flag && rank <= room, [&] {
      while (!arguments.done()) {
        const Value size = arguments.next();
        table.store(arguments.next() + rank - 1, convert(rest % size, Type::I64));
        rest = rest / size;
      }
    });
  };
  map(queue_of(self), {self.numel()}, {}, {record, operands});
  return out;
}

Tensor nonzero(const Tensor& self) {
  const Numbered numbered(self);
  const int64_t count = self.numel() == 0 ? 0 : numbered.ranks[-1].item<int64_t>();
  return list_places(numbered, self, empty({self.dim(), count}, self.options().dtype(at::kLong)).t());
}

Tensor nonzero_static(const Tensor& self, int64_t size, int64_t filler) {
  expect(size >= 0);
  return list_places(Numbered(self), self,
                     at::full({self.dim(), size}, filler, self.options().dtype(at::kLong)).t())
      .contiguous();
}

Tensor masked_select(const Tensor& self, const Tensor& mask) {
  expect(mask.scalar_type() == at::kBool);
  const auto [values, flags] = at::expand_outplace(self, mask);
  return values->reshape(-1).index_select(0, flags->reshape(-1).nonzero().squeeze(1));
}

Tensor& masked_scatter(Tensor& self, const Tensor& mask, const Tensor& source) {
  at::assert_no_internal_overlap(self);
  expect(mask.scalar_type() == at::kBool && source.dtype() == self.dtype() &&
         at::is_expandable_to(mask.sizes(), self.sizes()));
  const Numbered numbered(mask.expand(self.sizes()));
  const Tensor supply =
      source.is_alias_of(self) ? source.clone(at::MemoryFormat::Contiguous) : source.contiguous();
  const auto take = [](Value old, Value flag, Value rank, const Argument& values, Value count,
                       const Argument& fault) {
    const Value place = bitcast(rank, Type::U32) - 1;
    fault.fail_if(flag && place >= count);
    return choose(flag && place < count, [&] { return values.table.load(place); }, [&] { return old; });
  };
  map_into(
      self, take,
      {element(self), element(numbered.flags.view(self.sizes())), element(numbered.ranks.view(self.sizes())),
       table(supply), Operand::word(supply.numel()),
       queue_of(self).fault("masked_scatter: Number of elements of source < number of ones in mask", false)});
  return self;
}

}  // namespace

ANYGPU_OPERATORS {
  implement("nonzero", nonzero);
  implement("nonzero_static", nonzero_static);
  implement("masked_select", masked_select);
  for (const std::string name : {"nonzero", "nonzero_static", "masked_select"})
    implement_out(name + ".out", name);
  implement("masked_scatter_", masked_scatter);
}

}  // namespace anygpu::backend
