#include "ops/linalg/matrices.h"

// Eigenvectors of symmetric tridiagonal matrices, by Cuppen's divide and conquer, with Gu and Eisenstat's
// weights. A matrix is two halves plus rho * z * z^T. Its eigenvalues are the roots of
// 1 + sum(z^2 / (pole - x)), where the poles are those of the halves, and all is in units of rho.
//
// LAPACK sets equal poles and zero weights aside, which makes sizes depend on the data. Here they are moved
// apart by much less than a rounding error instead, so the same launches serve every matrix and all loops
// have a fixed length.
namespace anygpu::ops {
namespace {

constexpr uint32_t kTermsAtOnce = 8;

// A power of two that is `units` times the precision, and `more` bits, below 1.
Value minute(Value model, int units, int more) {
  return like(model, std::ldexp(1.0, -units * (Format(model).fraction_bits + 1) - more));
}
Value weight_of(Value z) { return max(z * z, minute(z, 2, 8)); }
Value unless_negligible(Value coupling) {
  return select(magnitude_below(coupling, 3 - Format(coupling).bias / 2), 0, coupling);
}
Value inverse_of(Value coupling) {
  return select(is_zero(unless_negligible(coupling)), 1, reciprocal(abs(coupling)));
}

// `rank` is its place in ascending order, which keeps equal poles apart.
struct Pole {
  Value value, rank;
};

// Accurate to a few roundings of itself, since its two terms have one sign.
Value distance(const Pole& from, const Pole& to, Value inverse) {
  return fma(to.value - from.value, inverse,
             convert(as_stored(to.rank - from.rank), inverse.type()) * minute(inverse, 1, 14));
}

// Inside a kernel: the equation of the current matrix.
struct Secular {
  // At a root's `offset` from the pole `origin`.
  Value at(const Pole& origin, Value offset) const {
    const Value inverse = inverse_of(coupling);
    Variable sum(like(offset, 1));
    // There are few threads, so several terms wait for memory and for their division together.
    loop(0, count, kTermsAtOnce, [&](Value first) {
      for (uint32_t n = 0; n < kTermsAtOnce; ++n) {
        const Value i = min(first + n, count - 1),
                    term = divide(weights(i), distance(origin, pole(i), inverse) - offset);
        sum = select(first + n < count, sum + term, sum);
      }
    });
    return sum;
  }
  Pole pole(Value rank) const { return {poles(rank), rank}; }
  // Root j lies between poles j and j + 1, and is at most this far from the nearer. The weights sum to 2.
  Value reach(Value j) const {
    const Value next = min(j + 1, count - 1);
    return select(next == j, 4, distance(pole(j), pole(next), inverse_of(coupling)) * 0.5);
  }

  InputMatrix poles, weights;
  Input coupling, count;
};

class Merge {
 public:
  // `halves` has two matrices for each that is merged, the second of which may end in a row of padding.
  Merge(Eigensystem halves, Array coupling, int64_t side)
      : halves_(std::move(halves)),
        coupling_(std::move(coupling)),
        shape_{coupling_.size(0), side},
        half_(halves_.values.size(1)),
        unsorted_(halves_.values.reshape({shape_[0], 2 * half_}).slice(1, 0, side)) {}

  Eigensystem run() const {
    sort_poles();
    choose_origins();
    bisect();
    const Array values = place_roots(), mixing = mixing_vectors(),
                vectors = empty_matrices(values, shape_[1], shape_[1]);
    multiply(vectors.slice(1, 0, half_), vectors_of(0), mixing.slice(1, 0, half_));
    multiply(vectors.slice(1, half_), vectors_of(1), mixing.slice(1, half_));
    return {values, vectors};
  }

 private:
  Array list(DType dtype) const { return empty(coupling_.launcher(), shape_, dtype); }
  Array floats() const { return list(coupling_.dtype); }
  Array vectors_of(int64_t which) const {
    const int64_t side = which == 0 ? half_ : shape_[1] - half_;
    return leading(halves_.vectors.unflatten(0, shape_[0], 2).select(1, which), side, side);
  }
  Secular equation(Domain& each) const {
    return {{each, poles_}, {each, weights_}, each.element(coupling_), each.word(shape_[1])};
  }

  void sort_poles() const {
    Domain each(unsorted_);
    const Array edges = halves_.vectors.unflatten(0, shape_[0], 2);
    const auto place = [all = InputMatrix(each, unsorted_), i = each.coordinate(1),
                        count = each.word(shape_[1]), half = each.word(half_),
                        coupling = each.element(coupling_), table = each.table(edges),
                        start = each.leading_offset(edges, 1), poles = OutputMatrix(each, poles_),
                        weights = OutputMatrix(each, weights_)] {
      const Value pole = all(i), key = order_key(pole);
      Variable rank(u32(0));
      loop(count, [&](Value other) {
        const Value theirs = order_key(all(other));
        rank = rank + convert(theirs < key || (theirs == key && other < i), Type::U32);
      });
      // The last row of the first half's vectors, and the first row of the second's, which follows in memory.
      const Value is_first = i < half, edge = table.load(start + i * half + select(is_first, half - 1, 0));
      poles.store(rank, 0, pole);
      weights.store(rank, 0, weight_of(edge));
      return Values{rank, negate_if(!is_first && sign_bit(coupling), edge)};
    };
    each.map({ranks_, edges_}, Function::looping(place, shape_[1]));
  }

  void choose_origins() const {
    Domain each(origins_);
    const auto choose = [secular = equation(each), j = each.coordinate(1)] {
      const Value is_past_middle =
          j + 1 < secular.count && sign_bit(secular.at(secular.pole(j), secular.reach(j)));
      return Values{j + convert(is_past_middle, Type::U32), like(secular.coupling, 0)};
    };
    each.map({origins_, offsets_}, Function::looping(choose, shape_[1]));
  }

  // Settles one bit of each offset's magnitude at a time, from the exponent down.
  void bisect() const {
    const int64_t bits_at_once = kMostTrips / shape_[1];
    for (int64_t left = 8 * size_of(coupling_.dtype) - 1; left > 0; left -= bits_at_once) {
      const int64_t count = std::min(left, bits_at_once);
      Domain each(offsets_);
      const auto settle = [secular = equation(each), j = each.coordinate(1), origin = each.element(origins_),
                           known = each.element(offsets_), top = each.word(left - 1),
                           steps = each.word(count)] {
        const Type type = known.type(), integer = signed_type(type);
        const Pole pole = secular.pole(as_index(origin));
        const Value is_before = pole.rank != j, limit = bitcast(secular.reach(j), integer);
        Variable bits(bitcast(known, integer));
        loop(steps, [&](Value step) {
          const Value tried = bits | constant(integer, 1) << convert(top - step, integer);
          const Value offset = max(bitcast(min(tried, limit), type), minute(known, 3, 38));
          const Value is_short =
              less(negate_if(is_before, secular.at(pole, negate_if(is_before, offset))), like(offset, 0));
          bits = select(tried < limit && is_short, tried, bits);
        });
        // The last launch leaves the first offset that is not short.
        const Value found = max(bitcast(bits + 1, type), minute(known, 3, 38));
        return select(top + 1 == steps, negate_if(is_before, found), bitcast(bits, type));
      };
      each.map({offsets_}, Function::looping(settle, count * shape_[1]));
    }
  }

  // Returns the eigenvalues, and replaces z by the one whose roots are exactly those that were found.
  // Vectors made from that are orthogonal, however close the roots.
  Array place_roots() const {
    const Array values = floats();
    Domain each(values);
    const auto place = [secular = equation(each), origins = InputMatrix(each, origins_),
                        offsets = InputMatrix(each, offsets_), rank = each.element(ranks_),
                        z = each.element(edges_)] {
      const Value inverse = inverse_of(secular.coupling), i = as_index(rank);
      const Pole own = secular.pole(i);
      const auto to_root = [&](Value j) {
        return distance(own, secular.pole(as_index(origins(j))), inverse) + offsets(j);
      };
      Variable product(like(z, 1));
      loop(secular.count, [&](Value j) {
        product = product * select(j == i, 1, divide(to_root(j), distance(own, secular.pole(j), inverse)));
      });
      return copysign(sqrt(product * to_root(i)), z);
    };
    each.map({edges_}, Function::looping(place, shape_[1]));
    Domain root(values);
    root.map({values, origin_poles_}, [secular = equation(root), j = root.coordinate(1),
                                       origin = root.element(origins_), offset = root.element(offsets_)] {
      const Value rho = abs(unless_negligible(secular.coupling)), pole = secular.poles(as_index(origin));
      const Value next =
          select(j + 1 < secular.count, secular.poles(min(j + 1, secular.count - 1)), infinity_like(pole));
      const Value value = minimum(maximum(secular.poles(j), fma(rho, offset, pole)), next);
      return Values{select(is_zero(rho), secular.poles(j), value), pole};
    });
    return values;
  }

  // The eigenvectors, in the basis of the halves' own.
  Array mixing_vectors() const {
    const Array mixing = empty_matrices(poles_, shape_[1], shape_[1]);
    Rows column(mixing, only_axis(1));
    const Input z = column.element(edges_.unsqueeze(2)), pole = column.element(unsorted_.unsqueeze(2)),
                rank = column.element(ranks_.unsqueeze(2)), origin = column.element(origins_.unsqueeze(1)),
                origin_pole = column.element(origin_poles_.unsqueeze(1)),
                offset = column.element(offsets_.unsqueeze(1)),
                coupling = column.element(coupling_.unsqueeze(2)), j = column.coordinate(2);
    // Scaled by the offset, so that no square overflows.
    const auto element = [=] {
      const Value apart =
          distance({origin_pole, as_index(origin)}, {pole, as_index(rank)}, inverse_of(coupling));
      return select(is_zero(unless_negligible(coupling)), convert(as_index(rank) == j, z.type()),
                    z * divide(offset, offset - apart));
    };
    const auto [norm] =
        column.fold<1>([=] { return element() * element(); }, {Fold::Sum, mixing.type()}, math::sqrt);
    column.run({mixing}, [=] { return divide(element(), norm); });
    return mixing;
  }

  Eigensystem halves_;
  Array coupling_;
  Dims shape_;
  int64_t half_;
  // In the order of the halves' columns.
  Array unsorted_, ranks_ = list(DType::I32), edges_ = floats();
  // In ascending order.
  Array poles_ = floats(), weights_ = floats();
  // A root is kept as an offset from the nearer pole, so that its distance from every pole is accurate.
  Array origins_ = list(DType::I32), origin_poles_ = floats(), offsets_ = floats();
};

// Both halves are solved as one batch. `padding` evens them out, with an eigenvalue above all others.
Eigensystem divide_and_conquer(const Array& diagonals, const Array& couplings, double padding) {
  const int64_t batch = diagonals.size(0), side = diagonals.size(1), half = ceil_div(side, 2);
  if (side == 1) {
    const Array ones = empty_matrices(diagonals, 1, 1);
    set_identity(ones);
    return {contiguous(diagonals), ones};
  }
  const Array torn = empty(diagonals.launcher(), {batch, 2 * half}, diagonals.dtype),
              links = empty_like(torn);
  const Array coupling = couplings.slice(1, half - 1, half);
  Domain each(torn);
  each.map({torn, links}, [d = InputMatrix(each, diagonals), e = InputMatrix(each, couplings),
                           rho = each.element(coupling), i = each.coordinate(1), count = each.word(side),
                           cut = each.word(half), large = each.number(padding, torn.dtype)] {
    const Value is_at_cut = i == cut || i + 1 == cut;
    return Values{
        select(i < count, d(min(i, count - 1)) - select(is_at_cut, abs(unless_negligible(rho)), 0), large),
        select(i + 1 < count, e(min(i, count - 2)), 0)};
  });
  const Dims halves = {2 * batch, half};
  return Merge(divide_and_conquer(torn.reshape(halves), links.reshape(halves), 2 * padding), coupling, side)
      .run();
}

}  // namespace

Eigensystem solve_tridiagonal(const Array& diagonals, const Array& couplings) {
  return divide_and_conquer(diagonals, couplings, 0x1p20);
}

}  // namespace anygpu::ops
