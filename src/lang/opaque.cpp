#include "lang/opaque.h"

#include "lang/control.h"

namespace anygpu::lang {

Value opaque(Value x) {
  // A compiler cannot know that a launch's first group has a number below 2^31.
  const Value zero = parameter(0) >> 31;
  if (is_wide(x.type())) return join(x.type(), low(x) | zero, high(x) | zero);
  return bitcast(bitcast(x, Type::U32) | zero, x.type());
}

}  // namespace anygpu::lang
