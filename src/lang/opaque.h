#pragma once

#include "lang/value.h"

namespace anygpu::lang {

// The same real number, in a form whose origin a compiler cannot see. Drivers drop a conversion and its
// inverse, such as from an integer to a float and back, though the first one rounds.
Value opaque(Value x);

}  // namespace anygpu::lang
