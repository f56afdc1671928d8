#include "ops/elements.h"

#include "ops/domain.h"

namespace anygpu::ops {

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
  each.map({to}, [=, x = each.element(from)] {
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
