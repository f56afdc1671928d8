#include "ops/elements.h"

#include "ops/domain.h"

namespace anygpu::ops {
namespace {

constexpr size_t kMostParts = 32, kFewestParts = 4;
// A larger part takes longer to copy than to launch.
constexpr int64_t kLargestPart = 1 << 15;

// A part of a concatenation, as contiguous rows that go to some columns of the whole.
struct Part {
  Table elements;
  Input width, column;
};

void copy_from_one(std::span<const Part> parts, Value chosen, const std::function<void(const Part&)>& copy) {
  if (parts.size() == 1) return copy(parts[0]);
  const size_t half = parts.size() / 2;
  when(
      chosen < half, [&] { copy_from_one(parts.first(half), chosen, copy); },
      [&] { copy_from_one(parts.subspan(half), chosen - half, copy); });
}

// One launch for contiguous parts, which fill the matrix `out`. There is a kernel for each power of two of
// them.
void join_small(const Array& out, std::span<const Array> parts, size_t most) {
  const int64_t rows = out.size(0);
  Domain each(out.launcher(),
              {std::ssize(parts), rows, std::ranges::max(parts, {}, &Array::count).count() / rows});
  Few<Part, kMostParts> all;
  for (int64_t column = 0; all.size() < std::min(std::bit_ceil(parts.size()), most);) {
    const Array& part = parts[std::min(all.size(), parts.size() - 1)];
    all.push_back({each.table(part.as_bits()), each.word(part.count() / rows), each.word(column)});
    column += part.count() / rows;
  }
  each.map({}, [all, whole = each.output_table(out.as_bits()), chosen = each.coordinate(0),
                row = each.coordinate(1), place = each.coordinate(2), pitch = each.word(out.stride(0))] {
    copy_from_one({all.begin(), all.end()}, chosen, [&](const Part& part) {
      when(place < part.width, [&] {
        whole.store(row * pitch + part.column + place, part.elements.load(row * part.width + place));
      });
    });
  });
}

}  // namespace

void concatenate(const Output& out, const std::vector<Array>& parts, int64_t axis) {
  const size_t most = std::min<size_t>(kMostParts, out.launcher().target().max_buffers - 1);
  const auto is_small = [&](const Array& part) {
    return part.count() <= kLargestPart && part.dtype == out.dtype && part.storage != out.storage &&
           part.is_contiguous();
  };
  const int64_t rows = out.count_along(~axes_from(axis)), inner = out.count_along(axes_from(axis + 1));
  for (size_t first = 0, place = 0; first < parts.size();) {
    size_t count = 0;
    while (count < most && first + count < parts.size() && is_small(parts[first + count])) ++count;
    if (count < kFewestParts || !out.is_contiguous()) count = 1;
    const auto begin = static_cast<int64_t>(place);
    for (size_t i = 0; i < count; ++i) place += parts[first + i].size(axis);
    const auto end = static_cast<int64_t>(place);
    if (count == 1) {
      copy(out.slice(axis, begin, end), parts[first]);
    } else {
      join_small(out.reshape({rows, out.count() / rows}).slice(1, begin * inner, end * inner),
                 {&parts[first], count}, most);
    }
    first += count;
  }
}

void arange(const Output& out, const Operand& start, const Operand& step) {
  Domain each(out);
  const Input first = each.add(start), increment = each.add(step), index = each.flat_position();
  each.map({out}, [=] { return first + increment * convert(index, first.type()); });
}

// Each half counts from its own end, so that both ends are exact.
void linspace(const Output& out, const Operand& start, const Operand& end, const Operand& step) {
  Domain each(out);
  const Input first = each.add(start), last = each.add(end), increment = each.add(step),
              steps = each.word(out.count()), index = each.flat_position();
  each.map({out}, [=] {
    const auto times = [&](Value count) { return increment * convert(count, real_type(increment.type())); };
    return select(index < steps / 2, first + times(index), last - times(steps - 1 - index));
  });
}

void eye(const Output& out) {
  Domain each(out);
  each.map({out}, [row = each.coordinate(0), column = each.coordinate(1)] { return row == column; });
}

void triangle(const Output& out, const Array& input, int64_t diagonal, bool upper) {
  const int64_t sign = upper ? 1 : -1;
  Dims strides(out.rank() - 2, 0);
  strides.push_back(-sign);
  strides.push_back(sign);
  Domain each(out);
  const Input x = each.element(input),
              distance = each.position(strides, -sign * std::clamp(diagonal, -out.size(-2), out.size(-1)));
  each.map({out}, [=] { return select(bitcast(distance, Type::I32) >= 0, x, 0); });
}

void copy(const Output& to, const Array& from, bool conjugates, bool negates) {
  if (!conjugates && !negates) return copy(to, from);
  Domain each(to);
  // As on the CPU, the cast comes first.
  each.map({to}, [=, x = each.element(from, to.dtype)] {
    const Value y = conjugates ? conj(x) : x;
    return negates ? -y : y;
  });
}

void masked_fill(const Output& out, const Array& mask, const Operand& value) {
  Domain each(out);
  const Input is_masked = each.element(mask), filler = each.add(value), old = each.element(out);
  each.map({out}, [=] { return select(is_masked, filler, old); });
}

void assert_true(const Array& condition, const std::string& message) {
  Domain once(condition.launcher(), {});
  const Input holds = once.element(condition.reshape({}), DType::Bool);
  once.map({}, [=, check = once.check(message)] { check.fail_if(!holds); });
}

}  // namespace anygpu::ops
