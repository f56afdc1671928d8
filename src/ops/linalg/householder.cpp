#include "ops/linalg/matrices.h"

// Householder reflectors, and the QR factorization.
namespace anygpu::ops {
namespace {

// Reflectors are applied this many at a time, by products, unless there are only a few.
constexpr int64_t kPanel = 32, kFewReflectors = 4;

void reflect_once(const Array& matrices, const Array& vector, const Array& scale, bool is_adjoint) {
  Rows column(matrices, only_axis(1));
  const Input x = column.element(matrices), stored = column.element(vector), i = column.coordinate(1),
              tau = column.element(scale.unsqueeze(2));
  const auto v = [=] { return select(i == 0, 1, stored); };
  const auto [dot] = column.fold<1>([=] { return conj(v()) * x; }, {Fold::Sum, matrices.type()});
  // A scale of zero is the identity, whatever the matrix holds.
  column.run({matrices},
             [=] { return select(is_zero(tau), x, fma(-v(), (is_adjoint ? conj(tau) : tau) * dot, x)); });
}

// The product is I - V (I + D U)^-1 D V^H, with the scales in D and the strict upper triangle of V^H V in U.
// Unlike the usual triangular factor, that needs no pass for each reflector.
void reflect_panel(const Array& matrices, const Reflectors& panel, bool is_adjoint) {
  const int64_t rows = matrices.size(1), count = panel.scales.size(1);
  const Array vectors = empty_matrices(matrices, rows, count), scaled = empty_matrices(matrices, rows, count),
              overlaps = empty_matrices(matrices, count, count),
              shares = empty_matrices(matrices, count, matrices.size(2));
  Domain each(vectors);
  each.map({vectors, scaled},
           [stored = each.element(panel.vectors), tau = each.element(panel.scales.unsqueeze(1)),
            i = each.coordinate(1), j = each.coordinate(2), is_adjoint] {
             const Value v = select(j < i, stored, convert(i == j, stored.type()));
             return Values{v, (is_adjoint ? conj(tau) : tau) * conj(v)};
           });
  multiply(overlaps, transposed(scaled), vectors);
  multiply(shares, transposed(scaled), matrices);
  solve_triangular(shares, {.matrices = overlaps, .is_upper = !is_adjoint, .is_unit = true});
  subtract_product(matrices, vectors, shares);
}

Reflectors span_of(const Reflectors& all, int64_t first, int64_t end) {
  return {all.vectors.slice(1, first).slice(2, first, end), all.scales.slice(1, first, end)};
}

}  // namespace

void make_reflector(const Output& vectors, const Output& scales) {
  const Type type = vectors.type();
  Rows row(vectors, only_axis(1));
  const Input x = row.element(vectors), i = row.coordinate(1);
  const auto [exponent] =
      row.fold<1>([=] { return largest_part(x); }, {Fold::Max, real_type(type)}, exponent_of);
  const auto scaled = [=] { return times_two_to(x, -Value(exponent)); };
  const auto head_and_squares = [=] {
    const Value y = scaled();
    return Values{select(i == 0, y, 0), select(i == 0, 0, convert(real(y * conj(y)), x.type()))};
  };
  const auto [length, tau, factor] =
      row.fold<3>(head_and_squares, {Fold::Sum, type, 2}, [=](Value head, Value squares) {
        const Value is_done = is_zero(squares) && is_zero(imag(head));
        const Value norm = -copysign(sqrt(real(head * conj(head)) + real(squares)), real(head));
        const Value image = convert(norm, head.type());
        return Values{select(is_done, head, image), select(is_done, 0, over_real(image - head, norm)),
                      select(is_done, 0, reciprocal(head - image))};
      });
  row.keep(tau, scales);
  row.run({vectors}, [=] { return select(i == 0, times_two_to(length, exponent), scaled() * factor); },
          {tau});
}

void reflect(const Output& matrices, const Reflectors& reflectors, bool is_adjoint) {
  if (matrices.count() == 0) return;
  const int64_t count = reflectors.scales.size(1), width = count <= kFewReflectors ? 1 : kPanel,
                panels = ceil_div(count, width);
  for (int64_t i = 0; i < panels; ++i) {
    const int64_t first = (is_adjoint ? i : panels - 1 - i) * width;
    const Reflectors panel = span_of(reflectors, first, std::min(first + width, count));
    if (width == 1) {
      reflect_once(matrices.slice(1, first), panel.vectors, panel.scales, is_adjoint);
    } else {
      reflect_panel(matrices.slice(1, first), panel, is_adjoint);
    }
  }
}

void qr_factor(const Output& matrices, const Output& scales) {
  const Reflectors all = {matrices, scales};
  for (int64_t first = 0; first < scales.size(1); first += kPanel) {
    const int64_t end = std::min(first + kPanel, scales.size(1));
    for (int64_t step = first; step < end; ++step) {
      make_reflector(matrices.select(2, step).slice(1, step), scales.select(1, step));
      reflect(corner(matrices.slice(2, 0, end), step, step + 1), span_of(all, step, step + 1), true);
    }
    reflect(corner(matrices, first, end), span_of(all, first, end), true);
  }
}

void expand_reflectors(const Output& vectors, const Array& scales) {
  const Array kept = empty_matrices(vectors, vectors.size(1), scales.size(1));
  copy(kept, vectors.slice(2, 0, scales.size(1)));
  set_identity(vectors);
  reflect(vectors, {kept, scales});
}

}  // namespace anygpu::ops
