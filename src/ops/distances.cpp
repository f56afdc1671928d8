#include "ops/products.h"
#include "ops/reductions.h"

// The differences, which are never stored, lie over (batch..., row of the first, row of the second, feature).
namespace anygpu::ops {
namespace {

Dims with_features(Dims pairs, const Array& rows) { return pairs.push_back(rows.size(-1)), pairs; }

// A square of distances is only ever made in strips of this many rows.
int64_t strip_height(const Array& rows) { return ceil_div(1 << 22, std::max<int64_t>(rows.size(0), 1)); }

// Where the pair i < j is listed. The even factor is halved first, since the product may not fit a word.
Value listed_at(Value i, Value j, Value count) {
  const Value other = 2 * count - i - 1;
  return select((i & 1) == 0, (i >> 1) * other, i * (other >> 1)) + (j - i - 1);
}

}  // namespace

void distances(const Output& out, const Array& first, const Array& second, double order) {
  if (first.size(-1) == 0) return fill(out);
  norm(out, with_features(out.shape, first), first.unsqueeze(-2), order, only_axis(out.rank()),
       second.unsqueeze(-3));
}

void distances_backward(const Output& out, const Array& grad, const Array& first, const Array& second,
                        double order, const Array& distance) {
  // A distance that was rounded to 16 bits no longer equals the largest gap.
  const Array exact = size_of(first.dtype) > 2 ? distance : empty_like(distance, DType::F32);
  if (exact.storage != distance.storage) distances(exact, first, second, order);
  Domain each(out.launcher(), with_features(distance.shape, first));
  const Input x = each.element(first.unsqueeze(-2)), y = each.element(second.unsqueeze(-3)),
              upstream = each.element(grad.unsqueeze(-1)), length = each.element(exact.unsqueeze(-1)),
              p = each.number(order, first.dtype);
  const auto slope = [=] {
    const Value gap = abs(x - y);
    const auto general = [&] { return select(is_zero(gap), 0, pow(divide(gap, length), p - 1)); };
    const Value share = choose(p == 2, [&] { return divide(gap, length); }, general);
    const Value peak = convert(equal(gap, length), gap.type());
    return select(is_zero(length) || p == 0, 0, sign(x - y) * upstream * select(is_inf(p), peak, share));
  };
  each.reduce(only_axis(distance.rank() - 1), {out}, slope, {Fold::Sum, first.type()});
}

void pair_distances(const Output& out, const Array& rows, double order) {
  for (int64_t top = 0, height = strip_height(rows); top + 1 < rows.size(0); top += height) {
    const Array some = rows.slice(0, top, top + height), others = rows.slice(0, top),
                strip = empty(out.launcher(), {some.size(0), others.size(0)}, out.dtype);
    distances(strip, some, others, order);
    Domain each(strip);
    each.map({}, [pairs = each.output_table(out), distance = each.element(strip), i = each.coordinate(0, top),
                  j = each.coordinate(1, top), count = each.word(rows.size(0))] {
      when(i < j, [&] { pairs.store(listed_at(i, j, count), distance); });
    });
  }
}

void pair_distances_backward(const Output& out, const Array& grad, const Array& rows, double order,
                             const Array& distance) {
  for (int64_t top = 0, height = strip_height(rows); top < rows.size(0); top += height) {
    const Array some = rows.slice(0, top, top + height);
    const auto strip_of = [&](const Array& listed) {
      Array strip = empty(out.launcher(), {some.size(0), rows.size(0)}, rows.dtype);
      Domain each(strip);
      each.map({strip},
               [pairs = each.table(listed), stride = each.word(listed.stride(0)), i = each.coordinate(0, top),
                j = each.coordinate(1), count = each.word(rows.size(0))] {
                 return choose(
                     i != j, [&] { return pairs.load(listed_at(min(i, j), max(i, j), count) * stride); },
                     [&] { return constant(pairs.type(), 0); });
               });
      return strip;
    };
    distances_backward(out.slice(0, top, top + height), strip_of(grad), some, rows, order,
                       strip_of(distance));
  }
}

}  // namespace anygpu::ops
