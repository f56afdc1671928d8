#include "ops/lookup.h"

namespace anygpu::ops {

void list_places(const Output& out, const Numbered& mask) {
  if (out.count() == 0) return;
  Domain each(out.launcher(), {mask.flags.count()});
  const OutputTable places = each.output_table(out);
  const Input flag = each.element(mask.flags.reshape(each.shape)),
              rank = each.element(mask.ranks.reshape(each.shape)), room = each.word(out.size(0)),
              flat = each.coordinate(0);
  Few<Input, 64> sizes;
  for (const int64_t size : mask.flags.shape) sizes.push_back(each.word(size));
  each.map({}, [=] {
    const Value row = convert(rank, Type::U32) - 1;
    when(flag && row < room, [&] {
      Value rest = flat;
      for (size_t axis = sizes.size(); axis-- > 0; rest = rest / sizes[axis])
        places.store(room * axis + row, convert(rest % sizes[axis], Type::I64));
    });
  });
}

void masked_scatter(const Output& out, const Numbered& mask, const Array& source) {
  Domain each(out);
  const Input old = each.element(out), flag = each.element(mask.flags), rank = each.element(mask.ranks),
              count = each.word(source.count());
  const Check check = each.check("masked_scatter: Number of elements of source < number of ones in mask");
  each.map({out}, [=, values = each.table(source)] {
    const Value place = bitcast(rank, Type::U32) - 1;
    check.fail_if(flag && place >= count);
    return choose(flag && place < count, [&] { return values.load(place); }, [&] { return old; });
  });
}

}  // namespace anygpu::ops
