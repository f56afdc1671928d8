#include <ATen/ops/fractional_max_pool2d_meta.h>
#include <ATen/ops/fractional_max_pool3d_meta.h>

#include "kernels/map.h"
#include "math/arithmetic.h"
#include "torch/ops/lookup.h"
#include "torch/registry.h"

// Pooling whose places come from data: fractional max pooling, and unpooling.
namespace anygpu::backend {
namespace {

using namespace at::meta;
using List = IntArrayRef;

// Sends each element to its indexed place in the matching plane of `out`, which is zero elsewhere.
Tensor unpool(const char* op, const Tensor& self, const Tensor& indices, List plane,
              Lookup::Combine combine) {
  const auto first = self.dim() - std::ssize(plane);
  expect((first == 1 || first == 2) && is_in(kFloat, self.scalar_type()) &&
         indices.scalar_type() == at::kLong && indices.sizes() == self.sizes() &&
         std::ranges::min(plane) >= 0 && std::ranges::min(self.sizes().slice(1)) > 0);
  at::DimVector sizes(self.sizes().slice(0, first));
  sizes.append(plane.begin(), plane.end());
  const Tensor out =
      empty(sizes, self.options().memory_format(self.dim() == 4 && first == 2 ? self.suggest_memory_format()
                                                                              : at::MemoryFormat::Contiguous))
          .zero_();
  Lookup(op, out, to_dims(self.sizes()), leading_offset(out, first, self.dim()).view.strides)
      .by(element(indices), first, c10::multiply_integers(plane), out.stride(-1))
      .scatter(element(self), combine);
  return out;
}

Values fractional_maximum(Arguments& arguments) {
  struct Window {
    Value start, length, size, stride;
  };
  const Table& input = arguments.next().table;
  const Value base = arguments.next();
  const auto stored = static_cast<DType>(arguments.next().option);
  const auto rounded = [&](Value x) { return round_to(stored, x); };
  std::vector<Window> windows;
  while (!arguments.done()) {
    const Value sample = arguments.next(), place = arguments.next(), count = arguments.next();
    Window window = {{}, arguments.next(), arguments.next(), arguments.next()};
    const Value room = window.size - window.length;
    const auto real = [&](Value n) { return rounded(convert(n, sample.type())); };
    const Value step = rounded(math::divide(real(room), real(count - 1)));
    const Value start =
        math::trunc(rounded(rounded(real(place) + sample) * step)) - math::trunc(rounded(sample * step));
    window.start = select(place == count - 1, room, min(convert(max(start, 0), Type::U32), room));
    windows.push_back(window);
  }
  Variable best(constant(input.type(), -INFINITY)), index(u32(UINT32_MAX));
  const std::function<void(size_t, Value, Value)> descend = [&](size_t axis, Value offset, Value flat) {
    if (axis == windows.size()) {
      const Value x = input.load(offset),
                  wins = index == UINT32_MAX || math::less(best, x) || math::is_nan(x);
      best = select(wins, x, best);
      index = select(wins, flat, index);
      return;
    }
    const Window& window = windows[axis];
    loop(window.start, window.start + window.length, 1,
         [&](Value i) { descend(axis + 1, offset + i * window.stride, flat * window.size + i); });
  };
  descend(0, base, u32(0));
  return {best, index};
}

void fractional_pool(const Tensor& out, const Tensor& indices, const Tensor& self, List size,
                     const Tensor& samples) {
  const int64_t axes = std::ssize(size), rank = self.dim(), first = rank - axes;
  expect(is_in(kFloat, self.scalar_type()) && samples.dtype() == self.dtype() && samples.dim() == 3 &&
         samples.size(0) >= (first == 2 ? self.size(0) : 1) && samples.size(1) == self.size(first - 1) &&
         samples.size(2) == axes);
  Operands operands = {table(self), leading_offset(self, first, rank), dtype_option(self.scalar_type())};
  for (int64_t axis = 0; axis < axes; ++axis) {
    // In two dimensions the samples list the width first.
    Tensor sample = (first == 2 ? samples.narrow(0, 0, self.size(0)) : samples[0])
                        .select(-1, axes == 2 ? 1 - axis : axis);
    while (sample.dim() < rank) sample = sample.unsqueeze(-1);
    expect(size[axis] > 0 && size[axis] <= self.size(first + axis));
    operands = operands + Operands{element(sample),
                                   coordinate(rank, first + axis),
                                   Operand::word(out.size(first + axis)),
                                   Operand::word(size[axis]),
                                   Operand::word(self.size(first + axis)),
                                   Operand::word(self.stride(first + axis))};
  }
  map(queue_of(self), to_dims(out.sizes()), {output_of(out), output_of(indices)},
      {fractional_maximum, operands});
}

template <class Meta>
void add_fractional_pool(const std::string& name) {
  using T = const Tensor&;
  structured_pair<Meta>({name.c_str(), "output"}, [](auto& op, T self, List size, List, T samples) {
    fractional_pool(op.out(0), op.out(1), self, size, samples);
  });
  implement(name + "_backward", [](T grad, T self, List size, List, T indices) {
    return unpool("fractional_max_pool", grad, indices, self.sizes().slice(self.dim() - size.size()),
                  Lookup::Combine::Add);
  });
}

}  // namespace

ANYGPU_OPERATORS {
  using T = const Tensor&;
  add_fractional_pool<structured_fractional_max_pool2d>("fractional_max_pool2d");
  add_fractional_pool<structured_fractional_max_pool3d>("fractional_max_pool3d");
  implement("max_unpool2d", [](T self, T indices, List plane) {
    expect(plane.size() == 2);
    return unpool("max_unpool2d", self, indices, plane, Lookup::Combine::Assign);
  });
  implement("max_unpool3d", [](T self, T indices, List plane, List stride, List padding) {
    expect(plane.size() == 3 && stride.size() == 3 && padding.size() == 3 && std::ranges::min(stride) > 0);
    return unpool("max_unpool3d", self, indices, plane, Lookup::Combine::Assign);
  });
  implement_out("max_unpool2d.out", "max_unpool2d");
  implement_out("max_unpool3d.out", "max_unpool3d");
}

}  // namespace anygpu::backend
